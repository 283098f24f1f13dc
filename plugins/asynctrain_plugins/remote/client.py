"""The worker's side of a parameter server that runs in another process."""

import json
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist

from asynctrain import StateError

from ..checks import check_seconds
from ..compression import BUNDLED, Compression
from ..parameter_server.messages import JoinReply, JoinRequest, Payload, Push
from . import handshake
from .connection import WORKER, Connection, read_shapes
from .handshake import (
    GREETING_KEY,
    PROTOCOL,
    REQUESTS_KEY,
    SETUP_SECONDS,
    find_token,
    get_field,
    sanitize,
)

T = TypeVar("T")
if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


class Connector:
    """One attempt to reach a server, which is abandoned at `deadline` or when `closed` is set.

    `deadline` is a `time.monotonic` value, and `waited` is the seconds spent on earlier attempts. A
    server that cannot be reached raises ConnectionError. A refusal raises PermissionError if the
    token was wrong, and otherwise ValueError.
    """

    def __init__(
        self, host: str, port: int, deadline: float, closed: threading.Event, waited: float = 0
    ) -> None:
        self._host, self._port, self._deadline, self._closed = host, port, deadline, closed
        self._waited = waited
        self._store: Any = None

    def greeting(self) -> dict[str, Any]:
        """Return the settings that the server publishes, without asking to connect."""
        return self._call_with_deadline(self._read_greeting)

    def connect(self, token: str | None) -> tuple[dict[str, Any], Connection]:
        """Perform the handshake, and return the server's greeting and the new connection."""
        return self._call_with_deadline(lambda: self._handshake(token))

    def _read_greeting(self) -> dict[str, Any]:
        # Probe with a plain socket first. TCPStore's own retries cannot be interrupted, and they
        # flood standard error.
        left = max(self._deadline - time.monotonic(), 0.1)
        with socket.create_connection((self._host, self._port), min(left, 2.0)) as probe:
            self._local_ip, self._server_ip = probe.getsockname()[0], probe.getpeername()[0]
        # TCPStore does a reverse DNS lookup, so later attempts allow longer for a slow resolver.
        timeout = min(left, 2.0 + self._waited)
        self._store = dist.TCPStore(self._server_ip, self._port, timeout=timedelta(seconds=timeout))
        self._store.set_timeout(timedelta(seconds=SETUP_SECONDS))
        if not self._store.check([GREETING_KEY]):
            raise ConnectionError("what listens there is not a parameter server")
        return handshake.read_greeting(self._store.get(GREETING_KEY))

    def _handshake(self, token: str | None) -> tuple[dict[str, Any], Connection]:
        greeting, name = self._read_greeting(), secrets.token_hex(16)
        proof = handshake.sign(token, greeting["challenge"], name)
        request = {"protocol": PROTOCOL, "name": name, "proof": proof, "dialled": self._server_ip}
        self._store.queue_push(REQUESTS_KEY, json.dumps(request))
        while not self._store.check([f"{name}/answer"]):
            if self._closed.wait(0.005) or time.monotonic() > self._deadline:
                raise ConnectionError("it did not answer")
        answer = handshake.parse(self._store.get(f"{name}/answer"))
        if "error" in answer:
            self._store.delete_key(f"{name}/answer")
            raise _Refused(answer)
        store = dist.PrefixStore(name, self._store)
        timeout, max_bytes = greeting["timeout"], greeting["max_bytes"]
        return greeting, Connection(store, WORKER, self._local_ip, timeout, max_bytes)

    def _call_with_deadline(self, call: Callable[[], T]) -> T:
        """Run `call` on a thread, since TCPStore hangs on a peer that accepts and stays silent."""
        outcome: Future[T] = Future()

        def attempt() -> None:
            try:
                outcome.set_result(call())
            except _Refused as refused:
                kind = PermissionError if refused.args[0].get("is_token") else ValueError
                outcome.set_exception(kind(sanitize(refused.args[0]["error"])))
            except (OSError, RuntimeError) as error:
                outcome.set_exception(ConnectionError(str(error).partition("\n")[0]))
            except Exception as error:
                outcome.set_exception(error)
            finally:
                self._store = None

        thread = threading.Thread(target=attempt, name="asynctrain-dial", daemon=True)
        thread.start()
        while not (self._closed.is_set() or time.monotonic() > self._deadline or outcome.done()):
            wait([outcome], 0.05)
        thread.join(0.5)
        if not outcome.done():
            raise ConnectionError("it did not answer")
        return outcome.result()


class _Refused(Exception):
    """Carries the server's answer when it rejects a connection request."""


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
