"""Calling a loader in a child process, and that process's side of it."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from ...errors import Aborted, WorkerError
from .packing import pack, pack_error, unpack, unpack_error
from .process import ChildProcess, watch_the_host


class Caller:
    """Calls a loader in a process of its own. One thread uses it, and any may `kill` it."""

    _line: Connection

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._child: ChildProcess | None = None
        self._killed = False

    def start(self) -> None:
        """Return once the process has imported what it needs. Later calls do nothing."""
        if self._child is None:
            setup = _copy((self._function, torch.get_default_dtype()))
            self._child = ChildProcess(__name__)
            self._line = Connection(self._child.line.detach())
            if self._killed:
                raise Aborted
            self._ask(setup)

    def __call__(self, argument: Any) -> Any:
        return self._ask(_copy(argument))

    def kill(self) -> None:
        self._killed = True
        if self._child is not None:
            self._child.kill()

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.wait()
            self._line.close()

    def _ask(self, message: bytes) -> Any:
        assert self._child is not None
        try:
            self._line.send_bytes(message)
            reply = self._line.recv_bytes()
        except (EOFError, OSError):
            raise WorkerError(f"the loader's process {self._child.wait()}") from None
        answer, error = unpack(reply)
        if error is not None:
            raise unpack_error(*error)
        return answer


def _copy(value: object) -> bytes:
    try:
        return pack(value)
    except Exception as error:
        raise TypeError(
            "load and the parts must be copied to other processes, as processes=True needs: "
            f"{error}. Open files and connections inside load, or leave out processes="
        ) from error


def main(descriptor: int, host: int) -> None:
    """The other end of a `Caller`."""
    watch_the_host(host)
    os.set_inheritable(descriptor, False)
    torch.set_num_threads(1)  # The processes are the parallelism.
    line, function = Connection(descriptor), None
    with suppress(EOFError, OSError):
        while message := line.recv_bytes():
            try:
                if function is None:
                    function, dtype = unpack(message)
                    torch.set_default_dtype(dtype)
                    message = pack((None, None))
                else:
                    message = pack((function(unpack(message)), None))
            except Exception as error:
                message = pack((None, pack_error(error)))
            for stream in (sys.stdout, sys.stderr):  # This process ends by being killed.
                stream.flush()
            line.send_bytes(message)
            del message
