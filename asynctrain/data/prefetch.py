"""The data-prep worker: one pass over a source, never further ahead than it is allowed."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from time import perf_counter, thread_time
from typing import Any, NamedTuple, cast

import anyio

from ..batch import Staged
from ..errors import Aborted, blame
from ..runtime.devices import Device
from ..runtime.executor import Executor
from ..runtime.randomness import RandomStream
from ..runtime.supervisor import Supervisor
from ..signals import Bell, Latch, ThreadBell
from .source import END, Bookmark, Position, Reading, Source

_GROUP = 0.0001  # Seconds. Batches that take longer to cut would push each other out of the cache.
_SMALL = 0.001  # Seconds for reading a batch and training on it, below which the two take turns.
_TURN = 0.02  # How many seconds a replica waits for the reader's turn to end.


class Order(NamedTuple):
    """What is to be read, and for whom."""

    source: Source
    devices: list[Device]
    """Batch n is staged on `devices[n % len(devices)]`."""
    seed: int | None
    start: Bookmark | None
    """Where the pass begins, if anyone will want to know where it has got to."""
    where: Callable[[], str]
    """Says what the run is doing, for an error."""
    round_size: int = 1


class Prefetch:
    """Reads on the thread of whichever replica needs a batch. Its subclasses read ahead.

    An error of the source ends the pass, and is kept until the batches before it have been used.
    """

    is_on_demand = True
    patience = -1.0
    """If positive, after how many seconds a waiting replica is to look for batches again."""

    def __init__(self, supervisor: Supervisor, order: Order) -> None:
        self.ready: deque[Staged] = deque()
        self.positions: deque[Position] = deque()
        """One for each batch in `ready`, if the source has a state and the order has a start."""
        self.count = 0
        self.exhausted = False
        self.error: Exception | None = None
        self._supervisor, self._order = supervisor, order
        closed = self._closed = Latch()

        def make_stream() -> RandomStream:
            def gives_up() -> bool:
                return closed.is_open or supervisor.out_of_patience()

            return RandomStream(order.seed, supervisor.name, order.source.name, gives_up)

        reading = Reading(
            order.start or Bookmark(), make_stream, supervisor.warn_once, order.round_size
        )
        self.reader = order.source.open(reading)

    def allow(self, needed: int, ahead: int) -> None:
        """Have `needed` batches read in all, and at most `ahead` more."""
        if self.count < needed and not self.exhausted:
            until = perf_counter() + _GROUP
            self._read(needed + ahead, until, lambda: self.count >= needed)

    async def close(self) -> None:
        """Stop reading. What was read stays in `ready`."""
        self._closed.count_down()
        self.reader.cancel()

    def _read(self, goal: int, until: float, is_enough: Callable[[], bool]) -> None:
        """Read up to batch `goal`. Once the clock is past `until`, stop if that `is_enough`."""
        devices = self._order.devices
        try:
            with self.reader.reading() as batches:
                for batch in batches:
                    staged = devices[self.count % len(devices)].stage(batch)
                    if self.reader.has_positions:
                        self._note_the_position()
                    self.ready.append(staged)
                    self.count += 1
                    if self.count >= goal or (perf_counter() > until and is_enough()):
                        return
            self.exhausted = True
        except Exception as error:
            self._fail(error)

    def _note_the_position(self) -> None:
        if self._order.start is not None and (position := self.reader.position()) is not None:
            self.positions.append(position)

    def _fail(self, error: Exception) -> None:
        self.error = cast(Exception, self._blame(error))
        self.exhausted = True

    def _blame(self, error: BaseException) -> BaseException:
        order = self._order
        return blame(error, f"{order.source.name}, at its batch {self.count + 1} ({order.where()})")


class _ReadingAhead(Prefetch):
    """`wake` is called whenever there is a new batch, or the pass has ended."""

    is_on_demand = False
    _bell: Bell | ThreadBell

    def __init__(self, supervisor: Supervisor, order: Order, wake: Callable[[], None]) -> None:
        super().__init__(supervisor, order)
        self._wake = wake
        self._allowed = 0
        self._track = supervisor.clock[f"{order.source.role} source"]
        self._thread = Executor(f"asynctrain-{supervisor.name}-data")

    async def close(self) -> None:
        await super().close()
        self._bell.ring()
        grace = self._supervisor.grace
        has_ended = await self._end(grace)
        if not (await self._thread.close(grace) and has_ended):
            self._supervisor.log().warning(
                f"{self._order.source.name} did not return within {grace} s, and was abandoned; "
                "give its reads a timeout, or make it an async iterable that can be cancelled"
            )

    async def _end(self, grace: float) -> bool:
        raise NotImplementedError


class _OnAThread(_ReadingAhead):
    """A quick source and a small step take turns, a group of batches at a time.

    Side by side, they would spend most of their time handing the GIL back and forth.
    """

    _bell: ThreadBell

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._bell, (device, *others) = ThreadBell(), self._order.devices
        self._chances = 0 if others or device.is_async else 3
        """How many more turns in a row the source may spend mostly waiting."""
        self._takes_turns, self._turn_ends, self._refilled = False, 0.0, (0.0, 0)
        self._thread.submit(self._serve)

    def allow(self, needed: int, ahead: int) -> None:
        if self._allowed - needed <= (-1 if self._takes_turns else ahead // 2) and (
            needed + ahead > self._allowed
        ):
            (then, before), now = self._refilled, perf_counter()
            is_small = now - then < _SMALL * (needed - before)
            self._turn_ends = now + _TURN if self._takes_turns and is_small else 0.0
            self._takes_turns, self._refilled = is_small and self._chances > 0, (now, needed)
            self._allowed = needed + ahead
            self._bell.ring()
        self.patience = _TURN if perf_counter() < self._turn_ends else -1

    async def _end(self, grace: float) -> bool:
        return True

    def _serve(self) -> None:
        try:
            try:
                while not (self._closed.is_open or self.exhausted):
                    if self.count < self._allowed:
                        self._read_a_group()
                    else:
                        self._bell.wait()
            finally:
                self.reader.close()
        except Aborted:
            pass
        except BaseException as error:
            self._supervisor.fail(self._blame(error))

    def _read_a_group(self) -> None:
        """Outside a turn, that is one batch."""
        goal, until = self._allowed, self._turn_ends
        began, computed = perf_counter(), thread_time()
        with self._track.doing("reading"):
            self._read(goal, until, lambda: True)
        if began < until:
            has_waited = perf_counter() - began > 2 * (thread_time() - computed)
            self._chances = self._chances - 1 if has_waited else 3
        self._wake()


class _InATask(_ReadingAhead):
    _bell: Bell

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._bell = Bell()
        self._waiting: asyncio.Task[Any] | None = None
        self._ended = self._supervisor.start_service(self._serve)

    def allow(self, needed: int, ahead: int) -> None:
        # Refill in groups: waking the reader for every batch would cost a third of a small step.
        if needed + ahead > self._allowed and self._allowed - needed <= ahead // 2:
            self._allowed = needed + ahead
            self._bell.ring()

    async def _end(self, grace: float) -> bool:
        if self._waiting is not None and not self.exhausted:
            # Once, and not by a scope, which would cut the source's own clean-up short too.
            self._waiting.cancel()
        with anyio.move_on_after(grace, shield=True):
            await self._ended.wait()
        if self._waiting is not None:
            self._waiting.cancel()
        return self._ended.is_open

    async def _serve(self) -> None:
        closed = self._closed
        try:
            while not self.exhausted:
                await anyio.lowlevel.checkpoint()
                await self._bell.until(lambda: self.count < self._allowed or closed.is_open)
                if closed.is_open:
                    break
                with self._track.doing("reading"):
                    batch = await self._from_the_source(self.reader.read())
                if batch is not END:
                    staged = await self._stage_off_the_loop(batch)
                    self._note_the_position()
                    self.ready.append(staged)
                    self.count += 1
                self.exhausted = batch is END
                self._wake()
            await self._from_the_source(cast(Awaitable[None], self.reader.close()))
        except asyncio.CancelledError:
            if not closed.is_open:
                raise
        except Exception as error:
            if closed.is_open or self.exhausted:  # It failed to clean up.
                raise self._blame(error)  # noqa: B904
            self._fail(error)
            self._wake()

    async def _from_the_source(self, call: Awaitable[Any]) -> Any:
        """Only here is the task cancelled, so that a batch that was taken is never lost."""
        self._waiting = asyncio.current_task()
        try:
            return await call
        finally:
            self._waiting = None

    async def _stage_off_the_loop(self, batch: Any) -> Staged:
        if self.reader.must_copy or any(each.is_async for each in self._order.devices):
            return await self._thread.run(self._stage, batch)
        return self._stage(batch)

    def _stage(self, batch: Any) -> Staged:
        devices = self._order.devices
        return devices[self.count % len(devices)].stage(self.reader.keep(batch))


def start_prefetch(supervisor: Supervisor, order: Order, wake: Callable[[], None]) -> Prefetch:
    if order.source.read_by == "task":
        return _InATask(supervisor, order, wake)
    # A GPU's batches are copied ahead, so even those in memory need a thread.
    if order.source.read_by == "thread" or any(device.is_async for device in order.devices):
        return _OnAThread(supervisor, order, wake)
    return Prefetch(supervisor, order)
