"""How a run in this process is steered: everything is served while its replicas are parked."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import Aborted
from ..runtime.executor import Executor
from ..runtime.requests import Requests
from ..serving.server import Prediction, Server, Snapshot
from ..signals import Election
from ..training.rate import Rates
from ..training.replica_set import ReplicaSet
from .lifecycle import Lifecycle, Over, Phase
from .parking import Parking
from .result import Result
from .saving import Outcome, Saver


class LocalControls:
    def __init__(
        self,
        life: Lifecycle,
        parking: Parking,
        replicas: ReplicaSet,
        rates: Rates,
        saver: Saver,
        server: Server,
        make_result: Callable[[], Result],
    ) -> None:
        self._life, self._supervisor, self._parking = life, life.supervisor, parking
        self._replicas, self._rates, self._saver, self._server = replicas, rates, saver, server
        self._make_result = make_result

    @property
    def step(self) -> int:
        return self._replicas.step

    @property
    def is_paused(self) -> bool:
        return self._supervisor.pausing and (
            self._is_at_rest() or self._life.phase < Phase.TRAINING
        )

    def result(self) -> Result:
        return self._make_result()

    def check_whole(self) -> None:
        self._replicas.first.check_whole()

    async def pause(self) -> None:
        self._supervisor.pausing = True
        self._parking.interrupt()
        await self._supervisor.until(lambda: self._is_at_rest() or not self._supervisor.pausing)

    def resume(self) -> None:
        self._supervisor.pausing = False
        self._supervisor.changed.ring()

    async def set_learning_rate(self, lr: float, optimizer: str | None) -> None:
        async def set_it() -> None:
            self._refuse_if_ending()
            self._rates.set(lr, optimizer)

        await self._parking.requests.ask(set_it)

    async def save(self, folder: Path) -> Path:
        outcome: Outcome = Election()

        async def copy() -> None:
            self._refuse_if_ending()
            await self._saver.from_outside(folder, outcome)

        await self._parking.requests.ask(copy, self._replicas.is_model_at_hand)
        if not await self._supervisor.until(lambda: outcome.is_decided):
            raise Over
        path, written = outcome.winner
        if (error := await written.wait()) is not None:
            raise error
        return path

    async def snapshot(self, max_lag: int) -> Snapshot:
        return await self._server.snapshot(self.step - max_lag)

    async def predict(self, inputs: Any, max_lag: int) -> Prediction:
        return await self._server.predict(inputs, self.step - max_lag)

    def _is_at_rest(self) -> bool:
        return self._parking.is_resting and self._life.phase < Phase.ENDING

    def _refuse_if_ending(self) -> None:
        if self._life.phase >= Phase.ENDING:
            raise Over


async def with_the_parked_model(
    requests: Requests, replicas: ReplicaSet, function: Callable[[nn.Module, int], Any]
) -> Any:
    def call() -> Awaitable[Any]:
        return replicas.thread.run(function, replicas.model, replicas.step)

    return await requests.ask(call, replicas.is_model_at_hand)


async def on_the_prediction_thread(thread: Executor, function: Callable[[], Any]) -> Any:
    if thread.closed:
        raise Over
    try:
        return await thread.run(function)
    except Aborted:
        raise Over from None
