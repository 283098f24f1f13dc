"""Carrying events, in groups, to the observers and readers that training does not wait for."""

import asyncio
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Set
from functools import partial
from typing import Any, Generic, Self, TypeVar

import anyio

from ..runtime.supervisor import Supervisor, is_being_cancelled
from ..signals import Bell, call_soon
from .context import Context
from .hooks import Hooks
from .plugin_set import Handler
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


# Waking the loop for each event of a 0.4 ms step costs half as much again. So events go in
# groups, this many seconds apart, and training waits for a loop that has let this many pile up.
_GROUP_SECONDS = 0.05
_GROUP_LIMIT = 1024


class Delivery:
    """`progress` is rung whenever events have been delivered."""

    def __init__(self, supervisor: Supervisor, hooks: Hooks, progress: Bell) -> None:
        self.observed: frozenset[type] = frozenset()
        self.hooked: frozenset[type] = frozenset()
        self.wanted: frozenset[type] = frozenset()
        """Those of the frequent events that a reader or a hook wants. The rest need not be made."""
        self.on_listen: Callable[[], None] = lambda: None
        self.outbox: deque[object] = deque()
        self.published: deque[object] = deque()
        """The events from outside training's own order that are waiting for their hooks."""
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
                call_soon(self._loop, self._collect)

    def flush_soon(self) -> None:
        if self.outbox:
            call_soon(self._loop, self.flush)

    def is_congested(self) -> bool:
        """Whether training should wait for the loop before it begins another update."""
        if self.published or len(self.outbox) >= _GROUP_LIMIT:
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
        end = partial(call_soon, self._loop, self._drop, queue)
        return EventStream(self._supervisor, queue, check, end)

    def listen(self, *more: EventQueue) -> None:
        """Add readers, and work out again what has to be sent."""
        self._queues = queues = (*self._queues, *more)
        self._lossless = [queue for queue in queues if queue.lossless]
        self.observed = frozenset(
            kind for kind in (*FREQUENT, Span) if any(each.wants(kind) for each in queues)
        )
        self.hooked = frozenset(filter(self._hooks.on, FREQUENT))
        self.wanted = self.observed | self.hooked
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


_SLICE = 0.002  # Seconds for which observers that never await may hold the loop.


class Observers:
    def __init__(self, name: str, handlers: list[Handler], ctx: Context) -> None:
        bus, supervisor = ctx._place.bus, ctx._supervisor
        kinds = tuple(kind for handler in handlers for kind in handler.interest.kinds)
        self.queue = EventQueue(supervisor, name, kinds, handlers)
        self.faults = bus.observer_faults
        self._supervisor = supervisor
        self._ctx = ctx
        self._thread = ctx._place.thread
        self._progress = bus.progress
        self._current: Handler | None = None
        self._calls = 0
        self._serving = False
        self._errors: Counter[str] = Counter()
        self._given_up: set[Handler | None] = set()
        self._thread_is_stuck = self._skips_updates = False
        self._scope = anyio.CancelScope()
        self._done = supervisor.start_service(self._serve)

    async def _serve(self) -> None:
        while await self.queue.wait():
            self._serving = True
            with anyio.CancelScope() as self._scope:
                await self._serve_a_slice()
            self._serving = False
            self._progress.ring_on_loop()
            if self.queue.entries:
                await anyio.lowlevel.checkpoint()

    @property
    def is_idle(self) -> bool:
        return self._done.is_open or not (self._serving or self.queue.entries)

    async def keep_up(self, *, ending: bool = False) -> None:
        """Wait until nothing is queued, or one event has taken `grace`.

        When `ending`, that observer is given up instead. In a run that is in a hurry, one that is
        merely behind loses the events of updates, and has `grace` again for the others.
        """
        while not self.is_idle:
            calls, hurried = self._calls, self._supervisor.hurried
            with anyio.move_on_after(self._supervisor.grace):
                await self._progress.until(lambda: self.is_idle)
            if not self.is_idle and (calls == self._calls or hurried):
                if not ending:
                    return
                if calls == self._calls or self._skips_updates:
                    self._give_up(everything=hurried)
                self._skips_updates = hurried

    async def close(self) -> None:
        self.queue.close()
        await self.keep_up(ending=True)
        await self._done.wait()
        await self._thread.close(0 if self._thread_is_stuck else self._supervisor.grace)
        for name, count in self._errors.items():
            if count > 1:
                self._supervisor.log().error(f"{name} raised {count} times in all")

    def _give_up(self, everything: bool) -> None:
        stuck, handlers = self._current, self.queue.handlers or []
        name = self.queue.name if stuck is None else stuck.name
        self.faults.append(f"{name} did not return, and was abandoned")
        self._supervisor.log().warning(self.faults[-1])
        self._given_up |= {stuck, *handlers} if everything else {stuck}
        if stuck is not None and not stuck.is_async:  # The other plain ones share its thread.
            self._thread_is_stuck = not everything
            self._given_up |= {handler for handler in handlers if not handler.is_async}
        self._scope.cancel()

    async def _serve_a_slice(self) -> None:
        until = time.monotonic() + _SLICE
        while self.queue.entries and time.monotonic() < until:
            event, handler = self.queue.entries.popleft()
            if handler is None or not self._is_wanted(event, handler):
                continue
            if not handler.is_async:
                await self._thread.run(self._call_plain, self._plain_run((event, handler)))
                continue
            self._begin(handler, event)
            try:
                await handler.function(event, self._ctx)
            except anyio.get_cancelled_exc_class() as error:
                if is_being_cancelled():
                    raise
                await self._report_soon(handler, error)
            except Exception as error:
                await self._report_soon(handler, error)

    def _plain_run(self, first: tuple[object, Handler]) -> deque[tuple[object, Handler]]:
        """All the plain calls that come next, so that they share one hop to the thread."""
        run, entries = deque([first]), self.queue.entries
        while entries and (handler := entries[0][1]) is not None and not handler.is_async:
            run.append((entries.popleft()[0], handler))
        return run

    def _call_plain(self, run: deque[tuple[object, Handler]]) -> None:
        for event, handler in run:
            if self._is_wanted(event, handler):
                self._begin(handler, event)
                try:
                    handler.call_plain(event, self._ctx)
                except Exception as error:
                    self._report(handler, error)

    def _is_wanted(self, event: object, handler: Handler) -> bool:
        if self._skips_updates and isinstance(event, (*FREQUENT, Span)):
            self.queue.lost += 1
            return False
        return handler not in self._given_up

    def _begin(self, handler: Handler, event: object) -> None:
        self._current, self._ctx._event = handler, event
        self._calls += 1

    async def _report_soon(self, handler: Handler, error: BaseException) -> None:
        # Rendering a traceback reads source files, which is no work for the loop.
        await self._thread.run(self._report, handler, error)

    def _report(self, handler: Handler, error: BaseException) -> None:
        self._errors[handler.name] += 1
        if self._errors[handler.name] == 1:
            self.faults.append(f"{handler.name} raised {error!r}")
            self._ctx.log.error(f"{handler.name} raised; training goes on", exc_info=error)
