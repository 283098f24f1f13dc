"""Serving a parameter server on the network: listening, accepting workers and saving."""

import asyncio
import hmac
import ipaddress
import json
import math
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import anyio
import torch.distributed as dist

from asynctrain import Election, get_logger

from ..compression import BUNDLED, Compression
from ..parameter_server.messages import JoinRequest, Payload, Push
from ..parameter_server.server_state import ServerSession, ServerState
from ..tensors import Layout
from . import handshake
from .archive import Archive
from .connection import SERVER, WORKER, Connection, check_size, read_shapes
from .handshake import GREETING_KEY, PROTOCOL, REQUESTS_KEY, TOKEN_VARIABLE, get_field, sanitize


class WorkerHandler:
    """Passes one remote worker's requests to its `ServerSession`, and sends back the replies.

    A request is acted on only after all of it has arrived, so a worker that dies while sending
    leaves the weights unchanged.
    """

    def __init__(
        self, server: ServerState, connection: Connection, compressions: Sequence[Compression]
    ) -> None:
        self.session: ServerSession | None = None
        self._server, self._connection, self._compressions = server, connection, compressions

    def accept(self) -> ServerSession:
        """Check the worker's model, take its weights if the server has none, and register it."""
        fields, _ = self._connection.receive()
        request = JoinRequest(
            run=get_field(fields, "run", str),
            replica=get_field(fields, "replica", int),
            size=get_field(fields, "size", int),
            forms=_get_strings(fields, "forms"),
            frozen=_get_strings(fields, "frozen"),
            shapes=read_shapes(fields),
            is_returning=get_field(fields, "is_returning", bool),
        )
        check_size("a model", request.size, self._connection.max_bytes)
        compression = self._find_compression(get_field(fields, "compression", dict | None))
        self.session = ServerSession(self._server, compression)
        with self._server.condition:
            self._server.check_model(request)
        self._connection.send({"needs_weights": (is_first := self._server.store is None)})
        _, initial = self._connection.receive()
        dense = initial.dense
        if is_first and not (
            dense is not None
            and dense.is_floating_point()
            and dense.shape == (Layout(request.shapes).size,)
        ):
            raise ValueError("the first worker's weights are not of the shapes that it declared")
        self._connection.send(vars(self.session.join(request, lambda: initial)))
        return self.session

    def serve(self, session: ServerSession) -> None:
        """Answer requests until the connection fails or the same worker connects again.

        A heartbeat is neither a push nor a pull, and gets an empty reply.
        """
        while not session.has_left:
            fields, payload = self._connection.receive()
            reply = None
            match fields.get("request"):
                case "push":
                    session.push(self._read_push(fields, payload))
                case "pull":
                    reply = session.pull(get_field(fields, "urgent", bool))
            self._connection.send({"is_answered": reply is not None}, reply)

    @property
    def is_done(self) -> bool:
        """Whether the worker has sent its last push, so that a disconnect is expected."""
        return self.session is not None and self.session.is_done

    def refuse(self, error: Exception) -> None:
        """End the worker's session, and try to tell it why."""
        self.leave()
        # The worker may still be sending instead of listening, so do not wait long for it.
        self._connection.timeout = min(self._connection.timeout, 2.0)
        with suppress(ConnectionError, ValueError):
            self._connection.send({"error": sanitize(error)})

    def leave(self) -> None:
        if self.session is not None:
            self.session.leave()

    def _read_push(self, fields: dict[str, Any], payload: Payload) -> Push:
        assert self._server.store is not None
        flat, dense = self._server.store.flat, payload.dense
        push = Push(
            **vars(payload),
            weight=get_field(fields, "weight", int | float),
            schedule_step=get_field(fields, "schedule_step", int),
            is_last=get_field(fields, "is_last", bool),
            number=get_field(fields, "number", int),
        )
        fits = dense is None or (dense.shape, dense.dtype) == (flat.shape, flat.dtype)
        is_empty = dense is None and payload.encoded is None
        if not (fits and 0 <= push.weight < math.inf) or (push.weight and is_empty):
            raise ValueError("a push does not fit the server's weights")
        return push

    def _find_compression(self, wanted: dict[str, Any] | None) -> Compression | None:
        if wanted is None:
            return None
        name = get_field(wanted, "name", str)
        for custom in self._compressions:
            if type(custom).__name__ == name:
                return custom
        if name in BUNDLED:
            return BUNDLED[name](**get_field(wanted, "settings", dict))
        raise ValueError(
            f"the server has no compression named {name!r:.80}. Code is never sent, so give it one "
            "of its own, with serve(compressions=[...])"
        )


