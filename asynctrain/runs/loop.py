"""The one run loop: the order of everything that happens in a run."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from ..data.dealer import Dealer
from ..errors import Aborted, StateError, blame
from ..events.bus import Bus
from ..events.hooks import Steps, drive
from ..events.place import Place, PluginContext
from ..events.types import (
    EpochEnded,
    EpochStarted,
    ReplicaEvent,
    RunEnded,
    RunEnding,
    RunStarted,
    StepEnded,
    TrainerEnded,
    TrainerStarted,
)
from ..loss import Means
from ..runtime.randomness import derive_seed
from ..runtime.supervisor import Supervisor
from ..training.building import build_replicas
from ..training.models import copy_model, fingerprint
from ..training.replica import Replica
from .plan import Plan, Setup
from .result import Result
from .scoring import Scorer
from .validation import Job, Validator


class RunLoop:
    """Between calls of `_advance`, every replica is parked at the same step."""

    _place: Place

    def __init__(self, setup: Setup, plan: Plan, paused: bool) -> None:
        self.supervisor = Supervisor(setup.grace)
        self.bus = Bus(self.supervisor, len(setup.devices))
        self.replicas: list[Replica] = []
        self.epoch = 0
        self.paused = paused
        self.parked = False
        self.begun = False
        self.released = False
        self.ending = False
        self.finished = False
        self._setup = setup
        self._plan = plan
        self._length: int | None = None
        self._dealer: Dealer | None = None
        self._unconsumed: list[Any] = []
        self._validator: Validator | None = None
        self._validated: object = None
        self.supervisor.watch(self.interrupt)

    @property
    def step(self) -> int:
        return self.replicas[0].step if self.replicas else 0

    def interrupt(self) -> None:
        """Bring the replicas to rest, and have the loop look at what is asked of it."""
        if (dealer := self._dealer) is not None:
            dealer.halt()
        self.supervisor.changed.ring()

    async def run(self) -> None:
        supervisor = self.supervisor
        await self._open()
        try:
            await self._emit_on_replicas(TrainerStarted)
            await self._emit(self._describe())
            trained = await self._train() and not supervisor.stopping

            self.ending = True
            await self._let_validation_stop()
            reason: Literal["finished", "stopped"] = "finished" if trained else "stopped"
            await self._emit(RunEnding(step=self.step, epoch=self.epoch, reason=reason))
            await self._emit_on_replicas(TrainerEnded)
            self.finished = trained and await self._validate_final_weights()
            await self.bus.catch_up()
        except BaseException as error:
            supervisor.fail(error)
            self.bus.post(self._outcome())
            raise
        supervisor.log(step=self.step).info("run ended", message=self._outcome().message)
        await self._emit(self._outcome())
        await self.bus.catch_up()

    def result(self) -> Result:
        if not self.replicas:
            raise StateError("the run was cancelled before its model was built")
        history = list(self._validator.history) if self._validator else []
        return Result(
            model=self.replicas[0].model,
            reason="finished" if self.finished else "stopped",
            message=self._outcome().message,
            steps=self.step,
            samples=sum(replica.samples for replica in self.replicas),
            metrics=dict(history[-1].metrics) if history else {},
            history=history,
            unconsumed=self._unconsumed,
        )

    async def _open(self) -> None:
        setup, plan, bus, supervisor = self._setup, self._plan, self.bus, self.supervisor
        await bus.open(setup.plugins)
        replicas = await build_replicas(setup.recipe, bus, setup.devices, setup.threads, setup.seed)
        thread, model = replicas[0].thread, replicas[0].model
        self._place = Place(thread, lambda owner: PluginContext(bus, owner, thread, model))
        self._length = await thread.run(plan.source.length)
        if self._length == 0:
            raise plan.source.emptiness()
        if plan.validation is not None:
            scorer = Scorer(supervisor, setup, plan.validation, plan.prefetch)
            await scorer.open()
            self._validator = Validator(bus, scorer)
            supervisor.start_worker(self._validator.serve)
        self.replicas = replicas
        supervisor.log(step=self.step).info("run started", devices=setup.devices)
        # The owner's block begins first, so that what it subscribes to at once misses nothing.
        supervisor.changed.ring()
        await supervisor.changed.until(lambda: self.released or supervisor.stopping)

    async def _train(self) -> bool:
        """Train until the plan is met, and return True, or until the run is stopped."""
        plan = self._plan
        while self.epoch < plan.epochs and self.step < plan.max_steps:
            if not await self._rest():
                return False
            self.epoch += 1
            await self._emit(EpochStarted(step=self.step, epoch=self.epoch))
            dealer = self._dealer = self._open_epoch()
            try:
                while self.step < plan.max_steps and not dealer.exhausted and await self._rest():
                    await self._advance(dealer)
            finally:
                self._unconsumed = await dealer.close()
            if self.supervisor.stopping:
                return False
            if not dealer.batches:
                if self.epoch > 1 and plan.epochs == math.inf:
                    return True  # A stream that has no more to give.
                raise blame(plan.source.emptiness(), f"the training source, in epoch {self.epoch}")
            if dealer.batches == self._length or (dealer.exhausted and self.step < plan.max_steps):
                await self._end_epoch()
        return True

    def _open_epoch(self) -> Dealer:
        return Dealer(
            self.supervisor,
            self._plan.source,
            [replica.device for replica in self.replicas],
            seed=derive_seed(self._setup.seed, "data", self.epoch),
            accumulate=self._plan.accumulate,
            prefetch=self._plan.prefetch,
            max_rounds=self._plan.max_steps - self.step,
            where=lambda: f"epoch {self.epoch}, with replica 0 at step {self.step}",
        )

    async def _advance(self, dealer: Dealer) -> None:
        """Let the replicas run to the next step at which all of them must be parked."""
        plan, before = self._plan, self.step
        every = plan.validation.every if plan.validation else None
        intervals = [every, *(handler.every for _, handler in self.bus.hooks.on(StepEnded))]
        dealer.allow(min([plan.max_steps - before, *(n - before % n for n in intervals if n)]))
        await self.supervisor.together(
            *(partial(drive, each.thread, self._updates(each, dealer)) for each in self.replicas)
        )
        if self.step > before:
            await self.bus.call_hooks(StepEnded(step=self.step, epoch=self.epoch), self._place)
            if every and self.step % every == 0 and self.step < plan.max_steps:
                await self._validate()

    def _updates(self, replica: Replica, dealer: Dealer) -> Steps:
        """What a replica's thread does, in one burst unless an async hook falls due."""
        bus = self.bus

        def hand_over() -> None:
            replica.reports.settle()
            bus.flush_soon()

        while (batches := dealer.take(replica.index, hand_over)) is not None:
            yield from replica.update(batches, self.epoch)
            del batches
            if dealer.finish(replica.index) and bus.is_observed(StepEnded):
                replica.reports.settle()
                bus.post(StepEnded(step=replica.step, epoch=self.epoch))
        hand_over()

    async def _end_epoch(self) -> None:
        plan, means = self._plan, Means()
        for replica in self.replicas:
            means.merge(replica.reports.means)
            replica.reports.means = Means()
        metrics = means.result() or {"loss": math.nan}
        self.supervisor.log(step=self.step).info("epoch ended", epoch=self.epoch, metrics=metrics)
        await self._emit(EpochEnded(step=self.step, epoch=self.epoch, metrics=metrics))
        is_last = self.epoch == plan.epochs or self.step == plan.max_steps
        if plan.validation is not None and plan.validation.every is None and not is_last:
            await self._validate()

    async def _validate(self) -> None:
        """Have the weights of this step scored. Training waits for room in the backlog."""
        validator, first = self._validator, self.replicas[0]
        assert validator is not None and self._plan.validation is not None
        # No update follows the last score, so it needs no copy either.
        background = self._plan.validation.background and not self.ending
        if not await self._rest(lambda: validator.has_room):
            return
        self._validated = (self.step, await first.thread.run(fingerprint, first.model))
        model = first.model
        if background:
            model = await first.thread.run(lambda: copy_model(model, share_frozen=True).eval())
        validator.submit(Job(model, self.step, self.epoch))
        if not background:
            await self._rest(lambda: not validator.backlog)
            await self._let_validation_stop()

    async def _validate_final_weights(self) -> bool:
        """Return whether every validation, this one included, came to its end."""
        validator, first = self._validator, self.replicas[0]
        if validator is None:
            return True
        final = (self.step, await first.thread.run(fingerprint, first.model))
        if final != self._validated:
            await self._validate()
        await self._rest(lambda: not validator.backlog)
        await self._let_validation_stop()
        return final == self._validated and not validator.backlog

    async def _let_validation_stop(self) -> None:
        if (validator := self._validator) is not None and self.supervisor.stopping:
            await self.supervisor.changed.until(lambda: not validator.busy)

    async def _rest(self, until: Callable[[], bool] = lambda: True) -> bool:
        """Stay parked until there is reason to go on. False if the run is stopping."""
        supervisor = self.supervisor

        def may_go_on() -> bool:
            return supervisor.stopping or (until() and not (self.paused and not self.ending))

        if not may_go_on():
            self.parked = True
            self.bus.flush()
            supervisor.changed.ring()
            await supervisor.changed.until(may_go_on)
            self.parked = False
        self.begun = True
        if supervisor.aborted:
            raise Aborted
        return not supervisor.stopping

    async def _emit(self, event: object) -> None:
        await self.bus.emit(event, self._place)

    async def _emit_on_replicas(self, kind: type[ReplicaEvent]) -> None:
        await self.supervisor.together(*(partial(each.emit, kind) for each in self.replicas))

    def _describe(self) -> RunStarted:
        plan, total = self._plan, self._plan.max_steps
        if self._length is not None:
            per_epoch = math.ceil(self._length / (len(self.replicas) * plan.accumulate))
            total = min(total, per_epoch * plan.epochs)
        return RunStarted(
            step=self.step,
            epochs=None if plan.epochs == math.inf else int(plan.epochs),
            total_steps=None if total == math.inf else int(total),
        )

    def _outcome(self) -> RunEnded:
        supervisor, step = self.supervisor, self.step
        if supervisor.failure is not None:
            return RunEnded(step=step, reason="failed", message=repr(supervisor.failure))
        if not self.finished:
            return RunEnded(step=step, reason="stopped", message=supervisor.stop_message)
        why = "max_steps was reached" if step >= self._plan.max_steps else "the data ended"
        return RunEnded(step=step, reason="finished", message=why)
