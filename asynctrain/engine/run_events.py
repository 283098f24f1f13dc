"""Emitting the events of a whole run, while every replica is parked."""

from typing import Literal

from ..events.bus import Bus
from ..events.registry import Handler, Registered
from ..events.types import CheckpointDue, ReplicaEvent, RunEnded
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
            self._server.outdate()
        await self._saver.catch_up()

    async def ask_for_a_checkpoint(self, reason: Literal["ticket", "restore", "clock"]) -> None:
        event = CheckpointDue(step=self._replicas.step, reason=reason)
        if await self._bus.emit_and_wait(event, self._scope):
            self._server.outdate()
        await self._saver.catch_up_alone()

    async def call_one(self, owner: Registered, handler: Handler, event: object) -> None:
        """For a hook that goes by the clock. `Parking.rest` makes the saves that it asks for."""
        hooks = self._bus.hooks
        await self._replicas.thread.run(hooks.dispatch, event, self._scope, (owner, handler))
        self._server.outdate()

    async def emit_on_replicas(self, kind: type[ReplicaEvent]) -> None:
        self._server.outdate()
        await self._replicas.emit(kind)

    async def emit_the_last(self, event: RunEnded) -> None:
        """Its hooks come too late to save."""
        await self._bus.emit_and_wait(event, self._bus.scope(*self._where))
        await self._bus.catch_up()
