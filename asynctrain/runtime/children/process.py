"""Starting a child process, and making sure of its end."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

# Not multiprocessing: a fork of a threaded host can hang, and a spawn runs the main script again.
_START = (
    "import sys; _, sock, host, *sys.path[:] = sys.argv; del sys.argv[1:]; "
    "from {} import main; main(int(sock), int(host))"
)


def check_for_children(option: str, instead: str) -> None:
    if not hasattr(os, "killpg"):
        raise ValueError(f"{option} needs POSIX process groups, which Windows lacks; {instead}")


class ChildProcess:
    """Runs the `main` of a module. Its methods block, but for `kill` and `is_stopped`."""

    def __init__(self, module: str) -> None:
        command = [sys.executable, "-c", _START.format(module)]
        self.sock, theirs = socket.socketpair()
        self.sock.settimeout(None)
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

    def is_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP holds it. This does not block."""
        with suppress(AttributeError, ChildProcessError):  # macOS has no waitid before Python 3.13.
            return bool(
                os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            )
        return False

    def kill(self) -> None:
        if not self._gone:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)


def watch_the_host(host: int) -> None:
    """Die with the host. The socket would stay open for as long as its forks hold it."""

    def watch() -> None:
        while os.getppid() == host:
            time.sleep(0.2)
        die()

    threading.Thread(target=watch, daemon=True).start()


def die() -> NoReturn:
    os.killpg(0, signal.SIGKILL)  # The group is this process and its DataLoaders' workers.
    raise SystemExit
