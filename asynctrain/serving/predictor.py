"""Serving many callers with few forward passes."""

import asyncio
import contextvars
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

from ..callables import is_plain
from ..errors import Overloaded, StateError, blame, check_count, check_seconds
from ..models.copying import Snapshot
from .joining import Form, Joiner
from .server import Batching, Prediction


class _Call(NamedTuple):
    inputs: Any
    form: Form
    arrived: float


_Answer = asyncio.Future[Prediction]


class Predictor:
    """Made by `run.predictor()`. Await it with a model's inputs, as you would `run.predict`.

    Calls that are waiting together share one forward pass. It needs no closing.
    """

    def __init__(
        self,
        serving: Batching,
        check: Callable[[], object],
        max_batch: int,
        max_wait: float,
        max_lag: int,
        max_queue: int,
        collate: Callable[..., Any] | None,
        split: Callable[..., Any] | None,
        reserve: Callable[[Snapshot], object] = id,
    ) -> None:
        self._reserve = reserve
        self._max_batch = check_count("max_batch", max_batch)
        self._max_wait = check_seconds("max_wait", max_wait)
        self._max_lag = check_count("max_lag", max_lag, least=0)
        self._max_queue = check_count("max_queue", max_queue)
        if collate is not None and not is_plain(collate, 1):
            raise TypeError(f"collate must be a plain function (inputs) -> batch; got {collate!r}")
        if split is not None and not (is_plain(split, 2) or is_plain(split, 1)):
            raise TypeError(
                f"split must be a plain function (output, inputs) -> list; got {split!r}"
            )
        self._serving, self._check, self._joiner = serving, check, Joiner(collate, split)
        self._waiting: dict[_Answer, _Call] = {}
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
        if self._is_quiet:  # Going through the queue would add a third to its wait.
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
        loop = asyncio.get_running_loop()
        while True:
            group, is_full = self._oldest_group()
            deadline = next(iter(group.values())).arrived + self._max_wait if group else 0
            if is_full or not self._max_wait or loop.time() >= deadline:
                return {answer: self._waiting.pop(answer) for answer in group}
            self._arrival = loop.create_future()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._arrival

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
