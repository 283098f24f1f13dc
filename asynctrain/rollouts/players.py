"""`Rollouts` as users see them, and running their `play` on the loop of whoever gave it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol
from weakref import WeakKeyDictionary, proxy

import anyio

from ..batch import copy_batch
from ..callables import accepts
from ..errors import StateError, blame, check_count
from ..runtime.randomness import RandomStream
from ..runtime.supervisor import Supervisor
from ..serving.joining import Joiner
from ..serving.predictor import Predictor
from ..serving.served import check_call
from ..serving.server import Batching, Prediction


class Version(Batching, Protocol):
    """One snapshot, here or in a child process."""

    step: int
    revision: int

    async def call(self, function: Callable[..., Any], args: Any) -> Prediction: ...


class Policy:
    """What a `play` is given: one version of the weights, for as long as that `play` lasts.

    Attributes:
        step: How many updates that version had made.
        worker: The number of the worker that is playing, from 0. It plays one rollout at a time.
    """

    def __init__(self, version: Version, predictor: Predictor, worker: int) -> None:
        self.step, self.worker = version.step, worker
        self._held: tuple[Version, Predictor] | None = version, predictor

    async def predict(self, inputs: Any) -> Prediction:
        """Call the model, in one forward pass with the other workers that have this version.

        Args:
            inputs: A tensor, an array or any nest of them, with one or more rows.

        Returns:
            These inputs' rows of the `output`, computed in eval mode and without gradients.
        """
        return await self._version()[1](inputs)

    async def call(self, function: Callable[..., Any], /, *args: Any) -> Prediction:
        """Run `function(model, *args)` off the loop, as `run.call` does, such as to `generate`.

        Returns:
            What the function returned, as `output`.
        """
        check_call(function, args)
        return await self._version()[0].call(function, args)

    def _version(self) -> tuple[Version, Predictor]:
        if self._held is None:
            raise StateError("this policy's play has ended; use the one that each play is given")
        return self._held


def expire(policy: Policy) -> None:
    """So that a policy that users keep does not keep its snapshot."""
    policy._held = None


Play = Callable[[Policy], Awaitable[Any]]


class Rollouts:
    """An endless training source, whose batches are played with the model while it trains.

    Args:
        play: An async function of a `Policy`, which returns one batch, or None to give nothing.
            It runs on your event loop. An error in it fails the run, and a stop cancels it.
        workers: How many plays may be under way at once.
        max_staleness: By how many updates a batch's version may be older than the weights that
            train on it. With 0, every update is on-policy, and playing and training take turns.

    Raises:
        TypeError: If an argument is of the wrong kind.
        ValueError: If an argument is out of range.
    """

    def __init__(self, play: Play, *, workers: int = 1, max_staleness: int = 0) -> None:
        if not (callable(play) and accepts(play, None)):
            raise TypeError(f"Rollouts takes a function `async def play(policy)`; got {play!r}")
        self.play = play
        self.workers = check_count("workers", workers)
        self.max_staleness = check_count("max_staleness", max_staleness, least=0)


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
        self._joiner, self._is_stopped = Joiner(None, None), False

    def begin(self, supervisor: Supervisor) -> None:
        self._supervisor, self._thread = supervisor, supervisor.executor("plays")
        supervisor.defer(self.stop)

    async def play(self, worker: int, version: Version, seed: int | None) -> Any:
        random = await self._thread.run(RandomStream, seed, self._supervisor.name, "a play")
        if self._is_stopped:
            return None
        policy = Policy(version, self._predictor_of(version), worker)
        task = asyncio.create_task(self._call(policy, random))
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

    async def _call(self, policy: Policy, random: RandomStream) -> Any:
        def start() -> Awaitable[Any]:
            if not hasattr(playing := self._play(policy), "__await__"):
                raise TypeError("play must be async: write `async def play(policy)`")
            return playing

        try:
            return await random.on_the_loop(start)
        except BaseException as error:
            if not (self._is_stopped and isinstance(error, asyncio.CancelledError)):
                where = f"the play of rollout worker {policy.worker} (step {policy.step}'s weights)"
                self._supervisor.fail(blame(error, where))
            return None

    def _predictor_of(self, version: Version) -> Predictor:
        if version not in self._predictors:
            limits = (_UNLIMITED, 0.0, 0, _UNLIMITED)  # The number of workers limits it.
            self._predictors[version] = Predictor(proxy(version), bool, *limits, self._joiner)
        return self._predictors[version]
