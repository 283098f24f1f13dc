"""Snapshots, calls, and versions that are held for several calls. Each is of one whole step."""

import asyncio
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, cast
from weakref import proxy

from torch import Tensor, nn

from ..batch import map_tensors
from ..errors import Aborted, Over, StateError, accepts, is_async
from ..models.borrowing import borrowed, showing
from ..models.copying import CannotCopy, Snapshot, copy_model, needing_a_copy
from ..runtime.claims import refuse_if_claimed
from ..runtime.executor import Executor, run_once
from ..runtime.requests import Request, Requests
from ..runtime.supervisor import Supervisor
from ..training.recipe import Setup, training_function
from ..training.replica_set import ReplicaSet
from .forward import Caller, Forward, Job, Prediction, Scratch, predict
from .joining import Joiner
from .predictor import Batching, Predictor

T = TypeVar("T")

_UNLIMITED = 2**62
_IDLE = 1.0  # Seconds without an update, after which no caller is served an earlier step.


class Live(NamedTuple):
    """A model that nothing else is using for the moment, and which weights it has."""

    model: nn.Module
    step: int
    revision: int
    is_shown: bool = True
    """False if these are the weights that train, and the run may show others."""


Reader: TypeAlias = Callable[[Live], T]


class ModelRequests(Requests):
    """Requests to read replica 0's model, which its thread serves without parking."""

    def __init__(self, replicas: ReplicaSet, wake: Callable[[], None]) -> None:
        super().__init__(wake)
        self._replicas = replicas

    def __bool__(self) -> bool:
        """Whether any can be served now."""
        return bool(self.waiting and self._due()) and self._replicas.is_model_at_hand()

    @property
    def step(self) -> int:
        return self._replicas.step

    def oldest(self, lag: int) -> int:
        first = self._replicas.first
        is_idle = first.updating <= first.step and time.monotonic() > first.stepped_at + _IDLE
        return self.step if is_idle else self.step - lag

    async def read_at(self, step: int, reader: Reader[T]) -> T:
        """Call `reader` with the weights that train, at that step or a later one.

        Raises Over once training is over.
        """
        return cast(T, await self.ask(reader, lambda: self.step >= step))

    async def read(self, reader: Reader[T]) -> T:
        """Call `reader` with the weights that are shown. It also works once training is over."""
        replicas, supervisor = self._replicas, self._replicas.first.supervisor

        def read_the_shown(live: Live) -> T:
            with showing(live.model, replicas.first.shown()):
                return reader(live._replace(is_shown=True))

        try:
            return await self.read_at(0, read_the_shown)
        except Over:
            if supervisor.aborted:  # The replicas may still be at work.
                await supervisor.changed.until(lambda: supervisor.ended or supervisor.failure)
        supervisor.raise_the_failure()
        replicas.first.check_whole()
        if supervisor.ended:
            refuse_if_claimed(replicas.model)
        return await run_once(read_the_shown, self._live())

    def serve(self) -> None:
        """Those that are waiting now, on replica 0's thread. Each error goes to its caller."""
        replicas = self._replicas
        with replicas.track.doing(None):
            for reader, _, answer in self._take(self._due()):
                try:
                    result = reader(self._live())
                    replicas.first.device.synchronize()
                except BaseException as error:
                    answer.fail(error if isinstance(error, Exception) else Over())
                else:
                    answer.nominate(result)

    def _live(self) -> Live:
        replicas = self._replicas
        is_shown = not replicas.first.may_show_others
        return Live(replicas.model, replicas.step, replicas.revision, is_shown)

    def _due(self) -> list[Request]:
        return [request for request in self.waiting.copy() if request.is_ready()]


@dataclass(eq=False)
class Entry:
    snapshot: Snapshot
    is_current: bool = True
    """False once a hook may have given its step other weights."""
    is_shown: bool = True
    scratch: Scratch | None = None

    def call(self, forward: Forward, function: Callable[..., Any], *args: Any) -> Prediction:
        """A function of the user's gets a copy, which is made again if it has been changed."""
        snapshot, scratch = self.snapshot, self.scratch
        if function is predict:
            output = forward(snapshot.model, function, *args)

        else:
            if scratch is None or not scratch.is_unchanged():
                scratch = self.scratch = Scratch(snapshot.model)
            output = forward(scratch.model, function, *args)
            if scratch.is_part_of(output):
                self.scratch = None
        return Prediction(output=output, step=snapshot.step, revision=snapshot.revision)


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


class Serving(Batching, Protocol):
    """A `Server`, here or in a child process."""

    async def snapshot(self, lag: int) -> Snapshot: ...

    async def call(self, function: Callable[..., Any], args: Any, lag: int) -> Prediction: ...

    async def version(self, lag: int) -> Version: ...

    def reserve(self, snapshot: Snapshot) -> None:
        """Give later calls another, since a slow one would hold up the predictor that pins this."""


class Weights(Protocol):
    """Where a server gets its snapshots from."""

    def oldest(self, lag: int) -> int:
        """The earliest step that a caller who allows that `lag` may be served."""

    async def read(self, reader: Reader[T]) -> T:
        """Call `reader` off the loop, or raise why there is no model to read."""


def warn_of_no_copy(supervisor: Supervisor, error: CannotCopy) -> None:
    supervisor.warn_once(
        f"there can be no independent copy of the model, since {error}. So scores and predictions "
        "are computed on the model itself, while nothing trains it",
        topic="no copy",
    )


