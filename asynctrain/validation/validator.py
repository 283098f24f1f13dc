"""A run's validation: when its weights are scored, and when training waits for that."""

import os
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import cache, partial
from typing import Any, NamedTuple

import anyio

from ..checkpoints.files import Contents
from ..checkpoints.weights import load_weights, weights_of, without_the_base
from ..checkpoints.writer import Writer
from ..distributed.coordinator import Coordinator
from ..events.bus import Bus
from ..events.scope import SaveRequest
from ..events.types import ValidationEnded
from ..models.base import Weights
from ..models.memory import keep
from ..runtime.clock import VALIDATION
from ..storage import Location
from ..training.replica_set import ReplicaSet
from .scorer import Scorer, Subject

_BACKLOG = 2  # One snapshot being scored, and one waiting.
_HISTORY = 1000

Park = Callable[[Callable[[], bool], str], Awaitable[bool]]
"""Keeps the replicas parked until a condition holds, and returns False if the run is stopped."""


class Pending(NamedTuple):
    """Weights that are waiting for their score."""

    subject: Subject
    step: int
    epoch: int
    revision: int
    kept: dict[str, Any] | None
    """A copy's weights as they were trained, which going into eval mode may have changed."""

    def weights(self) -> dict[str, Any]:
        return weights_of(self.subject.model) if self.kept is None else self.kept


class Policy(NamedTuple):
    every: int | None
    """How many updates lie between two scores, or None for one at the end of each epoch."""
    interval: float | None
    """The seconds between two scores, if it goes by the clock."""
    in_background: bool
    is_inline: bool
    """Whether scores are made in the run's own task, so that all processes act on one together."""
    with_a_stand_in: bool
    """Whether anyone could ask for the model while it is being scored."""


