"""The host's side of an isolated run: its own plugins and streams, and its child."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

import anyio
from torch import nn

from ..data.inbox.ledger import Ledger
from ..data.inbox.source import DirectLine, InboxSource
from ..data.kinds import AsyncStream
from ..engine.lifecycle import Lifecycle, Phase
from ..engine.plan import Plan
from ..engine.result import Result
from ..errors import Aborted, Over, StateError, WorkerError
from ..events.bus import Bus
from ..events.context import Context
from ..events.plugin import Plugin
from ..events.plugin_set import PluginSet, load_state_dicts, stateful
from ..events.registry import Registered
from ..events.scope import Services
from ..events.types import RunEnded
from ..models.base import Weights
from ..models.members import claim_model
from ..rollouts.source import RolloutSource
from ..runtime.children.connection import Connection, ConnectionEnded
from ..runtime.children.packing import unpack, unpack_error
from ..runtime.children.process import ChildProcess
from ..serving.server import Server
from ..signals import Election
from ..storage import Location
from ..training.recipe import Name
from ..training.setup import Setup
from . import inbox
from .child_view import ChildView
from .messages import Outcome, Status, pack_request, refusal, unpack_result
from .rollouts import PlayersInTheHost
from .serving import RemoteServing
from .streams import Outlet

T = TypeVar("T")


class IsolatedRun:
    """It is its own `Controls`, which it passes on to the child."""

    _connection: Connection
    _exit: Election[str]

    def __init__(self, setup: Setup, plan: Plan, paused: bool) -> None:
        self.life = Lifecycle(setup.grace, paused)
        self._setup, self._plan, self._supervisor = setup, plan, self.life.supervisor
        child = self._child = ChildView(self.life)
        forward = partial(child.tell, "publish")
        services = Services(
            replicas=setup.replicas,
            rank=setup.rank,
            rates=child,
            steps=lambda: [child.step],
            forward=forward,
        )
        self.bus = Bus(self._supervisor, services)
        self._plugins = PluginSet(self._supervisor.claims, setup.replicas, 0)
        self._thread = self._supervisor.executor("isolation")
        self._waiter = self._supervisor.executor("child")
        self._copied: list[Registered] = []
        self._outlets: dict[str, Outlet] = {
            source.name: Outlet(source)
            for source in plan.sources
            if isinstance(source, AsyncStream)
        }
        server = Server(setup, self._supervisor, child)
        self.serving = RemoteServing(child.serve, server)
        if isinstance(plan.source, RolloutSource):
            self._players = PlayersInTheHost(plan.source.players, server.rollouts)

    @property
    def step(self) -> int:
        return self._child.step

    @property
    def revision(self) -> int:
        return self._child.revision

    @property
    def is_paused(self) -> bool:
        return self._child.is_paused

    async def run(self) -> None:
        bus, supervisor, child, plugins = self.bus, self._supervisor, self._child, self._plugins
        self._plan.source.begin(supervisor)
        await plugins.resolve(self._setup.plugins)
        self._copied = [owner for owner in plugins.members if _is_waited_for(owner)]
        plugins.members = [owner for owner in plugins.members if owner not in self._copied]
        await bus.start(plugins.members)
        await self._start_the_child()
        await supervisor.changed.until(
            lambda: child.resumed_plugins is not None or child.is_over or supervisor.hurried
        )
        if child.resumed_plugins is not None:
            await self._thread.run(plugins.load_state_dict, child.resumed_plugins)
            child.connection = self._connection
            bus.delivery.on_listen = lambda: child.tell("listen", bus.delivery.observed)
            bus.delivery.on_listen()
            await self.life.hand_over(self)
            supervisor.watch(self._pass_on_the_stop)
            self._pass_on_the_stop()
            child.tell("start")
            await supervisor.changed.until(lambda: child.is_over)

    def result(self) -> Result:
        if self._child.result is None:
            raise StateError("the run was cancelled before its model was built")
        return self._child.result

    async def pause(self) -> None:
        self._supervisor.pausing = True
        try:
            await self._control("pause")
        except Over:
            await self._supervisor.until(lambda: self.life.phase is Phase.OVER)
        else:
            self._child.is_paused = self._supervisor.pausing

    def resume(self) -> None:
        self._supervisor.pausing = self._child.is_paused = False
        self._child.tell("resume")

    async def set_learning_rate(self, lr: float, optimizer: Name) -> None:
        await self._control("set_learning_rate", lr, optimizer)

    async def save(self, folder: Location, weights: Weights) -> Location:
        return cast(Location, await self._control("save", folder, weights))

    async def edit(self, function: Callable[[Context], object]) -> None:
        await self._control("edit", function)
        self.serving.keep(None)

    async def restore(self, path: Location) -> None:
        await self._control("restore", path)
        self.serving.keep(None)

    async def _control(self, name: str, *args: object) -> Any:
        try:
            answer, status = await self._connection.ask("control", name, *args)
        except ConnectionEnded:
            raise Over from None
        self._child.note(status)
        return answer

    async def _start_the_child(self) -> None:
        setup, supervisor = self._setup, self._supervisor
        if isinstance(setup.recipe.model, nn.Module):
            await self._thread.run(claim_model, supervisor.claims, setup.recipe.model)
        has_state = any(stateful(self._plugins.members))
        request = await self._thread.run(
            pack_request,
            setup,
            self._plan,
            self._copied,
            self._outlets,
            supervisor.pausing,
            has_state,
        )
        starting = self._thread.submit(ChildProcess, f"{__package__}.child")
        supervisor.defer(partial(self._end_the_child, starting))
        with anyio.CancelScope(shield=True):
            process = await starting.wait()
        self._connection = Connection(
            process.sock, self, self._lose_the_child, supervisor.fail, refusal
        )
        self._exit = self._waiter.submit(process.wait)
        self._connection.tell("request", request)

    async def _end_the_child(self, starting: Election[ChildProcess]) -> None:
        """On every ending. A step that is running is waited for, and its weights come back."""
        supervisor, child = self._supervisor, await starting.wait()
        if not hasattr(self, "_connection"):
            child.kill()
            child.sock.close()
            await self._thread.run(child.wait)
            return
        try:
            if self._child.resumed_plugins is not None:
                self._pass_on_the_stop()
                await supervisor.changed.until(lambda: self._child.is_over)
            if self._child.outcome is not None:
                await self._take_outcome(self._child.outcome)
            if self._child.is_over:
                with suppress(TimeoutError):
                    await self._exit.wait(supervisor.grace)
                if self._child.outcome is None:
                    child.kill()
                    how = await self._exit.wait()
                    supervisor.fail(
                        WorkerError(f"the run's process {how}, at step {self._child.step}")
                    )
        finally:
            child.kill()
            await self._connection.close(supervisor.grace)
            await self._waiter.close()
            for outlet in self._outlets.values():
                with supervisor.guard():
                    await outlet.close()
        if self.life.phase >= Phase.READY and not self._child.has_said_run_ended:
            ended = RunEnded(step=self.step, reason="failed", message=repr(supervisor.failure))
            self.bus.emit(ended, None)

    async def _take_outcome(self, outcome: Outcome) -> None:
        if outcome.error is not None and self._supervisor.failure is None:
            # A source's very error, not a copy that has been there and back.
            raised = [outlet.error for outlet in self._outlets.values()]
            own = [each for each in raised if each and each.__notes__[-1] in outcome.error[0]]
            error = own[0] if own else await self._thread.run(unpack_error, *outcome.error)
            self._supervisor.fail(error)
        if outcome.last_snapshot is not None:
            with suppress(Exception):  # Its class may not be importable here.
                self.serving.keep(await self._thread.run(unpack, outcome.last_snapshot))
        if outcome.result is not None:
            result = await self._thread.run(
                unpack_result, outcome.result, self._setup.recipe, self._supervisor.name
            )
            await self._thread.run(load_state_dicts, self._copied, outcome.plugins)
            outlet = self._outlets.get(self._plan.source.name)
            late = [] if outlet is None else outlet.in_transit(outcome.received)
            self._child.result = dataclasses.replace(result, unconsumed=result.unconsumed + late)
            self._child.step, self.life.is_finished = result.steps, result.reason == "finished"
            self.life.enter(Phase.OVER)

    def _lose_the_child(self) -> None:
        self._child.is_gone = True
        self._supervisor.changed.ring()

    def _pass_on_the_stop(self) -> None:
        supervisor = self._supervisor
        if supervisor.stopping:
            self._connection.tell(
                "stop", supervisor.stop_message, supervisor.hurried, supervisor.aborted
            )

    def _ledger(self) -> Ledger:
        return cast(DirectLine, cast(InboxSource, self._plan.source).line).ledger

    # What the child calls.

    def on_ready(self, status: Status, resumed: dict[str, Any]) -> None:
        self._child.note(status)
        self._child.resumed_plugins = resumed
        self._supervisor.changed.ring()

    async def on_events(self, status: Status, events: list[object]) -> None:
        self._child.note(status)
        for event in events:
            if isinstance(event, RunEnded):
                self._child.has_said_run_ended = True
                if (
                    self._supervisor.failure is not None
                ):  # The child knows only that it was aborted.
                    event = RunEnded(
                        step=event.step, reason="failed", message=repr(self._supervisor.failure)
                    )
            self.bus.emit(event, None)
        with suppress(Aborted):
            await self.bus.catch_up()

    async def on_plugin_states(self) -> dict[str, Any]:
        with suppress(Aborted):
            await self.bus.settle()
        return await self._thread.run(self._plugins.state_dict)

    async def on_next_batch(self, name: str, afresh: bool) -> tuple[list[Any], Any]:
        return await self._outlets[name].next(afresh)

    async def on_inbox_call(self, name: str, *args: Any) -> Any:
        return await inbox.answer(self._ledger(), self._thread, name, *args)

    def on_inbox_news(self, news: str, *args: Any) -> None:
        inbox.hear(self._ledger(), news, *args)

    async def on_play(self, *args: Any) -> Any:
        return await self._players.play(self._connection, *args)

    async def on_stop_playing(self) -> None:
        await self._players.stop()

    def on_source_epoch(self, name: str, epoch: int) -> None:
        self._outlets[name].source.set_epoch(epoch)

    def on_source_state(self, name: str, state: Any) -> None:
        source: Any = self._outlets[name].source.batches
        source.load_state_dict(state)

    def on_log(self, level: str, entry: dict[str, Any]) -> None:
        getattr(self._supervisor.log(), level)(**entry | {"run": self._supervisor.name})

    async def on_outcome(self, outcome: Outcome) -> None:
        self._child.outcome = outcome
        self._supervisor.changed.ring()


def _is_waited_for(owner: Registered) -> bool:
    syncs = isinstance(owner.entry, Plugin) and owner.entry.sync is not None
    return syncs or any(handler.interest.waits for handler in owner.handlers)
