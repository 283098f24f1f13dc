"""An `Inbox`: its samples, from when they are put in until they are in a checkpoint."""

import asyncio
import itertools
import math
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar, cast

from ..batch import copy_batch
from ..collating import ALONE, collate_samples
from ..errors import Failure, Overloaded, StateError, check_count, check_positive, is_plain
from ..runtime.supervisor import Supervisor
from ..signals import call_soon
from ..storage import Location
from .source import END, Pass, Reading, Source

T = TypeVar("T")


_NO_CHECKPOINTER = (
    "ticket.saved() needs a run that saves. Add Checkpointer(folder) to plugins=, or wait for "
    "ticket.trained() instead"
)


class _Fact(Generic[T]):
    """A value or an error that is known later. It is for the loop alone, and so costs little."""

    def __init__(self, value: T | None = None) -> None:
        self.value: T | Failure | None = value
        self.waiters: list[asyncio.Future[None]] = []

    def add_a_waiter(self) -> asyncio.Future[None]:
        self.waiters.append(waiter := asyncio.get_running_loop().create_future())
        return waiter

    def settle(self, value: T | BaseException) -> None:
        self.value = Failure(value) if isinstance(value, BaseException) else value
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(None)
        self.waiters.clear()

    def result(self) -> T:
        if isinstance(self.value, Failure):
            raise self.value.again()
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
            NonFiniteError: If the sample made the loss, its gradients or a buffer not finite, or
                far larger than any before it.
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
        self._putters: OrderedDict[asyncio.Future[None], None] = OrderedDict()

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

    async def until_there_is_room(self) -> None:
        """In the order of the calls. It also returns once no more samples are taken."""
        has_waited = False
        while self.refusal is None and len(self.open) >= self.capacity:
            self._putters[turn := asyncio.get_running_loop().create_future()] = None
            self._putters.move_to_end(turn, last=not has_waited)
            try:
                await turn
            except asyncio.CancelledError:
                self._putters.pop(turn, None)
                self.let_in(int(not turn.cancelled()))
                raise
            has_waited = True

    def let_in(self, count: float = math.inf) -> None:
        while count > 0 and self._putters:
            if not (turn := self._putters.popitem(last=False)[0]).done():
                turn.set_result(None)
                count -= 1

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
        """A `bad` one has an error, or else the reason why it is to be tried again."""
        trained, before = _Fact(step), len(self.open)
        for number in good:
            del self._taken[number]
            ticket = self.open.pop(number)
            ticket._trained.settle(step)
            ticket._trained = trained
            if ticket._saved.value is None:
                self._is_a_save_wanted |= bool(ticket._saved.waiters)
                self._unsaved.waiters += ticket._saved.waiters
                ticket._saved = self._unsaved
        for number, why in reversed(bad):
            sample = self._taken.pop(number)
            if isinstance(why, BaseException):
                self.open.pop(number)._fail(why)
            else:
                self._waiting.appendleft((time.monotonic(), sample))
        if alone := sum(why == ALONE for _, why in bad):  # These need another sample to come.
            self._least = min(2 if good else alone + 1, self.batch_size, self.capacity)
        elif good:
            self._least = min(self._least, 2)
        self.let_in(before - len(self.open))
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
        self.let_in()
        self.wake()


