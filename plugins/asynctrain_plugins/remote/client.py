"""The worker's side of a parameter server that runs in another process."""

import random
import ssl as tls
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from asynctrain import StateError

from ..checks import check_seconds
from ..compression import BUNDLED, Compression
from ..parameter_server.messages import JoinReply, JoinRequest, Payload, Push
from .connection import Connection, get_field, is_a_name, read_as
from .handshake import call, check_context, dial, find_token, greet

T = TypeVar("T")
if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


_SEEN = {"lineage": str, "version": int}


class RemoteServer:
    """The address of a parameter server in another process.

    Use it as `ParameterServerHook(RemoteServer(address))`. No connection is made until a run
    starts.

    Args:
        address: The server's "host:port".
        token: The server's token. Defaults to the environment variable ASYNCTRAIN_TOKEN.
        name: What the server's logs and `stats.workers` call this worker. By default, each run has
            a name of its own.
        ssl: A client's context, with which to check the server's certificate besides its token.
        timeout: How many seconds to keep retrying a server that cannot be reached, at the start or
            later. After that the run fails with a ConnectionError.

    Raises:
        ValueError: `address` is not "host:port", or `timeout` is not between 0.001 and 1e8.
        TypeError: `token` is not a string.
    """

    def __init__(
        self,
        address: str,
        token: str | None = None,
        *,
        name: str | None = None,
        ssl: tls.SSLContext | None = None,
        timeout: float = 30.0,
    ) -> None:
        if name is not None and not (name and is_a_name(name)):
            raise ValueError(f"name must be a printable text of up to 200 characters; got {name!r}")
        self.name, self._context = name, check_context(ssl)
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
        self.seen: dict[str, Any] = {}
        self.missing = 0
        self._latest = Push()
        self._unsent: Push | None = None

    def is_lockstep(self) -> bool:
        """Ask the server whether its staleness is 0, without joining it."""
        return self._retry(self._ask_for_the_staleness) == 0

    def join(self, request: JoinRequest, initial: Callable[[], Payload]) -> JoinReply:
        self._join_request, self._initial = request, initial
        self.seen = {"lineage": request.lineage, "version": request.version}
        self._retry(self._flush)
        request.is_returning = True
        with self._lock:
            if not self._closed.is_set():
                self._heartbeat_thread.start()
        return self._join_reply

    def push(self, push: Push) -> None:
        self._latest = self._unsent = replace(push, number=self._latest.number + 1)
        self._retry(self._flush)

    def pull(self, urgent: bool, is_leaving: bool = False) -> Payload | None:
        def attempt(seconds: float) -> Payload | None:
            request = {"request": "pull", "urgent": urgent, "is_leaving": is_leaving}
            fields, payload = call(self._flush(seconds), request)
            self.missing = get_field(fields, "missing", int)
            if not fields.get("is_answered"):
                return None
            self.seen = {name: get_field(fields, name, kind) for name, kind in _SEEN.items()}
            return payload

        return self._retry(attempt)

    def cancel(self) -> None:
        """Stop trying to reach the server. Unlike `leave`, this does not block."""
        self._closed.set()
        if (connection := self._connection) is not None:
            connection.interrupt()

    def leave(self) -> None:
        self.cancel()
        with self._lock:
            self._disconnect()
        if self._heartbeat_thread.is_alive():
            self._heartbeat_thread.join()

    def _retry(self, attempt: Callable[[float], T]) -> T:
        """Call `attempt` with the seconds that are left of `timeout` since the first failure."""
        server, pause, since = self._server, 0.05, None
        while not self._closed.is_set():
            was_connected, began = self._connection is not None, time.monotonic()
            try:
                with self._lock:
                    return attempt(max((since or began) + server.timeout - began, 0.1))
            except (PermissionError, ValueError, StateError) as error:
                self._disconnect()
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

    def _greet(self, seconds: float) -> tuple[Connection, dict[str, Any]]:
        server = self._server
        connection = self._connection = dial(*server._where, seconds)
        if self._closed.is_set():
            raise ConnectionError("the run has ended")
        return connection, greet(connection, server._where[0], server._token, server._context)

    def _ask_for_the_staleness(self, seconds: float) -> object:
        _, settings = self._greet(seconds)
        self._disconnect()
        return settings.get("staleness")

    def _flush(self, seconds: float) -> Connection:
        """Connect if necessary, deliver any unsent push, and return the connection."""
        connection = self._connection or self._connect(seconds)
        if (push := self._unsent) is not None:
            fields = {
                name: getattr(push, name) for name in vars(push) if name not in vars(Payload())
            }
            call(connection, {"request": "push", **fields}, push)
            self._unsent = None
        return connection

    def _connect(self, seconds: float) -> Connection:
        """Open a connection, join the server, and work out whether a push must be sent again."""
        connection, greeting = self._greet(seconds)
        request = vars(self._join_request) | self.seen
        request["compression"] = _describe(self._compression)
        is_first = call(connection, request)[0].get("needs_weights")
        fields, _ = call(connection, {}, self._initial() if is_first else None)
        self._join_reply = read_as(JoinReply, fields)
        agreed = (greeting.get("staleness") == 0, self._join_reply.shapes)
        if self._agreed not in (None, agreed):
            raise ValueError(
                "it came back with another staleness or other trainable parameters; restart this "
                "worker too"
            )
        self._agreed, self._join_request.shapes = agreed, self._join_reply.shapes
        latest = self._latest
        if self.seen["lineage"] not in (None, self._join_reply.lineage):
            # The server restarted from a worker's weights, which may already include the latest
            # push. Empty the push, so that it cannot count twice.
            latest = self._latest = replace(latest, weight=0.0, **vars(Payload()))
        if self.seen["lineage"] is None:
            self.seen = self.seen | {"lineage": self._join_reply.lineage}
        if self._join_reply.applied < latest.number:
            self._unsent = latest
        elif latest.is_last:
            self._unsent = Push(is_last=True, is_finished=latest.is_finished)
        else:
            self._unsent = None
        return connection

    def _send_heartbeats(self) -> None:
        """Keep the server from dropping a worker that is paused or in a long step."""
        pause = 0.0
        while not self._closed.wait(pause):
            connection = self._connection
            pause = 0.5 if connection is None else min(connection.timeout / 4, 5.0)
            if connection is not None and self._lock.acquire(blocking=False):
                try:
                    call(connection, {"request": "beat"})
                except (ConnectionError, ValueError):
                    connection.interrupt()  # The next push or pull fails on it, and reconnects.
                finally:
                    self._lock.release()

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()


def _describe(compression: Compression | None) -> dict[str, Any] | None:
    """Name a codec so that the server can build or find its own. Code is never sent."""
    if compression is None:
        return None
    is_bundled = type(compression) in BUNDLED.values()
    return {"name": type(compression).__name__, "settings": vars(compression) if is_bundled else {}}