class Validator:
    """Without a `scorer`, as in a run that has no validation, it never has anything to do.

    The run calls it while every replica is parked. Its own task works through the backlog.
    """

    def __init__(
        self,
        scorer: Scorer | None,
        policy: Policy,
        replicas: ReplicaSet,
        bus: Bus,
        coordinator: Coordinator,
        writer: Writer,
    ) -> None:
        self.every, self.interval = policy.every, policy.interval
        self.is_due = False
        """Set by the clock."""
        self.history: deque[ValidationEnded] = deque(maxlen=_HISTORY)
        self.reporting = anyio.Lock(fast_acquire=True)
        """Held from when a score is announced until its weights have left the backlog."""
        self._scorer, self._policy, self._replicas = scorer, policy, replicas
        self._bus, self._coordinator, self._writer = bus, coordinator, writer
        self._backlog: deque[Pending] = deque()
        self._put_off: list[tuple[Location, Weights]] = []
        self._unscored: list[list[int]] = []
        self._is_owed = self._is_busy = False
        self._version: tuple[int, ...] | None = None
        self._latest: tuple[int, str] | None = None
        """The step and fingerprint of the live model, when it was last sent to be scored."""

    @property
    def metrics(self) -> dict[str, float]:
        """The last scores, or none."""
        return dict(self.history[-1].metrics) if self.history else {}

    def is_done_with_the_model(self) -> bool:
        """False while the live model is being scored, or shown to the hooks on that score."""
        return all(pending.subject.is_copy for pending in self._backlog)

    def start(self) -> None:
        if self._scorer is not None and not self._policy.is_inline:
            self._bus.supervisor.start_worker(self._serve)

    def note_a_step(self) -> None:
        self._is_owed = bool(self.every and self._replicas.step % self.every == 0)

    def note_an_epoch(self) -> None:
        self._is_owed |= self._scorer is not None and self.every is None and self.interval is None

    async def note_the_time(self) -> bool:
        """Return whether the clock has made a score owed, in any process of the job."""
        if self.interval is None or not (await self._coordinator.any_of(self.is_due))[0]:
            return False
        is_new = self._version != self._replicas.version
        self.is_due, self._is_owed = False, self._is_owed or is_new
        return is_new

    async def score_if_owed(self, epoch: int, park: Park, is_last: bool = False) -> None:
        """Have the weights of this step scored. Training waits for room in the backlog."""
        replicas, policy = self._replicas, self._policy
        if not (self._is_owed and await park(lambda: len(self._backlog) < _BACKLOG, VALIDATION)):
            return

        def take() -> Pending:
            # No update follows the last score, so it needs no copy either.
            pending = self._make(replicas.step, epoch, policy.in_background and not is_last)
            if pending.subject.is_copy:
                self._latest = (replicas.step, replicas.fingerprint())
            else:
                replicas.lend_the_model(policy.with_a_stand_in)
            return pending

        with replicas.track.doing(VALIDATION):
            pending = await replicas.thread.run(take)
            self._is_owed, self._version = False, replicas.version
            self._backlog.append(pending)
            self._bus.supervisor.changed.ring()
            if policy.is_inline:
                await self._score_the_next()
        if not (policy.is_inline or pending.subject.is_copy):
            await self._wait_for_the_scores(park)

    async def score_the_final_weights(self, epoch: int, park: Park) -> bool:
        """Return whether every validation, this one included, came to its end."""
        if self._scorer is None:
            return True
        replicas = self._replicas
        final = (replicas.step, await replicas.thread.run(replicas.fingerprint))
        (self._is_owed,) = await self._coordinator.any_of(final != self._latest)
        await self.score_if_owed(epoch, park, is_last=True)
        await self._wait_for_the_scores(park)
        return not self._is_owed and not self._backlog

    async def let_it_stop(self) -> None:
        if self._bus.supervisor.stopping:
            await self._bus.supervisor.changed.until(lambda: not self._is_busy)

    def state_dict(self) -> dict[str, Any]:
        earlier = self._earlier()
        return {
            "owed": self._is_owed or len(earlier) < len(self._backlog),
            "unscored": [[pending.step, pending.epoch, pending.revision] for pending in earlier],
            "history": [asdict(event) for event in list(self.history)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._scorer is not None:
            self.history.extend(ValidationEnded(**event) for event in state["history"])
            self._is_owed, self._unscored = state["owed"], state["unscored"]
        if self._unscored and self._policy.is_inline:  # They are from a run in one process.
            steps, self._unscored = [each[0] for each in self._unscored], []
            if not self._coordinator.rank:
                self._bus.supervisor.log().warning(
                    f"the steps {steps} were waiting for their scores, and a job does not get them"
                )

    def weights(self) -> dict[str, dict[str, Any]]:
        return {f"unscored-{pending.step}": pending.weights() for pending in self._earlier()}

    def load_weights(self, files: dict[str, dict[str, Any]]) -> None:
        """Call it once the replicas have their weights."""
        for step, epoch, *revision in self._unscored:
            pending, weights = self._make(step, epoch, on_a_copy=True), files[f"unscored-{step}"]
            if pending.subject.is_copy:
                load_weights(pending.subject.model, weights)
                self._backlog.append(pending._replace(kept=weights, revision=sum(revision)))
        step = self._replicas.step
        if self.history and self.history[-1].step == step and not self._is_owed:
            self._latest = (step, self._replicas.fingerprint())

    def _earlier(self) -> list[Pending]:
        by_step = {pending.step: pending for pending in list(self._backlog)}
        return [pending for step, pending in by_step.items() if step < self._replicas.step]

    def _make(self, step: int, epoch: int, on_a_copy: bool) -> Pending:
        assert self._scorer is not None
        subject = self._scorer.subject(self._replicas.model, on_a_copy)
        kept = keep(weights_of(subject.model)) if subject.is_copy else None
        return Pending(subject, step, epoch, self._replicas.revision, kept)

    async def _wait_for_the_scores(self, park: Park) -> None:
        await park(lambda: not self._backlog, VALIDATION)
        await self.let_it_stop()
        self._replicas.take_the_model_back()  # A stop may have come before the score began.

    async def _serve(self) -> None:
        supervisor = self._bus.supervisor
        while True:
            await supervisor.changed.until(lambda: self._backlog and not supervisor.stopping)
            self._is_busy = True
            await self._score_the_next()
            self._is_busy = False
            supervisor.changed.ring()

    async def _score_the_next(self) -> None:
        assert self._scorer is not None
        subject, step, epoch, revision, _ = pending = self._backlog[0]
        bus, thread, track = (
            self._bus,
            self._scorer.thread,
            self._bus.supervisor.clock["validation"],
        )
        with track.doing(VALIDATION):
            metrics = await self._scorer.score(subject, step, self._replicas.base)
        if not subject.is_copy:
            self._replicas.take_the_model_back()
        if metrics is None:
            return
        if not subject.is_copy:  # Putting it back has counted as writing to it.
            self._latest = (step, await thread.run(self._replicas.fingerprint))
        event = ValidationEnded(step=step, epoch=epoch, metrics=metrics, revision=revision)
        snapshot = cache(partial(self._scorer.snapshot, subject, step, revision))
        scope = bus.scope(
            thread, track, subject.model, partial(self._save, pending, metrics), snapshot
        )
        bus.supervisor.tell("validated", step=step, metrics=metrics)
        async with self.reporting:
            self.history.append(event)
            await bus.emit_and_wait(event, scope)
            if self._replicas.shards is not None:
                await self._save_together(pending, metrics)
            self._backlog.popleft()

    async def _save(
        self, pending: Pending, metrics: dict[str, float], request: SaveRequest
    ) -> Location:
        path = await self._writer.new_path(request.folder, "best", pending.step)
        if self._replicas.shards is None:
            await self._write(path, pending, metrics, request.weights)
        else:
            self._put_off.append((path, request.weights))
        return path

    async def _save_together(self, pending: Pending, metrics: dict[str, float]) -> None:
        """Sharded weights are saved by all processes, if a hook in any has asked for that."""
        asked, self._put_off = self._put_off, []
        wishes = [(os.fspath(path.parent), weights) for path, weights in asked]
        everyone = await self._coordinator.all_gather(wishes)
        own = {os.fspath(path.parent): path for path, _ in asked}
        for folder, weights in dict(wish for theirs in everyone for wish in theirs).items():
            path = own.get(folder) or await self._writer.new_path(folder, "best", pending.step)
            await self._write(path, pending, metrics, weights)

    async def _write(
        self, path: Location, pending: Pending, metrics: dict[str, float], weights: Weights
    ) -> None:
        def collect() -> Contents:
            scored = pending.weights()
            if weights == "trainable":
                scored = without_the_base(scored, self._replicas.base)
            return Contents(
                pending.step, pending.epoch, metrics, {"model": scored}, None, pending.revision
            )

        assert self._scorer is not None
        await self._writer.save(path, self._scorer.thread, collect, fatal=True)
