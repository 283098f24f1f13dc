"""What all trackers share: turning events into scalars, and sending them in the background."""

import secrets
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from importlib import import_module
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import anyio

from asynctrain import (
    Context,
    EpochEnded,
    Latch,
    Plugin,
    PostUpdate,
    Recorded,
    RunEnded,
    RunStarted,
    ValidationEnded,
    observer,
)

from ..checks import check_count, check_json
from ..scalars import WithScalars, scalars_of

_live: dict[str, "Tracker"] = {}
"""By the keys of their tracked runs."""


class Tracker(Plugin):
    """Its observers run on the loop, so its subclasses only take note in them."""

    first_rank_only = True

    def __init__(self, every: int, settings: Mapping[str, Any] | None) -> None:
        self.every = check_count("every", every, 10)
        self._own_settings = dict(check_json("settings", settings) or {})
        self._key, self._reason = "", "finished"

    @asynccontextmanager
    async def _tracking(self, ctx: Context, package: str, extra: str) -> AsyncIterator[Any]:
        """Name a new tracked run, which a checkpoint may yet overrule. Gives the package."""
        self._key, self._reason, self._log = secrets.token_hex(8), "finished", ctx.log
        try:
            module = await ctx.run_sync(import_module, package)
        except ImportError as error:
            raise ImportError(
                f"the {self.name} plugin needs {package}: install asynctrain with the extra "
                f'{extra}, as in pip install ".[{extra}]" in its clone'
            ) from error
        _live[self._key] = self
        try:
            yield module
        finally:
            for key in [key for key, tracker in list(_live.items()) if tracker is self]:
                del _live[key]

    @observer(RunStarted)
    async def start(self, event: RunStarted, ctx: Context) -> None:
        self._note_settings(dict(event.settings) | self._own_settings)

    @observer(PostUpdate, every=attrgetter("every"))
    @observer(EpochEnded, ValidationEnded, Recorded)
    async def note(self, event: WithScalars, ctx: Context) -> None:
        self._note_scalars(event.step, *scalars_of(event))

    @observer(RunEnded)
    async def end(self, event: RunEnded, ctx: Context) -> None:
        self._reason = event.reason

    def state_dict(self) -> dict[str, Any]:
        return {"key": self._key}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if _live.setdefault(state["key"], self) is self:
            self._key = state["key"]
        else:
            self._log.warning(
                f"{self.name} begins a new tracked run, since another live run is going on with "
                "the checkpoint's"
            )

    def _note_settings(self, settings: dict[str, Any]) -> None:
        raise NotImplementedError

    def _note_scalars(self, step: int, group: str, scalars: dict[str, float]) -> None:
        raise NotImplementedError


CAPACITY = 50_000
"""How many points may wait for a tracker that is down. Past that, the oldest are dropped."""
_GROUP = 200
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 30.0


class Point(NamedTuple):
    step: int
    time: float
    scalars: dict[str, float]


class Rejected(Exception):
    """The tracker has answered, and would give the same answer again."""


class Session(Protocol):
    """One tracked run. Each method may block, and is called again if it raises."""

    def configure(self, settings: dict[str, Any]) -> None: ...

    def log(self, points: list[Point]) -> None: ...

    def finish(self, reason: str) -> None: ...


class SendingTracker(Tracker):
    """When the run ends, it has `timeout` seconds to send what is left."""

    _package: str
    _extra: str

    def __init__(self, every: int, settings: Mapping[str, Any] | None, timeout: float) -> None:
        super().__init__(every, settings)
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
            raise ValueError(f"timeout must be a number of seconds, such as 30; got {timeout!r}")
        self.timeout = timeout

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        async with self._tracking(ctx, self._package, self._extra) as package:
            await ctx.run_sync(self._prepare, package)
            sender = self._sender = _Sender(lambda: self._connect(package, self._key), ctx.log)
            try:
                yield
            finally:
                await sender.close(self._reason, self.timeout)

    def _prepare(self, package: Any) -> None:
        """Before training, and without the network. It raises if no later try could work."""

    def _connect(self, package: Any, key: str) -> Session:
        raise NotImplementedError

    def _note_settings(self, settings: dict[str, Any]) -> None:
        self._sender.settings = settings
        self._sender.wake()

    def _note_scalars(self, step: int, group: str, scalars: dict[str, float]) -> None:
        named = {f"{group}/{name}": value for name, value in scalars.items()}
        self._sender.add(Point(step, time.time(), named))


class _Sender:
    """It connects when it first has something to send, by when a resume has named the run."""

    def __init__(self, connect: Any, log: Any) -> None:
        self.settings: dict[str, Any] | None = None
        self._connect, self._log = connect, log
        self._session: Session | None = None
        self._points: deque[Point] = deque(maxlen=CAPACITY)
        self._group: list[Point] = []
        self._reason: str | None = None
        self._lost = 0
        self._is_abandoned = False
        self._news, self._ending, self._ended = threading.Event(), threading.Event(), Latch()
        self._thread = threading.Thread(target=self._serve, name="asynctrain-tracker", daemon=True)
        self._thread.start()

    def add(self, point: Point) -> None:
        self._lost += len(self._points) == CAPACITY
        self._points.append(point)
        self.wake()

    def wake(self) -> None:
        if not self._news.is_set():
            self._news.set()

    async def close(self, reason: str, timeout: float) -> None:
        self._reason = reason
        self._ending.set()
        self._news.set()
        try:
            with suppress(TimeoutError):
                await self._ended.wait(timeout)
            while self._ended.is_open and self._thread.is_alive():
                await anyio.sleep(0.001)
        finally:
            self._is_abandoned = True
            lost = self._lost + len(self._points) + len(self._group)
            if lost or not self._ended.is_open:
                self._log.warning("the tracker did not get all of this run", points_lost=lost)

    def _serve(self) -> None:
        pause, has_warned = _FIRST_PAUSE, False
        while not self._is_abandoned:
            self._news.wait()
            try:
                if self._send_the_next():
                    break
                pause = _FIRST_PAUSE
            except Exception as error:
                if not (has_warned or self._is_abandoned):
                    has_warned = True
                    self._log.warning("the tracker has failed; training goes on", error=repr(error))
                if self._ending.wait(pause):
                    time.sleep(_FIRST_PAUSE)
                pause = min(2 * pause, _LONGEST_PAUSE)
        self._ended.count_down()

    def _send_the_next(self) -> bool:
        """Return whether that was the end."""
        self._news.clear()
        reason = self._reason  # Read first: nothing is added once it has been set.
        if not (self._group or self._points or self.settings):
            if reason is not None and self._session is not None:
                self._news.set()
                self._session.finish(reason)
            return reason is not None
        self._news.set()
        session = self._session = self._session or self._connect()
        if (settings := self.settings) is not None:
            with self._unless_rejected():
                session.configure(settings)
            self.settings = None
        count = 0 if self._group else min(_GROUP, len(self._points))
        self._group += [self._points.popleft() for _ in range(count)]
        if self._group:
            with self._unless_rejected():
                session.log(self._group)
            self._group = []
        if not self._points:
            self._ending.wait(_FIRST_PAUSE)  # So that the next points go in one request.
        return False

    @contextmanager
    def _unless_rejected(self) -> Iterator[None]:
        try:
            yield
        except Rejected as error:
            if not self._lost:
                self._log.warning("the tracker has rejected some values", error=str(error))
            self._lost += len(self._group)
