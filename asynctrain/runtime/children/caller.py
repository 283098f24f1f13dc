"""Calling a loader in a child process, and that process's side of it."""

import asyncio
import queue
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

import anyio
import torch

from ...errors import WorkerError
from ...signals import Election
from ..executor import Executor
from .connection import Connection, ConnectionEnded
from .packing import pack, unpack
from .process import ChildProcess, die, watch_the_host


class Caller:
    """Calls `function` in a process of its own. `thread` starts that process, and waits for it."""

    def __init__(self, function: Callable[[Any], Any], thread: Executor) -> None:
        self._function, self._thread = function, thread
        self._starting: Election[ChildProcess] | None = None
        self._connection: Connection | None = None
        self._has_the_function = False

    async def start(self) -> None:
        """Return once the process has imported what it needs, and is free for a call."""
        self._starting = self._starting or self._thread.submit(ChildProcess, __name__)
        child = await self._starting.wait()
        if self._connection is None:
            self._connection = Connection(child.sock, self, lambda: None, repr, _refusal)
        setup = None if self._has_the_function else (self._function, torch.get_default_dtype())
        await self._ask("start", setup)
        self._has_the_function = True

    async def __call__(self, argument: Any) -> Any:
        return await self._ask("call", argument)

    async def close(self) -> None:
        """Kill the process, whatever it is doing."""
        if self._starting is None:
            return
        with anyio.CancelScope(shield=True):
            try:
                child = await self._starting.wait()
            except OSError:  # There is no process, and `start` has said so.
                return
            child.kill()
            await self._thread.run(child.wait)
            await self._connection.close() if self._connection else child.sock.close()

    async def _ask(self, name: str, value: object) -> Any:
        assert self._starting is not None and self._connection is not None
        try:
            packed = await self._thread.run(pack, value)
        except Exception as error:
            raise _refusal(name, error) from error
        try:
            return await self._connection.ask("job", name, packed)
        except ConnectionEnded:
            how = await self._thread.run(self._starting.winner.wait)
            raise WorkerError(f"the loader's process {how}") from None


def _refusal(what: str, error: Exception) -> TypeError:
    return TypeError(
        "load and the parts must be copied to other processes, as processes=True needs: "
        f"{error}. Open files and connections inside load, or leave out processes="
    )


class _Callee:
    """The user's code is imported and called on the main thread, where it may set signals."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[str, bytes, Election[Any]]] = queue.SimpleQueue()

    async def serve(self, sock: socket.socket) -> None:
        self._connection = Connection(sock, self, die, repr, _refusal)
        await asyncio.Event().wait()

    async def job(self, name: str, packed: bytes) -> Any:
        self._jobs.put((name, packed, outcome := Election[Any]()))
        return await outcome.wait()

    def do_the_next_job(self) -> None:
        name, packed, outcome = self._jobs.get()
        try:
            outcome.nominate(self._do(name, unpack(packed)))
        except Exception as error:
            outcome.fail(error)

    def _do(self, name: str, value: Any) -> Any:
        try:
            if name == "call":
                return self._function(value)
            if value is not None:
                self._function: Callable[[Any], Any] = value[0]
                torch.set_default_dtype(value[1])
            return None
        finally:
            sys.stdout.flush()
            sys.stderr.flush()


def main(descriptor: int, host: int) -> None:
    """The other end of a `Caller`. It ends by being killed."""
    watch_the_host(host)
    torch.set_num_threads(1)  # The processes are the parallelism.
    sock, callee = socket.socket(fileno=descriptor), _Callee()
    sock.set_inheritable(False)
    threading.Thread(target=asyncio.run, args=[callee.serve(sock)], daemon=True).start()
    while True:
        callee.do_the_next_job()
