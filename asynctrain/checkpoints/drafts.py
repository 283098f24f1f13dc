"""A checkpoint that is being written, and the moment at which it becomes one."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from ..storage import Url, scratch
from .manifest import FILE_NAME, MANIFEST, PARTIAL, describe_file

WRITER = ".asynctrain-writer"
"""The file that says which run may write to a folder on a store."""
_BEGUN = PARTIAL + "upload"

Receipt = dict[str, Any]
"""A file's entry in the manifest."""


class LocalDraft:
    """Its files gather in a hidden folder, which is flushed and then renamed."""

    def __init__(self, path: Path) -> None:
        self.path, self._partial = path, path.with_name(PARTIAL + path.name)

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
        self.add(MANIFEST, lambda file: file.write_text(manifest, encoding="utf-8"))
        _flush(self._partial)
        os.rename(self._partial, self.path)
        _flush(self.path.parent)

    def discard(self) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)


class StoreDraft:
    """Its files go straight to their places, and count for nothing until the manifest is there.

    `token` is what this run has put in the folder's writer file. A run that takes the folder over
    replaces that file and then lists the folder, and `begin` does the opposite. So either the
    newcomer sees this name and avoids it, or this run sees the newcomer and writes nothing.
    """

    def __init__(self, path: Url, token: bytes) -> None:
        self.path, self._token = path, token

    def begin(self) -> None:
        (self.path / _BEGUN).write_bytes(self._token)
        self._check_the_writer()

    def add(self, name: str, write: Callable[[Path], object]) -> Receipt:
        with scratch(name) as file:
            write(file)
            (self.path / name).upload(file)
            return describe_file(file)

    def commit(self, manifest: str) -> None:
        (self.path / _BEGUN).unlink()
        self._check_the_writer()
        (self.path / MANIFEST).write_bytes(manifest.encode())

    def discard(self) -> None:
        """The store may be down, so this is left to the next run that takes the folder."""

    def _check_the_writer(self) -> None:
        with suppress(FileNotFoundError):  # Somebody has emptied the folder, and nobody has it.
            if (self.path.parent / WRITER).read_bytes() != self._token:
                raise CheckpointError(
                    f"another run has taken over {self.path.parent}, so this one may not save "
                    "there any more. Give each run a folder of its own"
                )


Draft = LocalDraft | StoreDraft


def clear_away(path: Url) -> None:
    """Remove what an upload has left, if it was never committed."""
    names = path.entries()
    for name in names if MANIFEST not in names else ():
        if name == _BEGUN or (FILE_NAME.fullmatch(name) and name.endswith(_OURS)):
            (path / name).unlink()


_OURS = (".safetensors", "state.pt", "extras.pt", "shards.json")


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows has no way to flush a folder.
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
