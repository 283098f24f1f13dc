"""A server's life on the network: it listens, gives each worker a thread, and saves."""

import asyncio
import hmac
import ipaddress
import json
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

from ..compression import Compression
from ..parameter_server.hub import Hub
from . import handshake
from .archive import Archive
from .attendant import Attendant
from .handshake import GREETING, KNOCKS, PROTOCOL, TOKEN_VARIABLE, explain, take
from .line import SERVER, Line

_POLL = 0.02
_MAX_KNOCK = 4096


@dataclass(kw_only=True, eq=False)
class Service:
    """Everything but `running` is done on threads of its own."""

    hub: Hub
    host: str
    port: int
    token: str | None = field(repr=False)
    timeout: float
    max_bytes: int
    checkpoint: Path | None
    save_every: float
    compressions: Sequence[Compression]

    def __post_init__(self) -> None:
        self._challenge = secrets.token_hex(16)
        self._stopping = threading.Event()
        self._workers: dict[threading.Thread, Line | None] = {}
        self._store: Any = None
        self._log = get_logger()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[str]:
        address: Election[str] = Election()
        failures: list[BaseException] = []
        thread = threading.Thread(target=self._live, args=(address, failures), daemon=True)
        thread.start()
        try:
            yield await address.wait()
        finally:
            self._stopping.set()
            cancellation = None
            while thread.is_alive():  # Whatever cancels the caller, the last state is saved.
                try:
                    with anyio.CancelScope(shield=True):
                        await anyio.sleep(0.002)
                except asyncio.CancelledError as error:
                    cancellation = error
            if cancellation is not None:
                raise cancellation
        for failure in failures:
            raise failure

    def _live(self, address: Election[str], failures: list[BaseException]) -> None:
        try:
            with ExitStack() as stack:
                archive = None if self.checkpoint is None else Archive(self.checkpoint)
                if archive is not None:
                    stack.callback(archive.close)
                    if (state := archive.read()) is not None:
                        self.hub.load_state_dict(state)
                        self._log.info("resumed", version=self.hub.stats.version)
                self._saved = self.hub.stats
                stack.callback(self._save, archive)
                address.nominate(self._listen(stack))
                self._answer_until_stopped(archive)
        except BaseException as error:
            if not address.fail(error):
                self._log.error("the server failed", error=repr(error))
                failures.append(error)

    def _listen(self, stack: ExitStack) -> str:
        try:
            family, *_, where = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            self._ip = ipaddress.ip_address(where[0])
            if not self._ip.is_loopback and self.token is None:
                raise ValueError(
                    f"a server on {self.host} can be reached from other machines, so it needs a "
                    f"token. Set {TOKEN_VARIABLE}, or pass one, here and in each worker"
                )
            listener = socket.create_server(where, family=family, backlog=1024)
        except OSError as error:
            raise OSError(f"cannot listen on {self.host}:{self.port}: {error}") from None
        port = listener.getsockname()[1]
        # A forked process, such as a DataLoader's, may hold a copy that would keep the port.
        stack.callback(_shut_down, listener.dup())
        stack.callback(self._close)
        # Given no socket, the store would listen on every interface.
        self._store = dist.TCPStore(
            str(self._ip),
            port,
            is_master=True,
            timeout=timedelta(seconds=handshake.SECONDS),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        greeting = {"protocol": PROTOCOL, "challenge": self._challenge, "timeout": self.timeout}
        greeting |= {"staleness": self.hub.staleness, "max_bytes": self.max_bytes}
        self._store.set(GREETING, json.dumps(greeting))
        name = socket.gethostname() if self._ip.is_unspecified else self.host
        return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"

    def _answer_until_stopped(self, archive: Archive | None) -> None:
        due = time.monotonic() + self.save_every
        while not self._stopping.wait(_POLL):
            for _ in range(self._store.queue_len(KNOCKS)):
                self._answer(self._store.queue_pop(KNOCKS, False))
            for ended in [thread for thread in list(self._workers) if not thread.is_alive()]:
                del self._workers[ended]
            if time.monotonic() > due:
                try:
                    self._save(archive)
                except Exception as error:  # The workers' progress is safe in memory.
                    self._log.error("could not save, and will try again", error=repr(error))
                due = time.monotonic() + self.save_every

    def _answer(self, raw: bytes) -> None:
        name, answer = None, {}
        try:
            knock = handshake.parse(raw[:_MAX_KNOCK])
            name = handshake.take_name(knock, "name")
            handshake.check_protocol(knock, "worker", "server")
            proof = take(knock, "proof", str).encode(errors="replace")
            expected = handshake.prove(self.token, self._challenge, name).encode()
            if self.token is not None and not hmac.compare_digest(proof, expected):
                raise PermissionError(
                    f"the token is wrong or missing; give the worker the server's, as token= or "
                    f"in {TOKEN_VARIABLE}"
                )
            # gloo has to name one address to the worker, and this one is known to reach us.
            dialled = ipaddress.ip_address(take(knock, "dialled", str))
            host = str(dialled if self._ip.is_unspecified else self._ip)
        except (ValueError, PermissionError) as error:
            self._log.warning("refused a worker", why=explain(error))
            answer = {"error": explain(error), "is_token": isinstance(error, PermissionError)}
        else:
            thread = threading.Thread(target=self._attend, args=(name, host), daemon=True)
            self._workers[thread] = None
            thread.start()
        if name is not None:
            self._store.set(f"{name}/answer", json.dumps(answer))

    def _attend(self, name: str, host: str) -> None:
        log, line, attendant = self._log.bind(worker=name[:8]), None, None
        try:
            line = self._workers[threading.current_thread()] = self._open_line(name, host)
            attendant = Attendant(self.hub, line, self.max_bytes, self.compressions)
            if not self._stopping.is_set():
                member = attendant.admit()
                log.info("a worker joined", workers=len(self.hub.members))
                attendant.serve(member)
        except ConnectionError as error:
            if self._stopping.is_set() or (attendant and attendant.is_done):
                log.info("a worker left")
            else:
                log.warning("dropped a worker", why=explain(error))
        except Exception as error:
            log.warning("refused a worker", why=explain(error))
            if attendant is not None:
                attendant.refuse(error)
        finally:
            if attendant is not None:
                attendant.leave()
            if line is not None:
                line.close()
            for key in ("answer", f"0/{SERVER}", f"0/{1 - SERVER}"):
                with suppress(RuntimeError):
                    self._store.delete_key(f"{name}/{key}")

    def _open_line(self, name: str, host: str) -> Line:
        store = dist.PrefixStore(name, self._store.clone())  # A wait would block a shared client.
        return Line(store, SERVER, host, self.timeout, self.max_bytes)

    def _close(self) -> None:
        self._stopping.set()
        for line in filter(None, list(self._workers.values())):
            line.close()
        for thread in list(self._workers):
            thread.join()
        self._store = None

    def _save(self, archive: Archive | None) -> None:
        stats = self.hub.stats
        if archive is not None and stats != self._saved:
            archive.write(self.hub.state_dict())
            self._saved = stats
            self._log.info("saved", version=stats.version, path=str(archive.path))


def _shut_down(listener: socket.socket) -> None:
    with listener, suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)
