"""The worker's side of a parameter server that runs in another process."""

import random
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from asynctrain import StateError

from ..checks import check_seconds
from ..compression import BUNDLED, Compression
from ..parameter_server.messages import JoinReply, JoinRequest, Payload, Push
from .connection import Connection, read_shapes
from .connector import Connector
from .handshake import find_token, get_field, sanitize

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

T = TypeVar("T")


class RemoteServer:
    """The address of a parameter server in another process.

    Use it as `ParameterServerHook(RemoteServer(address))`. No connection is made until a run
    starts.

    Args:
        address: The server's "host:port".
        token: The server's token. Defaults to the environment variable ASYNCTRAIN_TOKEN.
        timeout: How many seconds to keep retrying a server that cannot be reached, at the start or
            later. After that the run fails with a ConnectionError.

    Raises:
        ValueError: `address` is not "host:port", or `timeout` is not between 0.001 and 1e8.
        TypeError: `token` is not a string.
    """

    def __init__(self, address: str, token: str | None = None, *, timeout: float = 30.0) -> None:
        host, _, port = str(address).rpartition(":")
        if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 2**16):
            raise ValueError(f'address must be "host:port", as in "10.0.0.5:7000"; got {address!r}')
        self.address = address
        self.timeout = check_seconds("timeout", timeout)
        self._where = (host.strip("[]"), int(port))
        self._token = find_token(token)

    def __repr__(self) -> str:
        return f"RemoteServer({self.address!r})"


