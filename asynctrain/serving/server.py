"""Snapshots and calls: each is of one whole step, in eval mode."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeVar

from torch import Tensor

from ..batch import leaves_of, map_tensors
from ..errors import Aborted, Over
from ..models.borrowing import borrowed
from ..models.independence import CannotCopy
from ..models.snapshot import Snapshot
from ..runtime.executor import run_once
from ..runtime.supervisor import Supervisor
from ..training.setup import Setup
from .forward import Forward, predict
from .looks import Live, Look
from .store import Entry, Store

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What the model or a function returned, and which weights it had.

    Attributes:
        output: The return value, computed in eval mode and without gradients.
        step: How many updates the model had made.
        revision: How many edits and restores there had been.
    """

    output: Any
    step: int
    revision: int = 0


Caller: TypeAlias = Callable[..., Prediction]
"""Calls `function(model, *args)` on some snapshot, and blocks until that has returned."""
Job: TypeAlias = Callable[[Caller], T]


class Batching(Protocol):
    """What a predictor needs. `lag` is how many updates old the weights may be."""

    async def batch(self, job: Job[T], lag: int, pinned: Snapshot | None) -> T:
        """Do a predictor's `job` off the loop. It may call only `predict`."""


class Serving(Batching, Protocol):
    """A `Server`, here or in a child process."""

    async def snapshot(self, lag: int) -> Snapshot: ...

    async def call(self, function: Callable[..., Any], args: Any, lag: int) -> Prediction: ...

    def reserve(self, snapshot: Snapshot) -> None:
        """Give later calls another, since a slow one would hold up the predictor that pins this."""


class Weights(Protocol):
    """Where a server gets its snapshots from."""

    @property
    def step(self) -> int: ...

    async def look(self, look: Look[T]) -> T:
        """Call `look` off the loop, or raise why there is no model to look at."""


def warn_of_no_copy(supervisor: Supervisor, error: CannotCopy) -> None:
    supervisor.warn_once(
        f"there can be no independent copy of the model, since {error}. So scores and predictions "
        "are computed on the model itself, while nothing trains it",
        topic="no copy",
    )


class Lane:
    """A thread with snapshots of its own, so that no other lane's work can hold it up."""

    def __init__(self, setup: Setup, supervisor: Supervisor, weights: Weights, name: str) -> None:
        self.forward = Forward(setup, supervisor, name)
        self.store = Store(self.forward, weights.look)
        self.thread = supervisor.executor(name)
        self.turn = asyncio.Lock()
        """Callers wait for this, where a cancelled one leaves no job behind."""

    async def run(self, job: Callable[[], T]) -> T:
        try:
            return await (run_once(job) if self.thread.closed else self.thread.run(job))
        except Aborted:
            raise Over from None

    def call(self, entry: Entry, function: Callable[..., Any], *args: Any) -> Prediction:
        snapshot = entry.snapshot
        output = self.forward(snapshot.model, function, *args)
        if entry.mirror is not None and type(output) is not Tensor and not _is_plain(output):
            entry.mirror = None  # It may lead to the model.
        return Prediction(output=output, step=snapshot.step, revision=snapshot.revision)

    def call_on_the_model(self, function: Callable[..., Any], args: Any, live: Live) -> Prediction:
        with borrowed(live.model):
            self.forward.enter_eval_mode(live.model, live.step)
            # The output may be a view of the weights, which are about to move on.
            output = map_tensors(self.forward(live.model, function, *args), Tensor.clone)
        return Prediction(output=output, step=live.step, revision=live.revision)


class Server:
    """Calls share one lane, predictors another, and rollouts a third."""

    def __init__(self, setup: Setup, supervisor: Supervisor, weights: Weights) -> None:
        self._supervisor, self._weights = supervisor, weights
        self.calls = Lane(setup, supervisor, weights, "predict")
        self.batches = Lane(setup, supervisor, weights, "predictor")
        self.rollouts = Lane(setup, supervisor, weights, "rollouts")
        self._stores = [lane.store for lane in (self.calls, self.batches, self.rollouts)]

    @property
    def last_whole(self) -> Entry | None:
        entries = filter(None, (store.latest for store in self._stores))
        return max(entries, key=lambda entry: entry.snapshot.step, default=None)

    def outdate(self) -> None:
        """A hook may have changed the weights. The snapshots still serve if the run fails."""
        for store in self._stores:
            store.outdate()

    def clear(self) -> None:
        for store in self._stores:
            store.clear()

    async def snapshot(self, lag: int) -> Snapshot:
        try:
            return (await self._newest(self.calls, self._weights.step - lag, False)).snapshot
        except CannotCopy as error:
            raise CannotCopy(
                f"a snapshot is a copy of the model, and {error}. Keep that out of the model, or "
                "use run.predict or run.save, which need no copy"
            ) from error

    async def call(self, function: Callable[..., Any], args: Any, lag: int) -> Prediction:
        return await self._do(
            self.calls, lambda call: call(function, *args), lag, function is predict
        )

    def reserve(self, snapshot: Snapshot) -> None:
        if (shared := self.calls.store.latest) is not None and shared.snapshot is snapshot:
            shared.is_current = False

    async def batch(self, job: Job[T], lag: int, pinned: Snapshot | None) -> T:
        lane = self.batches
        if pinned is None:
            return await self._do(lane, job, lag, is_private=True)
        return await lane.run(partial(job, partial(lane.call, Entry(pinned))))

    async def _do(self, lane: Lane, job: Job[T], lag: int, is_private: bool) -> T:
        oldest = self._weights.step - lag
        try:
            await self._newest(lane, oldest, is_private)  # Not in its turn, which others may use.
        except CannotCopy as error:
            warn_of_no_copy(self._supervisor, error)

            def on_the_model(live: Live) -> T:
                return job(lambda function, *args: lane.call_on_the_model(function, args, live))

            async with lane.turn:
                return await self._weights.look(on_the_model)
        async with lane.turn:
            entry = lane.store.in_use = await self._newest(lane, oldest, is_private)
            try:
                return await lane.run(partial(job, partial(lane.call, entry)))
            finally:
                lane.store.in_use = None

    async def _newest(self, lane: Lane, oldest: int, is_private: bool) -> Entry:
        supervisor = self._supervisor
        if supervisor.failure is None:
            try:
                return await lane.store.newest(oldest, is_private)
            except Exception:
                if supervisor.failure is None:
                    raise
        if (entry := self.last_whole) is None:
            raise supervisor.failure
        entry.mirror = None
        return entry


def _is_plain(output: object) -> bool:
    return all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves_of(output))
