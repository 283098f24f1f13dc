"""A run's validation: when its weights are scored, and when training waits for that."""

from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache, partial
from typing import Any, NamedTuple

import anyio

from ..checkpoints.files import Contents
from ..checkpoints.weights import load_weights, weights_of, without_the_base
from ..checkpoints.writer import Writer
from ..errors import StateError, check_every
from ..events.context import Place, SaveOptions, Scope
from ..events.types import ValidationEnded
from ..models.borrowing import Shown
from ..models.copying import CannotCopy, copy_model
from ..models.forms import take_the_forms
from ..models.memory import keep
from ..runtime.clock import VALIDATION
from ..storage import Location, PathName
from ..training.replica_set import ReplicaSet
from .scorer import Scorer, SetName, Subject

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
    names: list[SetName]
    kept: dict[str, Any] | None
    """A copy's weights as they were trained, which going into eval mode may have changed."""

    def weights(self) -> dict[str, Any]:
        return self.subject.weights() if self.kept is None else self.kept


class Validator:
    """Without a `scorer`, as in a run that has no validation, it never has anything to do.

    The run calls it while every replica is parked. Its own task works through the backlog.
    """

    def __init__(
        self, scorer: Scorer | None, replicas: ReplicaSet, writer: Writer, is_steered: bool
    ) -> None:
        self._sets = {} if scorer is None else scorer.sets
        schedules = {name: check_every(each.every) for name, each in self._sets.items()}
        self.every = {name: steps for name, (steps, _) in schedules.items() if steps}
        """How many updates lie between two scores, for the sets that go by steps."""
        self.intervals = {name: seconds for name, (_, seconds) in schedules.items() if seconds}
        self.due: set[SetName] = set()
        """Filled by the clock."""
        self.history: deque[ValidationEnded] = deque(maxlen=_HISTORY)
        self.reporting = anyio.Lock(fast_acquire=True)
        """Held from when a score is announced until its weights have left the backlog."""
        self._scorer, self._replicas, self._writer = scorer, replicas, writer
        self._bus, self._coordinator = replicas.first.bus, replicas.team.coordinator
        self._is_inline = self._coordinator.needs_consensus
        """A job scores in the run's own task, so that all processes act on a score together."""
        self._needs_a_stand_in = is_steered and not self._is_inline
        """Whether anyone could ask for the model while it is being scored."""
        self._backlog: deque[Pending] = deque()
        self._put_off: list[tuple[Location, SaveOptions]] = []
        self._unscored: list[list[Any]] = []
        self._owed: set[SetName] = set()
        self._is_busy = False
        self._versions: dict[SetName, tuple[int, ...]] = {}
        self._latest: dict[SetName, tuple[int, str]] = {}
        """The step and fingerprint of the live model, when it was last sent to be scored."""

    @property
    def metrics(self) -> dict[str, float]:
        """The last scores of each set, or none."""
        history, scores = list(self.history), dict[str, float]()
        for name in self._sets:
            found = (_of_the_set(name, event.metrics) for event in reversed(history))
            scores |= next(found if name is None else filter(None, found), {})
        return scores

    def is_done_with_the_model(self) -> bool:
        """False while the live model is being scored, or shown to the hooks on that score."""
        return all(pending.subject.is_copy for pending in self._backlog)

    def start(self) -> None:
        if self._scorer is not None and not self._is_inline:
            self._bus.supervisor.start_worker(self._serve)

    async def check(self) -> None:
        """Try the first batches of the sets that ask for it, and the copy that a judge needs."""
        if self._scorer is not None and self._scorer.judges:
            try:
                await self._replicas.thread.run(copy_model, self._replicas.model, "stand-in")
            except (CannotCopy, StateError) as error:
                raise type(error)(f"an async score gets a copy of the model, and {error}") from None
        if self._scorer is not None and (names := [n for n, s in self._sets.items() if s.check]):
            replicas = self._replicas
            with replicas.track.doing(VALIDATION):
                shown = await replicas.thread.run(replicas.first.shown)
                subject = await replicas.thread.run(
                    self._scorer.subject, replicas.model, False, shown
                )
                await self._scorer.score(
                    subject, names, replicas.step, replicas.base, is_a_check=True
                )

    def note_a_step(self) -> None:
        self._owed = {name for name, n in self.every.items() if self._replicas.step % n == 0}

    def note_an_epoch(self) -> None:
        self._owed |= {name for name, each in self._sets.items() if each.every is None}

    async def note_the_time(self) -> bool:
        """Return whether the clock has made a score owed, in any process of the job."""
        if not self.intervals:
            return False
        due = await self._in_any_process(self.due)
        new = {name for name in due if self._versions.get(name) != self._replicas.version}
        self.due -= due
        self._owed |= new
        return bool(new)

    async def score_if_owed(self, epoch: int, park: Park, is_last: bool = False) -> None:
        """Have the weights of this step scored. Training waits for room in the backlog."""
        replicas = self._replicas
        if not (self._owed and await park(lambda: len(self._backlog) < _BACKLOG, VALIDATION)):
            return
        names = [name for name in self._sets if name in self._owed]
        # No update follows the last score, so it needs no copy either.
        on_a_copy = all(self._sets[n].background for n in names) and not (
            is_last or self._is_inline
        )

        def take() -> Pending:
            shown = replicas.first.shown()
            pending = self._make(replicas.step, epoch, names, on_a_copy, shown)
            if pending.subject.is_copy:
                self._latest |= dict.fromkeys(names, (replicas.step, replicas.fingerprint(shown)))
            else:
                replicas.lend_the_model(self._needs_a_stand_in and not shown)
            return pending

        with replicas.track.doing(VALIDATION):
            pending = await replicas.thread.run(take)
            self._owed = set()
            self._versions |= dict.fromkeys(names, replicas.version)
            self._backlog.append(pending)
            self._bus.supervisor.changed.ring()
            if self._is_inline:
                await self._score_the_next()
        if not (self._is_inline or (on_a_copy and pending.subject.is_copy)):
            await self._wait_for_the_scores(park)

    async def score_the_final_weights(self, epoch: int, park: Park) -> bool:
        """Return whether every validation, this one included, came to its end."""
        if self._scorer is None:
            return True
        replicas = self._replicas
        final = (replicas.step, await replicas.thread.run(replicas.fingerprint, {}))
        self._owed = await self._in_any_process(
            {n for n in self._sets if self._latest.get(n) != final}
        )
        await self.score_if_owed(epoch, park, is_last=True)
        await self._wait_for_the_scores(park)
        return not self._owed and not self._backlog

    async def let_it_stop(self) -> None:
        if self._bus.supervisor.stopping:
            await self._bus.supervisor.changed.until(lambda: not self._is_busy)

    def state_dict(self) -> dict[str, Any]:
        backlog, step = list(self._backlog), self._replicas.step
        owed = self._owed.union(*(each.names for each in backlog if each.step == step))
        return {
            "owed": [name for name in self._sets if name in owed],
            "unscored": [[p.step, p.epoch, p.revision, p.names] for p in self._earlier()],
            "history": [asdict(event) for event in list(self.history)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._scorer is not None:
            self.history.extend(ValidationEnded(**event) for event in state["history"])
            self._owed, self._unscored = self._sets.keys() & state["owed"], state["unscored"]
        if self._unscored and self._is_inline:  # They are from a run in one process.
            steps, self._unscored = [each[0] for each in self._unscored], []
            self._bus.supervisor.warn_for_the_job(
                f"the steps {steps} were waiting for their scores, and a job does not get them"
            )

    def weights(self) -> dict[str, dict[str, Any]]:
        return {f"unscored-{pending.step}": pending.weights() for pending in self._earlier()}

    def load_weights(self, files: dict[str, dict[str, Any]]) -> None:
        """Call it once the replicas have their weights."""
        for step, epoch, revision, names in self._unscored:
            pending = self._make(step, epoch, [n for n in names if n in self._sets], True, {})
            if pending.subject.is_copy and pending.names:
                take_the_forms(
                    pending.subject.model, weights := files[f"unscored-{step}"], ExitStack()
                )
                load_weights(pending.subject.model, weights)
                self._backlog.append(pending._replace(kept=weights, revision=revision))
        step = self._replicas.step
        scored = {
            name
            for event in self.history
            for name in self._sets
            if event.step == step and (name is None or _of_the_set(name, event.metrics))
        }
        if scored := scored - self._owed:
            fingerprint = self._replicas.fingerprint(self._replicas.first.shown())
            self._latest = dict.fromkeys(scored, (step, fingerprint))

    async def _in_any_process(self, names: set[SetName]) -> set[SetName]:
        votes = await self._coordinator.any_of(*(name in names for name in self._sets))
        return {name for name, vote in zip(self._sets, votes, strict=True) if vote}

    def _earlier(self) -> list[Pending]:
        """One for each earlier step, with all the sets that wait for its weights."""
        by_step: dict[int, Pending] = {}
        for pending in list(self._backlog):
            names = [*by_step.get(pending.step, pending).names, *pending.names]
            by_step[pending.step] = pending._replace(names=list(dict.fromkeys(names)))
        return [pending for step, pending in by_step.items() if step < self._replicas.step]

    def _make(
        self, step: int, epoch: int, names: list[SetName], on_a_copy: bool, shown: Shown
    ) -> Pending:
        assert self._scorer is not None
        subject = self._scorer.subject(self._replicas.model, on_a_copy, shown)
        kept = keep(weights_of(subject.model)) if subject.is_copy else None
        return Pending(subject, step, epoch, self._replicas.revision, names, kept)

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
        subject, step, epoch, revision, names, _ = pending = self._backlog[0]
        bus, thread, before = self._bus, self._scorer.thread, None
        track = bus.supervisor.clock["validation"]
        if not subject.is_copy and len(names) < len(self._sets):
            before = (step, await thread.run(self._replicas.fingerprint, subject.shown))
        with track.doing(VALIDATION):
            metrics = await self._scorer.score(subject, names, step, self._replicas.base)
        if not subject.is_copy:
            self._replicas.take_the_model_back()
        if metrics is None:
            return
        if not subject.is_copy:  # Putting it back has counted as writing to it.
            latest = (step, await thread.run(self._replicas.fingerprint, subject.shown))
            same = [name for name, seen in self._latest.items() if seen == before]
            self._latest |= dict.fromkeys([*same, *names], latest)
        event = ValidationEnded(step=step, epoch=epoch, metrics=metrics, revision=revision)
        snapshot = cache(partial(self._scorer.snapshot, subject, step, revision))
        save = partial(self._save, pending, metrics)
        scope = Scope(Place(bus, thread, subject.model, save, snapshot), track)
        bus.supervisor.tell("validated", step=step, metrics=metrics)
        async with self.reporting:
            self.history.append(event)
            await bus.emit_and_wait(event, scope)
            if self._replicas.shards is not None:  # All processes save what any has asked for.
                asked, self._put_off = self._put_off, []
                async for path, options in self._writer.agree_on(asked, "best", step):
                    await self._write(path, pending, metrics, options)
            self._backlog.popleft()

    async def _save(
        self,
        pending: Pending,
        metrics: dict[str, float],
        folder: PathName,
        options: SaveOptions,
        _: bool,
    ) -> Location:
        path = await self._writer.new_path(folder, "best", pending.step)
        if self._replicas.shards is None:
            await self._write(path, pending, metrics, options)
        else:
            self._put_off.append((path, options))
        return path

    async def _write(
        self, path: Location, pending: Pending, metrics: dict[str, float], options: SaveOptions
    ) -> None:
        def collect() -> Contents:
            scored = pending.weights() | self._replicas.forms.changes(pending.subject.model)
            if options.weights == "trainable":
                scored = without_the_base(scored, self._replicas.base)
            return Contents(
                pending.step,
                pending.epoch,
                metrics,
                {"model": scored},
                None,
                pending.revision,
                pending.revision + pending.step,
                options.metadata,
                options.by_checkpointer,
            )

        assert self._scorer is not None
        # The live model is given other weights only on the thread that serves its readers.
        thread = self._replicas.thread if pending.subject.shown else self._scorer.thread
        await self._writer.save(path, thread, collect, fatal=True)


def _of_the_set(name: SetName, metrics: Mapping[str, float]) -> dict[str, float]:
    return {k: v for k, v in metrics.items() if name is None or k.startswith(f"{name}/")}
