"""The validation worker, and its bounded backlog."""

from collections import deque
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anyio
from torch import nn

from ..events.bus import Bus
from ..events.place import Place, PluginContext
from ..events.types import ValidationEnded
from ..runtime.clock import VALIDATION
from ..training.copies.memory import keep
from ..training.models import fingerprint
from .checkpoints.files import Contents
from .checkpoints.manifest import PathName
from .checkpoints.weights import weights_of
from .checkpoints.writer import Writer
from .scoring import Scorer, Subject

_BACKLOG = 2  # One snapshot being scored, and one waiting.
_HISTORY = 1000


class Job(NamedTuple):
    subject: Subject
    step: int
    epoch: int
    kept: dict[str, Any] | None
    """A copy's weights as they were trained, which going into eval mode may have changed."""

    def weights(self) -> dict[str, Any]:
        return weights_of(self.subject.model) if self.kept is None else self.kept


class StandIn(NamedTuple):
    """What snapshots and saves are made from, while the live model is borrowed for a score."""

    model: nn.Module
    loss_state: dict[str, Any]


class Validator:
    """Scores the jobs it is given, in order, until the run stops."""

    def __init__(self, bus: Bus, scorer: Scorer, writer: Writer) -> None:
        self.backlog: deque[Job] = deque()
        self.history: deque[ValidationEnded] = deque(maxlen=_HISTORY)
        self.busy = False
        self.latest: tuple[int, str] | None = None
        """The step and fingerprint of the live model, when it was last sent to be scored."""
        self.has_the_model = False
        """Whether the live model is borrowed. Without a `stand_in`, whoever needs it must wait."""
        self.stand_in: StandIn | None = None
        self.reporting = anyio.Lock(fast_acquire=True)
        """Held from when a score is announced until its job has left the backlog."""
        self._writer = writer
        self._bus = bus
        self._scorer = scorer
        self._supervisor = bus.supervisor

    @property
    def has_room(self) -> bool:
        return len(self.backlog) < _BACKLOG

    def make_job(self, model: nn.Module, step: int, epoch: int, on_a_copy: bool) -> Job:
        """Call off the loop, while nothing trains `model`."""
        subject = self._scorer.subject(model, on_a_copy)
        return Job(
            subject, step, epoch, keep(weights_of(subject.model)) if subject.is_copy else None
        )

    def submit(self, job: Job) -> None:
        self.backlog.append(job)
        self._supervisor.changed.ring()

    def give_the_model_back(self) -> None:
        self.has_the_model, self.stand_in = False, None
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
            metrics = await self._scorer.score(job.subject, job.step)
        if not job.subject.is_copy:
            self.give_the_model_back()
        if metrics is None:
            return
        model = job.subject.model
        if not job.subject.is_copy:  # Putting it back has counted as writing to it.
            self.latest = (job.step, await self._scorer.thread.run(fingerprint, model))
        event = ValidationEnded(step=job.step, epoch=job.epoch, metrics=metrics)
        bus, thread, save = self._bus, self._scorer.thread, partial(self._save, job, metrics)
        self._supervisor.tell("validated", step=job.step, metrics=metrics)
        async with self.reporting:
            self.history.append(event)
            bus.mail.post(event)
            context = partial(PluginContext, bus, thread=thread, model=model, save=save)
            await bus.call_hooks(event, Place(thread, track, context))
            self.backlog.popleft()

    async def _save(
        self, job: Job, metrics: dict[str, float], folder: PathName, after_hooks: bool
    ) -> Path:
        def collect() -> Contents:
            return Contents(job.step, job.epoch, metrics, {"model": job.weights()}, None)

        path = await self._writer.new_path(folder, "best", job.step)
        await self._writer.save(path, self._scorer.thread, collect, fatal=True)
        return path
