"""The bus: it starts and ends a run's plugins, and carries events to them."""

import sys
from functools import partial
from importlib import import_module

import anyio

from ..errors import Aborted, StateError, blame
from ..runtime.executor import Executor
from ..runtime.supervisor import Supervisor
from ..signals import Bell, Latch
from .context import Context, Place, Scope, Services
from .delivery import CAPACITY, Delivery, Observers
from .hooks import Hooks
from .plugin import Plugin
from .plugin_set import Registered, stateful
from .types import Event

_LAST_ROUNDS = 8


class Bus:
    def __init__(self, supervisor: Supervisor, services: Services) -> None:
        self.supervisor = supervisor
        self.services = services
        self.hooks = Hooks(supervisor)
        self.progress, self._news = Bell(), Bell()
        self.delivery = Delivery(supervisor, self.hooks, self.progress)
        self._members: list[Registered] = []
        self._observers: dict[str, Observers] = {}
        self.observer_faults: list[str] = []
        self._early: list[object] | None = []
        self._published = self.delivery.published
        supervisor.watch(self.progress.ring)
        supervisor.defer(self._close)

    async def start(self, members: list[Registered]) -> None:
        """Enter the lifespans and start the observers. The supervisor undoes all of it."""
        supervisor, self._members = self.supervisor, members
        thread = supervisor.executor("plugins")
        if "structlog" not in sys.modules:  # Or the first warning would import it, on the loop.
            await thread.run(import_module, "structlog")
        for owner in members:
            if isinstance(owner.entry, Plugin):
                await enter_lifespan(supervisor, owner.entry, Context(owner, Place(self, thread)))
        self._start_listeners()
        early, self._early = self._early or [], None
        for event in early:  # Published by lifespans, before anybody listened.
            self.send(event)
        scope = Scope(Place(self, thread), supervisor.clock["published events"])
        supervisor.start_worker(partial(self._serve_published, scope))

    # Any thread may use these.

    def emit(self, event: object, scope: Scope | None, *, observed: bool = True) -> None:
        """Send one of the run's own events: first to the observers, then to the hooks that are due.

        With a `scope`, call it from a job on the scope's thread. Without one, no hook is called.
        An event that is not `observed` is for hooks alone, because the observers are told of it at
        another moment.
        """
        if observed:
            self.delivery.post(event)
        if scope is not None:
            self.hooks.dispatch(event, scope)

    def publish(self, event: object) -> None:
        """Send an event that is not part of training's own order. Its hooks run when they can."""
        if isinstance(event, type):
            raise TypeError(f"publish takes an event, not its type: {event.__name__}(...)")
        if type(event).__module__ == Event.__module__:
            raise TypeError(
                f"only the run sends {type(event).__name__}; publish a type of your own"
            )
        self.send(event)

    def send(self, event: object) -> None:
        """Publish an event of any type."""
        if len(self._published) >= CAPACITY:
            raise StateError(f"{CAPACITY} published events are waiting for hooks; publish fewer")
        if self._early is not None:
            self._early.append(event)
        else:
            self.announce(event)
            self.services.forward(event)

    def announce(self, event: object) -> None:
        """Emit an event from a worker. Its hooks are called before the next update begins."""
        self.emit(event, None)
        self.queue_for_hooks(event)

    def queue_for_hooks(self, event: object) -> None:
        if self.hooks.on(type(event)):
            self._published.append(event)
            self._news.ring()

    # These are for the loop.

    async def emit_and_wait(self, event: object, scope: Scope, *, observed: bool = True) -> bool:
        """Emit an event from the loop, wait for its hooks, and return whether it has any."""
        self.emit(event, None, observed=observed)
        if is_hooked := bool(self.hooks.on(type(event))):
            await scope.place.thread.run(self.hooks.dispatch, event, scope)
        return is_hooked

    async def settle(self) -> None:
        """Wait until the plugins that have state have seen every event so far."""
        await self.catch_up()
        keys = {key for key, _ in stateful(self._members)}
        lagging = [observers for key, observers in self._observers.items() if key in keys]
        self.delivery.flush()
        for observers in lagging:
            await observers.keep_up()
            if not observers.is_idle:
                self.supervisor.log().warning(
                    "saving a plugin's state although its observer has not caught up; raise grace=",
                    plugin=observers.queue.name,
                )

    async def catch_up(self) -> None:
        self.delivery.flush()
        await self.progress.until(
            lambda: not self.delivery.is_congested() or self.supervisor.aborted
        )
        if self.supervisor.aborted:
            raise Aborted

    def _start_listeners(self) -> None:
        for owner in self._members:
            handlers = [handler for handler in owner.handlers if handler.is_ever_due]
            for handler in handlers:
                if handler.interest.waits:
                    self.hooks.add(owner, handler)
            if watchers := [handler for handler in handlers if not handler.interest.waits]:
                thread = Executor(f"asynctrain-{self.supervisor.name}-observer")
                ctx = Context(owner, Place(self, thread))
                self._observers[owner.key] = Observers(owner.name, watchers, ctx)
        self.delivery.listen(*(observers.queue for observers in self._observers.values()))
        self.supervisor.defer(self._drain)

    async def _serve_published(self, scope: Scope) -> None:
        while True:
            await self._news.until(lambda: self._published)
            await self.emit_and_wait(self._published[0], scope, observed=False)
            self._published.popleft()
            self.progress.ring()

    async def _drain(self) -> None:
        everyone = self._observers.values()
        try:
            for _ in range(_LAST_ROUNDS):  # An observer may publish for another.
                self.delivery.flush()
                async with anyio.create_task_group() as group:
                    for observers in everyone:
                        group.start_soon(partial(observers.keep_up, ending=True))
                if not self.delivery.outbox and all(observers.is_idle for observers in everyone):
                    break
        finally:
            for observers in everyone:
                await observers.close()

    def _close(self) -> None:
        self.delivery.close()
        self._observers = {}  # Their contexts refer back to the bus, and would keep it alive.
        if self._published and not self.supervisor.aborted:
            kinds = sorted({type(event).__name__ for event in self._published})
            self.supervisor.log().warning("published too late for their hooks", events=kinds)


async def enter_lifespan(supervisor: Supervisor, plugin: Plugin, ctx: Context) -> None:
    """Enter it now, and have it exited on every ending.

    It lives in a task of its own: it may then hold a task group, whose crash fails the run, and
    the cancellation that tears the run down does not reach into its clean-up.
    """
    entered, closing = Latch(), Latch()
    scope = anyio.CancelScope()

    async def live() -> None:
        try:
            with scope:
                async with plugin.lifespan(ctx):
                    entered.count_down()
                    await closing.wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
                error = error.exceptions[0]
            supervisor.fail(blame(error, f"the lifespan of {plugin.name}"))
        finally:
            entered.fail(Aborted())

    async def close() -> None:
        closing.count_down()
        try:
            with supervisor.guard():
                if entered.is_open:
                    await exited.wait()
        finally:
            scope.cancel()
            await exited.wait()

    exited = supervisor.start_service(live)
    supervisor.defer(close)
    with supervisor.guard():
        await entered.wait()
