"""Plugins for tests: they keep a run's events, hold it at a chosen point, or make it fail there."""

import socket
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

import anyio

from ..events.context import Context
from ..events.plugin import Plugin, hook, observer
from ..signals import Latch

E = TypeVar("E")
_PATIENCE = 60.0
T = TypeVar("T")


def matches(event: object, fields: dict[str, Any]) -> bool:
    return all(getattr(event, name) == value for name, value in fields.items())


class Recorder(Plugin):
    """A plugin that records a run's events in the list `events`, without dropping any.

    Args:
        *kinds: The event types to record. Defaults to all but `Span`, which must be named.
    """

    def __init__(self, *kinds: type) -> None:
        self.events: list[Any] = []
        self._news = Latch()
        self.record = observer(*kinds or [object], lossless=True)(self._record)

    def of(self, kind: type[E], **fields: Any) -> list[E]:
        """Select from the events recorded so far, as in `of(PostUpdate, replica=0)`.

        Args:
            kind: The event type.
            **fields: Values that the event's fields must equal.

        Returns:
            The matching events, in order.
        """
        return [e for e in self.events if isinstance(e, kind) and matches(e, fields)]

    async def wait_for(self, kind: type[E], **fields: Any) -> E:
        """Wait until a matching event has been recorded.

        Args:
            kind: The event type.
            **fields: Values that the event's fields must equal.

        Returns:
            The first matching event, which may have been recorded before this call.
        """
        while not (found := self.of(kind, **fields)):
            await self._news.wait()
        return found[0]

    async def _record(self, event: object, ctx: Context) -> None:
        self.events.append(event)
        news, self._news = self._news, Latch()
        news.count_down()


class Gate(Plugin):
    """A plugin that holds the run at matching events until it is opened.

    For example, `Gate(PreUpdate, step=3)` holds the run before its third update. Leaving a `with`
    block on the gate opens it. A gate also works when the run is in a child process.

    Args:
        kind: The event type. Without one, call `hold` yourself, such as from a loss or a source.
        blocking: Whether to block the thread, as a slow step does, or to wait in an async hook.
        **fields: Values that the event's fields must equal.
    """

    def __init__(self, kind: type | None = None, *, blocking: bool = True, **fields: Any) -> None:
        # Held code waits on a loopback connection, so that a gate also works in a child process.
        self._listener: socket.socket | None = socket.create_server(("127.0.0.1", 0))
        self._address = self._listener.getsockname()
        self._fields = fields
        self._reached = False
        weakref.finalize(self, self._listener.close)
        if kind is not None:
            self.at = hook(kind)(self._block if blocking else self._wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.open()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_listener": None}

    async def reached(self) -> None:
        """Wait until something is held at the gate.

        Raises:
            RuntimeError: The gate was opened before a call of this method saw it reached.
            TimeoutError: Nothing arrived within 60 seconds.
        """
        if not self._reached:
            if self._listener is None:
                raise RuntimeError("the gate was opened before it was seen to be reached")
            with anyio.fail_after(_PATIENCE):
                await anyio.wait_readable(self._listener)
            self._reached = True

    def open(self) -> None:
        """Release everything that is held, and let everything that comes later pass."""
        listener, self._listener = self._listener, None
        if listener is not None:
            with listener, suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # A forked worker may hold it open.

    def hold(self) -> None:
        """Block the calling thread until the gate is open.

        Raises:
            TimeoutError: The gate was not opened within 60 seconds.
        """
        with suppress(ConnectionError), socket.create_connection(self._address, _PATIENCE) as line:
            line.recv(1)

    def _block(self, event: object, ctx: Context) -> None:
        if matches(event, self._fields):
            self.hold()

    async def _wait(self, event: object, ctx: Context) -> None:
        if matches(event, self._fields):
            with socket.socket() as line:
                line.setblocking(False)
                line.connect_ex(self._address)
                await anyio.wait_readable(line)


class Fail(Plugin):
    """A plugin that raises an error at a matching event, as in `Fail(PostUpdate, error, step=3)`.

    Args:
        kind: The event type.
        error: The exception to raise.
        **fields: Values that the event's fields must equal.
    """

    def __init__(self, kind: type, error: BaseException, **fields: Any) -> None:
        self._error = error
        self._fields = fields
        self.at = hook(kind)(self._raise)

    def _raise(self, event: object, ctx: Context) -> None:
        if matches(event, self._fields):
            raise self._error


def failing(function: Callable[..., T], error: BaseException, *, call: int) -> Callable[..., T]:
    """Wrap a function, such as a loss or a metric, so that one of its calls raises an error.

    Args:
        function: The function to wrap.
        error: The exception to raise.
        call: Which call raises, counting from 1.

    Returns:
        A function that passes every other call on to `function`.
    """
    calls = iter(range(1, sys.maxsize))  # Python 3.14 cannot pickle an itertools.count.

    def wrapper(*args: Any, **kwargs: Any) -> T:
        if next(calls) == call:
            raise error
        return function(*args, **kwargs)

    return wrapper
