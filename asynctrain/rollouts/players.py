"""`Rollouts` as users see them, and running their `play` on the loop of whoever gave it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence, Sized
from typing import Any, Protocol
from weakref import WeakSet

import anyio

from ..batch import copy_batch, describe
from ..errors import accepts, blame, check_count, check_positive
from ..runtime.randomness import RandomStream, derive_seed
from ..runtime.supervisor import Supervisor
from ..serving.server import Policy, Version, expire

Play = Callable[..., Awaitable[Any]]


class Rollouts:
    """A training source whose batches are played with the model while it trains.

    Args:
        play: An async function of a `Policy`, which returns one batch, or None to give nothing.
            It runs on your event loop. An error in it fails the run, and a stop cancels it.
        workers: How many plays may be under way at once.
        max_staleness: By how many updates a batch's version may be older than the weights that
            train on it. With 0, every update is on-policy, and playing and training take turns.
        items: A sequence, such as of prompts. In each epoch, `play(policy, item)` is called once
            for each. Without them, there is one epoch, which has no end.
        shuffle: Whether each epoch takes the items in another order.
        timeout: After so many seconds a play is cancelled, and gives nothing.

    Raises:
        TypeError: If an argument is of the wrong kind.
        ValueError: If an argument is out of range.
    """

    def __init__(
        self,
        play: Play,
        *,
        workers: int = 1,
        max_staleness: int = 0,
        items: Sequence[Any] | None = None,
        shuffle: bool = False,
        timeout: float | None = None,
    ) -> None:
        names = ["policy"] if items is None else ["policy", "item"]
        if not (callable(play) and accepts(play, *names)):
            form = f"async def play({', '.join(names)})"
            raise TypeError(f"Rollouts takes a function `{form}`; got {play!r}")
        if items is not None:
            is_indexed = isinstance(items, Sized) and hasattr(items, "__getitem__")
            # A data frame's indices are those of its columns.
            if not is_indexed or isinstance(items, str | bytes | Mapping) or hasattr(items, "iloc"):
                raise TypeError(f"items must be a sequence, such as a list; got {describe(items)}")
            if not len(items):
                raise ValueError("items is empty; give at least one")
        elif shuffle:
            raise ValueError("shuffle=True is for items=; give those, or leave it out")
        self.play, self.items, self.shuffle = play, items, shuffle
        self.workers = check_count("workers", workers)
        self.max_staleness = check_count("max_staleness", max_staleness, least=0)
        self.timeout = None if timeout is None else check_positive("timeout", timeout)


class Players(Protocol):
    def begin(self, supervisor: Supervisor) -> None: ...

    async def play(self, worker: int, version: Version, seed: int | None, item: int | None) -> Any:
        """The batch, or None if there is none. An error fails the run."""

    async def stop(self) -> None:
        """Cancel the plays that are under way, so that they return, and begin no more."""


class LocalPlayers:
    """Each play is a task, so that a stop cancels it once and leaves it time to clean up."""

    _supervisor: Supervisor

    def __init__(self, rollouts: Rollouts, name: str = "the play of rollout worker {}") -> None:
        self._rollouts, self._name = rollouts, name
        self._plays: dict[asyncio.Task[Any], anyio.Event] = {}
        self._cancelled: WeakSet[asyncio.Task[Any]] = WeakSet()
        self._is_stopped = False

    def begin(self, supervisor: Supervisor) -> None:
        self._supervisor, self._thread = supervisor, supervisor.executor("plays")
        supervisor.defer(self.stop)

    async def play(self, worker: int, version: Version, seed: int | None, item: int | None) -> Any:
        random, given = await self._thread.run(self._prepare, seed, item)
        if self._is_stopped:
            return None
        policy = Policy(version, worker, derive_seed(seed, "policy"))
        task = self._supervisor.spawn(self._call(policy, given, random))
        is_over = self._plays[task] = anyio.Event()
        task.add_done_callback(lambda task: self._plays.pop(task).set())
        with anyio.move_on_after(self._rollouts.timeout) as limit:
            await is_over.wait()
        if limit.cancelled_caught:
            await self._cancel([task])
        expire(policy)
        if limit.cancelled_caught or not task.done() or task.cancelled() or task.result() is None:
            return None
        # The worker's next play may write to the same buffers.
        return await self._thread.run(copy_batch, task.result())

    async def stop(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            await self._cancel(list(self._plays))

    def _prepare(self, seed: int | None, item: int | None) -> tuple[RandomStream, list[Any]]:
        items = self._rollouts.items
        given = [] if items is None or item is None else [items[item]]  # That may read a file.
        return RandomStream(seed, self._supervisor.name, "a play"), given

    async def _cancel(self, tasks: list[asyncio.Task[Any]]) -> None:
        supervisor, endings = self._supervisor, [self._plays[t] for t in tasks if t in self._plays]
        for task in tasks:
            if task not in self._cancelled:
                self._cancelled.add(task)
                task.cancel()
        with anyio.move_on_after(supervisor.grace, shield=True):
            for is_over in endings:
                await is_over.wait()
        for task in filter(self._plays.__contains__, tasks):
            supervisor.warn_once(
                f"a play was cancelled, did not return within {supervisor.grace} s, and was "
                "abandoned; let CancelledError pass, and keep its clean-up short"
            )
            task.cancel()
            self._plays[task].set()

    async def _call(self, policy: Policy, given: list[Any], random: RandomStream) -> Any:
        def start() -> Awaitable[Any]:
            if not hasattr(playing := self._rollouts.play(policy, *given), "__await__"):
                raise TypeError("play must be async: write `async def play(policy)`")
            return playing

        try:
            return await random.on_the_loop(start)
        except BaseException as error:
            if not self._is_meant_to_end(error):
                where = f"{self._name.format(policy.worker)} (step {policy.step}'s weights)"
                self._supervisor.fail(blame(error, where))
            return None

    def _is_meant_to_end(self, error: BaseException) -> bool:
        """A loop that is ending has cancelled every task that a play may have been waiting for."""
        is_asked = self._supervisor.stopping or asyncio.current_task() in self._cancelled
        is_cancelled = is_asked and isinstance(error, asyncio.CancelledError)
        return is_cancelled or self._supervisor.has_lost_its_loop
