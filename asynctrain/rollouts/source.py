"""`Rollouts` as a run reads them: workers play as the schedule allows, and rounds are taken."""

import asyncio
import random
from collections import deque
from collections.abc import Awaitable, Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio
import torch

from ..data.progress import DataProgress
from ..data.source import END, Bookmark, Pass, Position, Reading, Source
from ..distributed.rendezvous import Rank
from ..errors import CheckpointError
from ..models.copying import needing_a_copy
from ..runtime.clock import PLAYING, WAITING, WORKER
from ..runtime.executor import run_once
from ..runtime.randomness import derive_seed
from ..runtime.supervisor import Supervisor, Work
from ..serving.forward import Forward
from ..serving.server import Lane, LocalVersion, ModelRequests
from ..signals import Bell
from .players import Players

if TYPE_CHECKING:
    from ..engine.session import Session


class Items(NamedTuple):
    """The items go by their numbers, so that they need not leave the process of their `play`."""

    total: int
    shuffle: bool

    def left(self, start: Bookmark, rank: Rank, seed: int | None) -> deque[int]:
        """This process's, in order. They are dealt anew once the number of processes changes."""
        gone = set(start.left_out["rows"].tolist() if start.left_out else ())
        own = [item for item in range(self.total) if item not in gone][rank.number :: rank.size]
        if self.shuffle:
            random.Random(seed).shuffle(own)
        done = set(done_in(start.state))
        return deque(item for item in own if item not in done)


class Done(NamedTuple):
    """The items that had been trained on or dropped at some moment: the first of a growing list."""

    items: list[int]
    length: int


def done_in(state: Any) -> list[int]:
    """The items of a position's or a checkpoint's state."""
    if isinstance(state, Done):
        return state.items[: state.length]
    return state["done"].tolist() if state else []


_LONG = 10.0  # Seconds, after which a run says what it is waiting for.


@dataclass(eq=False)
class Rollout:
    version: int
    item: int | None = None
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

    @property
    def playing(self) -> int:
        return len(self.rollouts) - self.finished

    def may_start(self, version: int) -> bool:
        return self._fits(len(self.rollouts), version, self.step)

    def start(self, version: int, item: int | None = None) -> Rollout:
        self.rollouts[rollout := Rollout(version, item)] = None
        return rollout

    def finish(self, rollout: Rollout) -> None:
        """One that has no batch is dropped."""
        if rollout.batch is None:
            del self.rollouts[rollout]
        else:
            self.finished += 1

    def next_round(self, is_ending: bool = False) -> list[Rollout] | None:
        """What the next update would take, or None if it has to wait. The last may be short."""
        if self.finished < self._size:
            return list(self.rollouts) if is_ending and not self.playing else None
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


class Versions:
    """Has replica 0 copy its model after each update, so that no play waits for the next one."""

    def __init__(self, lane: Lane, requests: ModelRequests, supervisor: Supervisor) -> None:
        self._lane, self._requests, self._supervisor = lane, requests, supervisor
        self._newest: LocalVersion | None = None
        self._forward, self._plays = lane.forward, 0

    def newest(self) -> LocalVersion | None:
        """None if a hook, an edit or a restore may have changed the weights since it was taken."""
        entry, before = self._lane.latest, self._newest
        if entry is None or not entry.is_current:
            return None
        if before is None or before.entry is not entry:
            snapshot, setup = entry.snapshot, self._lane.forward.setup
            # Each version has random streams, so that a resumed run draws what it would have.
            name = f"rollouts {setup.rank.number} {snapshot.step} {snapshot.revision}"
            if name != self._forward.name:
                self._forward, self._plays = Forward(setup, self._supervisor, name), 0
            self._newest = LocalVersion(entry, self._lane, self._forward)
        return self._newest

    def seed_for_a_play(self) -> int | None:
        """Of the newest version."""
        self._plays += 1
        return derive_seed(self._forward.setup.seed, self._forward.name, self._plays)

    async def take(self, step: int = 0) -> int:
        """Make a new version, of that step or a later one, and return its step."""
        with needing_a_copy("Rollouts are played with copies of the model"):
            return (await self._requests.read_at(step, self._lane.take)).snapshot.step

    def drop(self) -> None:
        self._newest = None


class Learner(NamedTuple):
    """What the rollouts need of their run."""

    supervisor: Supervisor
    versions: Versions
    steps: list[int]
    """Each replica's, as they go on."""
    last_step: float
    progress: DataProgress
    rank: Rank
    seed: int | None


class RolloutSource(Source):
    """It can be opened only in the form that `attach` returns."""

    read_by = "task"
    is_stream = may_drop_all = True
    most_rounds_ahead = 1
    learner: Learner

    def __init__(
        self, players: Players, workers: int, max_staleness: int, items: Items | None
    ) -> None:
        super().__init__(None, "training")
        self.players, self.workers, self.max_staleness = players, workers, max_staleness
        self.items, self.is_one_shot, self.has_state = items, items is None, items is not None
        self.dropped = 0
        """How many plays have given nothing since the last round."""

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
        source, setup = copy(self), session.setup
        steps = (session.team.steps, session.plan.max_steps)
        source.learner = Learner(
            session.supervisor, versions, *steps, session.progress, setup.rank, setup.seed
        )
        return source

    def open(self, reading: Reading) -> Pass:
        return _Playing(self, reading)

    def saved_state(self) -> None:
        return None

    def to_save(self, state: Any) -> Any:
        done = torch.tensor(done_in(state), dtype=torch.int64, device="cpu")
        return self.items and {"done": done, "total": self.items.total}

    def rewind(self, bookmark: Bookmark, in_epoch: bool) -> None:
        state, now = bookmark.state, self.items and self.items.total
        if not (isinstance(state, dict) and "total" in state):
            bookmark.state = None
        elif in_epoch and now and state["total"] > now:
            raise CheckpointError(
                f"the checkpoint is in the middle of an epoch of {state['total']} items, and "
                f"Rollouts has {now} now. Give it the same items; new ones may follow them"
            )

    def rows_done(self, places: list[Bookmark]) -> Any:
        if not (self.items and places[0].state):
            return None
        earlier = [places[0].left_out["rows"]] if places[0].left_out else []
        return torch.cat([*earlier, *(place.state["done"] for place in places)])


