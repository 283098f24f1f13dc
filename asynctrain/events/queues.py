"""The bounded queue of one reader of events, and the iterator that `run.events()` returns."""

import weakref
from collections import deque
from collections.abc import Callable, Set
from typing import Generic, Self, TypeVar

from ..runtime.supervisor import Supervisor
from ..signals import Bell
from .registry import Handler
from .types import FREQUENT, Span

E = TypeVar("E")

CAPACITY = 4096


class EventQueue:
    """Holds an event once for each handler that is due, or once if it has no handlers."""

    def __init__(
        self,
        supervisor: Supervisor,
        name: str,
        kinds: tuple[type, ...],
        handlers: list[Handler] | None = None,
    ) -> None:
        self.name = name
        self.kinds = kinds
        self.handlers = handlers
        self.entries: deque[tuple[object, Handler | None]] = deque()
        self.bell = Bell()
        self.closed = False
        self.lost = 0
        self.ignored: Set[type] = frozenset()
        """Frequent events that need not be made for this reader, though they are of its kinds."""
        self.lossless = any(handler.interest.lossless for handler in handlers or ())
        self._supervisor = supervisor

    def wants(self, kind: type) -> bool:
        named = kind in self.kinds if kind is Span else issubclass(kind, self.kinds)
        return named and kind not in self.ignored

    def deliver(self, events: list[object]) -> None:
        if Span not in self.kinds:
            events = [event for event in events if type(event) is not Span]
        if self.handlers is None:
            self.entries.extend((event, None) for event in events if isinstance(event, self.kinds))
        else:
            self.entries.extend(
                (event, handler)
                for event in events
                for handler in self.handlers
                if isinstance(event, handler.interest.kinds) and handler.is_due(event)
            )
        # Training waits for a lossless reader at CAPACITY, so only other floods get further.
        if len(self.entries) > CAPACITY * (8 if self.lossless else 1):
            self._shed()
        if self.entries:
            self.bell.ring_on_loop()

    def close(self) -> None:
        """No more will come. What is queued can still be read."""
        was_open, self.closed = not self.closed, True
        self.bell.ring()
        if was_open and self.lost:
            self._supervisor.log().warning("events were lost", reader=self.name, lost=self.lost)

    async def wait(self) -> bool:
        """Wait for something to read. False once there never will be."""
        await self.bell.until(lambda: self.entries or self.closed)
        return bool(self.entries)

    def _shed(self) -> None:
        """Drop the oldest update events: a good many, so that this is seldom needed."""
        if not self.lost:
            self._supervisor.log().warning("a reader of events is falling behind", reader=self.name)
        before = len(self.entries)
        surplus = before - CAPACITY * 3 // 4
        kept: deque[tuple[object, Handler | None]] = deque(maxlen=CAPACITY)
        for entry in self.entries:
            if surplus and isinstance(entry[0], (*FREQUENT, Span)):
                surplus -= 1
            else:
                kept.append(entry)
        self.entries = deque(kept)
        self.lost += before - len(kept)


class EventStream(Generic[E]):
    """Ends with the run, or raises its failure. Dropping the last reference unsubscribes."""

    def __init__(
        self,
        supervisor: Supervisor,
        queue: EventQueue,
        check: Callable[[], None],
        end: Callable[[], None],
    ) -> None:
        self._supervisor = supervisor
        self._queue = queue
        self._check = check
        self._unsubscribe = weakref.finalize(self, end)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> E:
        if not self._queue.entries:
            self._check()
        if await self._queue.wait():
            return self._queue.entries.popleft()[0]  # type: ignore[return-value]
        if self._unsubscribe.alive:
            await self._supervisor.until(lambda: False)
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._unsubscribe()
        self._queue.entries.clear()
        self._queue.close()
