"""Where checkpoints lie: in a folder on a disk, or under an fsspec URL."""

import asyncio
import errno
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeAlias, TypeVar
from urllib.parse import unquote, urlsplit

from .errors import StoreError, signature
from .runtime.logs import get_logger

T = TypeVar("T")

PathName: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"([a-z][a-z0-9+.-]+::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_CACHES = re.compile(r"\b(filecache|simplecache|blockcache|cached)::")
# A password follows the user's name and is no port. Over HTTP, a name by itself is a token.
_LOGIN = re.compile(
    r"(?P<user>\w+://[^/:]*:(?!\d+/)|https?://(?=[^/:]*@))(?P<secret>[^/]*|.*?)(?P<host>@[^/]*)"
)
_HIDDEN = "***"

_BRIEFLY, _PATIENTLY = 10.0, 600.0  # How many seconds a request is tried again for.
_FIRST_PAUSE, _LONGEST_PAUSE, _POLL = 0.25, 10.0, 0.05
_DEADLINE, _HURRIED_DEADLINE = (20.0, 1e5), (5.0, 1e7)  # Seconds, and bytes for each further one.

_gives_up: ContextVar[Callable[[], bool]] = ContextVar("asynctrain_gives_up", default=bool)
_retry_for: ContextVar[float | None] = ContextVar("asynctrain_retry_for", default=None)

_logins: dict[str, str] = {}
"""Those that this process has been given, by how they are shown, so that a shown URL works."""


def give_up_when(condition: Callable[[], bool]) -> None:
    """Once `condition()` holds, this task and the jobs that it starts stop waiting for stores."""
    _gives_up.set(condition)


@contextmanager
def patiently() -> Iterator[None]:
    """Retry a failing store for minutes, as a run that has something to lose should."""
    token = _retry_for.set(_PATIENTLY)
    try:
        yield
    finally:
        _retry_for.reset(token)


class Url:
    """A file or folder on an fsspec file system, with as much of `Path` as checkpoints need.

    As a string or a path it has `***` in place of its password. Its methods raise
    FileNotFoundError, or StoreError once they have tried for long enough.
    """

    __slots__ = ("_whole",)

    def __init__(self, text: str) -> None:
        self._whole = text

    def __fspath__(self) -> str:
        return _LOGIN.sub(_hide, self._whole)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return locate, (self._whole,)

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self._whole}/{name}")

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self._whole.rpartition("/")[0])

    def resolve(self) -> "Url":
        return self

    def entries(self) -> dict[str, int | None]:
        try:
            listing, own = self._call(lambda r: (r.send("ls", r.path, detail=True), r.path))
        except FileNotFoundError:
            return {}
        return {
            path.rpartition("/")[2]: None if each["type"] == "directory" else each["size"]
            for each in listing
            if (path := each["name"].strip("/")) != own.strip("/")
        }

    def read_bytes(self) -> bytes:
        return bytes(self._call(lambda r: r.send("cat_file", r.path)))

    def write_bytes(self, data: bytes) -> None:
        self._call(lambda r: r.write("pipe_file", r.path, data))

    def upload(self, file: Path) -> None:
        """Add a new file. A store that has conditional writes refuses to replace one."""
        self._call(lambda r: r.upload(file), file.stat().st_size)

    def download(self, file: Path, size: int) -> None:
        self._call(lambda r: r.send("get_file", r.path, str(file)), size)

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):
            self._call(lambda r: r.send("rm_file", r.path))

    def rmdir(self) -> None:
        """Remove it if it is an empty folder. An object store has no folders to remove."""

        def remove(request: _Request) -> None:
            if not request.fs.async_impl:
                with suppress(OSError):
                    request.fs.rmdir(request.path)

        self._call(remove)

    def abort_uploads(self) -> None:
        """Drop the pieces of unfinished uploads to this folder, which S3 keeps out of sight."""

        def abort(request: _Request) -> None:
            if hasattr(request.fs, "call_s3"):
                bucket, _, key = request.path.partition("/")
                listing = request.send(
                    "call_s3", "list_multipart_uploads", Bucket=bucket, Prefix=f"{key}/"
                )
                for each in listing.get("Uploads", ()):
                    own = {"Key": each["Key"], "UploadId": each["UploadId"]}
                    with suppress(FileNotFoundError):
                        request.send("call_s3", "abort_multipart_upload", Bucket=bucket, **own)

        self._call(abort)

    def _call(self, action: Callable[["_Request"], T], size: int = 0) -> T:
        if any(login["secret"] == _HIDDEN for login in _LOGIN.finditer(self._whole)):
            raise StoreError(
                f"cannot use {self}: no password is ever saved, and this process has not been "
                "given that one. Pass the whole URL to the Checkpointer, or to locate()"
            )
        gives_up, pause, first_failure = _gives_up.get(), _FIRST_PAUSE, None
        while True:
            request = _Request(self._whole, is_a_retry=first_failure is not None)
            try:
                return request.make(action, size, gives_up)
            except Exception as caught:
                error = caught
            # What the library says may have the password in it, so that error is not passed on.
            why, cause = self._scrub(str(error)), None if _LOGIN.search(self._whole) else error
            if isinstance(error, FileNotFoundError):
                raise FileNotFoundError(f"{self}: {why}") from cause
            first_failure = first_failure or time.monotonic()
            is_late = time.monotonic() - first_failure > (_retry_for.get() or _BRIEFLY)
            if _is_lasting(error) or is_late or gives_up():
                raise StoreError(f"cannot use {self}: {why}. {_advice(error)}") from cause
            if not request.is_a_retry:
                get_logger().warning(
                    f"trying again to reach {self}", error=f"{type(error).__name__}: {why}"
                )
            until, pause = time.monotonic() + pause, min(2 * pause, _LONGEST_PAUSE)
            while time.monotonic() < until and not gives_up():
                time.sleep(_POLL)

    def _scrub(self, text: str) -> str:
        for login in _LOGIN.finditer(self._whole):
            for piece in filter(None, [unquote(login["secret"]), *login["secret"].split("/")]):
                text = text.replace(piece, _HIDDEN)
        return text