class Lane:
    """A thread with snapshots of its own, so that no other lane's work can hold it up."""

    def __init__(self, forward: Forward, thread: Executor) -> None:
        self.forward, self.thread = forward, thread
        self.joiner = Joiner(None, None)
        """For its versions."""
        self.turn = asyncio.Lock()
        """Callers wait for this, where a cancelled one leaves no job behind."""
        self.latest: Entry | None = None
        self._copying = asyncio.Lock()

    async def newest(self, weights: Weights, oldest: int) -> Entry:
        """A snapshot of step `oldest` or later."""
        if (entry := self._fresh(oldest)) is None:
            async with self._copying:  # Those who have queued will find the first one's copy.
                entry = self._fresh(oldest) or await weights.read(self.take)
        return entry

    def take(self, live: Live) -> Entry:
        """Make a new snapshot the latest. This is a reader of the live model."""
        model = copy_model(
            live.model, "snapshot", training_function(self.forward.setup.recipe)
        ).model
        self.forward.enter_eval_mode(model, live.step)
        snapshot = Snapshot(model=model, step=live.step, revision=live.revision)
        entry = self.latest = Entry(snapshot, is_shown=live.is_shown)
        return entry

    def _fresh(self, oldest: int) -> Entry | None:
        entry = self.latest
        return entry if entry and entry.is_current and entry.snapshot.step >= oldest else None

    async def run(self, job: Callable[[], T]) -> T:
        try:
            return await (run_once(job) if self.thread.closed else self.thread.run(job))
        except Aborted:
            raise Over from None

    def call_on_the_model(self, function: Callable[..., Any], args: Any, live: Live) -> Prediction:
        with borrowed(live.model):
            self.forward.enter_eval_mode(live.model, live.step)
            # The output may be a view of the weights, which are about to move on.
            output = map_tensors(self.forward(live.model, function, *args), Tensor.clone)
        return Prediction(output=output, step=live.step, revision=live.revision)


class LocalVersion(Version):
    def __init__(self, entry: Entry, lane: Lane, forward: Forward | None = None) -> None:
        super().__init__(entry.snapshot.step, entry.snapshot.revision, lane.joiner)
        self.entry, self._lane = entry, lane
        self._call: Caller = partial(entry.call, forward or lane.forward)

    async def batch(self, job: Job[T], lag: int, pinned: Snapshot | None) -> T:
        async with self._lane.turn:
            return await self._lane.run(partial(job, self._call))


class Server:
    """Calls share one lane, predictors another, and rollouts a third."""

    def __init__(self, setup: Setup, supervisor: Supervisor, weights: Weights) -> None:
        self._supervisor, self._weights = supervisor, weights
        names = ("predict", "predictor", "rollouts")
        lanes = [Lane(Forward(setup, supervisor, n), supervisor.executor(n)) for n in names]
        self.calls, self.batches, self.rollouts = self._lanes = lanes
        self._version: Callable[[], LocalVersion | None] = lambda: None

    @property
    def last_whole(self) -> Entry | None:
        entries = [each for lane in self._lanes if (each := lane.latest) and each.is_shown]
        return max(entries, key=lambda entry: entry.snapshot.step, default=None)

    def outdate(self) -> None:
        """A hook may have changed the weights. The snapshots still serve if the run fails."""
        for lane in self._lanes:
            if (entry := lane.latest) is not None:
                entry.is_current = False

    def clear(self) -> None:
        for lane in self._lanes:
            lane.latest = None

    async def snapshot(self, lag: int) -> Snapshot:
        return (await self._shared_entry(lag)).snapshot

    async def version(self, lag: int) -> Version:
        entry, version = await self._shared_entry(lag), self._version()
        if version is None or version.entry is not entry:
            self._version = weakref.ref(version := LocalVersion(entry, self.calls))
        return version

    async def _shared_entry(self, lag: int) -> Entry:
        fix = "Keep that out of the model, or use run.predict or run.save, which need no copy"
        with needing_a_copy("a snapshot is a copy of the model", fix):
            return await self._newest(self.calls, self._weights.oldest(lag))

    async def call(self, function: Callable[..., Any], args: Any, lag: int) -> Prediction:
        return await self._do(self.calls, lambda call: call(function, *args), lag)

    async def call_for_a_predictor(self, function: Any, args: Any, lag: int) -> Prediction:
        """One pass of a predictor that is in the host of this process."""
        return await self._do(self.batches, lambda call: call(function, *args), lag)

    def reserve(self, snapshot: Snapshot) -> None:
        if (shared := self.calls.latest) is not None and shared.snapshot is snapshot:
            shared.is_current = False

    async def batch(self, job: Job[T], lag: int, pinned: Snapshot | None) -> T:
        lane = self.batches
        if pinned is None:
            return await self._do(lane, job, lag)
        return await lane.run(partial(job, partial(Entry(pinned).call, lane.forward)))

    async def _do(self, lane: Lane, job: Job[T], lag: int) -> T:
        oldest = self._weights.oldest(lag)
        try:
            await self._newest(lane, oldest)  # Not in its turn, which others may use.
        except CannotCopy as error:
            warn_of_no_copy(self._supervisor, error)

            def on_the_model(live: Live) -> T:
                return job(lambda function, *args: lane.call_on_the_model(function, args, live))

            async with lane.turn:
                return await self._weights.read(on_the_model)
        async with lane.turn:
            entry = await self._newest(lane, oldest)
            return await lane.run(partial(job, partial(entry.call, lane.forward)))

    async def _newest(self, lane: Lane, oldest: int) -> Entry:
        supervisor = self._supervisor
        if supervisor.failure is None:
            try:
                return await lane.newest(self._weights, oldest)
            except Exception:
                if supervisor.failure is None:
                    raise
        if (entry := self.last_whole) is None:
            supervisor.raise_the_failure()
        assert entry is not None

        return entry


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
