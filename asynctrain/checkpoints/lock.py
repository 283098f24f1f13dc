"""Keeping two writers of checkpoints out of one folder."""

import errno
import os
from os import PathLike
from pathlib import Path

from ..errors import CheckpointError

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
        folder: The folder. The lock is the kernel's, on the folder itself, and leaves no file.

    Raises:
        CheckpointError: If someone else holds the lock.
    """

    def __init__(self, folder: str | PathLike[str]) -> None:
        import fcntl  # Here, so that the rest of asynctrain imports where there is none.

        Path(folder).mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(self._descriptor)
            is_taken = error.errno == errno.EAGAIN
            why = "another run is writing to it" if is_taken else error
            raise CheckpointError(
                f"cannot lock {folder}: {why}. Give each run a folder of its own"
            ) from None
        _held.add(self._descriptor)

    def release(self) -> None:
        """Let others have the folder. A second call does nothing."""
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor in _held:
            _held.discard(descriptor)
            os.close(descriptor)
