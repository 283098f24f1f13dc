"""The validation worker, and its bounded backlog."""

from collections import deque
from typing import NamedTuple

from torch import nn

from ..events.bus import Bus
from ..events.place import Place, PluginContext
from ..events.types import ValidationEnded
from .scoring import Scorer

_BACKLOG = 2  # One snapshot being scored, and one waiting.
_HISTORY = 1000


class Job(NamedTuple):
    model: nn.Module
    step: int
    epoch: int


class Validator:
    """Scores the jobs it is given, in order, until the run stops."""

    def __init__(self, bus: Bus, scorer: Scorer) -> None:
        self.backlog: deque[Job] = deque()
        self.history: deque[ValidationEnded] = deque(maxlen=_HISTORY)
        self.busy = False
        self._bus = bus
        self._scorer = scorer
        self._supervisor = bus.supervisor

    @property
    def has_room(self) -> bool:
        return len(self.backlog) < _BACKLOG

    def submit(self, job: Job) -> None:
        self.backlog.append(job)
        self._supervisor.changed.ring()

    async def serve(self) -> None:
        supervisor = self._supervisor
        while True:
            await supervisor.changed.until(lambda: self.backlog and not supervisor.stopping)
            self.busy = True
            if await self._validate(self.backlog[0]):
                self.backlog.popleft()
            self.busy = False
            supervisor.changed.ring()

    async def _validate(self, job: Job) -> bool:
        metrics = await self._scorer.score(job.model, job.step)
        if metrics is None:
            return False
        event = ValidationEnded(step=job.step, epoch=job.epoch, metrics=metrics)
        self.history.append(event)
        self._supervisor.log(step=job.step).info("validated", metrics=metrics)
        thread = self._scorer.thread
        place = Place(thread, lambda owner: PluginContext(self._bus, owner, thread, job.model))
        await self._bus.emit(event, place)
        return True
