"""The one run loop: the order of everything that happens in a run."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from torch import nn

from ..data.arrays import Arrays
from ..data.bookmark import mark
from ..data.dealer import Dealer
from ..data.job_dealer import JobDealer
from ..errors import StateError, blame
from ..events.hooks import Steps, drive
from ..events.place import Place, PluginContext, Save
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
from ..runtime.clock import DATA, SAVING, SYNC, VALIDATION
from ..runtime.randomness import derive_seed
from ..training.building import build_replicas
from ..training.models import fingerprint
from ..training.replica import Replica
from .agreement import agree_on_a_seed, agree_on_the_plan, compare_arrays, longest, vote
from .checkpoints.ranks import read_own
from .controls import Controls
from .engine import Over
from .loading import load_partitions
from .plan import Plan, Setup
from .result import Result, read_timings
from .scoring import Scorer
from .serving import take_snapshot
from .validation import Job, Validator


class RunLoop(Controls):
    """Between calls of `_advance`, every replica is parked."""

    _place: Place

    def __init__(self, setup: Setup, plan: Plan, paused: bool) -> None:
        super().__init__(setup, plan, paused)
        self.resumed_plugins: dict[str, Any] = {}
        self._epochs = plan.epochs
        self._longest: int | None = None
        self._samples_elsewhere = 0
        self._unconsumed: list[Any] = []
        self._began, self._seconds = time.perf_counter(), 0.0

    async def run(self) -> None:
        supervisor, state, team = self.supervisor, self.state, self.team
        try:
            await self._open()
            await self.hand_over()
            await self._emit_on_replicas(TrainerStarted)
            wait = partial(self.rest, waiting_for=DATA)
            await load_partitions(self.plan.sources, supervisor, team, wait, self.bus.announce)
            if self.plan.source.feed:
                await self._measure_the_source()
            await self._emit(self._describe())
            trained = await self._train()
            trained = await self.rest(ending=True) and trained

            await self._let_validation_stop()
            reason: Literal["finished", "stopped"] = "finished" if trained else "stopped"
            await self._emit(RunEnding(step=self.step, epoch=state.epoch, reason=reason))
            await self._emit_on_replicas(TrainerEnded)
            self.finished = trained and await self._validate_final_weights()
            with self._place.track.doing(SAVING):
                await self.saver.writer.drain()
            own = sum(replica.samples for replica in state.replicas)
            self._samples_elsewhere = sum(await team.gather(own)) - own
            await self.bus.catch_up()
        except BaseException as error:
            supervisor.fail(error)
            if self.ready:
                self.bus.post(self._outcome())
            raise
        else:
            supervisor.tell("run ended", step=self.step, message=self._outcome().message)
            self.bus.post(self._outcome())
            await self.bus.call_hooks(self._outcome(), self._make_place(save=None))
            await self.bus.catch_up()
            self.is_final = True
        finally:
            self.serving.latest, self._seconds = None, time.perf_counter() - self._began
            self.requests.close(Over())
            supervisor.changed.ring()

    def result(self) -> Result:
        replicas, validator = self.state.replicas, self.state.validator
        if not self.ready:
            raise StateError("the run was cancelled before its model was built")
        history = list(validator.history) if validator else []
        return Result(
            model=replicas[0].model,
            reason="finished" if self.finished else "stopped",
            message=self._outcome().message,
            steps=self.step,
            samples=sum(replica.samples for replica in replicas) + self._samples_elsewhere,
            metrics=dict(history[-1].metrics) if history else {},
            history=history,
            unconsumed=self._unconsumed,
            timings=read_timings(self.supervisor.clock, replicas[0].track, self._seconds),
        )

    async def _open(self) -> None:
        setup, plan, bus, state = self.setup, self.plan, self.bus, self.state
        supervisor, team, writer = self.supervisor, self.team, self.saver.writer
        bus.lock_folder = writer.lock
        await team.join("fit")
        await bus.start(await bus.plugins.resolve(setup.plugins))
        if team.size > 1:
            await agree_on_the_plan(team, setup, plan, bus.plugins)
            self._epochs = plan.epochs
        supervisor.defer(writer.close)  # Before the observers are drained: they hear of its last.
        state.replicas = await build_replicas(
            setup.recipe, bus, setup.devices, setup.threads, setup.seed
        )
        for replica in [] if bus.plugins.in_lockstep else state.replicas:
            replica.schedule.pace = partial(self._pace, replica)
        self._place, thread = self._make_place(self.saver.from_a_hook), state.replicas[0].thread
        await self._measure_the_source()
        if team.size > 1:
            await thread.run(compare_arrays, team, supervisor, plan)
            state.order_seed = await thread.run(agree_on_a_seed, team, supervisor, setup.seed)
        if plan.validation is not None:
            scorer = Scorer(supervisor, team, setup, plan.validation, plan.prefetch)
            await scorer.open()
            state.validator = Validator(bus, scorer, writer)
        if plan.resume_from is not None:
            await thread.run(self._resume)
        supervisor.tell("run started", step=self.step, devices=setup.devices)

    def _make_place(self, save: Save | None) -> Place:
        first = self.state.replicas[0]
        make = partial(PluginContext, self.bus, thread=first.thread, model=first.model, save=save)
        return Place(first.thread, first.track, make)

    async def _measure_the_source(self) -> None:
        thread = self._place.thread
        self.state.length, self._longest = await longest(self.team, self.plan.source, thread)

    def _resume(self) -> None:
        assert self.plan.resume_from is not None
        found = read_own(self.team, self.plan.resume_from, self.supervisor.log().warning)
        if found is not None and found[1].state is not None:
            self.state.restore(*found)
            self.resumed_plugins = found[1].state["plugins"]
            if self.plan.goes_on:
                self._epochs += self.state.epoch - self.state.in_epoch
            self.supervisor.tell("resumed", step=self.step, path=str(found[0]))

    async def _train(self) -> bool:
        """Train until the plan is met, and return True, or until the run is stopped."""
        plan, state = self.plan, self.state
        if state.validator is not None and self.team.size == 1:
            self.supervisor.start_worker(state.validator.serve)
        while state.epoch - state.in_epoch < self._epochs and self.step < plan.max_steps:
            await self._validate_if_owed()
            if not await self.rest():
                return False
            if not state.in_epoch:
                state.epoch, state.in_epoch, state.dealer = state.epoch + 1, True, None
                await self._emit(EpochStarted(step=self.step, epoch=state.epoch))
            dealer = await self._open_epoch()
            try:
                while self.step < plan.max_steps and not dealer.exhausted and await self.rest():
                    await self._advance(dealer)
                ran_out = self.step < plan.max_steps
                if not ran_out and dealer.bookmark().batches == state.length:
                    ran_out = await self._place.thread.run(dealer.is_at_the_end)
            finally:
                self._unconsumed = await dealer.close()
            stopping, had_data, has_more = await self.team.any_of(
                self.supervisor.stopping, dealer.bookmark().batches, not ran_out
            )
            if stopping:
                return False
            if not had_data:
                if state.epoch > 1 and (plan.goes_on or plan.epochs == math.inf):
                    return True  # A stream that has no more to give.
                raise blame(plan.source.emptiness(), f"the training source, in epoch {state.epoch}")
            if not has_more:
                await self._end_epoch()
        return True

    async def _open_epoch(self) -> Dealer:
        plan, state = self.plan, self.state
        if self.team.size > 1:
            await self._place.thread.run(plan.source.tell_the_sampler, state.epoch - 1)
        start = state.resumed_at or await self._place.thread.run(mark, plan.source)
        state.resumed_at = None
        team, seed = self.team, self.setup.seed
        make: Callable[..., Dealer] = Dealer
        if team.size > 1:
            make = partial(JobDealer, vote=partial(vote, team, state.replicas[0].rate))
            is_common = isinstance(plan.source.batches, Arrays)
            seed = state.order_seed if is_common else derive_seed(seed, "rank", team.rank)
        state.dealer = make(
            self.supervisor,
            plan.source,
            [replica.device for replica in state.replicas],
            seed=derive_seed(seed, "data", state.epoch),
            start=start,
            accumulate=plan.accumulate,
            prefetch=plan.prefetch,
            max_rounds=plan.max_steps - self.step,
            in_lockstep=self.bus.plugins.in_lockstep,
            where=lambda: f"epoch {state.epoch}, with replica 0 at step {self.step}",
        )
        return state.dealer

    async def _advance(self, dealer: Dealer) -> None:
        """Let the replicas run to the next step at which all of them must be parked."""
        plan, state, before = self.plan, self.state, self.step
        every = plan.validation.every if plan.validation else None
        intervals = [every, *(handler.every for _, handler in self.bus.hooks.on(StepEnded))]
        dealer.allow(min([plan.max_steps - before, *(n - before % n for n in intervals if n)]))
        if self.requests or self.supervisor.pausing:  # Since the processes last met.
            dealer.halt()
        await self.supervisor.together(
            *(partial(drive, each.thread, self._updates(each, dealer)) for each in state.replicas)
        )
        if self.step > before:
            state.validation_owed = bool(every and self.step % every == 0)
            await self._call_hooks(StepEnded(step=self.step, epoch=state.epoch))
            if self.step < plan.max_steps:
                await self._validate_if_owed()

    def _updates(self, replica: Replica, dealer: Dealer) -> Steps:
        """What a replica's thread does, in one burst unless an async hook falls due."""
        bus, epoch = self.bus, self.state.epoch

        def hand_over() -> None:
            replica.reports.settle()
            bus.flush_soon()

        def before_idling() -> None:
            hand_over()
            replica.track.switch(SYNC if replica.is_held() or dealer.is_uneven else DATA)

        replica.wake, is_held = dealer.wake, replica.is_held
        replica.track.switch(DATA)
        while (batches := dealer.take(replica.index, before_idling, is_held)) is not None:
            yield from replica.update(batches, epoch)
            replica.track.switch(DATA)
            del batches
            if dealer.finish(replica.index) and StepEnded in bus.observed:
                replica.reports.settle()
                bus.post(StepEnded(step=replica.step, epoch=epoch))
        replica.track.switch(None)
        hand_over()

    def _pace(self, updating: Replica) -> int:
        """Where independent replicas are in the schedule: it follows whatever ends the run."""
        steps = [each.step + (each is updating) for each in self.state.replicas]
        if self.plan.epochs == math.inf or (self.plan.goes_on and self.plan.max_steps < math.inf):
            return steps[0]
        return int(min(sum(steps) // len(steps), self.plan.max_steps))

    async def _end_epoch(self) -> None:
        plan, state, means = self.plan, self.state, Means()
        for process in await self.team.gather([r.reports.means.entries for r in state.replicas]):
            for entries in process:
                means.merge(entries)
        for replica in state.replicas:
            replica.reports.means = Means()
        metrics = means.result() or {"loss": math.nan}
        state.in_epoch = False
        state.validation_owed |= plan.validation is not None and plan.validation.every is None
        self.supervisor.tell("epoch ended", step=self.step, epoch=state.epoch, metrics=metrics)
        await self._emit(EpochEnded(step=self.step, epoch=state.epoch, metrics=metrics))

    async def _validate_if_owed(self) -> None:
        """Have the weights of this step scored. Training waits for room in the backlog."""
        state, validation = self.state, self.plan.validation
        validator, first = state.validator, state.replicas[0]
        if not state.validation_owed or validator is None or validation is None:
            return
        if not await self.rest(lambda: validator.has_room, VALIDATION):
            return
        # No update follows the last score, so it needs no copy either.
        # In a job, what plugins decide on a score has to reach every process at one step.
        background = validation.background and not self.ending and self.team.size == 1

        def take() -> nn.Module:
            state.validated = (self.step, fingerprint(first.model))
            return take_snapshot(first.model, self.step).model if background else first.model

        with first.track.doing(VALIDATION):
            model = await first.thread.run(take)
        state.validation_owed = False
        validator.submit(Job(model, self.step, state.epoch))
        if self.team.size > 1:
            with first.track.doing(VALIDATION):
                await validator.validate_next()
        elif not background:
            await self.rest(lambda: not validator.backlog, VALIDATION)
            await self._let_validation_stop()

    async def _validate_final_weights(self) -> bool:
        """Return whether every validation, this one included, came to its end."""
        state = self.state
        validator, first = state.validator, state.replicas[0]
        if validator is None:
            return True
        final = (self.step, await first.thread.run(fingerprint, first.model))
        (state.validation_owed,) = await self.team.any_of(final != state.validated)
        await self._validate_if_owed()
        await self.rest(lambda: not validator.backlog, VALIDATION)
        await self._let_validation_stop()
        return not state.validation_owed and not validator.backlog

    async def _let_validation_stop(self) -> None:
        if (validator := self.state.validator) is not None and self.supervisor.stopping:
            await self.supervisor.changed.until(lambda: not validator.busy)

    async def _emit(self, event: object) -> None:
        self.bus.post(event)
        await self._call_hooks(event)

    async def _call_hooks(self, event: object) -> None:
        if await self.bus.call_hooks(event, self._place):
            self.serving.latest = None  # A hook may have changed the weights within the step.
        await self.saver.catch_up()

    async def _emit_on_replicas(self, kind: type[ReplicaEvent]) -> None:
        self.serving.latest = None
        await self.supervisor.together(*(partial(each.emit, kind) for each in self.state.replicas))

    def _describe(self) -> RunStarted:
        plan, state, total = self.plan, self.state, self.plan.max_steps
        if self._longest is not None and self.bus.plugins.in_lockstep:
            per_epoch = math.ceil(self._longest / (len(state.replicas) * plan.accumulate))
            total = min(total, per_epoch * self._epochs)
        return RunStarted(
            step=self.step,
            epoch=state.epoch,
            epochs=None if self._epochs == math.inf else int(self._epochs),
            total_steps=None if total == math.inf else int(total),
            validates=plan.validation is not None,
        )

    def _outcome(self) -> RunEnded:
        supervisor, step = self.supervisor, self.step
        if supervisor.failure is not None:
            return RunEnded(step=step, reason="failed", message=repr(supervisor.failure))
        if not self.finished:
            return RunEnded(step=step, reason="stopped", message=supervisor.stop_message)
        why = "max_steps was reached" if step >= self.plan.max_steps else "the data ended"
        return RunEnded(step=step, reason="finished", message=why)
