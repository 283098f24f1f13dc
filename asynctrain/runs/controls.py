"""How a run in this process is steered: everything is served while its replicas are parked."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import anyio

from ..errors import Aborted
from ..runtime.executor import Executor
from ..runtime.requests import Requests
from ..signals import Election
from .engine import Engine, Over
from .plan import Plan, Setup
from .saving import JobSaver, Outcome, Saver
from .serving import Prediction, Serving, Snapshot, take_snapshot
from .state import RunState

# A process that waits keeps meeting the others of its job, who may have news.
_PULSE = 0.05


class Controls(Engine):
    def __init__(self, setup: Setup, plan: Plan, paused: bool) -> None:
        super().__init__(setup, plan, paused)
        supervisor = self.supervisor
        self.state = RunState(self.bus, plan)
        self.saver = (JobSaver if self.team.size > 1 else Saver)(self.bus, self.state)
        self.requests = Requests(self.interrupt)
        self.serving = Serving(
            setup, self._ask_for_snapshot, self._compute, supervisor.out_of_patience
        )
        self.ending = False
        self._parked = False
        self._begun = False
        self._predictor: Executor = supervisor.executor("predict")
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

        await self.requests.ask(copy)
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

    async def _ask_for_snapshot(self) -> Snapshot:
        async def take() -> Snapshot:
            first = self.state.replicas[0]
            self.serving.latest = await first.thread.run(take_snapshot, first.model, first.step)
            return self.serving.latest

        return await self.requests.ask(take)

    async def _compute(self, function: Callable[[], Any]) -> Any:
        if self._predictor.closed:
            raise Over
        try:
            return await self._predictor.run(function)
        except Aborted:
            raise Over from None
