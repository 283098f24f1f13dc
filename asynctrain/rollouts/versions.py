"""The snapshots that rollouts are played with. One lives for as long as a play is using it."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ..models.independence import CannotCopy
from ..models.snapshot import Snapshot
from ..runtime.randomness import derive_seed
from ..runtime.supervisor import Supervisor
from ..serving.forward import Forward
from ..serving.looks import Looks
from ..serving.server import Job, Lane, Prediction

T = TypeVar("T")


class LocalVersion:
    def __init__(self, snapshot: Snapshot, forward: Forward, lane: Lane) -> None:
        self.step, self.revision = snapshot.step, snapshot.revision
        self.snapshot, self._forward, self._lane = snapshot, forward, lane

    async def call(self, function: Callable[..., Any], args: Any) -> Prediction:
        return await self.batch(lambda call: call(function, *args), 0, None)

    async def batch(self, job: Job[T], lag: int, pinned: Snapshot | None) -> T:
        async with self._lane.turn:
            return await self._lane.run(partial(job, self._call))

    def _call(self, function: Callable[..., Any], *args: Any) -> Prediction:
        output = self._forward(self.snapshot.model, function, *args)
        return Prediction(output=output, step=self.step, revision=self.revision)


class Versions:
    """Has replica 0 copy its model after each update, so that no play waits for the next one."""

    def __init__(self, lane: Lane, looks: Looks, supervisor: Supervisor) -> None:
        self._lane, self._looks, self._supervisor = lane, looks, supervisor
        self._newest: LocalVersion | None = None
        self._forward, self._plays = lane.forward, 0

    def newest(self) -> LocalVersion | None:
        """None if a hook, an edit or a restore may have changed the weights since it was taken."""
        entry, before = self._lane.store.latest, self._newest
        if entry is None or not entry.is_current:
            return None
        if before is None or before.snapshot is not entry.snapshot:
            snapshot, setup = entry.snapshot, self._lane.forward.setup
            # Each version has random streams, so that a resumed run draws what it would have.
            name = f"rollouts {setup.rank.number} {snapshot.step} {snapshot.revision}"
            if name != self._forward.name:
                self._forward, self._plays = Forward(setup, self._supervisor, name), 0
            self._newest = LocalVersion(snapshot, self._forward, self._lane)
        return self._newest

    def seed_for_a_play(self) -> int | None:
        """Of the newest version."""
        self._plays += 1
        return derive_seed(self._forward.setup.seed, self._forward.name, self._plays)

    async def take(self, step: int = 0) -> int:
        """Make a new version, of that step or a later one, and return its step."""
        try:
            return (await self._looks.ask(self._lane.store.take, step)).snapshot.step
        except CannotCopy as error:
            raise CannotCopy(
                f"Rollouts are played with copies of the model, and {error}. Keep that out of the "
                "model"
            ) from error

    def drop(self) -> None:
        self._newest = None
