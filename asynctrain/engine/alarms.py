"""What a run does by the clock, or for its source, and so even while it is idle."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

import anyio

from ..checkpoints.writer import Writer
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

_SHARE = 0.05  # Of a busy run's time, for the saves that it makes without being told when.
_BETWEEN_TICKETS, _BY_THE_CLOCK = 1.0, 10.0  # The fewest seconds from one such save to the next.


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
    writer: Writer
    events: RunEvents

    def start(self) -> None:
        start = self.bus.supervisor.start_worker
        for owner, handler in self.bus.hooks.timed:
            call = partial(self._while_parked, partial(self._call, owner, handler))
            start(partial(self._every, handler.interval, call))
        for name, seconds in self.validator.intervals.items():
            start(partial(self._every, seconds, partial(self._validate, name)))
        start(self._save_for_the_source)
        if self.progress.length is None and self.bus.hooks.on(CheckpointDue):
            start(partial(self._every, _BY_THE_CLOCK, self._save_by_the_clock))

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
        """Tickets that begin to wait during the pause after one save share the next."""
        pauses = (0.0, 0.0)
        while True:
            await self.source.until_a_save_is_wanted(*pauses)
            held_up, writing = await self._save("ticket"), self.writer.seconds
            if_idle = min(writing, _BETWEEN_TICKETS)
            pauses = (if_idle, max(_BETWEEN_TICKETS, writing, held_up / _SHARE))

    async def _save_by_the_clock(self) -> None:
        await self._save("clock")
        await anyio.sleep(max(self.writer.seconds / _SHARE - _BY_THE_CLOCK, 0))

    async def _save(self, reason: Literal["ticket", "clock"]) -> float:
        """Returns how long training has waited for it."""
        held_up = 0.0

        async def save() -> None:
            nonlocal held_up
            if self.saver.last_saved != self.replicas.version:
                began = time.monotonic()
                await self.events.ask_for_a_checkpoint(reason)
                held_up = time.monotonic() - began

        await self.writer.drain()  # Or training would wait for that, too.
        await self._while_parked(save)
        await self.writer.drain()
        return held_up

    async def _while_parked(self, work: Callable[[], Awaitable[None]]) -> None:
        async def unless_ending() -> None:
            if self.life.phase < Phase.ENDING:
                await work()

        with suppress(Over):
            await self.parking.requests.ask(unless_ending, self.validator.is_done_with_the_model)
