"""Which run may write to a folder, and the moment at which its draft becomes a checkpoint."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..errors import CheckpointError, StoreError
from ..runtime.logs import get_logger
from ..storage import PathName, Url, locate, scratch
from .manifest import ABANDONED, FILE_NAME, MANIFEST, PARTIAL, SET_ASIDE, describe_file

_LOCK_FILE, _CLAIMS = ".asynctrain.lock", ".asynctrain-owner"
_CLAIM = re.compile(r"\d{12}-\w+")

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
        folder: A folder on a disk. The lock is the kernel's, on the file `.asynctrain.lock` in it,
            so it holds among the machines that share the folder over NFS.

    Raises:
        CheckpointError: If someone else holds the lock, or the folder cannot be written to.
    """

    def __init__(self, folder: PathName) -> None:
        import filelock  # Here, since most runs never need it.

        if isinstance(place := locate(folder), Url):
            raise CheckpointError(f"cannot lock {place}: a store has no locks. Use a disk")
        self._path, self._descriptor = place / _LOCK_FILE, -1
        self._portable = filelock.FileLock(self._path, thread_local=False)
        try:
            place.mkdir(parents=True, exist_ok=True)
            if not filelock.has_fcntl:
                self._portable.acquire(blocking=False)
            while not self._is_in_place():  # The last owner may just have removed the file.
                self._close()
                _held.add(descriptor := os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666))
                self._descriptor = descriptor
                if not filelock.lock_descriptor(descriptor, blocking=False):
                    raise filelock.Timeout(os.fspath(place))
        except filelock.Timeout:
            self._close()
            raise CheckpointError(
                f"cannot lock {place}: another run is writing to it. Give each run a folder of "
                "its own"
            ) from None
        except OSError as error:
            self._close()
            raise unwritable(place, error) from error

    def release(self) -> None:
        """Let others have the folder. A second call does nothing."""
        self._portable.release()
        if self._is_in_place():
            with suppress(OSError):
                self._path.unlink()
        self._close()

    def _is_in_place(self) -> bool:
        """Whether it is held, on the very file that a newcomer would try to lock."""
        with suppress(FileNotFoundError):
            if self._descriptor in _held:
                return os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        return self._portable.is_locked

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor in _held:
            _held.discard(descriptor)
            os.close(descriptor)


class DiskClaim(FolderLock):
    """A run's hold on a folder on a disk. Nobody can take it away, so there is little to check."""

    def has_lapsed(self) -> bool:
        """Whether someone has emptied the folder, which then has to be taken again."""
        return not self._is_in_place()

    def check(self) -> None:
        if self.has_lapsed():
            raise CheckpointError(
                f"{self._path.parent} was emptied during a save, and may be another run's now"
            )

    def confirm(self) -> None:
        """It has displaced nobody."""


class StoreClaim:
    """A run's hold on a folder on a store, which lasts until a newcomer makes a higher one.

    Each claim is an empty file with a name of its own, so a request that arrives late or twice
    changes nothing. This needs no more of a store than that a listing shows every finished write.
    """

    def __init__(self, folder: Url, run: str) -> None:
        self._claims = folder / _CLAIMS
        self._earlier = self._list()
        self._may_give_back = bool(self._earlier)
        highest = max(self._earlier, default="0").partition("-")[0]
        self._name = f"{int(highest) + 1:012d}-{run}"
        try:
            (self._claims / self._name).write_bytes(b"")
        except OSError as error:
            raise unwritable(folder, error) from error

    def has_lapsed(self) -> bool:
        """Never, as far as can be told without making training wait for the store."""
        return False

    def check(self) -> None:
        """Whatever this run wrote before a check that passes, every later owner is sure to see."""
        if max(self._list(), default=self._name) != self._name:
            raise CheckpointError(
                f"another run has taken over {self._claims.parent}, so this one may not save "
                "there any more. Give each run a folder of its own"
            )

    def confirm(self) -> None:
        """From now on, the runs that it has displaced stay displaced."""
        self._may_give_back = False
        while self._earlier:
            (self._claims / self._earlier.pop()).unlink()

    def release(self) -> None:
        """Give the folder back to whoever had it, unless the claim has been confirmed.

        If it has, the file stays, or a displaced run that was stalled would take itself for owner.
        """
        if self._may_give_back:
            with suppress(StoreError):
                (self._claims / self._name).unlink()

    def _list(self) -> list[str]:
        return list(filter(_CLAIM.fullmatch, self._claims.entries()))


