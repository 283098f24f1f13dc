"""Emitting the events of a whole run, while every replica is parked."""

from ..events.bus import Bus
from ..events.types import ReplicaEvent, RunEnded
from ..serving.server import Server
from ..training.replica_set import ReplicaSet
from .saving import Saver


class RunEvents:
    """Their hooks may change the weights, which ends the latest snapshot, and may ask for saves."""

    def __init__(self, bus: Bus, replicas: ReplicaSet, saver: Saver, server: Server) -> None:
        self._bus, self._replicas, self._saver, self._server = bus, replicas, saver, server
        self._where = (replicas.thread, replicas.track, replicas.model)
        self._scope = bus.scope(*self._where, saver.from_a_hook)

    async def emit(self, event: object, *, observed: bool = True) -> None:
        if await self._bus.emit_and_wait(event, self._scope, observed=observed):
            self._server.latest = None
        await self._saver.catch_up()

    async def emit_on_replicas(self, kind: type[ReplicaEvent]) -> None:
        self._server.latest = None
        await self._replicas.emit(kind)

    async def emit_the_last(self, event: RunEnded) -> None:
        """Its hooks come too late to save."""
        await self._bus.emit_and_wait(event, self._bus.scope(*self._where))
        await self._bus.catch_up()
