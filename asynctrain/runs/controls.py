"""How a run in this process is steered: everything is served while its replicas are parked."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from torch import nn

from ..errors import Aborted
from ..runtime.executor import Executor
from ..runtime.requests import Requests
from ..signals import Election
from .engine import Engine, Over
from .plan import Plan, Setup
from .saving import JobSaver, Outcome, Saver
from .serving import Prediction, Serving, Snapshot
from .state import RunState

# A process that waits keeps meeting the others of its job, who may have news.
_PULSE = 0.05


class Controls(Engine):
    def __init__(self, setup: Setup, plan: Plan, paused: bool) -> None:
        super().__init__(setup, plan, paused)
        supervisor = self.supervisor
        self.state = RunState(self.bus, setup, plan)
        self.saver = (JobSaver if self.team.size > 1 else Saver)(self.bus, self.state)
        self.requests = Requests(self.interrupt)
        self.serving = Serving(
            setup,
            supervisor,
            partial(_with_model, self.requests, self.state),
            partial(_compute, supervisor.executor("predict")),
        )
        self.ending = False
        self._parked = False
        self._begun = False
        supervisor.watch(self.interrupt)

    @property
    def step(self) -> int:
        return self.state.replicas[0].step if self.state.replicas else 0

    @property
    def is_paused(self) -> bool:
        return self.supervisor.pausing and (self._parked or not self._begun) and not self.ending

    def interrupt(self) -> None:
        """Bring the replicas to rest, and have the loop look at what is asked of it."""
        if (dealer := self.state.dealer) is not None:
            dealer.halt()
        self.supervisor.changed.ring()

    async def rest(
        self,
        until: Callable[[], bool] = lambda: True,
        waiting_for: str | None = None,
        *,
        ending: bool = False,
    ) -> bool:
        """Stay parked, serving requests, until there is reason to go on. False on a stop.

        With `ending`, these are the last requests that may change or save the run. The processes
        of a job rest together, and get the same answer.
        """
        supervisor, team = self.supervisor, self.team

        def may_go_on() -> bool:
            paused = supervisor.pausing and not (ending or self.ending)
            return supervisor.stopping or (until() and not paused)

        def has_news() -> bool:
            return bool(self.requests) or may_go_on() or (until() and activity is not None)

        stopping = False
        while not supervisor.aborted:
            is_waiting, is_saving, stopping = await team.any_of(
                self.requests or not may_go_on(), self.saver.put_off, supervisor.stopping
            )
            if not (is_saving or is_waiting):
                break
            if stopping:
                await self._stop_together()
            if is_saving:
                await self.saver.catch_up()
            self._parked = not ending
            self.bus.mail.flush()
            supervisor.changed.ring()
            activity = None if until() else waiting_for
            with (
                self.state.replicas[0].track.doing(activity),
                anyio.move_on_after(_PULSE if team.size > 1 else None),
            ):
                await supervisor.changed.until(has_news)
            if self.requests:
                await self.requests.serve_one()
        self._parked, self._begun = False, True
        self.ending |= ending
        if supervisor.aborted:
            raise Aborted
        if stopping:
            await self._stop_together()
        return not stopping

    async def pause(self) -> None:
        self.supervisor.pausing = True
        self.interrupt()
        await self.supervisor.until(
            lambda: (self._parked and not self.ending) or not self.supervisor.pausing
        )

    def resume(self) -> None:
        self.supervisor.pausing = False
        self.supervisor.changed.ring()

    async def set_learning_rate(self, lr: float) -> None:
        async def set_it() -> None:
            if self.ending:
                raise Over
            self.state.replicas[0].rate.set(lr)

        await self.requests.ask(set_it)

    async def save(self, folder: Path) -> Path:
        outcome: Outcome = Election()

        async def copy() -> None:
            if self.ending:
                raise Over
            await self.saver.from_outside(folder, outcome)

        await self.requests.ask(copy, self.state.is_the_model_at_hand)
        if not await self.supervisor.until(lambda: outcome.is_decided):
            raise Over
        path, written = outcome.winner
        if (error := await written.wait()) is not None:
            raise error
        return path

    async def snapshot(self, max_lag: int) -> Snapshot:
        return await self.serving.snapshot(self.step - max_lag)

    async def predict(self, inputs: Any, max_lag: int) -> Prediction:
        return await self.serving.predict(inputs, self.step - max_lag)

    async def _stop_together(self) -> None:
        supervisor = self.supervisor
        messages = await self.team.gather(supervisor.stop_message if supervisor.stopping else None)
        if not supervisor.stopping:
            supervisor.stop(next(message for message in messages if message is not None))


async def _with_model(
    requests: Requests, state: RunState, function: Callable[[nn.Module, int], Any]
) -> Any:
    def call() -> Awaitable[Any]:
        first = state.replicas[0]
        return first.thread.run(function, (state.stand_in or first).model, first.step)

    return await requests.ask(call, state.is_the_model_at_hand)


async def _compute(predictor: Executor, function: Callable[[], Any]) -> Any:
    if predictor.closed:
        raise Over
    try:
        return await predictor.run(function)
    except Aborted:
        raise Over from None
