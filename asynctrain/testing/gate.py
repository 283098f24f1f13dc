"""Holding a run at a chosen point."""

import socket
import weakref
from contextlib import suppress
from typing import Any, Self

import anyio

from ..events.context import Context
from ..events.plugin import Plugin, hook
from .recorder import matches

_PATIENCE = 60.0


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
