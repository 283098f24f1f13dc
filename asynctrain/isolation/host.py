"""The host's side of an isolated run: its own plugins and streams, and its child."""

import asyncio
import dataclasses
import secrets
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import anyio
from torch import nn

from ..engine.lifecycle import Lifecycle, Phase, Result
from ..engine.plan import Plan
from ..errors import Aborted, Over, StateError, WorkerError, check_positive
from ..events.bus import Bus
from ..events.context import Context, Services
from ..events.plugin_set import PluginSet, Registered, load_state_dicts, stateful
from ..events.types import RunEnded
from ..models.base import Weights
from ..models.copying import Snapshot
from ..models.members import claim_model
from ..runtime.children.connection import Connection, ConnectionEnded
from ..runtime.children.packing import unpack
from ..runtime.children.process import ChildProcess
from ..runtime.claims import refuse_if_claimed
from ..runtime.executor import await_on_loop, run_once
from ..runtime.supervisor import Supervisor
from ..serving.forward import Job, Prediction
from ..serving.server import Entry, Live, LocalVersion, Reader, Server, Version
from ..signals import Election
from ..storage import Location
from ..training.recipe import Name, Setup, check_name
from ..training.schedule import NO_OPTIMIZER
from .messages import Outcome, Status, pack_request, refusal, unpack_result
from .sources import Outlet, hosts_end_of

T = TypeVar("T")

_TICK = 0.5
_STOPPED, _CANCELLED = 10.0, 4.0  # Seconds beyond `grace` for which a child may be frozen.


