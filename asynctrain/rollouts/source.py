"""`Rollouts` as a run reads them: workers play as the schedule allows, and rounds are taken."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from ..data.source import Pass, Reading, Source
from ..runtime.clock import PLAYING, WAITING, WORKER
from ..runtime.supervisor import Supervisor, Work
from ..signals import Bell
from .players import Players
from .schedule import Schedule
from .versions import LocalVersion, Versions


@dataclass(frozen=True)
class Learner:
    """What the rollouts need of their run."""

    supervisor: Supervisor
    versions: Versions
    steps: list[int]
    """Each replica's, as they go on."""
    last_step: float


class RolloutSource(Source):
    """It can be opened only in the form that `playing_for` returns."""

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

    def check(
        self, accumulate: int, replicas: int, are_independent: bool, warn: Callable[[str], object]
    ) -> None:
        if are_independent:
            raise ValueError(
                "Rollouts cannot bound the staleness of independent replicas. Use "
                "GradientAveraging(), or a ParameterServer with staleness=0"
            )
        if self.workers > (most := accumulate * replicas * (self.max_staleness + 1)):
            warn(
                f"of the {self.workers} rollout workers, only {most} can play at a time: "
                f"accumulate * replicas * (max_staleness + 1) = {accumulate} * {replicas} * "
                f"{self.max_staleness + 1}. Raise accumulate= or max_staleness=, or use fewer"
            )

    def playing_for(self, learner: Learner) -> "RolloutSource":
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
        self._changed, self._renewing = Bell(), asyncio.Lock()
        self._waits: set[anyio.CancelScope] = set()
        self._is_closed = False
        works: list[Work] = [partial(self._work, worker) for worker in range(source.workers)]
        self._tasks = list(map(self._supervisor.start_service, works))
        self._tasks.append(self._supervisor.start_service(self._follow))

    async def read(self) -> Any:
        if not self._round:
            schedule, notes = self._schedule, self._source.notes
            await self._changed.until(schedule.next_round)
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
                if rollout.batch is None:
                    self._schedule.rollouts.remove(rollout)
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

        while True:
            await self._changed.until(has_news)
            if (version := versions.newest()) is not None:
                return version
            async with self._renewing:
                if versions.newest() is None:
                    await versions.take()
