"""The bus: it carries events from any thread to hooks, observers and `run.events()`."""

import asyncio
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import anyio

from ..errors import Aborted, StateError
from ..runtime.claims import Claims
from ..runtime.executor import Executor
from ..runtime.supervisor import Supervisor
from ..signals import Bell
from .hooks import Hooks, drive
from .lifespans import enter_lifespan
from .mailbox import CAPACITY, EventStream, Mailbox
from .observers import Observers
from .place import Place, PluginContext
from .registry import PluginEntry, Registered, load_plugin, register
from .types import FREQUENT, Event

# Waking the loop for each event of a 0.4 ms step costs half as much again. So events go in
# groups, this many seconds apart, and training waits for a loop that has let this many pile up.
_GROUP_SECONDS = 0.02
_GROUP_LIMIT = 1024


class Bus:
    def __init__(self, supervisor: Supervisor, replicas: int) -> None:
        self.supervisor = supervisor
        self.replicas = replicas
        self.hooks = Hooks(supervisor)
        self.claims = Claims()
        self.plugins: list[Registered] = []
        self.wanted: frozenset[type] = frozenset()
        """Those of the frequent events that anybody listens to. The rest need not be made."""
        self._loop = asyncio.get_running_loop()
        self._mailboxes: tuple[Mailbox, ...] = ()
        self._lossless: list[Mailbox] = []
        self._observed: tuple[type, ...] = ()
        self._observers: list[Observers] = []
        self._outbox: deque[object] = deque()
        self._collecting = False
        self._timer: asyncio.TimerHandle | None = None
        self._published: deque[object] = deque()
        self._progress, self._news = Bell(), Bell()
        self._closed = False
        supervisor.watch(self._progress.ring)
        supervisor.defer(self._close)

    async def open(self, entries: Sequence[PluginEntry]) -> None:
        """Register the plugins and enter their lifespans. The supervisor undoes all of it."""
        supervisor = self.supervisor
        thread = supervisor.executor("plugins")
        loaded = [await thread.run(load_plugin, e) if isinstance(e, str) else e for e in entries]
        self.plugins = register(loaded, self.replicas)
        place = Place(thread, lambda owner: PluginContext(self, owner, thread))
        for owner in self.plugins:
            if owner.plugin is not None:
                self.claims.take(
                    [owner.plugin],
                    f"this {owner.name} is in a live run; give each run an instance of its own, "
                    "or a factory, as in plugins=[lambda: MyPlugin(...)]",
                )
        for owner in self.plugins:
            if owner.plugin is not None:
                await enter_lifespan(supervisor, owner.plugin, PluginContext(self, owner, thread))
        self._start_listeners()
        supervisor.start_worker(partial(self._serve_published, place))

    def subscribe(self, kinds: tuple[type, ...]) -> EventStream[Any]:
        self.flush()
        mailbox = Mailbox(self.supervisor, "run.events()", kinds)
        if self._closed:
            mailbox.close()
        self._listen(*self._mailboxes, mailbox)
        check = partial(self.hooks.refuse_inside, "the next of run.events()")
        return EventStream(
            self.supervisor, mailbox, check, partial(self._soon, self._drop, mailbox)
        )

    # Any thread may use these.

    def post(self, event: object) -> None:
        """Send `event` to those that training does not wait for."""
        if self._mailboxes and not self._closed:
            self._outbox.append(event)
            if not self._collecting:
                self._collecting = True
                self._soon(self._collect)

    def publish(self, event: object) -> None:
        """Send an event that is not part of training's own order. Its hooks run when they can."""
        if isinstance(event, type):
            raise TypeError(f"publish takes an event, not its type: {event.__name__}(...)")
        if type(event).__module__ == Event.__module__:
            raise TypeError(
                f"only the run sends {type(event).__name__}; publish a type of your own"
            )
        if len(self._published) >= CAPACITY:
            raise StateError(f"{CAPACITY} published events are waiting for hooks; publish fewer")
        self.post(event)
        if self.hooks.on(type(event)):
            self._published.append(event)
            self._news.ring()

    def is_observed(self, kind: type) -> bool:
        return issubclass(kind, self._observed)

    def flush_soon(self) -> None:
        if self._outbox:
            self._soon(self.flush)

    @property
    def congested(self) -> bool:
        """Whether training should `catch_up` before it begins another update."""
        if self._published or len(self._outbox) >= _GROUP_LIMIT:
            return True
        for mailbox in self._lossless:
            if len(mailbox.letters) >= CAPACITY:
                return not self.supervisor.stopping
        return False

    # These are for the loop.

    async def emit(self, event: object, place: Place) -> None:
        """Send `event`, and wait for its hooks."""
        self.post(event)
        await self.call_hooks(event, place)

    async def call_hooks(self, event: object, place: Place) -> None:
        if self.hooks.on(type(event)):
            await drive(place.thread, self.hooks.dispatch(event, place))

    async def catch_up(self) -> None:
        self.flush()
        await self._progress.until(lambda: not self.congested or self.supervisor.aborted)
        if self.supervisor.aborted:
            raise Aborted

    def flush(self) -> None:
        if events := [self._outbox.popleft() for _ in range(len(self._outbox))]:
            for mailbox in self._mailboxes:
                mailbox.deliver(events)
            self._progress.ring_on_loop()

    def _collect(self) -> None:
        """Deliver at once after a quiet spell, and then by the clock while events keep coming."""
        self._collecting = False
        if self._outbox:
            self._collecting = True
            self.flush()
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._loop.call_later(_GROUP_SECONDS, self._collect)

    def _soon(self, function: Any, *args: object) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(function, *args)

    def _start_listeners(self) -> None:
        for owner in self.plugins:
            handlers = [handler for handler in owner.handlers if handler.every is not None]
            for handler in handlers:
                if handler.interest.waits:
                    self.hooks.add(owner, handler)
            if watchers := [handler for handler in handlers if not handler.interest.waits]:
                thread = Executor(f"asynctrain-{self.supervisor.name}-observer")
                ctx = PluginContext(self, owner, thread)
                observers = Observers(self.supervisor, owner.name, watchers, ctx, self._progress)
                self._observers.append(observers)
                self._mailboxes += (observers.mailbox,)
        self._listen(*self._mailboxes)
        self.supervisor.defer(self._drain)

    def _listen(self, *mailboxes: Mailbox) -> None:
        self._mailboxes = mailboxes
        self._lossless = [mailbox for mailbox in mailboxes if mailbox.lossless]
        self._observed = tuple(kind for mailbox in mailboxes for kind in mailbox.kinds)
        self.wanted = frozenset(k for k in FREQUENT if self.is_observed(k) or self.hooks.on(k))

    def _drop(self, mailbox: Mailbox) -> None:
        self._listen(*(other for other in self._mailboxes if other is not mailbox))

    async def _serve_published(self, place: Place) -> None:
        while True:
            await self._news.until(lambda: self._published)
            await self.call_hooks(self._published[0], place)
            self._published.popleft()
            self._progress.ring()

    async def _drain(self) -> None:
        self.flush()
        async with anyio.create_task_group() as group:
            for observers in self._observers:
                group.start_soon(observers.drain)

    def _close(self) -> None:
        self.flush()
        self._closed = True
        self.claims.release()
        if self._timer is not None:
            self._timer.cancel()
        for mailbox in self._mailboxes:
            if not mailbox.closed:
                mailbox.close()