class RemoteSession:
    """A `Session` with a remote server, which reconnects when its connection fails.

    Pushes are numbered. After a reconnect, the latest is sent again only if the server has not
    applied it, so no push is applied twice.
    """

    _join_request: JoinRequest
    _initial: Callable[[], Payload]

    def __init__(
        self, server: RemoteServer, compression: Compression | None, log: "FilteringBoundLogger"
    ) -> None:
        self._server, self._compression, self._log = server, compression, log.try_unbind("step")
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._heartbeat_thread = threading.Thread(
            target=self._send_heartbeats, name="asynctrain-heart", daemon=True
        )
        self._connection: Connection | None = None
        self._agreed: tuple[bool, dict[str, list[int]]] | None = None
        """Whether the server is lock-step, and its layout. A reconnect must find the same."""
        self._lineage = ""
        self._latest = Push()
        self._unsent: Push | None = None

    def is_lockstep(self) -> bool:
        """Ask the server whether its staleness is 0, without joining it."""
        return self._retry(lambda connector: connector.greeting().get("staleness") == 0)

    def join(self, request: JoinRequest, initial: Callable[[], Payload]) -> JoinReply:
        self._join_request, self._initial = request, initial
        self._retry(self._flush)
        request.is_returning = True
        with self._lock:
            if not self._closed.is_set():
                self._heartbeat_thread.start()
        return self._join_reply

    def push(self, push: Push) -> None:
        self._latest = self._unsent = replace(push, number=self._latest.number + 1)
        self._retry(self._flush)

    def pull(self, urgent: bool) -> Payload | None:
        request = {"request": "pull", "urgent": urgent}
        fields, payload = self._retry(lambda connector: _call(self._flush(connector), request))
        return payload if fields.get("is_answered") else None

    def cancel(self) -> None:
        """Stop trying to reach the server. Unlike `leave`, this does not block."""
        self._closed.set()

    def leave(self) -> None:
        self.cancel()
        self._disconnect()
        with self._lock:
            self._disconnect()
        if self._heartbeat_thread.is_alive():
            self._heartbeat_thread.join()

    def _retry(self, attempt: Callable[[Connector], T]) -> T:
        """Call `attempt` with exponential backoff, until `timeout` after the first failure."""
        server, pause, since = self._server, 0.05, None
        while not self._closed.is_set():
            was_connected, began = self._connection is not None, time.monotonic()
            start = since or began
            connector = Connector(
                *server._where, start + server.timeout, self._closed, began - start
            )
            try:
                with self._lock:
                    return attempt(connector)
            except (PermissionError, ValueError) as error:
                raise type(error)(f"the server at {server.address} refused: {error}") from None
            except ConnectionError as error:
                self._disconnect()
                if since is None and self._agreed is not None and not self._closed.is_set():
                    self._log.warning("lost the server, and will try again", why=str(error))
                since = since or (time.monotonic() if was_connected else began)
                if (left := since + server.timeout - time.monotonic()) <= 0:
                    raise ConnectionError(
                        f"could not reach the server at {server.address} in {server.timeout:g} s: "
                        f"{error}. Check that it is running, or raise timeout="
                    ) from None
                # The jitter keeps the workers from all reaching a restarted server at once.
                self._closed.wait(min(left, pause * random.SystemRandom().uniform(0.5, 1)))
                pause = min(2 * pause, 2.0)
        raise StateError("the run has ended")

    def _flush(self, connector: Connector) -> Connection:
        """Connect if necessary, deliver any unsent push, and return the connection."""
        connection = self._connection or self._connect(connector)
        if (push := self._unsent) is not None:
            fields = {
                name: getattr(push, name) for name in vars(push) if name not in vars(Payload())
            }
            _call(connection, {"request": "push", **fields}, push)
            self._unsent = None
        return connection

    def _connect(self, connector: Connector) -> Connection:
        """Open a connection, join the server, and work out whether a push must be sent again."""
        greeting, connection = connector.connect(self._server._token)
        self._connection = connection
        if self._closed.is_set():
            raise ConnectionError("the run has ended")
        request = vars(self._join_request) | {"compression": _describe(self._compression)}
        is_first = _call(connection, request)[0].get("needs_weights")
        fields, _ = _call(connection, {}, self._initial() if is_first else None)
        self._join_reply = JoinReply(
            shapes=read_shapes(fields),
            schedule_step=get_field(fields, "schedule_step", int),
            applied=get_field(fields, "applied", int),
            lineage=get_field(fields, "lineage", str),
        )
        agreed = (greeting.get("staleness") == 0, self._join_reply.shapes)
        if self._agreed not in (None, agreed):
            raise ValueError(
                "it came back with another staleness or other trainable parameters; restart this "
                "worker too"
            )
        self._agreed, self._join_request.shapes = agreed, self._join_reply.shapes
        latest, lineage, self._lineage = self._latest, self._lineage, self._join_reply.lineage
        if lineage != self._lineage:
            # The server restarted from a worker's weights, which may already include the latest
            # push. Empty the push, so that it cannot count twice.
            latest = self._latest = Push(is_last=latest.is_last, number=latest.number)
        if self._join_reply.applied < latest.number:
            self._unsent = latest
        else:
            self._unsent = Push(is_last=True) if latest.is_last else None
        return connection

    def _send_heartbeats(self) -> None:
        """Keep the server from dropping a worker that is paused or in a long step."""
        pause = 0.0
        while not self._closed.wait(pause):
            connection = self._connection
            pause = 0.5 if connection is None else min(connection.timeout / 4, 5.0)
            if connection is not None and self._lock.acquire(blocking=False):
                try:
                    _call(connection, {"request": "beat"})
                except (ConnectionError, ValueError):
                    connection.close()  # The next push or pull fails on it, and reconnects.
                finally:
                    self._lock.release()

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()


def _call(
    connection: Connection, request: dict[str, Any], payload: Payload | None = None
) -> tuple[dict[str, Any], Payload]:
    """Send a request and return the reply. An error from the server is raised as ValueError."""
    connection.send(request, payload)
    fields, reply = connection.receive()
    if "error" in fields:
        raise ValueError(sanitize(fields["error"]))
    return fields, reply


def _describe(compression: Compression | None) -> dict[str, Any] | None:
    """Name a codec so that the server can build or find its own. Code is never sent."""
    if compression is None:
        return None
    is_bundled = type(compression) in BUNDLED.values()
    return {"name": type(compression).__name__, "settings": vars(compression) if is_bundled else {}}
