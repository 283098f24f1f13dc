"""The task that serves one plugin's observers: in order, and without training waiting for it."""

import time
from collections import Counter, deque

import anyio

from ..runtime.supervisor import is_being_cancelled
from .context import Context
from .delivery import EventQueue
from .plugin_set import Handler
from .types import FREQUENT, Span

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