def _get_strings(fields: dict[str, Any], name: str) -> dict[str, str]:
    texts = get_field(fields, name, dict)
    return {key: get_field(texts, key, str) for key in texts}


_POLL_SECONDS = 0.02
_MAX_REQUEST_BYTES = 4096


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """The checked arguments of `ParameterServer.serve`."""

    host: str
    port: int
    token: str | None = field(repr=False)
    timeout: float
    max_bytes: int
    checkpoint: Path | None
    save_every: float
    compressions: Sequence[Compression]


class Service:
    """Makes a `ServerState` available to remote workers.

    One thread accepts workers and saves checkpoints, and each worker gets a thread of its own. Only
    `running` executes on the event loop.
    """

    def __init__(self, server: ServerState, options: ServeOptions) -> None:
        self._server, self._options = server, options
        self._challenge = secrets.token_hex(16)
        self._stopping = threading.Event()
        self._workers: dict[threading.Thread, Connection | None] = {}
        self._store: Any = None
        self._log = get_logger()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[str]:
        """Serve for the length of the block, and yield the address as "host:port"."""
        address: Election[str] = Election()
        failures: list[BaseException] = []
        thread = threading.Thread(target=self._main, args=(address, failures), daemon=True)
        thread.start()
        try:
            yield await address.wait()
        finally:
            self._stopping.set()
            cancellation = None
            while thread.is_alive():  # Wait even if cancelled, so that the final state is saved.
                try:
                    with anyio.CancelScope(shield=True):
                        await anyio.sleep(0.002)
                except asyncio.CancelledError as error:
                    cancellation = error
            if cancellation is not None:
                raise cancellation
        if failures:
            raise failures[0]

    def _main(self, address: Election[str], failures: list[BaseException]) -> None:
        try:
            with ExitStack() as stack:
                folder = self._options.checkpoint
                archive = None if folder is None else Archive(folder)
                if archive is not None:
                    stack.callback(archive.close)
                    if (state := archive.read()) is not None:
                        self._server.load_state_dict(state)
                        self._log.info("resumed", version=self._server.stats.version)
                self._saved = self._server.stats
                stack.callback(self._save, archive)
                address.nominate(self._listen(stack))
                self._accept_until_stopped(archive)
        except BaseException as error:
            if not address.fail(error):
                self._log.error("the server failed", error=repr(error))
                failures.append(error)

    def _listen(self, stack: ExitStack) -> str:
        """Start the TCPStore, publish the greeting, and return the address."""
        options = self._options
        host, port = options.host, options.port
        try:
            family, *_, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._ip = ipaddress.ip_address(where[0])
            if not self._ip.is_loopback and options.token is None:
                raise ValueError(
                    f"a server on {host} can be reached from other machines, so it needs a "
                    f"token. Set {TOKEN_VARIABLE}, or pass one, here and in each worker"
                )
            listener = socket.create_server(where, family=family, backlog=1024)
        except OSError as error:
            raise OSError(f"cannot listen on {host}:{port}: {error}") from None
        port = listener.getsockname()[1]
        # A forked process, such as a DataLoader worker, may hold a copy of the socket. An explicit
        # shutdown frees the port even then.
        stack.callback(_shut_down, listener.dup())
        stack.callback(self._close)
        # TCPStore would listen on every interface unless it is handed a socket.
        self._store = dist.TCPStore(
            str(self._ip),
            port,
            is_master=True,
            timeout=timedelta(seconds=handshake.SETUP_SECONDS),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        greeting = {"protocol": PROTOCOL, "challenge": self._challenge, "timeout": options.timeout}
        greeting |= {"staleness": self._server.staleness, "max_bytes": options.max_bytes}
        self._store.set(GREETING_KEY, json.dumps(greeting))
        name = socket.gethostname() if self._ip.is_unspecified else host
        return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"

    def _accept_until_stopped(self, archive: Archive | None) -> None:
        due = time.monotonic() + self._options.save_every
        while not self._stopping.wait(_POLL_SECONDS):
            for _ in range(self._store.queue_len(REQUESTS_KEY)):
                self._answer_request(self._store.queue_pop(REQUESTS_KEY, False))
            for ended in [thread for thread in list(self._workers) if not thread.is_alive()]:
                del self._workers[ended]
            if time.monotonic() > due:
                try:
                    self._save(archive)
                except Exception as error:  # Keep serving, since the weights are still in memory.
                    self._log.error("could not save, and will try again", error=repr(error))
                due = time.monotonic() + self._options.save_every

    def _answer_request(self, raw: bytes) -> None:
        """Check one connection request, and start a thread for the worker if it is valid."""
        name, answer = None, {}
        try:
            request = handshake.parse(raw[:_MAX_REQUEST_BYTES])
            name = handshake.get_nonce(request, "name")
            handshake.check_protocol(request, "worker", "server")
            proof = get_field(request, "proof", str).encode(errors="replace")
            expected = handshake.sign(self._options.token, self._challenge, name).encode()
            if self._options.token is not None and not hmac.compare_digest(proof, expected):
                raise PermissionError(
                    f"the token is wrong or missing; give the worker the server's, as token= or "
                    f"in {TOKEN_VARIABLE}"
                )
            # gloo must advertise one address to the worker. On a wildcard host, use the one that
            # the worker has just reached us at.
            reached_at = ipaddress.ip_address(get_field(request, "dialled", str))
            host = str(reached_at if self._ip.is_unspecified else self._ip)
        except (ValueError, PermissionError) as error:
            self._log.warning("refused a worker", why=sanitize(error))
            answer = {"error": sanitize(error), "is_token": isinstance(error, PermissionError)}
        else:
            thread = threading.Thread(target=self._serve_worker, args=(name, host), daemon=True)
            self._workers[thread] = None
            thread.start()
        if name is not None:
            self._store.set(f"{name}/answer", json.dumps(answer))

    def _serve_worker(self, name: str, host: str) -> None:
        """Run one worker's connection to its end, and then delete its keys from the store."""
        options, log = self._options, self._log.bind(worker=name[:8])
        connection, handler = None, None
        try:
            # A client of its own, because waiting for this worker would block a shared one.
            store = dist.PrefixStore(name, self._store.clone())
            connection = Connection(store, SERVER, host, options.timeout, options.max_bytes)
            self._workers[threading.current_thread()] = connection
            handler = WorkerHandler(self._server, connection, options.compressions)
            if not self._stopping.is_set():
                session = handler.accept()
                log.info("a worker joined", workers=len(self._server.sessions))
                handler.serve(session)
        except ConnectionError as error:
            if self._stopping.is_set() or (handler and handler.is_done):
                log.info("a worker left")
            else:
                log.warning("dropped a worker", why=sanitize(error))
        except Exception as error:
            log.warning("refused a worker", why=sanitize(error))
            if handler is not None:
                handler.refuse(error)
        finally:
            if handler is not None:
                handler.leave()
            if connection is not None:
                connection.close()
            for key in ("answer", f"0/{SERVER}", f"0/{WORKER}"):
                with suppress(RuntimeError):
                    self._store.delete_key(f"{name}/{key}")

    def _close(self) -> None:
        self._stopping.set()
        for connection in filter(None, list(self._workers.values())):
            connection.close()
        for thread in list(self._workers):
            thread.join()
        self._store = None

    def _save(self, archive: Archive | None) -> None:
        stats = self._server.stats
        if archive is not None and stats != self._saved:
            archive.write(self._server.state_dict())
            self._saved = stats
            self._log.info("saved", version=stats.version, path=str(archive.path))


def _shut_down(listener: socket.socket) -> None:
    with listener, suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)
