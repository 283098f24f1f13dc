"""The bus: it carries events from any thread to hooks, observers and `run.events()`."""

import asyncio
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module
from typing import Any

import anyio

from ..errors import Aborted, StateError
from ..runtime.claims import Claims
from ..runtime.executor import Executor
from ..runtime.rendezvous import Seat
from ..runtime.supervisor import Supervisor
from ..runtime.team import Team
from ..signals import Bell
from .hooks import Hooks, drive
from .lifespans import enter_lifespan
from .mailbox import CAPACITY, EventStream, Mailbox
from .observers import Observers
from .place import Folder, Place, PluginContext, RateControl
from .plugin import Plugin
from .registry import Registered
from .roster import Roster, stateful
from .types import FREQUENT, Event, Span

# Waking the loop for each event of a 0.4 ms step costs half as much again. So events go in
# groups, this many seconds apart, and training waits for a loop that has let this many pile up.
_GROUP_SECONDS = 0.05
_GROUP_LIMIT = 1024
_LAST_ROUNDS = 8


class Bus:
    def __init__(self, supervisor: Supervisor, replicas: int, seat: Seat | None = None) -> None:
        self.supervisor = supervisor
        self.team = Team(supervisor, seat)
        self.replicas = replicas * self.team.size
        self.hooks = Hooks(supervisor)
        self.claims = Claims()
        self.plugins = Roster(self.claims, self.replicas, self.team.rank)
        self.rate: RateControl | None = None
        self.lock_folder: Callable[[Folder], Awaitable[None]] | None = None
        # For a run whose hooks are in another process.
        self.forward: Callable[[object], None] = lambda event: None
        self.on_listen: Callable[[], None] = lambda: None
        self.observed: frozenset[type] = frozenset()
        self.wanted: frozenset[type] = frozenset()
        """Those of the frequent events that anybody listens to. The rest need not be made."""
        self._loop = asyncio.get_running_loop()
        self._mailboxes: tuple[Mailbox, ...] = ()
        self._lossless: list[Mailbox] = []
        self._observers: dict[str, Observers] = {}
        self._outbox: deque[object] = deque()
        self._collecting = False
        self._timer: asyncio.TimerHandle | None = None
        self._early: list[object] | None = []
        self._published: deque[object] = deque()
        self.progress, self._news = Bell(), Bell()
        self._closed = False
        supervisor.watch(self.progress.ring)
        supervisor.defer(self._close)

    async def start(self, members: list[Registered]) -> None:
        """Enter the lifespans and start the observers. The supervisor undoes all of it."""
        supervisor, self.plugins.members = self.supervisor, members
        thread = supervisor.executor("plugins")
        if "structlog" not in sys.modules:  # Or the first warning would import it, on the loop.
            await thread.run(import_module, "structlog")
        for owner in members:
            if isinstance(owner.entry, Plugin):
                await enter_lifespan(supervisor, owner.entry, PluginContext(self, owner, thread))
        self._start_listeners()
        early, self._early = self._early or [], None
        for event in early:  # Published by lifespans, before anybody listened.
            self.publish(event)
        track = supervisor.clock["published events"]
        place = Place(thread, track, lambda owner: PluginContext(self, owner, thread))
        supervisor.start_worker(partial(self._serve_published, place))

    def subscribe(self, kinds: tuple[type, ...]) -> EventStream[Any]:
        self.flush()
        mailbox = Mailbox(self.supervisor, "run.events()", kinds)
        if self._closed:
            mailbox.close()
        self.listen(mailbox)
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
        if self._early is not None:
            self._early.append(event)
        else:
            self.announce(event)
            self.forward(event)

    def announce(self, event: object) -> None:
        self.post(event)
        self.queue_for_hooks(event)

    def queue_for_hooks(self, event: object) -> None:
        if self.hooks.on(type(event)):
            self._published.append(event)
            self._news.ring()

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

    async def call_hooks(self, event: object, place: Place) -> bool:
        """Wait for the hooks on `event`, and return whether there are any."""
        if hooked := bool(self.hooks.on(type(event))):
            await drive(place.thread, self.hooks.dispatch(event, place))
        return hooked

    def observer_faults(self) -> list[str]:
        return [fault for observers in self._observers.values() for fault in observers.faults]

    async def settle(self) -> None:
        """Wait until the plugins that have state have seen every event so far."""
        await self.catch_up()
        keys = {key for key, _ in stateful(self.plugins.members)}
        lagging = [observers for key, observers in self._observers.items() if key in keys]
        self.flush()
        for observers in lagging:
            await observers.keep_up()
            if not observers.is_idle:
                self.supervisor.log().warning(
                    "saving a plugin's state although its observer has not caught up; raise grace=",
                    plugin=observers.mailbox.name,
                )

    async def catch_up(self) -> None:
        self.flush()
        await self.progress.until(lambda: not self.congested or self.supervisor.aborted)
        if self.supervisor.aborted:
            raise Aborted

    def flush(self) -> None:
        if events := [self._outbox.popleft() for _ in range(len(self._outbox))]:
            for mailbox in self._mailboxes:
                mailbox.deliver(events)
            self.progress.ring_on_loop()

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
        for owner in self.plugins.members:
            handlers = [handler for handler in owner.handlers if handler.every is not None]
            for handler in handlers:
                if handler.interest.waits:
                    self.hooks.add(owner, handler)
            if watchers := [handler for handler in handlers if not handler.interest.waits]:
                thread = Executor(f"asynctrain-{self.supervisor.name}-observer")
                ctx = PluginContext(self, owner, thread)
                observers = Observers(self.supervisor, owner.name, watchers, ctx, self.progress)
                self._observers[owner.key] = observers
        self.listen(*(observers.mailbox for observers in self._observers.values()))
        self.supervisor.defer(self._drain)

    def listen(self, *more: Mailbox) -> None:
        """Add readers, and work out again what has to be sent."""
        self._mailboxes = mailboxes = (*self._mailboxes, *more)
        self._lossless = [mailbox for mailbox in mailboxes if mailbox.lossless]
        self.observed = frozenset(
            kind for kind in (*FREQUENT, Span) if any(each.wants(kind) for each in mailboxes)
        )
        self.supervisor.clock.listener = self._post_span if Span in self.observed else None
        self.wanted = self.observed | {kind for kind in FREQUENT if self.hooks.on(kind)}
        self.on_listen()

    def _post_span(self, track: str, name: str, start: float, seconds: float) -> None:
        self.post(Span(track=track, name=name, start=start, seconds=seconds))

    def _drop(self, mailbox: Mailbox) -> None:
        self._mailboxes = tuple(other for other in self._mailboxes if other is not mailbox)
        self.listen()

    async def _serve_published(self, place: Place) -> None:
        while True:
            await self._news.until(lambda: self._published)
            await self.call_hooks(self._published[0], place)
            self._published.popleft()
            self.progress.ring()

    async def _drain(self) -> None:
        everyone = self._observers.values()
        try:
            for _ in range(_LAST_ROUNDS):  # An observer may publish for another.
                self.flush()
                async with anyio.create_task_group() as group:
                    for observers in everyone:
                        group.start_soon(partial(observers.keep_up, ending=True))
                if not self._outbox and all(observers.is_idle for observers in everyone):
                    break
        finally:
            for observers in everyone:
                await observers.close()

    def _close(self) -> None:
        self.flush()
        self._closed = True
        self.claims.release()
        if self._published and not self.supervisor.aborted:
            kinds = sorted({type(event).__name__ for event in self._published})
            self.supervisor.log().warning("published too late for their hooks", events=kinds)
        if self._timer is not None:
            self._timer.cancel()
        for mailbox in self._mailboxes:
            mailbox.close()