class _Playing(Pass):
    def __init__(self, source: RolloutSource, reading: Reading) -> None:
        learner, size = source.learner, reading.round_size
        self._source, self._learner, self._supervisor = source, learner, learner.supervisor
        self._schedule = Schedule(size, source.max_staleness, learner.steps[0], learner.last_step)
        self._round: deque[Any] = deque()
        self._changed, self._turn = Bell(), asyncio.Lock()
        self._waits: set[anyio.CancelScope] = set()
        self._is_closed, self._start = False, reading.start
        self._left: deque[int] | None = None
        """The items that have not been started, once they are known."""
        self._done: list[int] = []
        self._position: Position | None = None
        self._has_given = bool(reading.start.batches)
        self._seed = derive_seed(learner.seed, "items", learner.progress.epoch)
        self._tasks = [self._supervisor.start_service(self._lead)]

    async def read(self) -> Any:
        if not self._round:
            schedule, source = self._schedule, self._source
            slow = asyncio.get_running_loop().call_later(_LONG, self._say_why)
            try:
                await self._changed.until(lambda: self._next_round() is not None)
            finally:
                slow.cancel()
            if not (chosen := self._next_round()):
                if not (self._has_given or self._supervisor.stopping) and source.dropped:
                    self._supervisor.warn_once("every play of an epoch has given nothing")
                return END
            staleness, notes = schedule.take(chosen), source.notes
            notes[schedule.step] = {"staleness": float(staleness), "dropped": float(source.dropped)}
            for step in [step for step in notes if step <= min(self._learner.steps)]:
                del notes[step]
            self._round += (each.batch for each in chosen)
            self._done += (each.item for each in chosen if each.item is not None)
            self._position = source.items and Position(Done(self._done, len(self._done)))
            self._has_given, source.dropped = True, 0
        return self._round.popleft()

    def position(self) -> Position | None:
        return self._position

    async def finish(self) -> list[Any]:
        self._is_closed = True
        for scope in self._waits:
            scope.cancel()
        with anyio.CancelScope(shield=True):
            if self._schedule.playing:  # If not, another epoch may follow.
                await self._source.players.stop()
            for task in self._tasks:
                await task.wait()
        self._learner.versions.drop()
        return [*self._round, *(each.batch for each in self._schedule.rollouts)]

    def _next_round(self) -> list[Rollout] | None:
        return self._schedule.next_round(is_ending=self._is_spent())

    def _is_spent(self) -> bool:
        return self._left is not None and not self._left

    def _say_why(self) -> None:
        if not self._supervisor.pausing:
            self._supervisor.warn_once(
                f"training has waited {_LONG:g} s for rollouts. In that time "
                f"{self._source.dropped} plays have returned None or timed out, and "
                f"{self._schedule.playing} are under way. Check that play returns a batch",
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

    async def _lead(self) -> None:
        """Start the workers, and keep them supplied with versions."""
        source, learner = self._source, self._learner

        async def follow() -> None:
            step = self._schedule.step
            while step < learner.last_step and not self._is_spent():
                step = await learner.versions.take(step) + 1
                self._changed.ring_on_loop()

        if source.items is not None:
            self._done = await run_once(done_in, self._start.state)
            self._left = await run_once(source.items.left, self._start, learner.rank, self._seed)
            self._changed.ring_on_loop()
        works: list[Work] = [partial(self._work, worker) for worker in range(source.workers)]
        self._tasks += map(self._supervisor.start_service, works)
        await self._unless_closed(follow)

    async def _work(self, worker: int) -> None:
        track = self._supervisor.clock[f"{WORKER} {worker}"]
        track.switch(WAITING)
        while (version := await self._unless_closed(self._until_one_may_start)) is not None:
            if self._left is None:
                item, seed = None, self._learner.versions.seed_for_a_play()
            else:
                seed = derive_seed(self._seed, item := self._left.popleft())
            rollout = self._schedule.start(version.step, item)
            track.switch(PLAYING)
            try:
                rollout.batch = await self._source.players.play(worker, version, seed, item)
            finally:
                self._schedule.finish(rollout)
            if rollout.batch is None and not self._supervisor.stopping:
                self._source.dropped += 1
                self._done += [] if item is None else [item]
            del version, rollout
            track.switch(WAITING)
            self._changed.ring_on_loop()
        track.switch(None)

    async def _until_one_may_start(self) -> LocalVersion | None:
        """None once every item has been started."""
        versions, supervisor = self._learner.versions, self._supervisor

        def has_news() -> bool:
            version = versions.newest()
            return not supervisor.stopping and (
                version is None or self._schedule.may_start(version.step)
            )

        async with self._turn:  # Only the first of the waiting workers is woken by each change.
            while True:
                await self._changed.until(lambda: self._is_spent() or has_news())
                if self._is_spent():
                    return None
                if (version := versions.newest()) is not None:
                    return version
                await versions.take()
