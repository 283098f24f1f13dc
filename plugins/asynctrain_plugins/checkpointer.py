"""Saving checkpoints as a run goes, and keeping only the useful ones."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from os import PathLike
from pathlib import Path

from asynctrain import (
    Checkpoint,
    CheckpointError,
    CheckpointSaved,
    Context,
    EpochEnded,
    Plugin,
    RunEnding,
    RunStarted,
    StepEnded,
    ValidationEnded,
    hook,
    list_checkpoints,
    observer,
)

from .checks import check_count
from .watching import Mode, Record


class Checkpointer(Plugin):
    """Saves every `every` updates, or at each epoch's end, and also on a stop and at the end.

    It keeps the newest `keep`. `best` names a validation metric, and the weights that scored
    best on it are kept too; `mode` is as for EarlyStopping.
    """

    first_rank_only = True

    def __init__(
        self,
        folder: str | PathLike[str],
        *,
        every: int | None = None,
        keep: int = 2,
        best: str | None = None,
        mode: Mode = None,
    ) -> None:
        self.folder = Path(folder).absolute()
        self.every = None if every is None else check_count("every", every, 1000)
        self.keep = check_count("keep", keep, 2)
        self._record = None if best is None else Record(best, mode)
        self._saved_at: int | None = None
        self._damaged: set[Path] = set()

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        await ctx.lock_folder(self.folder)
        self._saved_at, self._damaged = None, set()
        yield

    @hook(RunStarted)
    def survey(self, event: RunStarted, ctx: Context) -> None:
        found = list_checkpoints(self.folder)
        for later in (each for each in found[::-1] if each.resumable and each.step > event.step):
            if _is_whole(later):  # Pruning would then drop this run's checkpoints, or that one's.
                raise CheckpointError(
                    f"{self.folder} holds {later.path.name} of an earlier run, and this one starts "
                    f"at step {event.step}. Pass resume_from= that folder, or use another"
                )
            self._damaged.add(later.path)
        if self._record is not None:
            self._record.check(event, ctx, self)
            # From the disk, not from a checkpoint: the best may be newer than that.
            self._record.best = None
            for each in found:
                if not each.resumable and self._record.metric in each.metrics and _is_whole(each):
                    self._record.beaten_by(each.metrics)

    @hook(StepEnded, every=lambda self: self.every)
    @hook(EpochEnded, every=lambda self: None if self.every else 1)
    @hook(RunEnding)
    async def save(self, event: StepEnded | EpochEnded | RunEnding, ctx: Context) -> None:
        # A stop is saved regardless: the rate may have been set while the run was paused.
        finished = isinstance(event, RunEnding) and event.reason == "finished"
        if not (finished and event.step == self._saved_at):
            self._saved_at = event.step
            await ctx.save(self.folder, after_hooks=True)

    @hook(ValidationEnded)
    async def save_best(self, event: ValidationEnded, ctx: Context) -> None:
        if self._record is not None and self._record.beaten_by(event.metrics):
            await ctx.save(self.folder)

    # Only once a newer one is whole on disk, and without training waiting for it.
    @observer(CheckpointSaved, lossless=True)
    def prune(self, event: CheckpointSaved, ctx: Context) -> None:
        found = list_checkpoints(self.folder)
        paths = [each.path for each in found]
        if event.path not in paths:
            return
        saved = found[paths.index(event.path)]
        if not saved.resumable:
            self._prune_best([each for each in found if not each.resumable], saved)
            return
        older = [each for each in found[: paths.index(event.path) + 1] if each.resumable]
        newest_of_step = {each.step: each for each in older if each.path not in self._damaged}
        kept = list(newest_of_step.values())[-self.keep :]
        for each in older:
            if each not in kept:
                each.delete()

    def _prune_best(self, scored: list[Checkpoint], saved: Checkpoint) -> None:
        """By score, not by step: after a resume, a better one may come from an earlier step."""
        if (record := self._record) is not None and record.metric in saved.metrics:
            sign = 1 if record.mode == "max" else -1
            for each in scored:
                margin = saved.metrics[record.metric] - each.metrics.get(record.metric, math.nan)
                if each.path != saved.path and sign * margin >= 0:
                    each.delete()


def _is_whole(checkpoint: Checkpoint) -> bool:
    try:
        checkpoint.verify()
    except CheckpointError:
        return False
    return True
