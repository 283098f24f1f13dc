"""The one run loop: the order of everything that happens in a run."""

import math
import time
from functools import partial
from typing import Any, Literal

from ..errors import StateError
from ..events.types import (
    RunEnded,
    RunEnding,
    RunStarted,
    TrainerEnded,
    TrainerStarted,
)
from ..runtime.clock import DATA, SAVING
from ..training.building import build_replicas
from ..training.reports import EpochScores
from .agreement import agree_on_a_seed, agree_on_the_plan, compare_arrays, longest
from .announcer import Announcer
from .checkpoints.ranks import read_own
from .controls import Controls
from .engine import Over
from .epochs import Epochs
from .examiner import Examiner
from .loading import load_partitions
from .loss_state import LossState
from .plan import Plan, Setup
from .result import Result, read_timings
from .scoring import Scorer
from .validation import Validator


class RunLoop(Controls):
    def __init__(self, setup: Setup, plan: Plan, paused: bool) -> None:
        super().__init__(setup, plan, paused)
        self.resumed_plugins: dict[str, Any] = {}
        self._longest: int | None = None
        self._samples_elsewhere = 0
        self._began, self._starting, self._seconds = time.perf_counter(), 0.0, 0.0

    async def run(self) -> None:
        supervisor, bus, state, team = self.supervisor, self.bus, self.state, self.team
        try:
            await self._open()
            announcer, examiner = Announcer(self), Examiner(self)
            epochs = Epochs(self, announcer, examiner)
            self._starting = time.perf_counter() - self._began
            await self.hand_over()

            await announcer.emit_on_replicas(TrainerStarted)
            wait = partial(self.rest, waiting_for=DATA)
            await load_partitions(self.plan.sources, supervisor, team, wait, bus.announce)
            if self.plan.source.feed:
                await self._measure_the_source()
            await announcer.emit(self._describe())
            trained = await epochs.train()
            trained = await self.rest(ending=True) and trained

            await examiner.let_it_stop()
            reason: Literal["finished", "stopped"] = "finished" if trained else "stopped"
            await announcer.emit(RunEnding(step=self.step, epoch=state.epoch, reason=reason))
            await announcer.emit_on_replicas(TrainerEnded)
            self.finished = trained and await examiner.validate_final_weights()
            with state.replicas[0].track.doing(SAVING):
                await self.saver.writer.drain()
            own = sum(replica.samples for replica in state.replicas)
            self._samples_elsewhere = sum(await team.gather(own)) - own
            await bus.catch_up()
        except BaseException as error:
            supervisor.fail(error)
            if self.ready:
                bus.mail.post(self._outcome())
            raise
        else:
            supervisor.tell("run ended", step=self.step, message=self._outcome().message)
            await announcer.emit_the_last(self._outcome())
            self.is_final = True
        finally:
            self.serving.latest, self._seconds = None, time.perf_counter() - self._began
            self.requests.close(Over)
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
            unconsumed=self.state.unconsumed,
            timings=read_timings(
                self.supervisor.clock, replicas[0].track, self._starting, self._seconds
            ),
        )

    async def _open(self) -> None:
        setup, plan, bus, state = self.setup, self.plan, self.bus, self.state
        supervisor, team, writer = self.supervisor, self.team, self.saver.writer
        bus.lock_folder = writer.lock
        await team.join("fit")
        await bus.start(await bus.plugins.resolve(setup.plugins))
        if team.size > 1:
            await agree_on_the_plan(team, setup, plan, bus.plugins)
            self.state.epochs = plan.epochs
        supervisor.defer(writer.close)  # Before the observers are drained: they hear of its last.
        state.replicas = await build_replicas(
            setup.recipe, bus, setup.devices, setup.threads, setup.seed
        )
        thread, model = state.replicas[0].thread, state.replicas[0].model
        state.loss = await thread.run(LossState, setup.recipe.loss, model, supervisor.warn_once)
        for replica in state.replicas:
            replica.reports.epoch = EpochScores(supervisor.warn_once)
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

    async def _measure_the_source(self) -> None:
        thread = self.state.replicas[0].thread
        self.state.length, self._longest = await longest(self.team, self.plan.source, thread)

    def _resume(self) -> None:
        assert self.plan.resume_from is not None
        found = read_own(self.team, self.plan.resume_from, self.supervisor.log().warning)
        if found is not None and found[1].state is not None:
            self.state.restore(*found)
            self.resumed_plugins = found[1].state["plugins"]
            if self.plan.goes_on:
                self.state.epochs += self.state.epoch - self.state.in_epoch
            self.supervisor.tell("resumed", step=self.step, path=str(found[0]))

    def _describe(self) -> RunStarted:
        plan, state, total = self.plan, self.state, self.plan.max_steps
        if self._longest is not None and self.bus.plugins.in_lockstep:
            per_epoch = math.ceil(self._longest / (len(state.replicas) * plan.accumulate))
            total = min(total, per_epoch * self.state.epochs)
        return RunStarted(
            step=self.step,
            epoch=state.epoch,
            epochs=None if self.state.epochs == math.inf else int(self.state.epochs),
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
