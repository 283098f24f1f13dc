"""`Rollouts` as a run reads them: workers play as the schedule allows, and rounds are taken."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import anyio

from ..data.source import Pass, Reading, Source
from ..models.copying import CannotCopy, Snapshot
from ..runtime.clock import PLAYING, WAITING, WORKER
from ..runtime.randomness import derive_seed
from ..runtime.supervisor import Supervisor, Work
from ..serving.forward import Forward
from ..serving.server import Entry, Job, Lane, ModelRequests, Prediction
from ..signals import Bell
from .players import Players

T = TypeVar("T")
if TYPE_CHECKING:
    from ..engine.session import Session

_LONG = 10.0  # Seconds, after which a run says what it is waiting for.


@dataclass(eq=False)
class Rollout:
    version: int
    batch: Any = None
    """None while it is being played."""


class Schedule:
    """A rollout of version v is due by update v + 1 + `max_staleness`.

    One starts only if it could be trained in time after all that started before it. An update takes
    the oldest finished ones, and passes a straggler only if that can still be trained in time.
    """

    def __init__(self, size: int, max_staleness: int, step: int, last_step: float) -> None:
        self.rollouts: dict[Rollout, None] = {}
        """Those that no update has taken, in the order in which they started."""
        self.finished = 0
        """How many of them have their batches."""
        self.step = step
        """The last update that has taken its `size` rollouts."""
        self._size, self._max_staleness, self._last_step = size, max_staleness, last_step

    def may_start(self, version: int) -> bool:
        return self._fits(len(self.rollouts), version, self.step)

    def start(self, version: int) -> Rollout:
        self.rollouts[rollout := Rollout(version)] = None
        return rollout

    def finish(self, rollout: Rollout) -> None:
        """One that has no batch is dropped."""
        if rollout.batch is None:
            del self.rollouts[rollout]
        else:
            self.finished += 1

    def next_round(self) -> list[Rollout] | None:
        """What the next update would take, or None if it has to wait."""
        if self.finished < self._size:
            return None
        chosen = [each for each in self.rollouts if each.batch is not None][: self._size]
        left = enumerate(self._without(chosen))
        return chosen if all(self._fits(i, r.version, self.step + 1) for i, r in left) else None

    def take(self, chosen: list[Rollout]) -> int:
        """Return the staleness of the oldest."""
        self.rollouts = dict.fromkeys(self._without(chosen))
        self.finished -= len(chosen)
        self.step += 1
        return self.step - 1 - min(each.version for each in chosen)

    def _without(self, chosen: list[Rollout]) -> list[Rollout]:
        taken = set(chosen)
        return [each for each in self.rollouts if each not in taken]

    def _fits(self, ahead: int, version: int, step: int) -> bool:
        """Whether it is in time, if so many others are trained between update `step` and it."""
        due = min(version + 1 + self._max_staleness, self._last_step)
        return step + 1 + ahead // self._size <= due


class LocalVersion:
    def __init__(self, entry: Entry, forward: Forward, lane: Lane) -> None:
        self.step, self.revision = entry.snapshot.step, entry.snapshot.revision
        self.entry, self._call, self._lane = entry, partial(entry.call, forward), lane

    async def call(self, function: Callable[..., Any], args: Any) -> Prediction:
        return await self.batch(lambda call: call(function, *args), 0, None)

    async def batch(self, job: Job[T], lag: int, pinned: Snapshot | None) -> T:
        async with self._lane.turn:
            return await self._lane.run(partial(job, self._call))


class Versions:
    """Has replica 0 copy its model after each update, so that no play waits for the next one."""

    def __init__(self, lane: Lane, requests: ModelRequests, supervisor: Supervisor) -> None:
        self._lane, self._requests, self._supervisor = lane, requests, supervisor
        self._newest: LocalVersion | None = None
        self._forward, self._plays = lane.forward, 0

    def newest(self) -> LocalVersion | None:
        """None if a hook, an edit or a restore may have changed the weights since it was taken."""
        entry, before = self._lane.store.latest, self._newest
        if entry is None or not entry.is_current:
            return None
        if before is None or before.entry is not entry:
            snapshot, setup = entry.snapshot, self._lane.forward.setup
            # Each version has random streams, so that a resumed run draws what it would have.
            name = f"rollouts {setup.rank.number} {snapshot.step} {snapshot.revision}"
            if name != self._forward.name:
                self._forward, self._plays = Forward(setup, self._supervisor, name), 0
            self._newest = LocalVersion(entry, self._forward, self._lane)
        return self._newest

    def seed_for_a_play(self) -> int | None:
        """Of the newest version."""
        self._plays += 1
        return derive_seed(self._forward.setup.seed, self._forward.name, self._plays)

    async def take(self, step: int = 0) -> int:
        """Make a new version, of that step or a later one, and return its step."""
        try:
            return (await self._requests.read_at(step, self._lane.store.take)).snapshot.step
        except CannotCopy as error:
            raise CannotCopy(
                f"Rollouts are played with copies of the model, and {error}. Keep that out of the "
                "model"
            ) from error

    def drop(self) -> None:
        self._newest = None


class Learner(NamedTuple):
    """What the rollouts need of their run."""

    supervisor: Supervisor
    versions: Versions
    steps: list[int]
    """Each replica's, as they go on."""
    last_step: float


