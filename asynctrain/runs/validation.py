"""The validation worker, and its bounded backlog."""

from collections import deque
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
from torch import nn

from ..events.bus import Bus
from ..events.place import Place, PluginContext
from ..events.types import ValidationEnded
from ..runtime.clock import VALIDATION
from .checkpoints.files import Contents
from .checkpoints.manifest import PathName
from .checkpoints.writer import Writer
from .scoring import Scorer

_BACKLOG = 2  # One snapshot being scored, and one waiting.
_HISTORY = 1000


class Job(NamedTuple):
    model: nn.Module
    step: int
    epoch: int


class Validator:
    """Scores the jobs it is given, in order, until the run stops."""

    def __init__(self, bus: Bus, scorer: Scorer, writer: Writer) -> None:
        self.backlog: deque[Job] = deque()
        self.history: deque[ValidationEnded] = deque(maxlen=_HISTORY)
        self.busy = False
        self.reporting = anyio.Lock(fast_acquire=True)
        """Held from when a score is announced until its job has left the backlog."""
        self._writer = writer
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
            await self.validate_next()
            self.busy = False
            supervisor.changed.ring()

    async def validate_next(self) -> None:
        job = self.backlog[0]
        track = self._supervisor.clock["validation"]
        with track.doing(VALIDATION):
            metrics = await self._scorer.score(job.model, job.step)
        if metrics is None:
            return
        event = ValidationEnded(step=job.step, epoch=job.epoch, metrics=metrics)
        bus, thread, save = self._bus, self._scorer.thread, partial(self._save, job, metrics)
        self._supervisor.tell("validated", step=job.step, metrics=metrics)
        async with self.reporting:
            self.history.append(event)
            bus.mail.post(event)
            context = partial(PluginContext, bus, thread=thread, model=job.model, save=save)
            await bus.call_hooks(event, Place(thread, track, context))
            self.backlog.popleft()

    async def _save(
        self, job: Job, metrics: dict[str, float], folder: PathName, after_hooks: bool
    ) -> Path:
        def collect() -> Contents:
            return Contents(job.step, job.epoch, metrics, {"model": job.model.state_dict()}, None)

        path = await self._writer.new_path(folder, "best", job.step)
        await self._writer.save(path, self._scorer.thread, collect, fatal=True)
        return path
