"""How a run in this process is steered: what changes or saves it is served while it is parked."""

from collections.abc import Awaitable, Callable

from ..checkpoints.files import Contents, read_any
from ..checkpoints.manifest import Checkpoint
from ..data.source import Source
from ..errors import Over
from ..events.context import Context
from ..models.base import Weights
from ..runtime.executor import Executor
from ..signals import Election
from ..storage import Location, give_up_when
from ..training.rate import Rates
from .assembly import Parts
from .lifecycle import Lifecycle, Phase
from .result import Result
from .saving import Outcome, once_written


class LocalControls:
    def __init__(
        self,
        life: Lifecycle,
        parts: Parts,
        rates: Rates,
        source: Source,
        make_result: Callable[[], Result],
    ) -> None:
        self.serving = parts.server
        self._life, self._supervisor, self._parts = life, life.supervisor, parts
        self._parking, self._replicas = parts.parking, parts.replicas
        self._rates, self._source, self._make_result = rates, source, make_result

    @property
    def step(self) -> int:
        return self._replicas.step

    @property
    def revision(self) -> int:
        return self._replicas.revision

    @property
    def is_paused(self) -> bool:
        return self._supervisor.pausing and (
            self._is_at_rest() or self._life.phase < Phase.TRAINING
        )

    def result(self) -> Result:
        return self._make_result()

    def check_whole(self) -> None:
        """Raise StateError if the model was left in the middle of an update."""
        self._replicas.first.check_whole()

    async def pause(self) -> None:
        self._supervisor.pausing = True
        self._source.tell("pause", True)
        self._parking.interrupt()
        await self._supervisor.until(lambda: self._is_at_rest() or not self._supervisor.pausing)

    def resume(self) -> None:
        self._supervisor.pausing = False
        self._source.tell("pause", False)
        self._supervisor.changed.ring()

    async def set_learning_rate(self, lr: float, optimizer: str | None) -> None:
        async def set_it() -> None:
            self._refuse_if_ending()
            self._rates.set(lr, optimizer)

        await self._parking.requests.ask(set_it)

    async def save(self, folder: Location, weights: Weights) -> Location:
        outcome: Outcome = Election()

        async def copy() -> None:
            self._refuse_if_ending()
            await self._parts.saver.from_outside(folder, weights, outcome)

        await self._parking.requests.ask(copy, self._replicas.is_model_at_hand)
        if not await self._supervisor.until(lambda: outcome.is_decided):
            raise Over
        return await once_written(outcome)

    async def edit(self, function: Callable[[Context], object]) -> None:
        reviser = self._parts.reviser
        reviser.check("edit")
        await self._with_the_models(lambda: reviser.edit(function))

    async def restore(self, path: Location) -> None:
        parts, supervisor = self._parts, self._supervisor
        parts.reviser.check("restore")
        found = await _read_off_the_loop(path, supervisor.log().warning)

        async def restore_and_save() -> None:
            await parts.reviser.restore(*found)
            self._source.tell("restore")
            try:
                await parts.events.ask_for_a_checkpoint("restore")
            except Exception as error:
                supervisor.fail(error)

        await self._with_the_models(restore_and_save)
        await parts.saver.drain()
        if supervisor.failure is not None:
            raise supervisor.failure

    async def _with_the_models(self, change: Callable[[], Awaitable[None]]) -> None:
        async def unless_ending() -> None:
            self._refuse_if_ending()
            await change()

        await self._parking.requests.ask(
            unless_ending, self._parts.validator.is_done_with_the_model
        )

    def _is_at_rest(self) -> bool:
        return self._parking.is_resting and self._life.phase < Phase.ENDING

    def _refuse_if_ending(self) -> None:
        if self._life.phase >= Phase.ENDING:
            raise Over


async def _read_off_the_loop(
    path: Location, warn: Callable[[str], object]
) -> tuple[Checkpoint, Contents]:
    """Once its caller has been cancelled, it does not wait for a silent store."""
    thread = Executor("asynctrain-restore")

    def read() -> tuple[Checkpoint, Contents]:
        give_up_when(lambda: thread.closed)
        return read_any(path, warn)

    try:
        return await thread.run(read)
    finally:
        await thread.close()
