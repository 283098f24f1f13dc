"""The folders that one run writes checkpoints to, and that no other run may."""

import shutil
from pathlib import Path

from ..errors import CheckpointError
from ..runtime.supervisor import Supervisor
from .lock import FolderLock
from .manifest import NAME, PARTIAL, PathName, scan


class Folders:
    """In a job, only the process that `writes` touches the disk."""

    def __init__(self, supervisor: Supervisor, writes: bool) -> None:
        self.expects_saves = False
        """Whether a plugin has reserved a folder, as one does that is going to save."""
        self._writes = writes
        self._locks: dict[Path, FolderLock] = {}
        self._last_named: dict[tuple[Path, str], str] = {}
        supervisor.defer(self._release)
        self._thread = supervisor.executor("folders")

    async def reserve(self, folder: PathName) -> None:
        """Lock a folder ahead of the first save, and make sure that it can be written to."""
        self.expects_saves = True
        if self._writes:
            await self._thread.run(self._try_out, folder)

    async def new_path(self, folder: PathName, kind: str, step: int) -> Path:
        """A step that is saved again gets a revision: nothing on disk is ever overwritten."""
        stem = f"{kind}-{step:08d}"
        if not self._writes:
            return Path(folder).absolute() / stem
        return await self._thread.run(self._next_revision, folder, kind, stem)

    def _lock(self, name: PathName) -> Path:
        folder = Path(name).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        if folder.resolve() not in self._locks:
            self._locks[folder.resolve()] = FolderLock(folder)
            for leftover in folder.glob(PARTIAL + "*"):
                shutil.rmtree(leftover)
        return folder

    def _try_out(self, name: PathName) -> None:
        try:
            trial = self._lock(name) / (PARTIAL + "trial")
            trial.mkdir()
            trial.rmdir()
        except OSError as error:
            raise CheckpointError(
                f"cannot write checkpoints to {name}: {error}. Use a folder that can be written "
                "to; resume_from= may still be this one"
            ) from error

    def _next_revision(self, name: PathName, kind: str, stem: str) -> Path:
        folder = self._lock(name)
        key = (folder.resolve(), kind)
        names = [self._last_named.get(key, ""), *(path.name for path in scan(folder))]
        matches = [NAME.fullmatch(each) for each in names if each.partition(".")[0] == stem]
        taken = [int(match[3] or 0) for match in matches if match]
        self._last_named[key] = f"{stem}.{max(taken) + 1}" if taken else stem
        return folder / self._last_named[key]

    def _release(self) -> None:
        while self._locks:
            self._locks.popitem()[1].release()
