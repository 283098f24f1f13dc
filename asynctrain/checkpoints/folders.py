"""The folders that one run writes checkpoints to, and that no other run may."""

import os
import re
import secrets
import shutil
from pathlib import Path

from ..distributed.coordinator import Coordinator
from ..errors import CheckpointError, StoreError
from ..runtime.supervisor import Supervisor
from ..storage import Location, PathName, Url, entries, locate, patiently
from .drafts import WRITER, Draft, LocalDraft, StoreDraft, clear_away
from .lock import FolderLock
from .manifest import NAME, PARTIAL


class Folders:
    """In a job, only the process that `writes` locks folders and names checkpoints.

    A folder on a disk is locked. One on a store cannot be, and is taken over at the first save.
    """

    def __init__(self, supervisor: Supervisor, writes: bool) -> None:
        self.reserved: list[Location] = []
        """Those that plugins have asked for, as one does that is going to save."""
        self._supervisor, self._writes = supervisor, writes
        self._locks: dict[Path, FolderLock] = {}
        self._names: dict[Location, set[str]] = {}
        """Those that are taken, whether or not they show in a listing."""
        self._token = secrets.token_hex(16).encode()
        supervisor.defer(self._release)
        self._thread = supervisor.executor("folders")

    async def reserve(self, folder: PathName) -> None:
        """Lock a folder ahead of the first save, and make sure that it can be written to."""
        self.reserved.append(locate(folder))
        if self._writes:
            await self._thread.run(self._try_out, self.reserved[-1])

    async def check_shared(self, coordinator: Coordinator) -> None:
        """Refuse, in every process, a reserved folder that any of them does not see."""
        await self._thread.run(self._check_shared, coordinator)

    async def new_path(self, folder: PathName, kind: str, step: int) -> Location:
        """A step that is saved again gets a revision: nothing on disk is ever overwritten."""
        stem = f"{kind}-{step:08d}"
        if not self._writes:
            return locate(folder) / stem
        return await self._thread.run(self._next_revision, locate(folder), stem)

    def draft(self, path: Location) -> Draft:
        return StoreDraft(path, self._token) if isinstance(path, Url) else LocalDraft(path)

    def _lock(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if folder.resolve() not in self._locks:
            self._locks[folder.resolve()] = FolderLock(folder)
            for leftover in folder.glob(PARTIAL + "*"):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()

    def _take_over(self, folder: Url) -> set[str]:
        with patiently(self._supervisor.out_of_patience):
            (folder / WRITER).write_bytes(self._token)
            names = set(filter(NAME.fullmatch, folder.entries()))
            for name in names:
                clear_away(folder / name)
        return names

    def _try_out(self, folder: Location) -> None:
        trial = folder / (PARTIAL + self._token.decode())
        try:
            if isinstance(folder, Path):
                self._warn_of_a_mangled_url(folder)
                self._lock(folder)
            trial.write_bytes(b"")
            trial.unlink()
        except OSError as error:
            raise CheckpointError(
                f"cannot write checkpoints to {folder}: {error}. Use a folder that can be written "
                "to; resume_from= may still be this one"
            ) from error

    def _check_shared(self, coordinator: Coordinator) -> None:
        channel = coordinator.control
        folders, token = channel.broadcast((list(map(os.fspath, self.reserved)), self._token.hex()))
        for folder in map(locate, folders):
            trial = folder / (PARTIAL + token)
            if self._writes:
                trial.write_bytes(b"")
            channel.any_of(True)
            try:
                sees_it = trial.name in entries(folder)
            except (OSError, StoreError):
                sees_it = False
            seen = channel.all_gather(sees_it)
            if self._writes:
                trial.unlink()
            if not all(seen):
                raise CheckpointError(
                    f"each process of a sharded job writes its own shards, and rank "
                    f"{seen.index(False)} does not see rank 0's {folder}. Use a folder that all "
                    "machines share, or a URL such as s3://bucket/checkpoints"
                )

    def _next_revision(self, folder: Location, stem: str) -> Location:
        if isinstance(folder, Path):
            self._lock(folder)
            listed = set(os.listdir(folder))
        else:  # It is listed only once, so that training does not wait for a store that is down.
            listed = set() if folder in self._names else self._take_over(folder)
        names = self._names.setdefault(folder.resolve(), set())
        matches = [NAME.fullmatch(n) for n in names | listed if n.partition(".")[0] == stem]
        taken = [int(match[3] or 0) for match in matches if match]
        name = f"{stem}.{max(taken) + 1}" if taken else stem
        # Steps only rise, so a long run need not remember the names of the earlier ones.
        kind, _, step = stem.partition("-")
        names |= listed | {name}
        names -= {n for n in names if (m := NAME.fullmatch(n)) is None or _is_past(m, kind, step)}
        return folder / name

    def _warn_of_a_mangled_url(self, folder: Path) -> None:
        if any(len(part) > 2 and part.endswith(":") for part in folder.parts):
            self._supervisor.warn_once(
                f"{folder} is a folder on this machine. If it was meant as a URL, give it as a "
                "string, since a Path drops one of its two slashes"
            )

    def _release(self) -> None:
        while self._locks:
            self._locks.popitem()[1].release()


def _is_past(name: re.Match[str], kind: str, step: str) -> bool:
    return name[1] == kind and int(name[2]) < int(step)
