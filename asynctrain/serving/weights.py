"""Where a server in the training process gets its snapshots from."""

from typing import TypeVar

from ..errors import Over
from ..runtime.claims import refuse_if_claimed
from ..runtime.executor import run_once
from ..runtime.supervisor import Supervisor
from ..training.replica_set import ReplicaSet
from .looks import Live, Look, Looks

T = TypeVar("T")


class LocalWeights:
    """Replica 0's model: between its updates while it trains, and at any time afterwards."""

    def __init__(self, replicas: ReplicaSet, looks: Looks, supervisor: Supervisor) -> None:
        self._replicas, self._looks, self._supervisor = replicas, looks, supervisor

    @property
    def step(self) -> int:
        return self._replicas.step

    async def look(self, look: Look[T]) -> T:
        replicas, supervisor = self._replicas, self._supervisor
        try:
            return await self._looks.ask(look)
        except Over:
            if supervisor.aborted:  # The replicas may still be at work.
                await supervisor.changed.until(lambda: supervisor.ended or supervisor.failure)
        if supervisor.failure is not None:
            raise supervisor.failure
        replicas.first.check_whole()
        if supervisor.ended:
            refuse_if_claimed(replicas.model)
        return await run_once(look, Live(replicas.model, replicas.step, replicas.revision))
