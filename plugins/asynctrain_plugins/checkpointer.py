"""Saving checkpoints as a run goes, and keeping only the useful ones."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import timedelta
from os import PathLike
from typing import Any, Literal, cast

from asynctrain import (
    Checkpoint,
    CheckpointDue,
    CheckpointError,
    CheckpointFolder,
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
    locate,
    observer,
)

from .checks import check_count, check_json
from .monitor import BestScore, Mode


class Checkpointer(Plugin):
    """Saves checkpoints during a run, and deletes the old ones.

    It saves periodically, on a stop and at the end, but not after a failure. An old checkpoint is
    deleted only after a newer one is on disk, and only if a `Checkpointer` wrote it in this run or
    in one that this descends from. If the folder's newest checkpoint is another run's, the run
    fails with a CheckpointError, so a forgotten `resume_from` destroys nothing. If `resume_from`
    names an older checkpoint of the folder, later ones are set aside and kept.

    Args:
        folder: Where to save: a path, or an fsspec URL such as "s3://bucket/run".
        every: The number of updates between saves, or a `timedelta`, by which even an idle run
            saves whatever is new. By default it saves at the end of each epoch, and by the clock
            if the source has no length.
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
    _taken: CheckpointFolder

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
        self.folder = locate(folder)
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

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        self._taken = await ctx.lock_folder(self.folder)
        self._saved_at = self._rates_when_idle = None
        try:
            yield
        finally:
            del self._taken

    @hook(RunStarted)
    def read_the_best_score(self, event: RunStarted, ctx: Context) -> None:
        """It comes from the folder, since the best may be newer than the resumed checkpoint."""
        if (best := self._best_score) is not None:
            best.check(event, self)
            best.best = None
            for each in self._scored(best.metric):
                if self._taken.is_related(each) and _is_intact(each):
                    best.update(each.metrics)

    @hook(StepEnded, every=lambda self: self.every)
    @hook(EpochEnded, every=lambda self: None if self.every else 1)
    @hook(RunEnding)
    @hook(CheckpointDue)
    async def save(
        self, event: StepEnded | EpochEnded | RunEnding | CheckpointDue, ctx: Context
    ) -> None:
        if isinstance(event, CheckpointDue) and event.reason == "clock" and self.every:
            return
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
        found = self._taken.checkpoints()
        saved = next((each for each in found if each.path == event.path), None)
        if saved is not None and saved.resumable:
            self._prune_before(saved, found)
        elif saved is not None and self._best_score is not None:
            self._prune_best(saved, self._best_score)

    def _prune_before(self, saved: Checkpoint, found: list[Checkpoint]) -> None:
        older = [each for each in found[: found.index(saved) + 1] if _is_ours(each, resumable=True)]
        # The others were passed over as damaged, or are another run's.
        ancestors = filter(self._taken.is_ancestor, older)
        kept = list({(each.step, each.revision): each for each in ancestors}.values())[-self.keep :]
        for each in older:
            if each not in kept:
                self._taken.discard(each)

    def _prune_best(self, saved: Checkpoint, best: BestScore) -> None:
        """Leave `saved` as the folder's best. What this run may not delete, it sets aside.

        Steps are not compared, since after a resume a better score may come from an earlier step.
        """
        for each in self._scored(best.metric) if best.metric in saved.metrics else ():
            margin = saved.metrics[best.metric] - each.metrics[best.metric]
            is_beaten = best.sign * margin >= 0 or not self._taken.is_related(each)
            if each != saved and is_beaten and not self._taken.discard(each):
                each.set_aside()

    def _scored(self, metric: str) -> list[Checkpoint]:
        found = self._taken.checkpoints()
        return [
            each for each in found if _is_ours(each, resumable=False) and metric in each.metrics
        ]


def _is_ours(checkpoint: Checkpoint, resumable: bool) -> bool:
    """Whether it is of that kind, and is not known to have been saved by hand."""
    return checkpoint.resumable == resumable and (checkpoint.by_checkpointer or not checkpoint.run)


def _is_intact(checkpoint: Checkpoint) -> bool:
    try:
        checkpoint.verify()
    except StoreError:
        raise
    except CheckpointError:
        return False
    return True
