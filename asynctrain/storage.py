"""Where checkpoints lie: in a folder on a disk, or under an fsspec URL."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from .errors import StoreError
from .runtime.logs import get_logger

T = TypeVar("T")

PathName: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"([a-z][a-z0-9+.-]+::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_PASSWORD = re.compile(r"(://[^/:@]*:)[^/]*@")
_BRIEFLY, _PATIENTLY = 10.0, 600.0  # Seconds.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0

_gives_up: ContextVar[Callable[[], bool] | None] = ContextVar("asynctrain_store", default=None)


@contextmanager
def patiently(gives_up: Callable[[], bool]) -> Iterator[None]:
    """Retry a failing store for minutes, as a run that has something to lose should."""
    token = _gives_up.set(gives_up)
    try:
        yield
    finally:
        _gives_up.reset(token)


@dataclass(frozen=True, repr=False)
class Url:
    """A file or folder on an fsspec file system, with as much of `Path` as checkpoints need.

    `os.fspath` gives the whole URL, and `str` hides any password in it.
    """

    text: str

    def __fspath__(self) -> str:
        return self.text

    def __str__(self) -> str:
        return _PASSWORD.sub(r"\1***@", self.text)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.text.rpartition("/")[0])

    def resolve(self) -> "Url":
        return self

    def entries(self) -> dict[str, int | None]:
        try:
            listing, own = self._call(lambda fs, path: (fs.ls(path, detail=True), path))
        except FileNotFoundError:
            return {}
        return {
            path.rpartition("/")[2]: None if each["type"] == "directory" else each["size"]
            for each in listing
            if (path := each["name"].strip("/")) != own.strip("/")
        }

    def read_bytes(self) -> bytes:
        return bytes(self._call(lambda fs, path: fs.cat_file(path)))

    def write_bytes(self, data: bytes) -> None:
        self._call(lambda fs, path: fs.pipe_file(path, data), writes=True)

    def upload(self, file: Path) -> None:
        self._call(lambda fs, path: fs.put_file(str(file), path), writes=True)

    def download(self, file: Path) -> None:
        self._call(lambda fs, path: fs.get_file(path, str(file)))

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):
            self._call(lambda fs, path: fs.rm_file(path))

    def rmdir(self) -> None:
        """Remove it if it is an empty folder. An object store has no folders to remove."""

        def remove(fs: Any, path: str) -> None:
            if not fs.async_impl:
                with suppress(OSError):
                    fs.rmdir(path)

        self._call(remove)

    def _call(self, action: Callable[[Any, str], T], writes: bool = False) -> T:
        """Raises FileNotFoundError, or StoreError once it has tried for long enough."""
        from fsspec import url_to_fs

        gives_up, pause, began = _gives_up.get(), _FIRST_PAUSE, time.monotonic()
        while True:
            try:
                fs, path = url_to_fs(self.text)
                fs.invalidate_cache()  # Other processes write there too.
                if writes and not fs.async_impl:  # On an object store, this would make a bucket.
                    fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                return action(fs, path)
            except FileNotFoundError:
                raise
            except Exception as error:
                waited = time.monotonic() - began
                is_late = waited > _BRIEFLY if gives_up is None else waited > _PATIENTLY
                if _is_lasting(error) or is_late or (gives_up is not None and gives_up()):
                    raise StoreError(f"cannot use {self}: {error}. {_advice(error)}") from error
                if pause == _FIRST_PAUSE:
                    get_logger().warning(f"trying again to reach {self}", error=repr(error))
            until, pause = time.monotonic() + pause, min(2 * pause, _LONGEST_PAUSE)
            while time.monotonic() < until and not (gives_up is not None and gives_up()):
                time.sleep(0.05)


Location: TypeAlias = Path | Url


def locate(name: PathName) -> Location:
    """An absolute path, unless `name` is the URL of something other than a local file."""
    text = os.fspath(name)
    if not _URL.match(text) or text.startswith("file://"):
        return Path(text.removeprefix("file://")).absolute()
    return Url(text.rstrip("/"))


def entries(folder: Location) -> dict[str, int | None]:
    """The sizes of a folder's files by name, and None for its folders. An absent one has none."""
    if isinstance(folder, Url):
        return folder.entries()
    found = {}
    for path in folder.iterdir() if folder.is_dir() else ():
        with suppress(FileNotFoundError):  # It has just been pruned.
            found[path.name] = None if path.is_dir() else path.stat().st_size
    return found


@contextmanager
def fetched(file: Location) -> Iterator[Path]:
    """The file on this machine, for the length of the block."""
    if isinstance(file, Path):
        yield file
        return
    with scratch(file.name) as copy:
        file.download(copy)
        yield copy


@contextmanager
def scratch(name: str) -> Iterator[Path]:
    # Windows cannot delete a file that tensors are still mapped from.
    with tempfile.TemporaryDirectory(prefix="asynctrain-", ignore_cleanup_errors=True) as folder:
        yield Path(folder, name)


def _is_lasting(error: Exception) -> bool:
    return isinstance(error, PermissionError | ImportError | ValueError | TypeError) or (
        "Credentials" in type(error).__name__
    )


def _advice(error: Exception) -> str:
    if isinstance(error, ImportError | ValueError):
        return "Check the URL, and install fsspec's package for it, such as s3fs or gcsfs"
    return "Check the network, and the endpoint and credentials that fsspec has for it"
