"""What users see of rollouts."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from ..callables import accepts
from ..errors import StateError, check_count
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
