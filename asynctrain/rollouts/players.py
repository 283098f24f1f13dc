"""Running the user's `play`, on the loop of whoever gave it."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary, proxy

import anyio

from ..batch import copy_batch
from ..errors import blame
from ..runtime.randomness import RandomStream
from ..runtime.supervisor import Supervisor
from ..serving.predictor import Predictor
from .rollouts import Play, Policy, Version, expire

_UNLIMITED = 2**62


class Players(Protocol):
    def begin(self, supervisor: Supervisor) -> None: ...

    async def play(self, worker: int, version: Version, seed: int | None) -> Any:
        """The batch, or None if there is none. An error fails the run."""

    async def stop(self) -> None:
        """Cancel the plays that are under way, so that they return, and begin no more."""


class LocalPlayers:
    """Each play is a task, so that a stop cancels it once and leaves it time to clean up."""

    _supervisor: Supervisor

    def __init__(self, play: Play) -> None:
        self._play = play
        self._plays: dict[asyncio.Task[Any], anyio.Event] = {}
        self._predictors: WeakKeyDictionary[Version, Predictor] = WeakKeyDictionary()
        self._is_stopped = False

    def begin(self, supervisor: Supervisor) -> None:
        self._supervisor, self._thread = supervisor, supervisor.executor("plays")
        supervisor.defer(self.stop)

    async def play(self, worker: int, version: Version, seed: int | None) -> Any:
        random = await self._thread.run(RandomStream, seed, self._supervisor.name, "a play")
        if self._is_stopped:
            return None
        policy = Policy(version, self._predictor_of(version), worker)
        task = asyncio.create_task(_DrawingFrom(random, partial(self._call, policy)).run())
        is_over = self._plays[task] = anyio.Event()
        task.add_done_callback(lambda task: self._plays.pop(task).set())
        await is_over.wait()
        expire(policy)
        if not task.done() or task.cancelled() or task.result() is None:
            return None
        # The worker's next play may write to the same buffers.
        return await self._thread.run(copy_batch, task.result())

    async def stop(self) -> None:
        if self._is_stopped:
            return
        self._is_stopped, supervisor = True, self._supervisor
        for task in self._plays:
            task.cancel()
        with anyio.move_on_after(supervisor.grace, shield=True):
            for is_over in list(self._plays.values()):
                await is_over.wait()
        for task, is_over in self._plays.items():
            supervisor.warn_once(
                f"a play was cancelled, did not return within {supervisor.grace} s, and was "
                "abandoned; let CancelledError pass, and keep its clean-up short"
            )
            task.cancel()
            is_over.set()

    async def _call(self, policy: Policy) -> Any:
        try:
            if not hasattr(playing := self._play(policy), "__await__"):
                raise TypeError("play must be async: write `async def play(policy)`")
            return await playing
        except BaseException as error:
            if not (self._is_stopped and isinstance(error, asyncio.CancelledError)):
                where = f"the play of rollout worker {policy.worker} (step {policy.step}'s weights)"
                self._supervisor.fail(blame(error, where))
            return None

    def _predictor_of(self, version: Version) -> Predictor:
        if version not in self._predictors:
            limits = (_UNLIMITED, 0.0, 0, _UNLIMITED)  # The number of workers limits it.
            self._predictors[version] = Predictor(proxy(version), bool, *limits, None, None)
        return self._predictors[version]


class _DrawingFrom:
    """Gives a coroutine's draws a stream, whenever it is the one that the loop is running.

    Otherwise it would draw from the very generator that a training pass is using, or rewinding.
    """

    def __init__(self, random: RandomStream, start: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        self._random, self._start = random, start

    async def run(self) -> Any:
        return await self

    def __await__(self) -> Generator[Any, Any, Any]:
        coroutine = self._start()
        resume: Callable[[Any], Any] = coroutine.send
        value: Any = None
        while True:
            with self._random.for_operators():
                try:
                    awaited = resume(value)
                except StopIteration as end:
                    return end.value
            try:
                resume, value = coroutine.send, (yield awaited)
            except BaseException as error:
                resume, value = coroutine.throw, error
