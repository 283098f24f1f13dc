"""Serving a parameter server on the network: listening, accepting workers and saving."""

import asyncio
import ipaddress
import math
import socket
import ssl
import threading
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from asynctrain import Election, get_logger

from ..compression import Compression
from ..parameter_server.server_state import ServerState
from .archive import Archive
from .connection import Connection, sanitize
from .handler import WorkerHandler
from .handshake import REFUSALS, Gatekeeper, check_strength

_POLL_SECONDS = 0.02
_MAX_STRANGERS = 128  # Connections that have yet to prove the token. One more ends the oldest.


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """The checked arguments of `ParameterServer.serve`."""

    host: str
    port: int
    token: str | None = field(repr=False)
    context: ssl.SSLContext | None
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
        self._stopping = threading.Event()
        self._workers: dict[threading.Thread, Connection] = {}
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
                self._saved = self._server.changes
                stack.callback(self._save, archive)
                address.nominate(self._listen(stack))
                self._accept_until_stopped(archive)
        except BaseException as error:
            if not address.fail(error):
                self._log.error("the server failed", error=repr(error))
                failures.append(error)

    def _listen(self, stack: ExitStack) -> str:
        """Return the address."""
        options = self._options
        host, port = options.host, options.port
        try:
            family, *_, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            check_strength(options.token, ip := str(where[0]))
            self._listener = socket.create_server(where, family=family, backlog=1024)
        except OSError as error:
            raise OSError(f"cannot listen on {host}:{port}: {error}") from None
        stack.callback(self._close)
        self._listener.settimeout(_POLL_SECONDS)
        limits = {"timeout": options.timeout, "max_bytes": options.max_bytes}
        settings = {"staleness": self._server.staleness, **limits}
        self._gatekeeper = Gatekeeper(options.token, options.context, settings)
        name = socket.gethostname() if ipaddress.ip_address(ip).is_unspecified else host
        return f"{f'[{name}]' if ':' in name else name}:{self._listener.getsockname()[1]}"

    def _accept_until_stopped(self, archive: Archive | None) -> None:
        self._due = time.monotonic() + self._options.save_every
        while not self._stopping.is_set():
            try:
                self._accept()
            except TimeoutError:
                pass
            except (OSError, RuntimeError):  # It has no descriptor or thread left for the moment.
                self._stopping.wait(_POLL_SECONDS)
            if time.monotonic() > self._due:
                self._due = math.inf
                try:
                    self._save(archive)
                except Exception as error:  # Keep serving, since the weights are still in memory.
                    self._log.error("could not save, and will try again", error=repr(error))
                self._due = min(self._due, time.monotonic() + self._options.save_every)

    def _accept(self) -> None:
        self._workers = {t: each for t, each in self._workers.items() if t.is_alive()}
        with ExitStack() as unless_served:
            sock, (peer, *_) = self._listener.accept()
            unless_served.enter_context(sock)
            unless_served.callback((connection := self._gatekeeper.connection(sock)).close)
            thread = threading.Thread(target=self._serve, args=(connection, peer), daemon=True)
            thread.start()
            unless_served.pop_all()
        self._workers[thread] = connection
        for stranger in [c for c in self._workers.values() if not c.is_open][:-_MAX_STRANGERS]:
            stranger.interrupt()

    def _serve(self, connection: Connection, peer: str) -> None:
        """Run one worker's connection to its end."""
        handler = WorkerHandler(self._server, connection, self._options.compressions)
        log, refusal = self._log.bind(peer=peer), None
        try:
            self._gatekeeper.admit(connection)
            session = handler.accept()
            log = log.bind(worker=session.worker)
            log.info("a worker joined", workers=len(self._server.sessions))
            handler.serve(session)
        except ConnectionError as error:
            is_a_probe = connection.is_open and handler.session is None
            if self._stopping.is_set() or (handler.session and handler.session.is_done):
                log.info("a worker left")
                if self._server.min_workers > 1:  # It has to count after a restart too.
                    self._due = 0
            elif not is_a_probe:
                news = "dropped a worker" if connection.is_open else "refused a worker"
                log.warning(news, why=sanitize(error))
        except Exception as error:
            log.warning("refused a worker", why=sanitize(error))
            kind = next((name for name in REFUSALS if isinstance(error, REFUSALS[name])), None)
            refusal = {"error": sanitize(error), "kind": kind}
        finally:
            if handler.session is not None:
                handler.session.leave()
            connection.close(refusal)

    def _close(self) -> None:
        self._stopping.set()
        # This frees the port even if a forked process, such as a DataLoader's, has the socket.
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        for connection in self._workers.values():
            connection.interrupt()
        for thread in self._workers:
            thread.join()

    def _save(self, archive: Archive | None) -> None:
        stats, changes = self._server.stats, self._server.changes
        if archive is not None and changes != self._saved:
            archive.write(self._server.state_dict())
            self._saved = changes
            self._log.info("saved", version=stats.version, path=str(archive.path))