class ChildView:
    """What the host knows of the run in the child, and what its plugins can ask of that."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.step, self.revision, self.is_paused = 0, 0, supervisor.pausing
        self.result: Result | None = None
        self.rates: Mapping[Name, float] = {}
        self.metrics: dict[str, float] = {}
        self.resumed_plugins: dict[str, Any] | None = None
        """Set when it is ready."""
        self.connection: Connection | None = None
        """Set once the host has taken that up, so that it may be told things."""
        self.outcome: Outcome | None = None
        self.is_gone = self.has_said_run_ended = False

    @property
    def is_over(self) -> bool:
        return self.outcome is not None or self.is_gone

    def oldest(self, lag: int) -> int:
        return self.step - lag

    def current(self, replica: int = 0) -> Mapping[Name, float]:
        if self.connection is None:
            raise StateError(NO_OPTIMIZER)
        return self.rates

    def set(self, lr: float, optimizer: Name, replica: int | None = None) -> None:
        check_name(optimizer, self.current())
        self.tell("rate", check_positive("lr", lr, or_zero=True), optimizer)

    def note(self, status: Status) -> None:
        step, revision, self.rates, self.metrics, stop = status
        self.step, self.revision = max(self.step, step), max(self.revision, revision)
        if stop is not None and not self._supervisor.stopping:
            self._supervisor.stop(stop)

    async def serve(self, name: str, *args: object) -> Any:
        """Have its server do that, or raise Over once the host has what it has left."""
        supervisor = self._supervisor
        if self.connection is not None and not (self.is_over or supervisor.aborted):
            try:
                answer, status = await self.connection.ask("serve", name, *args)
            except (ConnectionEnded, Over):
                pass
            else:
                self.note(status)
                return answer
        await supervisor.changed.until(lambda: self.result or supervisor.ended)
        raise Over

    async def read(self, reader: Reader[T]) -> T:
        """Read the model that it has left."""
        self._supervisor.raise_the_failure()
        if self.result is None or self.outcome is None:
            raise StateError("the run was cancelled before its model was built")
        if self.outcome.partly_applied is not None:
            raise StateError(self.outcome.partly_applied)
        if self._supervisor.ended:
            refuse_if_claimed(self.result.model)
        return await run_once(reader, Live(self.result.model, self.step, self.revision))

    def tell(self, name: str, *args: object) -> None:
        if self.connection is not None:
            self.connection.tell(name, *args)


_marks: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


def _mark_of(model: nn.Module) -> str:
    """It differs for each snapshot, even of one step that a hook has given other weights."""
    return _marks.setdefault(model, secrets.token_hex(8))


class RemoteServing:
    """Asks the child while it lives. The host's own server has what is pinned, and what is left."""

    def __init__(self, child: ChildView, own: Server) -> None:
        self._ask, self._own = child.serve, own
        self._version: tuple[str, Version] | None = None
        self._copying = asyncio.Lock()
        self.answered: tuple[int, int] | None = None
        """The step and revision of the last answer."""

    def keep(self, snapshot: Snapshot | None) -> None:
        """Have this served if the run fails."""
        self._own.calls.latest = None if snapshot is None else Entry(snapshot, is_current=False)

    async def snapshot(self, lag: int) -> Snapshot:
        try:
            snapshot: Snapshot = await self._ask("snapshot", lag)
        except Over:
            return await self._own.snapshot(0)
        self.keep(snapshot)
        return snapshot

    async def version(self, lag: int) -> Version:
        """It is served in the host, and copied there only if the last one is too old."""
        async with self._copying:
            mark = (await self.call(_mark_of, (), lag)).output
            if self._version is None or self._version[0] != mark:
                snapshot = await self.snapshot(lag)
                self._version = mark, LocalVersion(Entry(snapshot), self._own.calls)
            return self._version[1]

    def reserve(self, snapshot: Snapshot) -> None:
        self._own.reserve(snapshot)

    async def call(self, function: Callable[..., Any], args: Any, lag: int) -> Prediction:
        return await self._call("call", function, args, lag)

    async def batch(self, job: Job[T], lag: int, pinned: Snapshot | None) -> T:
        """Inputs are joined here, since many small tensors take far longer to send than one."""
        if pinned is not None:
            return await self._own.batch(job, lag, pinned)

        def call(function: Callable[..., Any], *args: Any) -> Prediction:
            nonlocal lag
            asked = partial(self._call, "call_for_a_predictor", function, args, lag)
            lag = sys.maxsize  # The job's further calls are to get the same weights.
            return await_on_loop(asked)

        return await self._own.batches.run(partial(job, call))

    async def _call(
        self, name: str, function: Callable[..., Any], args: Any, lag: int
    ) -> Prediction:
        try:
            answer: Prediction = await self._ask(name, function, args, lag)
        except Over:
            return await self._own.call(function, args, 0)
        self.answered = (answer.step, answer.revision)
        return answer


