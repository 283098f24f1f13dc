"""The bus: it starts and ends a run's plugins, and has their hooks and their mail."""

import sys
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module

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
from .mail import Mail
from .mailbox import CAPACITY
from .observers import Observers
from .place import Folder, Place, PluginContext, RateControl
from .plugin import Plugin
from .registry import Registered
from .roster import Roster, stateful
from .types import Event

_LAST_ROUNDS = 8


class Bus:
    def __init__(self, supervisor: Supervisor, replicas: int, seat: Seat | None = None) -> None:
        self.supervisor = supervisor
        self.team = Team(supervisor, seat)
        self.replicas = replicas * self.team.size
        self.hooks = Hooks(supervisor)
        self.progress, self._news = Bell(), Bell()
        self.mail = Mail(supervisor, self.hooks, self.progress)
        self.claims = Claims()
        self.plugins = Roster(self.claims, self.replicas, self.team.rank)
        self.rate: RateControl | None = None
        self.lock_folder: Callable[[Folder], Awaitable[None]] | None = None
        self.forward: Callable[[object], None] = lambda event: None
        """Takes published events to hooks that are in another process."""
        self._observers: dict[str, Observers] = {}
        self._faults: list[list[str]] = []
        self._early: list[object] | None = []
        self._published: deque[object] = deque()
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

    # Any thread may use these.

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
        self.mail.post(event)
        self.queue_for_hooks(event)

    def queue_for_hooks(self, event: object) -> None:
        if self.hooks.on(type(event)):
            self._published.append(event)
            self._news.ring()

    @property
    def congested(self) -> bool:
        """Whether training should `catch_up` before it begins another update."""
        return bool(self._published) or self.mail.is_full()

    # These are for the loop.

    async def call_hooks(self, event: object, place: Place) -> bool:
        """Wait for the hooks on `event`, and return whether there are any."""
        if hooked := bool(self.hooks.on(type(event))):
            await drive(place.thread, self.hooks.dispatch(event, place))
        return hooked

    def observer_faults(self) -> list[str]:
        return [fault for faults in self._faults for fault in faults]

    async def settle(self) -> None:
        """Wait until the plugins that have state have seen every event so far."""
        await self.catch_up()
        keys = {key for key, _ in stateful(self.plugins.members)}
        lagging = [observers for key, observers in self._observers.items() if key in keys]
        self.mail.flush()
        for observers in lagging:
            await observers.keep_up()
            if not observers.is_idle:
                self.supervisor.log().warning(
                    "saving a plugin's state although its observer has not caught up; raise grace=",
                    plugin=observers.mailbox.name,
                )

    async def catch_up(self) -> None:
        self.mail.flush()
        await self.progress.until(lambda: not self.congested or self.supervisor.aborted)
        if self.supervisor.aborted:
            raise Aborted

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
                self._faults.append(observers.faults)
        self.mail.listen(*(observers.mailbox for observers in self._observers.values()))
        self.supervisor.defer(self._drain)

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
                self.mail.flush()
                async with anyio.create_task_group() as group:
                    for observers in everyone:
                        group.start_soon(partial(observers.keep_up, ending=True))
                if not self.mail.outbox and all(observers.is_idle for observers in everyone):
                    break
        finally:
            for observers in everyone:
                await observers.close()

    def _close(self) -> None:
        self.mail.close()
        self.claims.release()
        # These refer back to the bus, and would keep the run in memory until a collection.
        self.rate, self.lock_folder, self.forward, self._observers = None, None, lambda _: None, {}
        if self._published and not self.supervisor.aborted:
            kinds = sorted({type(event).__name__ for event in self._published})
            self.supervisor.log().warning("published too late for their hooks", events=kinds)
