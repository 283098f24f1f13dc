"""Keeping two writers of checkpoints out of one folder."""

import os
from os import PathLike
from pathlib import Path

from ..errors import CheckpointError

_LOCK_FILE = ".asynctrain.lock"

_held: set[int] = set()


def _let_go_in_a_fork() -> None:
    """A DataLoader's worker would keep the lock of a killed run, and refuse its restart."""
    while _held:
        os.close(_held.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_a_fork)


class FolderLock:
    """Keeps runs and servers from writing to a folder, until it is released or its process ends.

    This is for a plugin that keeps files of its own. It makes the folder if need be, so use it
    off the loop.

    Args:
        folder: The folder. The lock is the kernel's, on the folder itself. Windows cannot lock a
            folder, so there it is on a file in it, `.asynctrain.lock`.

    Raises:
        CheckpointError: If someone else holds the lock.
    """

    def __init__(self, folder: str | PathLike[str]) -> None:
        import filelock  # Here, since most runs never need it.

        Path(folder).mkdir(parents=True, exist_ok=True)
        self._descriptor = -1
        self._file = filelock.FileLock(Path(folder, _LOCK_FILE), thread_local=False)
        try:
            if not filelock.has_fcntl:
                self._file.acquire(blocking=False)
                return
            _held.add(descriptor := os.open(folder, os.O_RDONLY))
            self._descriptor = descriptor
            if not filelock.lock_descriptor(descriptor, blocking=False):
                raise filelock.Timeout(os.fspath(folder))
        except OSError as error:
            self.release()
            why = "another run is writing to it" if isinstance(error, filelock.Timeout) else error
            raise CheckpointError(
                f"cannot lock {folder}: {why}. Give each run a folder of its own"
            ) from None

    def release(self) -> None:
        """Let others have the folder. A second call does nothing."""
        self._file.release()
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor in _held:
            _held.discard(descriptor)
            os.close(descriptor)
