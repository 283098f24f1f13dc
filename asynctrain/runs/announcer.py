"""Sending a run's own events, while every replica is parked."""

from functools import partial

from ..events.place import Place, PluginContext, Save
from ..events.types import ReplicaEvent, RunEnded
from .controls import Controls


class Announcer:
    def __init__(self, run: Controls) -> None:
        self._run, self._bus = run, run.bus
        self._place = self._make_place(run.saver.from_a_hook)

    async def emit(self, event: object) -> None:
        self._bus.mail.post(event)
        await self.call_hooks(event)

    async def call_hooks(self, event: object) -> None:
        if await self._bus.call_hooks(event, self._place):
            self._run.serving.latest = None  # A hook may have changed the weights within the step.
        await self._run.saver.catch_up()

    async def emit_on_replicas(self, kind: type[ReplicaEvent]) -> None:
        run = self._run
        run.serving.latest = None
        await run.supervisor.together(*(partial(each.emit, kind) for each in run.state.replicas))

    async def emit_the_last(self, event: RunEnded) -> None:
        """Its hooks come too late to save."""
        self._bus.mail.post(event)
        await self._bus.call_hooks(event, self._make_place(save=None))
        await self._bus.catch_up()

    def _make_place(self, save: Save | None) -> Place:
        first = self._run.state.replicas[0]
        make = partial(PluginContext, self._bus, thread=first.thread, model=first.model, save=save)
        return Place(first.thread, first.track, make)
