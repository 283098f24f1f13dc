"""What a run does by the clock, or for its source, and so even while it is idle."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio

from ..data.progress import DataProgress
from ..data.source import Source
from ..errors import Over
from ..events.bus import Bus
from ..events.registry import Handler, Registered
from ..events.types import CheckpointDue, StepEnded
from ..training.replica_set import ReplicaSet
from ..validation.validator import Validator
from .lifecycle import Lifecycle, Phase
from .parking import Parking
from .run_events import RunEvents
from .saving import Saver


@dataclass(frozen=True)
class Alarms:
    life: Lifecycle
    bus: Bus
    source: Source
    replicas: ReplicaSet
    progress: DataProgress
    parking: Parking
    validator: Validator
    saver: Saver
    events: RunEvents

    def start(self) -> None:
        start = self.bus.supervisor.start_worker
        for owner, handler in self.bus.hooks.timed:
            call = partial(self._while_parked, partial(self._call, owner, handler))
            start(partial(self._every, handler.interval, call))
        for name, seconds in self.validator.intervals.items():
            start(partial(self._every, seconds, partial(self._validate, name)))
        start(self._save_for_the_source)

    async def _every(self, seconds: float | None, act: Callable[[], Awaitable[None]]) -> None:
        """Act at that interval, whenever there are new weights."""
        seen = self.replicas.version
        while True:
            await anyio.sleep(seconds or 0)
            if self.replicas.version != seen:
                seen = self.replicas.version
                await act()

    async def _call(self, owner: Registered, handler: Handler) -> None:
        event = StepEnded(step=self.replicas.step, epoch=self.progress.epoch)
        await self.events.call_one(owner, handler, event)

    async def _validate(self, name: str | None) -> None:
        self.validator.due.add(name)
        self.parking.interrupt()

    async def _save_for_the_source(self) -> None:
        async def save() -> None:
            if self.saver.last_saved != self.replicas.version:
                await self.events.emit(CheckpointDue(step=self.replicas.step))

        while True:
            await self.source.until_a_save_is_wanted()
            await self._while_parked(save)

    async def _while_parked(self, work: Callable[[], Awaitable[None]]) -> None:
        async def unless_ending() -> None:
            if self.life.phase < Phase.ENDING:
                await work()

        with suppress(Over):
            await self.parking.requests.ask(unless_ending, self.validator.is_done_with_the_model)
