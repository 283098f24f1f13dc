"""A checkpoint that is being written, and the moment at which it becomes one."""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..errors import StoreError
from ..runtime.logs import get_logger
from ..storage import Url, scratch
from .manifest import ABANDONED, FILE_NAME, MANIFEST, PARTIAL, SET_ASIDE, describe_file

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
