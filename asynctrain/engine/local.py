"""The one run loop: the order of everything that happens in a run."""

import math
import time
from functools import partial
from typing import Literal

from ..data.partitions.source import load_partitions
from ..data.progress import measure
from ..errors import Over
from ..events.types import RunEnded, RunEnding, RunStarted, TrainerEnded, TrainerStarted
from ..runtime.clock import DATA, SAVING
from ..training.setup import Setup
from .assembly import Assembly, Parts, PluginStates
from .controls import LocalControls
from .description import describe_the_run
from .lifecycle import Lifecycle, Phase
from .plan import Plan
from .result import Result, read_timings


class LocalRun:
    """A run in this process. `plugins_elsewhere` is for one that is the child of another."""

    def __init__(
        self, setup: Setup, plan: Plan, paused: bool, plugins_elsewhere: PluginStates | None = None
    ) -> None:
        self.life = Lifecycle(setup.grace, paused)
        self._assembly = assembly = Assembly(setup, plan, self.life)
        self.bus, self.plugins, self.rates = assembly.bus, assembly.plugins, assembly.rates
        self._setup, self._plan, self._plugins_elsewhere = setup, plan, plugins_elsewhere
        self._samples_elsewhere = 0
        self._began, self._starting, self._seconds = time.perf_counter(), 0.0, 0.0

    async def run(self) -> None:
        life, supervisor = self.life, self.life.supervisor
        parts = await self._assembly.build(self._plugins_elsewhere)
        replicas, parking, server = parts.replicas, parts.parking, parts.server
        supervisor.tell("run started", step=replicas.step, devices=self._setup.devices)
        self._starting = time.perf_counter() - self._began
        result = partial(self._result, parts)
        try:
            await life.hand_over(LocalControls(life, parts, self.rates, self._plan.source, result))
            await self._start(parts)
            is_trained = await parts.epochs.train()
            await self._end(parts, is_trained)
        except BaseException as error:
            supervisor.fail(error)
            self.bus.emit(self._outcome(replicas.step), None)
            raise
        else:
            outcome = self._outcome(replicas.step)
            supervisor.tell("run ended", step=outcome.step, message=outcome.message)
            await parts.events.emit_the_last(outcome)
            life.enter(Phase.OVER)
        finally:
            self._seconds = time.perf_counter() - self._began
            if supervisor.failure is None:
                server.clear()
            parking.looks.close()
            parking.requests.close(Over)
            supervisor.changed.ring()

    async def _start(self, parts: Parts) -> None:
        plan, coordinator = self._plan, self._assembly.coordinator
        replicas, progress = parts.replicas, parts.progress
        await parts.events.emit_on_replicas(TrainerStarted)
        wait = partial(parts.parking.rest, waiting_for=DATA)
        await load_partitions(
            plan.sources, self.life.supervisor, coordinator, wait, self.bus.announce
        )
        progress.length, longest = await measure(plan.source, coordinator, replicas.thread)
        total = plan.max_steps
        if longest is not None and self.plugins.in_lockstep:
            per_epoch = math.ceil(longest / (len(replicas.all) * plan.accumulate))
            total = min(total, per_epoch * plan.epochs)
        started = RunStarted(
            step=replicas.step,
            epoch=progress.epoch,
            epochs=None if plan.epochs == math.inf else int(plan.epochs),
            total_steps=None if total == math.inf else int(total),
            validates=bool(plan.validations),
            validation_sets=tuple(filter(None, plan.validations)),
            settings=await replicas.thread.run(describe_the_run, self._setup, plan, replicas.first),
            resumed_from=parts.resumed_from,
        )
        await parts.events.emit(started)
        await parts.validator.check()
        parts.validator.start()
        parts.alarms.start()

    async def _end(self, parts: Parts, is_trained: bool) -> None:
        replicas, validator, epoch = parts.replicas, parts.validator, parts.progress.epoch
        is_trained = await parts.parking.rest(ending=True) and is_trained
        await validator.let_it_stop()
        reason: Literal["finished", "stopped"] = "finished" if is_trained else "stopped"
        await parts.events.emit(RunEnding(step=replicas.step, epoch=epoch, reason=reason))
        await parts.events.emit_on_replicas(TrainerEnded)
        if is_trained:
            self.life.is_finished = await validator.score_the_final_weights(
                epoch, parts.parking.rest
            )
        with replicas.track.doing(SAVING):
            await parts.writer.drain()
        everyone = await self._assembly.coordinator.all_gather(replicas.samples)
        self._samples_elsewhere = sum(everyone) - replicas.samples
        await self.bus.catch_up()

    def _outcome(self, step: int) -> RunEnded:
        supervisor = self.life.supervisor
        if supervisor.failure is not None:
            return RunEnded(step=step, reason="failed", message=repr(supervisor.failure))
        if not self.life.is_finished:
            return RunEnded(step=step, reason="stopped", message=supervisor.stop_message)
        why = "max_steps was reached" if step >= self._plan.max_steps else "the data ended"
        return RunEnded(step=step, reason="finished", message=why)

    def _result(self, parts: Parts) -> Result:
        replicas, clock = parts.replicas, self.life.supervisor.clock
        return Result(
            model=replicas.first.model,
            reason="finished" if self.life.is_finished else "stopped",
            message=self._outcome(replicas.step).message,
            steps=replicas.step,
            samples=replicas.samples + self._samples_elsewhere,
            metrics=parts.validator.metrics,
            history=list(parts.validator.history),
            unconsumed=parts.progress.unconsumed,
            timings=read_timings(clock, replicas.track, self._starting, self._seconds),
        )
