"""The samples of an `Inbox`, from when they are put in until they are in a checkpoint."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar, cast

from ...errors import StateError
from ...storage import Location

T = TypeVar("T")

_NO_CHECKPOINTER = (
    "ticket.saved() needs a run that saves. Add Checkpointer(folder) to plugins=, or wait for "
    "ticket.trained() instead"
)


class _Fact(Generic[T]):
    """A value or an error that is known later. It is for the loop alone, and so costs little."""

    def __init__(self, value: T | BaseException | None = None) -> None:
        self.value = value
        self.waiters: list[asyncio.Future[None]] = []

    def add_a_waiter(self) -> asyncio.Future[None]:
        self.waiters.append(waiter := asyncio.get_running_loop().create_future())
        return waiter

    def settle(self, value: T | BaseException) -> None:
        self.value = value
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(None)
        self.waiters.clear()

    def result(self) -> T:
        if isinstance(self.value, BaseException):
            raise self.value
        return cast(T, self.value)


class Ticket:
    """What `Inbox.put` returns. It costs nothing to drop one without awaiting it."""

    # Thousands may be waiting, and each object that they hold brings a full collection nearer.
    # So once they have been trained, the samples of an update share both of their facts.
    __slots__ = ("__weakref__", "_ledger", "_saved", "_trained")

    def __init__(self, ledger: "Ledger") -> None:
        self._ledger = ledger
        self._trained: _Fact[int] = _Fact()
        self._saved: _Fact[Location] = _Fact()

    async def trained(self) -> int:
        """Wait until the sample has been trained on, and return that update's step.

        Raises:
            NonFiniteError: If the sample made the loss or its gradients not finite.
            StateError: If a hook skipped its update, or the run ended first.
            Exception: What `collate` or the loss raised for this sample, or the run's failure.
        """
        if self._trained.value is None:
            await self._trained.add_a_waiter()
        return self._trained.result()

    async def saved(self) -> Location:
        """Wait until a resumable checkpoint with its update is on disk, and return its path.

        This is the moment to acknowledge a message. The run saves for it, busy or idle.

        Raises:
            StateError: If the run has no `Checkpointer`, or ended or was restored before it saved.
            Exception: Whatever `trained` raises.
        """
        if self._saved.value is None:
            await self._ledger.when_saved(self._saved)
        return self._saved.result()

    def _fail(self, error: BaseException) -> None:
        self._trained.settle(error)
        self._saved.settle(error)


class Sample(NamedTuple):
    number: int
    value: Any


class Ledger:
    """For the loop of the inbox's owner. A run calls its `take`, and tells it the `on_` news."""

    def __init__(self, batch_size: int, max_wait: float, capacity: int) -> None:
        self.batch_size, self._max_wait, self.capacity = batch_size, max_wait, capacity
        self.open: dict[int, Ticket] = {}
        """Those that have been neither trained nor failed."""
        self.refusal: str | None = None
        """Why it takes no more samples."""
        self.can_save: bool | None = None
        self.is_closed = self._has_a_run = self._is_paused = self._is_a_save_wanted = False
        self._waiting: deque[tuple[float, Sample]] = deque()
        self._taken: dict[int, Sample] = {}
        self._least = 1
        """How many samples the model needs in a batch."""
        self._numbers = itertools.count()
        self._unsaved: _Fact[Location] = _Fact()
        """The next checkpoint, for the samples that have been trained since the last one."""
        self._being_saved: dict[Location, _Fact[Location]] = {}
        self._sleepers: dict[asyncio.Future[None], Callable[[], object]] = {}

    def add(self, value: Any) -> Ticket:
        number = next(self._numbers)
        ticket = self.open[number] = Ticket(self)
        self._waiting.append((time.monotonic(), Sample(number, value)))
        self.wake()
        return ticket

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            sleeper = asyncio.get_running_loop().create_future()
            self._sleepers[sleeper] = condition
            try:
                await sleeper
            finally:
                del self._sleepers[sleeper]

    def wake(self) -> None:
        for sleeper, condition in self._sleepers.items():
            if not sleeper.done() and condition():
                sleeper.set_result(None)

    def when_saved(self, saved: _Fact[Location]) -> asyncio.Future[None]:
        if self.can_save is False:
            raise StateError(_NO_CHECKPOINTER)
        waiter = saved.add_a_waiter()
        if saved is self._unsaved and not self._is_a_save_wanted:
            self._is_a_save_wanted = True
            self.wake()
        return waiter

    # What a run calls.

    def begin(self) -> None:
        if self._has_a_run:
            raise StateError("this Inbox feeds a live run; give each run an Inbox of its own")
        self._has_a_run, self._is_paused, self.can_save, self._least = True, False, None, 1
        self.refusal = self.refusal if self.is_closed else None

    async def take(self, batches: int) -> list[list[Sample]]:
        """Up to so many batches, of which the last may be short, or none once it has closed."""
        waiting, size = self._waiting, self.batch_size
        enough = min(batches * size, self.capacity)
        await self.until(
            lambda: len(waiting) >= self._least or (self.is_closed and not self._taken)
        )
        if len(waiting) < self._least:
            return []
        if len(waiting) < enough:
            with suppress(TimeoutError):
                async with asyncio.timeout(waiting[0][0] + self._max_wait - time.monotonic()):
                    await self.until(lambda: len(waiting) >= enough or self.is_closed)
        taken = [waiting.popleft()[1] for _ in range(min(len(waiting), enough))]
        self._taken.update((sample.number, sample) for sample in taken)
        return [taken[start : start + size] for start in range(0, len(taken), size)]

    async def until_a_save_is_wanted(self, if_idle: float, if_busy: float) -> None:
        """That is when someone waits for `saved`, and so many seconds have passed."""

        def is_idle() -> bool:
            return self._is_paused or (not self._taken and len(self._waiting) < self._least)

        due = time.monotonic() + if_busy
        await asyncio.sleep(if_idle)
        while True:
            await self.until(lambda: self._is_a_save_wanted)
            with suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await self.until(is_idle)
            self._is_a_save_wanted = False
            if self._unsaved.waiters:  # A save that was due anyway may have come meanwhile.
                return

    def on_ready(self, can_save: bool) -> None:
        self.can_save = can_save
        for ticket in () if can_save else self.open.values():
            if ticket._saved.waiters:
                ticket._saved.settle(StateError(_NO_CHECKPOINTER))

    def on_pause(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        self.wake()

    def on_verdict(self, step: int, good: list[int], bad: list[tuple[int, Any]]) -> None:
        """A bad one without an error only cannot make a batch by itself, as under batch norm."""
        trained = _Fact(step)
        for number in good:
            del self._taken[number]
            ticket = self.open.pop(number)
            ticket._trained.settle(step)
            ticket._trained = trained
            if ticket._saved.value is None:
                self._is_a_save_wanted |= bool(ticket._saved.waiters)
                self._unsaved.waiters += ticket._saved.waiters
                ticket._saved = self._unsaved
        for number, error in bad:
            sample = self._taken.pop(number)
            if error is None and self.capacity > 1:
                self._waiting.appendleft((time.monotonic(), sample))
                self._least = 2
            else:
                self.open.pop(number)._fail(
                    error or StateError("the model needs capacity=2 or more")
                )
        self.wake()

    def on_checkpoint_taken(self, path: Location) -> None:
        self._being_saved[path], self._unsaved = self._unsaved, _Fact()

    def on_checkpoint_saved(self, path: Location) -> None:
        self._being_saved.pop(path).settle(path)

    def on_restore(self) -> None:
        error = StateError(
            "run.restore has undone this sample's update before it was saved. Put the sample in "
            "again if it is still to be learned"
        )
        self._unsaved.settle(error)
        self._unsaved = _Fact()

    def end(self, failure: BaseException | None, why: str) -> None:
        """Settle every ticket. Another run may take the inbox up."""
        self._has_a_run = False
        self.refusal = self.refusal if self.is_closed else f"its run has ended ({why})"
        for ticket in self.open.values():
            ticket._fail(
                failure or StateError(f"the run ended before it trained this sample ({why})")
            )
        for checkpoint in (*self._being_saved.values(), self._unsaved):
            checkpoint.settle(
                failure or StateError(f"the run ended before it saved this sample ({why})")
            )
        self.open.clear()
        self._waiting.clear()
        self._taken.clear()
        self._unsaved, self._being_saved = _Fact(), {}
        self.wake()