Claim = DiskClaim | StoreClaim


def unwritable(folder: Path | Url, error: OSError) -> CheckpointError:
    return CheckpointError(
        f"cannot write checkpoints to {folder}: {error}. Use a folder that can be written to; "
        "resume_from= may still be this one"
    )


_BEGUN = PARTIAL + "upload"
_OURS = (".safetensors", "state.pt", "extras.pt", "shards.json", MANIFEST)

Place = TypeVar("Place", Path, Url)
Receipt = dict[str, Any]
"""A file's entry in the manifest."""


class Draft(Generic[Place]):
    """`origin` is what the manifest says of the run. `check` raises if that has lost the folder."""

    def __init__(
        self,
        path: Place,
        origin: Mapping[str, Any] | None = None,
        check: Callable[[], object] = bool,
        is_set_aside: bool = False,
    ) -> None:
        self.path: Place = path
        self.origin, self.is_set_aside, self._check = origin or {}, is_set_aside, check
        self.manifest = ""

    def begin(self) -> None:
        raise NotImplementedError

    def add(self, name: str, write: Callable[[Path], object]) -> Receipt:
        raise NotImplementedError

    def commit(self, manifest: str) -> None:
        """Once this has returned, every later owner of the folder finds the checkpoint."""
        if self.is_set_aside:
            self.add(SET_ASIDE, Path.touch)
        self.add(MANIFEST, lambda file: file.write_text(manifest, encoding="utf-8"))
        self.manifest = manifest

    def discard(self) -> None:
        """Remove it unless it was committed. On a store, that is left to the next owner."""


class LocalDraft(Draft[Path]):
    """Its files gather in a hidden folder, which is flushed and then renamed."""

    def begin(self) -> None:
        self._partial.mkdir()

    def add(self, name: str, write: Callable[[Path], object]) -> Receipt:
        (file := self._partial / name).touch()
        mode = file.stat().st_mode
        write(file)
        file.chmod(mode)  # safetensors ignores the umask.
        _flush(file)
        return describe_file(file)

    def commit(self, manifest: str) -> None:
        super().commit(manifest)
        _flush(self._partial)
        self._check()
        os.rename(self._partial, self.path)
        _flush(self.path.parent)

    def discard(self) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)

    @property
    def _partial(self) -> Path:
        return self.path.with_name(PARTIAL + self.path.name)


class StoreDraft(Draft[Url]):
    """Its files go straight to their places, and count for nothing until the manifest is there.

    A newcomer claims the folder and then lists it, and a draft writes and then checks its claim.
    So the newcomer sees what was written, or else the check fails. That holds at the beginning, so
    no two runs use one name, and at the end, so no save is reported that the newcomer has missed.
    """

    def begin(self) -> None:
        (self.path / _BEGUN).write_bytes(b"")
        self._check()

    def add(self, name: str, write: Callable[[Path], object]) -> Receipt:
        with scratch(name) as file:
            write(file)
            (self.path / name).upload(file)
            return describe_file(file)

    def commit(self, manifest: str) -> None:
        (self.path / _BEGUN).unlink()
        self._check()  # This one only spares the folder a checkpoint that nobody wants.
        super().commit(manifest)
        self._check()


def abandon(path: Url, names: Mapping[str, object]) -> None:
    """Make sure that an unfinished upload never counts, even if a stalled run goes on with it."""
    if ABANDONED not in names:
        (path / ABANDONED).write_bytes(b"")
        try:
            path.abort_uploads()
        except StoreError as error:  # Listing uploads needs a permission of its own.
            get_logger().warning(f"pieces of an unfinished upload may be left: {error}")
    for name in names:
        if name in (_BEGUN, SET_ASIDE) or (FILE_NAME.fullmatch(name) and name.endswith(_OURS)):
            (path / name).unlink()


def forget(path: Url) -> None:
    """Remove an abandoned upload's mark, once a later checkpoint would be chosen before it."""
    abandon(path, path.entries())
    (path / ABANDONED).unlink()
    path.rmdir()


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows has no way to flush a folder.
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