class _Request:
    """One attempt. It has a thread of its own, so that its caller can leave at the deadline."""

    fs: Any
    path: str

    def __init__(self, url: str, is_a_retry: bool) -> None:
        self._url, self.is_a_retry = url, is_a_retry
        self._answer: Future[Any] = Future()

    def make(self, action: Callable[["_Request"], T], size: int, hurries: Callable[[], bool]) -> T:
        thread = threading.Thread(
            target=self._serve, args=[action], name="asynctrain-store", daemon=True
        )
        thread.start()
        began = time.monotonic()
        while thread.is_alive():
            seconds, rate = _HURRIED_DEADLINE if hurries() else _DEADLINE
            if (waited := time.monotonic() - began) > seconds + size / rate:
                self._answer.cancel()
                thread.join(_POLL)
                raise TimeoutError(f"it gave no answer in {waited:.0f} seconds")
            thread.join(_POLL)
        result: T = self._answer.result()
        return result

    def send(self, method: str, /, *args: Any, **options: Any) -> Any:
        """Call a method of the file system. That of an async one is cancelled at the deadline."""
        if not self.fs.async_impl:
            return getattr(self.fs, method)(*args, **options)
        work = getattr(self.fs, f"_{method}")(*args, **options)
        job = asyncio.run_coroutine_threadsafe(work, self.fs.loop)
        self._answer.add_done_callback(lambda answer: job.cancel())
        return job.result()

    def write(self, method: str, /, *args: Any, **options: Any) -> None:
        if not self.fs.async_impl:  # On an object store, this would make a bucket.
            self.fs.makedirs(self.path.rpartition("/")[0], exist_ok=True)
        self.send(method, *args, **options)

    def upload(self, file: Path) -> None:
        has_a_mode = "mode" in signature(self.fs.put_file).parameters
        try:
            self.write("put_file", str(file), self.path, **{"mode": "create"} if has_a_mode else {})
        except FileNotFoundError as error:  # It is how s3fs says that S3 has lost the pieces.
            raise ConnectionError(f"the upload was lost ({error})") from error
        except OSError as error:
            # An earlier attempt has left the file, or the store has no conditional writes.
            is_own = self.is_a_retry and isinstance(error, FileExistsError)
            if not (is_own or error.errno == errno.ENOSYS):
                raise
            self.write("put_file", str(file), self.path)

    def _serve(self, action: Callable[["_Request"], object]) -> None:
        with suppress(Exception):  # The caller has left, and cancelled the answer.
            try:
                from fsspec import url_to_fs

                # Other processes write there too, so no cache may answer.
                self.fs, self.path = url_to_fs(_CACHES.sub("", self._url))
                self.fs.invalidate_cache()
                self._answer.set_result(action(self))
            except Exception as error:
                self._answer.set_exception(error)


