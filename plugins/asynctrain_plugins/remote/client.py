"""A worker's end of a server in another process."""

import random
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from asynctrain import StateError

from ..checks import check_seconds
from ..compression import BUNDLED, Compression
from ..parameter_server.messages import Hello, Parcel, Push, Welcome
from .dialling import Dialler
from .handshake import explain, find_token, take
from .line import Line, read_shapes

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

T = TypeVar("T")


class RemoteServer:
    """Stands for a server at "host:port", in `ParameterServerHook(RemoteServer(address))`.

    Without `token`, ASYNCTRAIN_TOKEN is used if it is set. A server that cannot be reached, at
    first or later, is tried again for `timeout` seconds, and then the run fails.
    """

    def __init__(self, address: str, token: str | None = None, *, timeout: float = 30.0) -> None:
        host, _, port = str(address).rpartition(":")
        if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 2**16):
            raise ValueError(f'address must be "host:port", as in "10.0.0.5:7000"; got {address!r}')
        self.address = address
        self.timeout = check_seconds("timeout", timeout)
        self._where = (host.strip("[]"), int(port))
        self._token = find_token(token)

    def __repr__(self) -> str:
        return f"RemoteServer({self.address!r})"


class RemoteSession:
    """A `Session` that outlasts its lines. Pushes are numbered, so none is applied twice."""

    _hello: Hello
    _initial: Callable[[], Parcel]

    def __init__(
        self, server: RemoteServer, compression: Compression | None, log: "FilteringBoundLogger"
    ) -> None:
        self._server, self._compression, self._log = server, compression, log.try_unbind("step")
        self._closed = threading.Event()
        self._talking = threading.Lock()
        self._heart = threading.Thread(target=self._beat, name="asynctrain-heart", daemon=True)
        self._line: Line | None = None
        self._terms: tuple[bool, dict[str, list[int]]] | None = None
        self._lineage = ""
        self._latest = Push()
        self._unsent: Push | None = None

    def is_lockstep(self) -> bool:
        return self._persist(lambda dialler: dialler.greeting().get("staleness") == 0)

    def join(self, hello: Hello, initial: Callable[[], Parcel]) -> Welcome:
        self._hello, self._initial = hello, initial
        self._persist(self._catch_up)
        hello.is_returning = True
        with self._talking:
            if not self._closed.is_set():
                self._heart.start()
        return self._welcome

    def push(self, push: Push) -> None:
        self._latest = self._unsent = replace(push, number=self._latest.number + 1)
        self._persist(self._catch_up)

    def pull(self, urgent: bool) -> Parcel | None:
        request = {"request": "pull", "urgent": urgent}
        fields, parcel = self._persist(lambda dialler: _ask(self._catch_up(dialler), request))
        return parcel if fields.get("is_answered") else None

    def give_up(self) -> None:
        """End the attempts to reach the server. Unlike `leave`, this does not block."""
        self._closed.set()

    def leave(self) -> None:
        self.give_up()
        self._hang_up()
        with self._talking:
            self._hang_up()
        if self._heart.is_alive():
            self._heart.join()

    def _persist(self, talk: Callable[[Dialler], T]) -> T:
        """Try until `timeout` seconds after the first failure, with pauses that grow."""
        server, pause, since = self._server, 0.05, None
        while not self._closed.is_set():
            had_a_line, began = self._line is not None, time.monotonic()
            start = since or began
            dialler = Dialler(*server._where, start + server.timeout, self._closed, began - start)
            try:
                with self._talking:
                    return talk(dialler)
            except (PermissionError, ValueError) as error:
                raise type(error)(f"the server at {server.address} refused: {error}") from None
            except ConnectionError as error:
                self._hang_up()
                if since is None and self._terms is not None and not self._closed.is_set():
                    self._log.warning("lost the server, and will try again", why=str(error))
                since = since or (time.monotonic() if had_a_line else began)
                if (left := since + server.timeout - time.monotonic()) <= 0:
                    raise ConnectionError(
                        f"could not reach the server at {server.address} in {server.timeout:g} s: "
                        f"{error}. Check that it is running, or raise timeout="
                    ) from None
                # At uneven times, so that a restarted server is not met by all at once.
                self._closed.wait(min(left, pause * random.SystemRandom().uniform(0.5, 1)))
                pause = min(2 * pause, 2.0)
        raise StateError("the run has ended")

    def _catch_up(self, dialler: Dialler) -> Line:
        """Have a line, on which the latest push has been delivered."""
        line = self._line or self._connect(dialler)
        if (push := self._unsent) is not None:
            fields = {
                name: getattr(push, name) for name in vars(push) if name not in vars(Parcel())
            }
            _ask(line, {"request": "push", **fields}, push)
            self._unsent = None
        return line

    def _connect(self, dialler: Dialler) -> Line:
        greeting, line = dialler.line(self._server._token)
        self._line = line
        if self._closed.is_set():
            raise ConnectionError("the run has ended")
        hello = vars(self._hello) | {"compression": _describe(self._compression)}
        is_first = _ask(line, hello)[0].get("needs_weights")
        fields, _ = _ask(line, {}, self._initial() if is_first else None)
        self._welcome = Welcome(
            shapes=read_shapes(fields),
            schedule_step=take(fields, "schedule_step", int),
            applied=take(fields, "applied", int),
            lineage=take(fields, "lineage", str),
        )
        terms = (greeting.get("staleness") == 0, self._welcome.shapes)
        if self._terms not in (None, terms):
            raise ValueError(
                "it came back with another staleness or other trainable parameters; restart this "
                "worker too"
            )
        self._terms, self._hello.shapes = terms, self._welcome.shapes
        latest, lineage, self._lineage = self._latest, self._lineage, self._welcome.lineage
        if lineage != self._lineage:  # The weights that a worker has brought may hold that push.
            latest = self._latest = Push(is_last=latest.is_last, number=latest.number)
        if self._welcome.applied < latest.number:
            self._unsent = latest
        else:
            self._unsent = Push(is_last=True) if latest.is_last else None
        return line

    def _beat(self) -> None:
        """A worker in a long step, or paused, is not one that has frozen."""
        pause = 0.0
        while not self._closed.wait(pause):
            line = self._line
            pause = 0.5 if line is None else min(line.timeout / 4, 5.0)
            if line is not None and self._talking.acquire(blocking=False):
                try:
                    _ask(line, {"request": "beat"})
                except (ConnectionError, ValueError):
                    line.close()  # The next exchange finds that out, and dials again.
                finally:
                    self._talking.release()

    def _hang_up(self) -> None:
        line, self._line = self._line, None
        if line is not None:
            line.close()


def _ask(
    line: Line, request: dict[str, Any], parcel: Parcel | None = None
) -> tuple[dict[str, Any], Parcel]:
    line.send(request, parcel)
    fields, reply = line.receive()
    if "error" in fields:
        raise ValueError(explain(fields["error"]))
    return fields, reply


def _describe(compression: Compression | None) -> dict[str, Any] | None:
    if compression is None:
        return None
    is_bundled = type(compression) in BUNDLED.values()
    return {"name": type(compression).__name__, "settings": vars(compression) if is_bundled else {}}
