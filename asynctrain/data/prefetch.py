"""The data-prep worker: one pass over a source, never further ahead than it is allowed."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from time import perf_counter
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
            self._read(needed, ahead)

    async def close(self) -> None:
        """Stop reading. What was read stays in `ready`."""
        self._closed.count_down()
        self.reader.cancel()

    def _read(self, needed: int, ahead: int = 0) -> None:
        """Read until there have been `needed` batches, and `ahead` more if that is quick."""
        devices, until = self._order.devices, perf_counter() + _GROUP
        try:
            with self.reader.reading() as batches:
                for batch in batches:
                    staged = devices[self.count % len(devices)].stage(batch)
                    if self.reader.has_positions:
                        self._note_the_position()
                    self.ready.append(staged)
                    self.count += 1
                    if self.count >= needed + (ahead if perf_counter() < until else 0):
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

    def allow(self, needed: int, ahead: int) -> None:
        # Refill in groups: waking the reader for every batch would cost a third of a small step.
        if needed + ahead > self._allowed and self._allowed - needed <= ahead // 2:
            self._allowed = needed + ahead
            self._bell.ring()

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
        """End whatever reads besides the thread, and return whether it has ended."""
        return True


class _OnAThread(_ReadingAhead):
    _bell: ThreadBell

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._bell = ThreadBell()
        self._thread.submit(self._serve)

    def _serve(self) -> None:
        try:
            try:
                while not (self._closed.is_open or self.exhausted):
                    if self.count < self._allowed:
                        with self._track.doing("reading"):
                            self._read(self.count + 1)
                        self._wake()
                    else:
                        self._bell.wait()
            finally:
                self.reader.close()
        except Aborted:
            pass
        except BaseException as error:
            self._supervisor.fail(self._blame(error))


class _InATask(_ReadingAhead):
    _bell: Bell

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._bell = Bell()
        self._waiting: asyncio.Task[Any] | None = None
        self._ended = self._supervisor.start_service(self._serve)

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
            await self._from_the_source(self.reader.aclose())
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