Location: TypeAlias = Path | Url


def locate(name: PathName) -> Location:
    """Read a path or an fsspec URL as asynctrain does wherever it takes one.

    A `~` or an environment variable at its start is expanded, as in a shell. A `Path` that was made
    from a URL is taken for that URL.

    Returns:
        An absolute `Path` or, for a store, a URL that has `name`, `parent` and `/` as a path does.

    Raises:
        ValueError: If it begins with a variable that is not set, or is a URL that cannot be used.
    """
    if isinstance(name, Url):
        return name
    text = os.fspath(name)
    if variable := re.match(r"\$\w+|\$\{\w+\}", text):
        if (value := os.path.expandvars(variable[0])) in ("", variable[0]):
            raise ValueError(f"{variable[0]} is not set. Set it, or give the whole path")
        text = value + text[variable.end() :]
    if text.startswith("file:/"):
        from urllib.request import url2pathname

        host = urlsplit(text).netloc
        text = url2pathname(re.sub("^file:(//)?" + "localhost" * (host == "localhost"), "", text))
    # A Path drops one of a URL's two slashes.
    text = re.sub(r"^((\w\w+::)*\w\w+:)[/\\](?!/)", r"\1//", text)
    if _URL.match(text):
        return _as_url(text.replace("\\", "/").rstrip("/"))
    path = Path(os.path.expanduser(text)).absolute()
    if scheme := next((p for p in path.parts[1:] if re.fullmatch(r"\w\w+:", p)), None):
        raise ValueError(
            f"a path has {scheme}// in its middle, and would be a folder on this machine. Give "
            "the URL as a string"
        )
    return path


def _as_url(text: str) -> Url:
    for login in _LOGIN.finditer(text):
        if login["secret"] != _HIDDEN:
            _logins[_hide(login)] = login[0]
    url = Url(_LOGIN.sub(lambda login: _logins.get(login[0], login[0]), text))
    if query := re.search(r"\?.*=", str(url)):
        raise ValueError(
            f"the URL {str(url)[: query.start()]} has a query, which no file under it could have. "
            "Give fsspec the token or option by its configuration, or by the environment"
        )
    return url


def with_its_password(place: Location) -> str:
    """For `locate` in another process of the job."""
    return place._whole if isinstance(place, Url) else str(place)


def entries(folder: Location) -> dict[str, int | None]:
    """The sizes of a folder's files by name, and None for its folders. An absent one has none."""
    if isinstance(folder, Url):
        return folder.entries()
    found: dict[str, int | None] = {}
    with suppress(FileNotFoundError, NotADirectoryError):
        for path in folder.iterdir():
            found[path.name] = None  # So it stays if it has just been pruned.
            with suppress(FileNotFoundError):
                found[path.name] = None if path.is_dir() else path.stat().st_size
    return found


@contextmanager
def fetched(file: Location, size: int) -> Iterator[Path]:
    """The file on this machine, for the length of the block."""
    if isinstance(file, Path):
        yield file
        return
    with scratch(file.name) as copy:
        file.download(copy, size)
        yield copy


@contextmanager
def scratch(name: str) -> Iterator[Path]:
    # Windows cannot delete a file that tensors are still mapped from.
    with tempfile.TemporaryDirectory(prefix="asynctrain-", ignore_cleanup_errors=True) as folder:
        yield Path(folder, name)


def _hide(login: re.Match[str]) -> str:
    return login["user"] + _HIDDEN + login["host"]


def _is_lasting(error: Exception) -> bool:
    # gcsfs has no classes of its own for a refusal.
    is_refused = str(error).startswith("Forbidden") or getattr(error, "code", None) in (401, 403)
    lasting = (PermissionError, FileExistsError, ImportError, ValueError, TypeError)
    return is_refused or isinstance(error, lasting) or "Credentials" in type(error).__name__


def _advice(error: Exception) -> str:
    if isinstance(error, FileExistsError):
        return "Another run has written that file. Give each run a folder of its own"
    if isinstance(error, ImportError | ValueError):
        return "Check the URL, and install fsspec's package for it, such as s3fs or gcsfs"
    return "Check the network, and the endpoint and credentials that fsspec has for it"
