"""Saving checkpoints as a run goes, and keeping only the useful ones."""

import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import timedelta
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, cast

from asynctrain import (
    Checkpoint,
    CheckpointDue,
    CheckpointError,
    CheckpointSaved,
    Context,
    EpochEnded,
    Plugin,
    Revised,
    RunEnding,
    RunStarted,
    StepEnded,
    StoreError,
    ValidationEnded,
    hook,
    list_checkpoints,
    observer,
)

from .checks import check_count, check_json
from .monitor import BestScore, Mode


class Checkpointer(Plugin):
    """Saves checkpoints during a run, and deletes the old ones.

    It saves periodically, on a stop and at the end, but not after a failure. An old checkpoint is
    deleted only after a newer one is on disk. If the folder holds a later step than the run starts
    from, the run fails with a CheckpointError, so a forgotten `resume_from` destroys nothing.
    If `resume_from` names an older checkpoint of the folder, later ones are set aside and kept.

    Args:
        folder: Where to save: a path, or an fsspec URL such as "s3://bucket/run".
        every: The number of updates between saves, or a `timedelta`, by which even an idle run
            saves whatever is new. By default it saves at the end of each epoch.
        keep: How many of the newest resumable checkpoints to keep.
        best: The name of a validation metric. The weights that score best on it are kept too.
        mode: "min" or "max", for whether `best` is better low or high. By default the metric's name
            decides, as in `EarlyStopping`.
        weights: "trainable" leaves out whatever is frozen and as it was when the model was built,
            such as an adapter's base. A resume then needs a recipe that builds the same base.
        metadata: JSON of your own, which each checkpoint gives back as `Checkpoint.metadata`.

    Raises:
        ValueError: `every` or `keep` is not a positive integer, or `best` has an invalid `mode`.
        TypeError: `best` is not a string, or JSON cannot hold `metadata`.
    """

    first_rank_only = True

    def __init__(
        self,
        folder: str | PathLike[str],
        *,
        every: int | timedelta | None = None,
        keep: int = 2,
        best: str | None = None,
        mode: Mode = None,
        weights: Literal["all", "trainable"] = "all",
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.metadata = check_json("metadata", metadata)
        if weights not in ("all", "trainable"):
            raise ValueError(f'weights must be "all" or "trainable"; got {weights!r}')
        self.weights = weights
        self.folder = folder if "://" in fspath(folder) else Path(folder).absolute()
        if isinstance(every, timedelta) and every <= timedelta():
            raise ValueError(f"every must be above 0, such as timedelta(minutes=5); got {every!r}")
        is_a_count = not (every is None or isinstance(every, timedelta))
        self.every = check_count("every", cast(int, every), 1000) if is_a_count else every
        self.keep = check_count("keep", keep, 2)
        self._best_score = None if best is None else BestScore(best, mode)
        self._saved_at: tuple[int, ...] | None = None
        """Every replica's step at the last save, since the others may train without replica 0."""
        self._rates_when_idle: object = None
        """The learning rates at the last save, if that was an idle run's and nothing is new."""
        self._damaged: set[object] = set()

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        await ctx.lock_folder(self.folder)
        self._saved_at, self._rates_when_idle, self._damaged = None, None, set()
        yield

    @hook(RunStarted)
    def survey(self, event: RunStarted, ctx: Context) -> None:
        """Refuse a folder that is ahead of this run, and read the best score so far from it."""
        self._set_aside_the_later(event)
        found = self._list()
        for later in (each for each in found[::-1] if each.resumable and each.step > event.step):
            if _is_intact(later):  # Pruning would delete one run's checkpoints or the other's.
                raise CheckpointError(
                    f"{self.folder} holds {later.path.name} of an earlier run, and this one starts "
                    f"at step {event.step}. Pass resume_from= that folder, or use another"
                )
            self._damaged.add(later.path)
        if self._best_score is not None:
            self._best_score.check(event, ctx, self)
            # Read it from the folder, since the best may be newer than the resumed checkpoint.
            self._best_score.best = None
            for each in found:
                if (
                    not each.resumable
                    and self._best_score.metric in each.metrics
                    and _is_intact(each)
                ):
                    self._best_score.update(each.metrics)

    @hook(StepEnded, every=lambda self: self.every)
    @hook(EpochEnded, every=lambda self: None if self.every else 1)
    @hook(RunEnding)
    @hook(CheckpointDue)
    async def save(
        self, event: StepEnded | EpochEnded | RunEnding | CheckpointDue, ctx: Context
    ) -> None:
        by_the_clock = isinstance(event, StepEnded) and isinstance(self.every, timedelta)
        is_saved = ctx.steps == self._saved_at and not isinstance(event, CheckpointDue)
        if isinstance(event, RunEnding) and event.reason == "stopped":
            is_saved &= self._rates_when_idle == ctx.learning_rates  # They may have been set since.
        if not (is_saved and (by_the_clock or isinstance(event, RunEnding))):
            is_idle = by_the_clock or isinstance(event, CheckpointDue)
            self._saved_at = ctx.steps
            self._rates_when_idle = ctx.learning_rates if is_idle else None
            await ctx.save(
                self.folder, after_hooks=True, weights=self.weights, metadata=self.metadata
            )

    @hook(Revised, replica=0)
    def note_other_weights(self, event: Revised, ctx: Context) -> None:
        self._saved_at = None

    @hook(ValidationEnded)
    async def save_best(self, event: ValidationEnded, ctx: Context) -> None:
        self._rates_when_idle = None
        if self._best_score is not None and self._best_score.update(event.metrics):
            await ctx.save(self.folder, weights=self.weights, metadata=self.metadata)

    # As an observer, this runs once the new checkpoint is on disk, and does not delay training.
    @observer(CheckpointSaved, lossless=True)
    def prune(self, event: CheckpointSaved, ctx: Context) -> None:
        found = self._list()
        paths = [each.path for each in found]
        if event.path not in paths:
            return
        saved = found[paths.index(event.path)]
        if not saved.resumable:
            self._prune_best([each for each in found if not each.resumable], saved)
            return
        older = [each for each in found[: paths.index(event.path) + 1] if each.resumable]
        newest_of_step = {
            (each.step, each.revision): each for each in older if each.path not in self._damaged
        }
        kept = list(newest_of_step.values())[-self.keep :]
        for each in older:
            if each not in kept:
                each.delete()

    def _list(self) -> list[Checkpoint]:
        return [each for each in list_checkpoints(self.folder) if not each.is_set_aside]

    def _set_aside_the_later(self, event: RunStarted) -> None:
        """A run that was resumed from this folder passed over whole checkpoints only if told to."""
        found = [] if event.resumed_from is None else list_checkpoints(self.folder)
        paths = [_resolved(each.path) for each in found]
        if event.resumed_from is None or (own := _resolved(event.resumed_from)) not in paths:
            return
        place = paths.index(own)
        later = [each for each in found[place + 1 :] if not each.is_set_aside]
        found[place].set_aside(False)
        if any(each.resumable and _is_intact(each) for each in later):
            for each in later:
                each.set_aside()

    def _prune_best(self, scored: list[Checkpoint], saved: Checkpoint) -> None:
        """Delete the best-weights checkpoints that scored no better than `saved`.

        Steps are not compared, since after a resume a better score may come from an earlier step.
        """
        if (best := self._best_score) is not None and best.metric in saved.metrics:
            for each in scored:
                margin = saved.metrics[best.metric] - each.metrics.get(best.metric, math.nan)
                if each.path != saved.path and best.sign * margin >= 0:
                    each.delete()


def _resolved(path: Any) -> object:
    return path.parent.resolve() / path.name


def _is_intact(checkpoint: Checkpoint) -> bool:
    try:
        checkpoint.verify()
    except StoreError:
        raise
    except CheckpointError:
        return False
    return True
