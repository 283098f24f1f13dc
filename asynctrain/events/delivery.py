"""Carrying events, in groups, to the readers that training does not wait for."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from ..runtime.supervisor import Supervisor
from ..signals import Bell
from .hooks import Hooks
from .queues import CAPACITY, EventQueue, EventStream
from .types import FREQUENT, Span

# Waking the loop for each event of a 0.4 ms step costs half as much again. So events go in
# groups, this many seconds apart, and training waits for a loop that has let this many pile up.
_GROUP_SECONDS = 0.05
_GROUP_LIMIT = 1024


class Delivery:
    """`progress` is rung whenever events have been delivered."""

    def __init__(self, supervisor: Supervisor, hooks: Hooks, progress: Bell) -> None:
        self.observed: frozenset[type] = frozenset()
        self.wanted: frozenset[type] = frozenset()
        """Those of the frequent events that a reader or a hook wants. The rest need not be made."""
        self.on_listen: Callable[[], None] = lambda: None
        self.outbox: deque[object] = deque()
        self._supervisor = supervisor
        self._hooks = hooks
        self._progress = progress
        self._loop = asyncio.get_running_loop()
        self._queues: tuple[EventQueue, ...] = ()
        self._lossless: list[EventQueue] = []
        self._collecting = False
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    # Any thread may use these.

    def post(self, event: object) -> None:
        if self._queues and not self._closed:
            self.outbox.append(event)
            if not self._collecting:
                self._collecting = True
                self._soon(self._collect)

    def flush_soon(self) -> None:
        if self.outbox:
            self._soon(self.flush)

    def is_full(self) -> bool:
        if len(self.outbox) >= _GROUP_LIMIT:
            return True
        for queue in self._lossless:
            if len(queue.entries) >= CAPACITY:
                return not self._supervisor.stopping
        return False

    # These are for the loop.

    def subscribe(self, kinds: tuple[type, ...]) -> EventStream[Any]:
        self.flush()
        queue = EventQueue(self._supervisor, "run.events()", kinds)
        if self._closed:
            queue.close()
        self.listen(queue)
        check = partial(self._hooks.refuse_inside, "the next of run.events()")
        end = partial(self._soon, self._drop, queue)
        return EventStream(self._supervisor, queue, check, end)

    def listen(self, *more: EventQueue) -> None:
        """Add readers, and work out again what has to be sent."""
        self._queues = queues = (*self._queues, *more)
        self._lossless = [queue for queue in queues if queue.lossless]
        self.observed = frozenset(
            kind for kind in (*FREQUENT, Span) if any(each.wants(kind) for each in queues)
        )
        self.wanted = self.observed | {kind for kind in FREQUENT if self._hooks.on(kind)}
        self._supervisor.clock.listener = self._post_span if Span in self.observed else None
        self.on_listen()

    def flush(self) -> None:
        if events := [self.outbox.popleft() for _ in range(len(self.outbox))]:
            for queue in self._queues:
                queue.deliver(events)
            self._progress.ring_on_loop()

    def close(self) -> None:
        self.flush()
        self._closed, self.on_listen = True, lambda: None
        if self._timer is not None:
            self._timer.cancel()
        for queue in self._queues:
            queue.close()

    def _collect(self) -> None:
        """Deliver at once after a quiet spell, and then by the clock while events keep coming."""
        self._collecting = False
        if self.outbox:
            self._collecting = True
            self.flush()
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._loop.call_later(_GROUP_SECONDS, self._collect)

    def _post_span(self, track: str, name: str, start: float, seconds: float) -> None:
        self.post(Span(track=track, name=name, start=start, seconds=seconds))

    def _drop(self, queue: EventQueue) -> None:
        self._queues = tuple(other for other in self._queues if other is not queue)
        self.listen()

    def _soon(self, function: Any, *args: object) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(function, *args)