class IsolatedRun(Lifecycle):
    """It passes each request on to the `Session` in the child."""

    _connection: Connection
    _exit: Election[str]

    def __init__(self, setup: Setup, plan: Plan, paused: bool) -> None:
        super().__init__(setup, plan, paused)
        child = self._child = ChildView(self.supervisor)
        forward = partial(child.tell, "publish")
        services = Services(setup.replicas, setup.rank, child, lambda: [child.step], None, forward)
        self.bus = Bus(self.supervisor, services)
        self._plugins = PluginSet(self.supervisor.claims, setup.replicas, 0)
        self._thread = self.supervisor.executor("isolation")
        self._waiter = self.supervisor.executor("child")
        self._copied: list[Registered] = []
        self._ends: dict[str, object] = {}
        """The host's end of each source that stays here, by the source's name."""
        self._spare: bytes | None = None
        """A snapshot that has answered lately, to be served if the child is killed."""
        self._why_killed: str | None = None
        self._server = Server(setup, self.supervisor, child)
        self.serving = RemoteServing(child, self._server)

    def position(self) -> tuple[int, int]:
        return self._child.step, self._child.revision

    def metrics(self) -> dict[str, float]:
        return self._child.metrics.copy()

    def is_paused(self) -> bool:
        return self._child.is_paused

    async def run(self) -> None:
        bus, supervisor, child, plugins = self.bus, self.supervisor, self._child, self._plugins
        self.plan.source.begin(supervisor)
        await plugins.resolve(self.setup.plugins)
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
            await self.hand_over()
            supervisor.watch(self._pass_on_the_stop)
            self._pass_on_the_stop()
            child.tell("start")
            supervisor.start_worker(self._keep_a_spare)
            await supervisor.changed.until(lambda: child.is_over)

    def result(self) -> Result:
        if self._child.result is None:
            raise StateError("the run was cancelled before its model was built")
        return self._child.result

    async def pause(self) -> None:
        self.supervisor.pausing = True
        try:
            await self._control("pause")
        except Over:
            await self.supervisor.until(lambda: self.phase is Phase.OVER)
        else:
            self._child.is_paused = self.supervisor.pausing

    def resume(self) -> None:
        self.supervisor.pausing = self._child.is_paused = False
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
            result, status = await self._connection.ask("control", name, *args)
        except ConnectionEnded:
            raise Over from None
        self._child.note(status)
        return result

    async def _start_the_child(self) -> None:
        setup, supervisor = self.setup, self.supervisor
        if isinstance(setup.recipe.model, nn.Module):
            await self._thread.run(claim_model, supervisor.claims, setup.recipe.model)
        has_state = any(stateful(self._plugins.members))
        request = await self._thread.run(
            pack_request, setup, self.plan, self._copied, supervisor.pausing, has_state
        )
        starting = self._thread.submit(ChildProcess, f"{__package__}.child")
        supervisor.defer(partial(self._end_the_child, starting))
        with anyio.CancelScope(shield=True):
            process = await starting.wait()
        self._connection = Connection(
            process.sock, self, self._lose_the_child, supervisor.fail, refusal
        )
        self._connection.spawn = supervisor.spawn
        for source in (each for each in self.plan.sources if each.read_by == "task"):
            end = hosts_end_of(source, self._connection, self._thread, self._server.rollouts)
            self._connection.offered[source.name] = self._ends[source.name] = end
        self._exit = self._waiter.submit(process.wait)
        self._watching = anyio.CancelScope()
        self._watched = supervisor.start_service(partial(self._watch, process, self._watching))
        self._connection.tell("request", request)

    async def _keep_a_spare(self) -> None:
        """Copying takes at most a twentieth of the time."""
        kept = None
        with suppress(ConnectionEnded):
            while True:
                await anyio.sleep(_TICK)
                if (wanted := self.serving.answered) != kept:
                    began = anyio.current_time()
                    self._spare, kept = await self._connection.ask("last_snapshot"), wanted
                    await anyio.sleep(20 * (anyio.current_time() - began))

    async def _watch(self, child: ChildProcess, scope: anyio.CancelScope) -> None:
        """Kill a child that a signal holds, or that is silent once the run has been cancelled.

        Otherwise silence is no sign, since a long call may hold the child's GIL.
        """
        supervisor, silent = self.supervisor, 0.0
        with scope, suppress(ConnectionEnded):
            while silent < supervisor.grace + (_CANCELLED if supervisor.hurried else _STOPPED):
                is_asked = supervisor.hurried and self._child.connection is not None
                await anyio.sleep(0 if silent and is_asked else _TICK)
                if is_asked:
                    with anyio.move_on_after(_TICK) as limit:
                        await self._connection.ask("ping")
                    silent = silent + _TICK if limit.cancelled_caught else 0.0
                else:
                    silent = silent + _TICK if child.is_stopped() else 0.0
            self._why_killed = f"was frozen for {silent:g} s, and so was killed"
            child.kill()

    async def _end_the_child(self, starting: Election[ChildProcess]) -> None:
        """On every ending. A step that is running is waited for, and its weights come back."""
        supervisor, child = self.supervisor, await starting.wait()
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
                await self._conclude(self._child.outcome)
            if self._child.is_over:
                with suppress(TimeoutError):
                    await self._exit.wait(supervisor.grace)
                if self._child.outcome is None:
                    child.kill()
                    how = await self._exit.wait()
                    await self._serve_from(self._spare)
                    how, step = self._why_killed or how, self._child.step
                    supervisor.fail(WorkerError(f"the run's process {how}, at step {step}"))
        finally:
            child.kill()
            self._watching.cancel()
            await self._watched.wait()
            await self._connection.close(supervisor.grace)
            await self._waiter.close()
            for outlet in self._outlets():
                with supervisor.guard():
                    await outlet.close()
        if self.phase >= Phase.READY and not self._child.has_said_run_ended:
            ended = RunEnded(
                step=self._child.step, reason="failed", message=repr(supervisor.failure)
            )
            self.bus.emit(ended, None)

    async def _conclude(self, outcome: Outcome) -> None:
        if outcome.error is not None and self.supervisor.failure is None:
            # A source's very error, not a copy that has been there and back.
            text = f"{outcome.error} {outcome.error.__cause__}"
            raised = filter(None, (outlet.error for outlet in self._outlets()))
            self.supervisor.fail(
                next((e for e in raised if e.__notes__[-1] in text), outcome.error)
            )
        await self._serve_from(outcome.last_snapshot)
        if outcome.result is not None:
            result = await self._thread.run(
                unpack_result, outcome.result, self.setup.recipe, self.supervisor.name
            )
            await self._thread.run(load_state_dicts, self._copied, outcome.plugins)
            end = self._ends.get(self.plan.source.name)
            late = end.in_transit(outcome.received) if isinstance(end, Outlet) else []
            self._child.result = dataclasses.replace(result, unconsumed=result.unconsumed + late)
            self._child.step, self.is_finished = result.steps, result.reason == "finished"
            self.enter(Phase.OVER)

    async def _serve_from(self, packed: bytes | None) -> None:
        self._spare = None
        if packed is not None:
            with suppress(Exception):  # Its class may not be importable here.
                snapshot, kept = await self._thread.run(unpack, packed), self._server.last_whole
                is_newer = kept is None or snapshot.step >= kept.snapshot.step
                if is_newer and snapshot.revision >= self._child.revision:
                    self.serving.keep(snapshot)

    def _lose_the_child(self) -> None:
        self._child.is_gone = True
        self.supervisor.changed.ring()

    def _pass_on_the_stop(self) -> None:
        supervisor = self.supervisor
        if supervisor.stopping:
            self._connection.tell(
                "stop", supervisor.stop_message, supervisor.hurried, supervisor.aborted
            )

    def _outlets(self) -> list[Outlet]:
        return [end for end in self._ends.values() if isinstance(end, Outlet)]

    # What the child calls.

    def on_ready(self, status: Status, resumed: dict[str, Any]) -> None:
        self._child.note(status)
        self._child.resumed_plugins = resumed
        self.supervisor.changed.ring()

    async def take_events(self, status: Status, events: list[object]) -> None:
        self._child.note(status)
        for event in events:
            if isinstance(event, RunEnded):
                self._child.has_said_run_ended = True
                # The child knows only that it was aborted.
                if (failure := self.supervisor.failure) is not None:
                    event = RunEnded(step=event.step, reason="failed", message=repr(failure))
            self.bus.emit(event, None)
        with suppress(Aborted):
            await self.bus.catch_up()

    async def plugin_states(self) -> dict[str, Any]:
        with suppress(Aborted):
            await self.bus.settle()
        return await self._thread.run(self._plugins.state_dict)

    def on_log(self, level: str, entry: dict[str, Any]) -> None:
        getattr(self.supervisor.log(), level)(**entry | {"run": self.supervisor.name})

    async def take_the_outcome(self, outcome: Outcome) -> None:
        self._child.outcome = outcome
        self.supervisor.changed.ring()


def _is_waited_for(owner: Registered) -> bool:
    has_hooks = any(handler.interest.waits for handler in owner.handlers)
    return has_hooks or bool(owner.sync) or owner.shows_weights
