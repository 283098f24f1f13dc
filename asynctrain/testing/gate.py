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
    """Holds the run at matching events until it is opened, as in `Gate(PreUpdate, step=3)`.

    It blocks the thread, as a slow step does; with `blocking=False` it is an async hook. With no
    event type, call `hold()` from a loss or a source. Leaving a `with` block opens it.
    """

    def __init__(self, kind: type | None = None, *, blocking: bool = True, **fields: Any) -> None:
        # Whoever is held waits on a loopback connection, so a gate also works in a child process.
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
        """Wait until something is held here."""
        if not self._reached:
            if self._listener is None:
                raise RuntimeError("the gate was opened before it was seen to be reached")
            with anyio.fail_after(_PATIENCE):
                await anyio.wait_readable(self._listener)
            self._reached = True

    def open(self) -> None:
        """Let go of whoever is held, and of whoever comes later."""
        listener, self._listener = self._listener, None
        if listener is not None:
            with listener, suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # A forked worker may hold it open.

    def hold(self) -> None:
        """Block the calling thread until the gate is open."""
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
