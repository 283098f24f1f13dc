"""The folders that one run writes checkpoints to, and that no other run may."""

import errno
import os
import shutil
import threading
from pathlib import Path

from ...errors import CheckpointError
from .manifest import NAME, PARTIAL, PathName, scan

_locks: set[int] = set()


def _let_go_in_a_fork() -> None:
    """A DataLoader's worker would keep the lock of a killed run, and refuse its restart."""
    while _locks:
        os.close(_locks.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_a_fork)


def name_of(kind: str, step: int) -> str:
    return f"{kind}-{step:08d}"


class Folders:
    """The lock is the kernel's, on the folder itself, so it ends with its process."""

    def __init__(self) -> None:
        self._mutex = threading.RLock()
        self._held: dict[Path, int] = {}
        self._last_named: dict[tuple[Path, str], str] = {}

    def lock(self, name: PathName) -> Path:
        import fcntl  # Here, so that the rest of asynctrain imports where there is none.

        folder = Path(name).absolute()
        with self._mutex:
            folder.mkdir(parents=True, exist_ok=True)
            if folder.resolve() not in self._held:
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError as error:
                    os.close(descriptor)
                    why = "another run is writing to it" if error.errno == errno.EAGAIN else error
                    raise CheckpointError(
                        f"cannot lock {folder}: {why}. Give each run a folder of its own"
                    ) from None
                _locks.add(descriptor)
                self._held[folder.resolve()] = descriptor
                for leftover in folder.glob(PARTIAL + "*"):
                    shutil.rmtree(leftover)
        return folder

    def reserve(self, name: PathName) -> None:
        """Lock a folder ahead of the first save, and make sure that it can be written to."""
        try:
            trial = self.lock(name) / (PARTIAL + "trial")
            trial.mkdir()
            trial.rmdir()
        except OSError as error:
            raise CheckpointError(
                f"cannot write checkpoints to {name}: {error}. Use a folder that can be written "
                "to; resume_from= may still be this one"
            ) from error

    def new_path(self, name: PathName, kind: str, step: int) -> Path:
        """A step that is saved again gets a revision: nothing on disk is ever overwritten."""
        with self._mutex:
            folder, stem = self.lock(name), name_of(kind, step)
            key = (folder.resolve(), kind)
            names = [self._last_named.get(key, ""), *(path.name for path in scan(folder))]
            matches = [NAME.fullmatch(each) for each in names if each.partition(".")[0] == stem]
            taken = [int(match[3] or 0) for match in matches if match]
            self._last_named[key] = f"{stem}.{max(taken) + 1}" if taken else stem
            return folder / self._last_named[key]

    def release(self) -> None:
        while self._held:
            descriptor = self._held.popitem()[1]
            _locks.discard(descriptor)
            os.close(descriptor)