class RolloutSource(Source):
    """It can be opened only in the form that `attach` returns."""

    read_by = "task"
    is_stream = is_one_shot = True
    most_rounds_ahead = 1

    def __init__(
        self, players: Players, workers: int, max_staleness: int, learner: Learner | None = None
    ) -> None:
        super().__init__(None, "training")
        self.players, self.workers, self.max_staleness = players, workers, max_staleness
        self._learner = learner

    def begin(self, supervisor: Supervisor) -> None:
        self.players.begin(supervisor)

    def check(self, session: "Session") -> None:
        accumulate, replicas = session.plan.accumulate, len(session.setup.devices)
        if session.plugins.shard_plan is not None and session.coordinator.needs_consensus:
            raise ValueError(
                "Rollouts play on a snapshot of the whole model, and under Sharding no process "
                "has one. Use GradientAveraging(), or sample inside the update function"
            )
        if session.plugins.syncs_independently:
            raise ValueError(
                "Rollouts cannot bound the staleness of independent replicas. Use "
                "GradientAveraging(), or a ParameterServer with staleness=0"
            )
        if self.workers > (most := accumulate * replicas * (self.max_staleness + 1)):
            session.supervisor.warn_once(
                f"of the {self.workers} rollout workers, only {most} can play at a time: "
                f"accumulate * replicas * (max_staleness + 1) = {accumulate} * {replicas} * "
                f"{self.max_staleness + 1}. Raise accumulate= or max_staleness=, or use fewer"
            )

    def attach(self, session: "Session") -> Source:
        versions = Versions(session.serving.rollouts, session.model_requests, session.supervisor)
        learner = Learner(session.supervisor, versions, session.team.steps, session.plan.max_steps)
        source = RolloutSource(self.players, self.workers, self.max_staleness, learner)
        source.notes = self.notes
        return source

    def open(self, reading: Reading) -> Pass:
        assert self._learner is not None
        return _Playing(self, self._learner, reading.round_size)


class _Playing(Pass):
    def __init__(self, source: RolloutSource, learner: Learner, size: int) -> None:
        self._source, self._learner, self._supervisor = source, learner, learner.supervisor
        self._schedule = Schedule(size, source.max_staleness, learner.steps[0], learner.last_step)
        self._round: deque[Any] = deque()
        self._changed, self._turn = Bell(), asyncio.Lock()
        self._empty = 0
        """How many plays have given nothing since the last round."""
        self._waits: set[anyio.CancelScope] = set()
        self._is_closed = False
        works: list[Work] = [partial(self._work, worker) for worker in range(source.workers)]
        self._tasks = list(map(self._supervisor.start_service, works))
        self._tasks.append(self._supervisor.start_service(self._follow))

    async def read(self) -> Any:
        if not self._round:
            schedule, notes = self._schedule, self._source.notes
            self._empty, slow = 0, asyncio.get_running_loop().call_later(_LONG, self._say_why)
            try:
                await self._changed.until(schedule.next_round)
            finally:
                slow.cancel()
            chosen = schedule.next_round() or []
            staleness = schedule.take(chosen)
            notes[schedule.step] = {"staleness": float(staleness)}
            for step in [step for step in notes if step <= min(self._learner.steps)]:
                del notes[step]
            self._round += (each.batch for each in chosen)
        return self._round.popleft()

    async def close(self) -> None:
        pass

    async def finish(self) -> list[Any]:
        self._is_closed = True
        for scope in self._waits:
            scope.cancel()
        with anyio.CancelScope(shield=True):
            await self._source.players.stop()
            for task in self._tasks:
                await task.wait()
        self._learner.versions.drop()
        return [*self._round, *(each.batch for each in self._schedule.rollouts)]

    def _say_why(self) -> None:
        if not self._supervisor.pausing:
            playing = len(self._schedule.rollouts) - self._schedule.finished
            self._supervisor.warn_once(
                f"training has waited {_LONG:g} s for rollouts. In that time {self._empty} plays "
                f"have returned None, and {playing} are under way. Check that play returns a batch",
                topic="no rollouts",
            )

    async def _unless_closed(self, wait: Callable[[], Awaitable[Any]]) -> Any:
        with anyio.CancelScope() as scope:
            self._waits.add(scope)
            try:
                return None if self._is_closed else await wait()
            finally:
                self._waits.discard(scope)
        return None

    async def _follow(self) -> None:
        async def follow() -> None:
            step = self._schedule.step
            while step < self._learner.last_step:
                step = await self._learner.versions.take(step) + 1
                self._changed.ring_on_loop()

        await self._unless_closed(follow)

    async def _work(self, worker: int) -> None:
        track = self._supervisor.clock[f"{WORKER} {worker}"]
        track.switch(WAITING)
        while (version := await self._unless_closed(self._until_one_may_start)) is not None:
            rollout = self._schedule.start(version.step)
            seed = self._learner.versions.seed_for_a_play()
            track.switch(PLAYING)
            try:
                rollout.batch = await self._source.players.play(worker, version, seed)
            finally:
                self._schedule.finish(rollout)
                self._empty += rollout.batch is None
            del version, rollout
            track.switch(WAITING)
            self._changed.ring_on_loop()
        track.switch(None)

    async def _until_one_may_start(self) -> LocalVersion:
        versions, supervisor = self._learner.versions, self._supervisor

        def has_news() -> bool:
            version = versions.newest()
            return not supervisor.stopping and (
                version is None or self._schedule.may_start(version.step)
            )

        async with self._turn:  # Only the first of the waiting workers is woken by each change.
            while True:
                await self._changed.until(has_news)
                if (version := versions.newest()) is not None:
                    return version
                await versions.take()
