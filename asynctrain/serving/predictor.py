"""Serving many callers with few forward passes."""

import asyncio
import contextvars
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from ..errors import Overloaded, StateError, blame, check_count, check_positive
from ..models.copying import Snapshot
from .forward import Job, Prediction
from .joining import Form, Joiner

T = TypeVar("T")


class Batching(Protocol):
    """What a predictor needs. `lag` is how many updates old the weights may be."""

    async def batch(self, job: Job[T], lag: int, pinned: Snapshot | None) -> T:
        """Do a predictor's `job` off the loop."""


class _Call(NamedTuple):
    inputs: Any
    form: Form
    arrived: float


_Answer = asyncio.Future[Prediction]


_HOLD, _SILENCE, _PERIOD, _MANY_PASSES = 0.04, 0.008, 0.25, 20  # Seconds, but for the last.


class _Pace:
    """Decides whether calls wait for each other, which leaves more of the time to training.

    That is tried when there are many passes and the run is training. It goes on for as long as
    calls keep arriving. If they fall silent, their callers are all waiting, and nothing is gained.
    """

    def __init__(self) -> None:
        self.holds = False
        self._began, self._passes, self._step = 0.0, 0, 0

    def note_a_pass(self, step: int) -> None:
        self._passes += 1
        if (now := time.monotonic()) > self._began + _PERIOD:
            is_busy = self._passes * _PERIOD > _MANY_PASSES * (now - self._began)
            self.holds = (self.holds or is_busy) and step != self._step
            self._began, self._passes, self._step = now, 0, step


