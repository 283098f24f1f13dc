"""Starting a child process, and making sure of its end."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from ...errors import Aborted, WorkerError
from .packing import pack, pack_error, unpack, unpack_error

# Not multiprocessing: a fork of a threaded host can hang, and a spawn runs the main script again.
_START = (
    "import sys; _, line, host, *sys.path[:] = sys.argv; del sys.argv[1:]; "
    "from asynctrain.runs.isolation.{} import main; main(int(line), int(host))"
)


class ChildProcess:
    """Runs the `main` of a module of this package. Its methods block, but for `kill`."""

    def __init__(self, module: str = "child") -> None:
        command = [sys.executable, "-c", _START.format(module)]
        self.line, theirs = socket.socketpair()
        self.line.settimeout(None)
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid()), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the host, which says how the run ends.
            )
        self._gone = False

    def wait(self) -> str:
        """Wait for it to end, end what it started, and say how it went."""
        code = self._process.wait()
        self.kill()
        self._gone = True
        if code >= 0:
            return f"exited with status {code}"
        memory = ", as happens when memory runs out" * (-code == signal.SIGKILL)
        return f"was killed by signal {-code} ({signal.strsignal(-code)}){memory}"

    def kill(self) -> None:
        if not self._gone:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)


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
            self._child = ChildProcess("process")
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
            f"load and the parts must be copied to other processes, as processes=True needs: "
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


def watch_the_host(host: int) -> None:
    """Die with the host. The line does not end with one whose own forks still hold it."""

    def watch() -> None:
        while os.getppid() == host:
            time.sleep(0.2)
        die()

    threading.Thread(target=watch, daemon=True).start()


def die() -> NoReturn:
    os.killpg(0, signal.SIGKILL)  # The group is this process and its DataLoaders' workers.
    raise SystemExit
