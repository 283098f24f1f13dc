"""The host's side of an isolated run: its own plugins and streams, and the line to the child."""

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import anyio
from torch import nn

from ...data.sources import Source
from ...errors import Aborted, StateError, WorkerError, check_rate
from ...events.plugin import Plugin
from ...events.registry import Registered
from ...events.roster import load_state_dicts, stateful
from ...events.types import RunEnded
from ...runtime.children.packing import unpack_error
from ...runtime.children.process import ChildProcess
from ...signals import Election
from ...training.models import claim_model
from ..engine import Engine, Over
from ..plan import Plan, Setup
from ..result import Result
from ..serving import Prediction, Snapshot
from .job import Outcome, pack_job, unpack_result
from .peer import Peer
from .streams import Outlet

_Status = tuple[int, float, str | None]


class IsolatedRun(Engine):
    _peer: Peer
    _exit: Election[str]

    def __init__(self, setup: Setup, plan: Plan, paused: bool) -> None:
        super().__init__(setup, plan, paused)
        self._thread = self.supervisor.executor("isolation")
        self._waiter = self.supervisor.executor("child")
        self._starting: Election[ChildProcess] | None = None
        self._copied: list[Registered] = []
        self._outlets: dict[str, Outlet] = {}
        self._source_errors: list[Exception] = []
        self._step, self._rate = 0, 0.0
        self._paused = paused
        self._resumed: dict[str, Any] | None = None
        self._outcome: Outcome | None = None
        self._result: Result | None = None
        self._line_ended = False
        self._heard_the_end = False

    @property
    def step(self) -> int:
        return self._step

    @property
    def is_paused(self) -> bool:
        return self._paused

    async def run(self) -> None:
        bus, supervisor = self.bus, self.supervisor
        everyone = await bus.plugins.resolve(self.setup.plugins)
        self._copied = [owner for owner in everyone if _is_waited_for(owner)]
        await bus.start([owner for owner in everyone if owner not in self._copied])
        await self._start_the_child()
        await supervisor.changed.until(
            lambda: self._resumed is not None or self._is_over() or supervisor.hurried
        )
        if self._resumed is not None:
            await self._thread.run(bus.plugins.load_state_dicts, self._resumed)
            bus.rate, bus.forward = self, lambda event: self._peer.tell("publish", event)
            bus.mail.on_listen = lambda: self._peer.tell("listen", bus.mail.observed)
            bus.mail.on_listen()
            await self.hand_over()
            supervisor.watch(self._pass_on_the_stop)
            self._pass_on_the_stop()
            self._peer.tell("release")
            await supervisor.changed.until(self._is_over)

    def result(self) -> Result:
        if self._result is None:
            raise StateError("the run was cancelled before its model was built")
        return self._result

    async def pause(self) -> None:
        self.supervisor.pausing = True
        try:
            await self._control("pause")
        except Over:
            await self.supervisor.until(lambda: self.is_final)
        else:
            self._paused = self.supervisor.pausing

    def resume(self) -> None:
        self.supervisor.pausing = self._paused = False
        self._peer.tell("resume")

    async def set_learning_rate(self, lr: float) -> None:
        await self._control("set_learning_rate", lr)

    async def save(self, folder: Path) -> Path:
        return cast(Path, await self._control("save", folder))

    async def snapshot(self, max_lag: int) -> Snapshot:
        return cast(Snapshot, await self._control("snapshot", max_lag))

    async def predict(self, inputs: Any, max_lag: int) -> Prediction:
        return cast(Prediction, await self._control("predict", inputs, max_lag))

    def current(self) -> float:
        """With `set`, this is the learning rate as the host's plugins see it."""
        return self._rate

    def set(self, lr: float) -> None:
        self._peer.tell("rate", check_rate(lr))

    async def _control(self, name: str, *args: object) -> Any:
        answer, status = await self._peer.ask("control", name, *args)
        self._note(status)
        return answer

    async def _start_the_child(self) -> None:
        setup, plan, supervisor = self.setup, self.plan, self.supervisor
        sources = {"training": plan.source}
        if plan.validation is not None:
            sources["validation"] = Source(plan.validation.source, "validation")
        self._outlets = {role: Outlet(each) for role, each in sources.items() if each.is_async}
        if isinstance(setup.recipe.model, nn.Module):
            await self._thread.run(claim_model, self.bus.claims, setup.recipe.model)
        has_state = any(stateful(self.bus.plugins.members))
        job = await self._thread.run(
            pack_job, setup, plan, self._copied, self._outlets, self.supervisor.pausing, has_state
        )
        self._starting = self._thread.submit(ChildProcess, f"{__package__}.child")
        supervisor.defer(self._end_the_child)
        with anyio.CancelScope(shield=True):
            child = await self._starting.wait()
        self._peer = Peer(child.line, self, self._lose_the_line, supervisor.fail)
        self._exit = self._waiter.submit(child.wait)
        self._peer.tell("job", job)

    async def _end_the_child(self) -> None:
        """On every ending. A step that is running is waited for, and its weights come back."""
        assert self._starting is not None
        supervisor, child = self.supervisor, await self._starting.wait()
        if not hasattr(self, "_peer"):
            child.kill()
            child.line.close()
            await self._thread.run(child.wait)
            return
        try:
            if self._resumed is not None:
                self._pass_on_the_stop()
                await supervisor.changed.until(self._is_over)
            if self._outcome is not None:
                await self._take_outcome(self._outcome)
            if self._is_over():
                with suppress(TimeoutError):
                    await self._exit.wait(supervisor.grace)
                if self._outcome is None:
                    child.kill()
                    how = await self._exit.wait()
                    supervisor.fail(WorkerError(f"the run's process {how}, at step {self._step}"))
        finally:
            child.kill()
            await self._peer.close(supervisor.grace)
            await self._waiter.close()
            for outlet in self._outlets.values():
                with supervisor.guard():
                    await outlet.close()
        if self.ready and not self._heard_the_end:
            self.bus.mail.post(
                RunEnded(step=self._step, reason="failed", message=repr(supervisor.failure))
            )

    async def _take_outcome(self, outcome: Outcome) -> None:
        if outcome.error is not None and self.supervisor.failure is None:
            # A source's very error, not a copy that has been there and back.
            own = [each for each in self._source_errors if each.__notes__[-1] in outcome.error[0]]
            error = own[0] if own else await self._thread.run(unpack_error, *outcome.error)
            self.supervisor.fail(error)
        if outcome.result is not None:
            result = await self._thread.run(
                unpack_result, outcome.result, self.setup.recipe, self.supervisor.name
            )
            await self._thread.run(load_state_dicts, self._copied, outcome.plugins)
            outlet = self._outlets.get("training")
            late = [] if outlet is None else outlet.in_transit(outcome.received)
            self._result = dataclasses.replace(result, unconsumed=result.unconsumed + late)
            self._step, self.finished = result.steps, result.reason == "finished"
            self.is_final = True
            self.supervisor.changed.ring()

    def _is_over(self) -> bool:
        return self._outcome is not None or self._line_ended

    def _lose_the_line(self) -> None:
        self._line_ended = True
        self.supervisor.changed.ring()

    def _pass_on_the_stop(self) -> None:
        supervisor = self.supervisor
        if supervisor.stopping:
            self._peer.tell("stop", supervisor.stop_message, supervisor.hurried, supervisor.aborted)

    def _note(self, status: _Status) -> None:
        step, self._rate, stop = status
        self._step = max(self._step, step)
        if stop is not None and not self.supervisor.stopping:
            self.supervisor.stop(stop)

    # What the child calls.

    def on_ready(self, status: _Status, resumed: dict[str, Any]) -> None:
        self._note(status)
        self._resumed = resumed
        self.supervisor.changed.ring()

    async def on_events(self, status: _Status, events: list[object]) -> None:
        self._note(status)
        for event in events:
            if isinstance(event, RunEnded):
                self._heard_the_end = True
                if self.supervisor.failure is not None:  # The child knows only that it was aborted.
                    event = RunEnded(
                        step=event.step, reason="failed", message=repr(self.supervisor.failure)
                    )
            self.bus.mail.post(event)
        with suppress(Aborted):
            await self.bus.catch_up()

    async def on_plugin_states(self) -> dict[str, Any]:
        with suppress(Aborted):
            await self.bus.settle()
        return await self._thread.run(self.bus.plugins.state_dicts)

    async def on_next_batch(self, role: str, afresh: bool) -> tuple[list[Any], Any]:
        try:
            return await self._outlets[role].next(afresh)
        except Exception as error:
            self._source_errors.append(error)
            raise

    def on_source_epoch(self, role: str, epoch: int) -> None:
        self._outlets[role].source.set_epoch(epoch)

    def on_source_state(self, role: str, state: Any) -> None:
        source: Any = self._outlets[role].source.batches
        source.load_state_dict(state)

    def on_log(self, level: str, entry: dict[str, Any]) -> None:
        getattr(self.supervisor.log(), level)(**entry | {"run": self.supervisor.name})

    async def on_outcome(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self.supervisor.changed.ring()


def _is_waited_for(owner: Registered) -> bool:
    syncs = isinstance(owner.entry, Plugin) and owner.entry.sync is not None
    return syncs or any(handler.interest.waits for handler in owner.handlers)
