"""Calling hooks: plain ones on the thread that is there already, async ones on the loop."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeAlias

from ..errors import Aborted, StateError, blame
from ..runtime.executor import await_on_loop
from ..runtime.supervisor import Supervisor
from .context import Context, Scope, place_of
from .plugin_set import Handler, Registered

_Call: TypeAlias = tuple[Handler, Context]

# Holds the hooks in progress. Tasks that a hook starts inherit the list, and see it emptied.
_waiting_for: ContextVar[list["Hooks"] | None] = ContextVar("asynctrain_hook", default=None)


def locate(event: object) -> str:
    """An event for an error's note, such as `PostUpdate (replica 0, step 3)`."""
    where = ", ".join(f"{name} {value}" for name, value in place_of(event).items())
    return type(event).__name__ + (f" ({where})" if where else "")


class Hooks:
    def __init__(self, supervisor: Supervisor) -> None:
        self.timed: list[tuple[Registered, Handler]] = []
        """Those that are called by the clock, and not when their event is emitted."""
        self._supervisor = supervisor
        self._all: list[tuple[Registered, Handler]] = []
        self._by_kind: dict[type, list[tuple[Registered, Handler]]] = {}

    def add(self, owner: Registered, handler: Handler) -> None:
        (self._all if handler.interval is None else self.timed).append((owner, handler))
        self._by_kind.clear()

    def were_called(self) -> dict[str, bool]:
        """For each hook, by name. One with several decorators counts once."""
        handlers = [handler for _, handler in (*self._all, *self.timed)]
        called = {handler.name for handler in handlers if handler.was_called}
        return {handler.name: handler.name in called for handler in handlers}

    def on(self, kind: type) -> list[tuple[Registered, Handler]]:
        if kind not in self._by_kind:
            self._by_kind[kind] = [h for h in self._all if issubclass(kind, h[1].interest.kinds)]
        return self._by_kind[kind]

    def are_due(self, kind: type, step: int) -> bool:
        return any(handler.is_due_at(step) for _, handler in self.on(kind))

    def dispatch(
        self, event: object, scope: Scope, only: list[tuple[Registered, Handler]] | None = None
    ) -> None:
        """Call the hooks that are due, of all or `only` these, from a job on the scope's thread.

        Async ones that are neighbours share one hop to the loop.
        """
        waiting: list[_Call] = []
        for owner, handler in self.on(type(event)) if only is None else only:
            if handler.interval is None and not handler.is_due(event):
                continue
            ctx, handler.was_called = scope[owner], True
            if handler.is_async:
                waiting.append((handler, ctx))
                continue
            if waiting:
                self._hop(waiting, event, scope)
                waiting = []
            ctx._event, ctx._handler = event, handler
            before = scope.track.switch(handler.activity)
            try:
                if ctx._random is None:
                    handler.call_plain(event, ctx)
                else:
                    ctx._random.event = event
                    with ctx._random.routed():
                        handler.call_plain(event, ctx)
            except Exception as error:
                raise blame(error, f"{handler.name} on {locate(event)}")  # noqa: B904
            finally:
                scope.track.switch(before)
        if waiting:
            self._hop(waiting, event, scope)

    @contextmanager
    def holding_up(self) -> Generator[None]:
        """Wrap users' async code that training waits for."""
        active = [self]
        token = _waiting_for.set(active)
        try:
            with self._supervisor.guard():
                yield
        finally:
            active.clear()
            _waiting_for.reset(token)

    @property
    def inside(self) -> bool:
        """Whether the caller is code that training waits for."""
        return self in (_waiting_for.get() or ())

    def refuse_inside(self, call: str) -> None:
        if self.inside:
            raise StateError(
                f"awaiting {call} inside a hook would deadlock: it waits for training, which "
                "waits for the hook. Use the hook's ctx (ctx.stop(), ctx.model), or an @observer"
            )

    def _hop(self, calls: list[_Call], event: object, scope: Scope) -> None:
        before = scope.track.switch(calls[0][0].activity)  # The way there and back is their cost.
        try:
            await_on_loop(partial(self._await_all, calls, event, scope))
        finally:
            scope.track.switch(before)

    async def _await_all(self, calls: list[_Call], event: object, scope: Scope) -> None:
        for handler, ctx in calls:
            if handler is not calls[0][0]:
                scope.track.switch(handler.activity)
            ctx._event, ctx._handler = event, handler
            if self._supervisor.aborted:
                raise Aborted
            try:
                with self.holding_up():
                    if handler.interest.timeout is None:
                        await _start(handler, event, ctx)
                    else:
                        await _await_in_time(handler, event, ctx)
            except Exception as error:
                raise blame(error, f"{handler.name} on {locate(event)}")  # noqa: B904


def _start(handler: Handler, event: object, ctx: Context) -> Awaitable[object]:
    start: Callable[[], Awaitable[object]] = partial(handler.function, event, ctx)
    if ctx._random is None:
        return start()
    ctx._random.event = event
    return ctx._random.on_the_loop(start)


async def _await_in_time(handler: Handler, event: object, ctx: Context) -> None:
    try:
        async with asyncio.timeout(handler.interest.timeout) as limit:
            await _start(handler, event, ctx)
    except TimeoutError as error:
        if limit.expired():
            error.args = (f"{handler.name} did not return within {handler.interest.timeout} s",)
        raise
