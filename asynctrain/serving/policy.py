"""One version of the weights, held for several calls."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import proxy

from ..callables import accepts, is_async
from ..errors import StateError
from ..models.copying import Snapshot
from .forward import Caller, Forward, Job, Prediction
from .joining import Joiner
from .predictor import Predictor

if TYPE_CHECKING:
    from .server import Entry, Lane

T = TypeVar("T")

_UNLIMITED = 2**62


def check_call(function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    if not callable(function) or is_async(function) or not accepts(function, None, *args):
        raise TypeError(
            "call takes a plain function of the model and any further arguments, as in "
            f"call(lambda model, ids: model.generate(ids), ids); got {function!r}"
        )


class Version:
    """One snapshot, here or in a child process. Those who hold it share its predictor."""

    def __init__(self, step: int, revision: int, joiner: Joiner) -> None:
        self.step, self.revision, self.token = step, revision, object()
        self.predictor = Predictor(proxy(self), bool, _UNLIMITED, 0.0, 0, _UNLIMITED, joiner)

    async def call(self, function: Callable[..., Any], args: Any) -> Prediction:
        return await self.batch(lambda call: call(function, *args), 0, None)

    async def batch(self, job: Job[T], lag: int, pinned: Snapshot | None) -> T:
        raise NotImplementedError


class LocalVersion(Version):
    def __init__(self, entry: "Entry", lane: "Lane", forward: Forward | None = None) -> None:
        super().__init__(entry.snapshot.step, entry.snapshot.revision, lane.joiner)
        self.entry, self._lane = entry, lane
        self._call: Caller = partial(entry.call, forward or lane.forward)

    async def batch(self, job: Job[T], lag: int, pinned: Snapshot | None) -> T:
        async with self._lane.turn:
            return await self._lane.run(partial(job, self._call))


class Policy:
    """One version of the weights, for as long as a `play`, a `score` or `run.policy()` lasts.

    Attributes:
        step: How many updates that version had made.
        version: A hashable value, which is equal for policies whose calls get the same model.
        worker: The number of the worker that is playing, from 0. It plays one rollout at a time.
        seed: In a seeded run, a number for seeding an environment or a sampler, which repeats with
            the run and differs for each play and score. Otherwise it is None.
    """

    def __init__(self, version: Version, worker: int = 0, seed: int | None = None) -> None:
        self.step, self.version, self.worker = version.step, version.token, worker
        self.seed = seed
        self._held: Version | None = version

    async def predict(self, inputs: Any) -> Prediction:
        """Call the model, in one forward pass with the others that have this version.

        Args:
            inputs: A tensor, an array or any nest of them, with one or more rows.

        Returns:
            These inputs' rows of the `output`, computed in eval mode and without gradients.
        """
        version = self._unless_expired()  # Its predictor does not keep it alive.
        return await version.predictor(inputs)

    async def call(self, function: Callable[..., Any], /, *args: Any) -> Prediction:
        """Run `function(model, *args)` off the loop, as `run.call` does, such as to `generate`.

        Returns:
            What the function returned, as `output`.
        """
        check_call(function, args)
        return await self._unless_expired().call(function, args)

    def _unless_expired(self) -> Version:
        if self._held is None:
            raise StateError("this policy's play or block has ended; use it only inside that")
        return self._held


def expire(policy: Policy) -> None:
    """So that a policy that users keep does not keep its snapshot."""
    policy._held = None
