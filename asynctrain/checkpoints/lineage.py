"""Which checkpoints a run descends from, and which of them it may delete."""

import secrets
from typing import Any

from ..storage import Location
from .manifest import Checkpoint

_LONGEST = 1000


class Lineage:
    """A run, and each run before it with the number of `changes` at which the next one went on.

    A checkpoint that names no run is placed by its folder and its step.
    """

    def __init__(self, resume_from: Location | None) -> None:
        self.run = secrets.token_hex(8)
        self.resume_from = resume_from
        self.resumed: Checkpoint | None = None
        self._runs: dict[str, int] = {}

    def go_on_from(self, checkpoint: Checkpoint | None) -> None:
        self.resumed, self._runs = checkpoint, dict(checkpoint.lineage) if checkpoint else {}
        if checkpoint is not None and checkpoint.run is not None:
            self._runs[checkpoint.run] = checkpoint.changes

    def describe(self) -> dict[str, Any]:
        """For a manifest."""
        return {"run": self.run, "lineage": list(self._runs.items())[-_LONGEST:]}

    def includes(self, checkpoint: Checkpoint) -> bool:
        """Whether this run has everything that had been learned when `checkpoint` was saved."""
        if checkpoint.run is not None:
            reached = self._runs.get(checkpoint.run, -1)
            return checkpoint.run == self.run or checkpoint.changes <= reached
        if (resumed := self.resumed) is None:
            return False
        is_earlier = self._is_beside_the_resumed(checkpoint) and checkpoint.step <= resumed.step
        return is_earlier or checkpoint.files == resumed.files

    def is_related_to(self, checkpoint: Checkpoint) -> bool:
        """Whether this run and the one that wrote it began as the same run."""
        if checkpoint.run is None:
            return self._is_beside_the_resumed(checkpoint)
        return not {self.run, *self._runs}.isdisjoint([checkpoint.run, *checkpoint.lineage])

    def may_delete(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.run is None:
            return self._is_beside_the_resumed(checkpoint) and self.includes(checkpoint)
        return checkpoint.by_checkpointer and checkpoint.run in (self.run, *self._runs)

    def _is_beside_the_resumed(self, checkpoint: Checkpoint) -> bool:
        resumed = self.resumed
        return bool(resumed and resumed.path.parent.resolve() == checkpoint.path.parent.resolve())