class Predictor:
    """Made by `run.predictor()`. Await it with a model's inputs, as you would `run.predict`.

    Calls that are waiting together share one forward pass. It needs no closing.
    """

    def __init__(
        self,
        serving: Batching,
        check: Callable[[], object],
        max_batch: int,
        max_wait: float | None,
        max_lag: int,
        max_queue: int,
        joiner: Joiner,
        reserve: Callable[[Snapshot], object] = id,
    ) -> None:
        self._reserve = reserve
        self._max_batch = check_count("max_batch", max_batch)
        self._max_wait = (
            0.0 if max_wait is None else check_positive("max_wait", max_wait, or_zero=True)
        )
        self._pace = _Pace() if max_wait is None else None
        self._max_lag = check_count("max_lag", max_lag, least=0)
        self._max_queue = check_count("max_queue", max_queue)
        self._serving, self._check, self._joiner = serving, check, joiner
        self._waiting: OrderedDict[_Answer, _Call] = OrderedDict()
        self._room = 0
        """How many more rows may arrive before the group that is waiting could be full."""
        self._pinned: Snapshot | None = None
        self._task: asyncio.Task[None] | None = None
        self._arrival: asyncio.Future[None] | None = None
        self._is_quiet = False
        """Whether the last call had its pass to itself, and no other has come since."""

    @property
    def pinned(self) -> Snapshot | None:
        """The snapshot that it has been told to serve, if any."""
        return self._pinned

    def pin(self, snapshot: Snapshot) -> None:
        """Serve this version from the next forward pass on, whatever becomes of the run.

        Args:
            snapshot: From `run.snapshot()`, from `ctx.snapshot` in a hook on ValidationEnded, or
                one that you have made of a model in eval mode.
        """
        if not isinstance(snapshot, Snapshot):
            raise TypeError(
                f"pin takes a Snapshot, as from `await run.snapshot()`; got {type(snapshot)}"
            )
        self._reserve(snapshot)
        self._pinned = snapshot

    def unpin(self) -> None:
        """Go back to serving the run's recent weights."""
        self._pinned = None

    async def __call__(self, inputs: Any) -> Prediction:
        """Call the model. Cancelling this affects this caller alone.

        Args:
            inputs: A tensor, or any nest of tensors, with one or more rows. A tuple goes by
                position, and a mapping by keyword.

        Returns:
            This caller's rows of the output, and the step whose weights they had.

        Raises:
            Overloaded: If `max_queue` calls are waiting already.
            Exception: Whatever the model raises for these inputs alone.
        """
        if self._pinned is None:
            self._check()
        if len(self._waiting) >= self._max_queue:
            raise Overloaded(
                f"{self._max_queue} calls are waiting for this predictor. Try again later, or "
                "raise max_queue="
            )
        form = self._joiner.form_of(inputs)
        is_quiet = self._is_quiet and not (self._pace and self._pace.holds)
        if is_quiet:  # Going through the queue would add a third to its wait.
            self._is_quiet = False
            (outcome,) = await self._pass([inputs], [form])
            self._is_quiet = self._task is None
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        loop = asyncio.get_running_loop()
        answer: _Answer = loop.create_future()
        self._waiting[answer] = _Call(inputs, form, loop.time())
        if self._task is None:
            self._task = loop.create_task(self._serve(), context=contextvars.Context())
        self._is_quiet, self._room = False, self._room - form.rows
        if self._room <= 0 or len(self._waiting) >= self._max_queue:
            self._wake()
        try:
            return await answer
        finally:
            if self._waiting.pop(answer, None) is not None:
                self._wake()

    def _wake(self) -> None:
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    async def _serve(self) -> None:
        """It lives for as long as there are callers."""
        group: dict[_Answer, _Call] = {}
        try:
            served = 0
            while group := await self._gather():
                inputs, forms, _ = map(list, zip(*group.values(), strict=True))
                for answer, outcome in zip(group, await self._pass(inputs, forms), strict=True):
                    _settle(answer, outcome)
                served += len(group)
            self._is_quiet = served == 1 and not self._max_wait
        except asyncio.CancelledError:
            for answer in (*group, *self._waiting):
                _settle(answer, StateError("the predictor's task was cancelled from outside"))
            raise
        finally:
            self._task = None

    async def _gather(self) -> dict[_Answer, _Call]:
        """The oldest call and those that can join it, once they fill a batch or it has waited."""
        loop, pace = asyncio.get_running_loop(), self._pace
        while True:
            group, is_full = self._oldest_group()
            if is_full or not group or not (self._max_wait or (pace and pace.holds)):
                break
            deadline = next(iter(group.values())).arrived + (self._max_wait or _HOLD)
            if loop.time() >= deadline:
                break
            if pace is not None:
                silent_at = next(reversed(self._waiting.values())).arrived + _SILENCE
                if loop.time() >= silent_at:
                    pace.holds = False
                    break
                deadline = min(deadline, silent_at)
            self._room = self._max_batch - sum(call.form.rows for call in group.values())
            self._arrival = loop.create_future()
            timer = loop.call_at(deadline, self._wake)
            try:
                await self._arrival
            finally:
                timer.cancel()
        return {answer: self._waiting.pop(answer) for answer in group}

    def _oldest_group(self) -> tuple[dict[_Answer, _Call], bool]:
        group: dict[_Answer, _Call] = {}
        key, rows = None, 0
        for answer, call in self._waiting.items():
            if answer.done() or (group and call.form.key != key):
                continue
            if group and rows + call.form.rows > self._max_batch:
                return group, True
            group[answer], key, rows = call, call.form.key, rows + call.form.rows
            if key is None or rows >= self._max_batch:
                return group, True
        return group, len(self._waiting) >= self._max_queue

    async def _pass(self, inputs: list[Any], forms: list[Form]) -> list[Prediction | Exception]:
        job = partial(self._joiner.serve, inputs, forms)
        try:
            outcomes = await self._serving.batch(job, self._max_lag, self._pinned)
        except Exception as error:
            outcomes = [error] * len(inputs)
        if self._pace is not None and isinstance(outcomes[0], Prediction):
            self._pace.note_a_pass(outcomes[0].step)
        return [each if isinstance(each, Prediction) else _blamed(each) for each in outcomes]


def _blamed(error: Exception) -> Exception:
    return cast(Exception, blame(error, "a predictor's forward pass"))


def _settle(answer: _Answer, outcome: Prediction | Exception) -> None:
    if answer.done():
        return
    if isinstance(outcome, Exception):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)