class Inbox:
    """A training source that you put single samples into, from the event loop.

    A bad sample fails its own ticket, and the rest of its batch is trained.

    Args:
        batch_size: How many samples make a batch.
        max_wait: How many seconds a sample waits for its batch to fill. A short one then trains.
        capacity: How many samples may be in it, counting those that are being trained.
        collate: A function from a list of samples to a batch. It runs on the replica's thread. The
            default is like torch's, and also makes numbers and lists of them into tensors.

    Raises:
        TypeError: If an argument is of the wrong kind.
        ValueError: If an argument is out of range.
    """

    def __init__(
        self,
        *,
        batch_size: int = 32,
        max_wait: float = 0.05,
        capacity: int = 4096,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if collate is not None and not is_plain(collate, 1):
            raise TypeError(f"collate must be a plain function (samples) -> batch; got {collate!r}")
        self._collate = collate_samples if collate is None else collate
        self._ledger = Ledger(
            check_count("batch_size", batch_size),
            check_positive("max_wait", max_wait, or_zero=True),
            check_count("capacity", capacity),
        )

    @property
    def waiting(self) -> int:
        """How many samples are in it, counting those that are being trained."""
        return len(self._ledger.open)

    async def put(self, sample: Any) -> Ticket:
        """Add a sample, and wait first if the inbox is full. Cancelling this adds nothing.

        Raises:
            StateError: If the inbox has been closed, or its run has ended.
        """
        await self._ledger.until_there_is_room()
        return self.put_nowait(sample)

    def put_nowait(self, sample: Any) -> Ticket:
        """Add a sample now. Its tensors and arrays are copied, so you may reuse them.

        Raises:
            Overloaded: If the inbox is full.
            StateError: If the inbox has been closed, or its run has ended.
        """
        ledger = self._ledger
        if ledger.refusal is not None:
            raise StateError(f"this Inbox takes no more samples, since {ledger.refusal}")
        if len(ledger.open) >= ledger.capacity:
            raise Overloaded(
                f"the Inbox holds {ledger.capacity} samples. Try again later, wait for room with "
                "`await inbox.put(sample)`, or raise capacity="
            )
        return ledger.add(copy_batch(sample))

    def close(self) -> None:
        """Take no more samples. Those that are in it are trained, and then the run finishes."""
        self._ledger.is_closed, self._ledger.refusal = True, "it has been closed"
        self._ledger.let_in()
        self._ledger.wake()


class SampleBatch:
    """The samples of one batch. A short round is filled up with empty ones."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples


class InboxSource(Source):
    """It reaches the `Ledger` only through `ask` and `tell`, which may cross to another process."""

    read_by = "task"
    is_one_shot = may_be_empty = True
    most_rounds_ahead = 1
    collate: Callable[[list[Any]], Any]
    ledger: Ledger

    def __init__(self, inbox: Inbox, is_a_job: bool) -> None:
        if is_a_job:
            raise ValueError(
                "an Inbox cannot feed a run with distributed=True. Use replicas= in one process, "
                "or separate runs that share a parameter server"
            )
        super().__init__(None, "training")
        self.ledger, self.collate = inbox._ledger, inbox._collate
        self.batch_size = min(self.ledger.batch_size, self.ledger.capacity)

    def begin(self, supervisor: Supervisor) -> None:
        async def end() -> None:
            await asyncio.sleep(0)  # The news that is on its way comes first.
            why = supervisor.stop_message if supervisor.stopping else "it has finished"
            self.ledger.end(supervisor.failure, why)

        self.ledger.begin()
        self._loop = asyncio.get_running_loop()
        supervisor.defer(end)

    async def ask(self, method: str, *args: Any) -> Any:
        return await getattr(self.ledger, method)(*args)

    def open(self, reading: Reading) -> Pass:
        return _Rounds(self, reading.round_size)

    def tell(self, news: str, *args: Any) -> None:
        call_soon(self._loop, getattr(self.ledger, f"on_{news}"), *args)

    async def until_a_save_is_wanted(self, if_idle: float, if_busy: float) -> None:
        await self.ask("until_a_save_is_wanted", if_idle, if_busy)


class _Rounds(Pass):
    def __init__(self, source: InboxSource, size: int) -> None:
        self._source, self._size = source, size
        self._batches: deque[SampleBatch] = deque()

    async def read(self) -> Any:
        if not self._batches:
            if not (batches := await self._source.ask("take", self._size)):
                return END
            self._batches += map(SampleBatch, batches + [[]] * (self._size - len(batches)))
        return self._batches.popleft()
