"""One run in this process. `Session.run` is the order of all that happens in it.

The replicas train in bursts of updates. Between two bursts they are parked, and the session emits
the run's events and serves requests. There is one way to park: halt the dispatcher, then `rest`.
"""

import math
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar, cast

import anyio

from ..checkpoints.folders import Folders
from ..checkpoints.writer import Writer
from ..data.dispatcher import Dispatcher, Rounds, VotingDispatcher
from ..data.partitions.source import load_partitions
from ..data.prefetch import Order
from ..data.progress import DataProgress, measure
from ..distributed.coordinator import make_coordinator
from ..distributed.team import Team
from ..errors import Aborted, Over, blame, blaming
from ..events.bus import Bus
from ..events.context import Context, Place, Scope, Services
from ..events.plugin_set import Handler, PluginSet, Registered
from ..events.types import (
    CheckpointDue,
    EpochEnded,
    EpochStarted,
    RunEnded,
    RunEnding,
    RunStarted,
    StepEnded,
)
from ..models.base import Weights
from ..runtime.clock import DATA, SAVING, SYNC, read_timings
from ..runtime.randomness import derive_seed
from ..runtime.requests import Requests
from ..serving.server import ModelRequests, Server
from ..storage import Location, give_up_when
from ..training.recipe import Setup, optimizer_names, steps_by_epoch
from ..training.replica import Replica
from ..training.replica_set import ReplicaSet
from ..training.reports import merge_means, merge_totals, with_prefix, with_the_inherited
from ..training.retry import Intake
from ..training.schedule import Rates
from ..validation.scorer import Scorer
from ..validation.validator import Validator
from . import restoring
from .lifecycle import Lifecycle, Phase, Result
from .plan import DataSeed, Plan
from .saving import Saver

T = TypeVar("T")


class Session(Lifecycle):
    """None of its parts refers back to it once it has ended, so it is freed without a collection.

    One that `is_fed` is a `Trainer`'s. In a child process, `plugins_elsewhere` fetches the
    states of the plugins that are in the host.
    """

    def __init__(
        self,
        setup: Setup,
        plan: Plan,
        paused: bool = False,
        plugins_elsewhere: Callable[[], Awaitable[dict[str, Any]]] | None = None,
        is_fed: bool = False,
    ) -> None:
        super().__init__(setup, plan, paused)
        supervisor, rank, count = self.supervisor, setup.rank, len(setup.devices)
        self.coordinator = make_coordinator(rank, supervisor)
        self.team = Team(supervisor, self.coordinator, count)
        self.rates = Rates(optimizer_names(setup.recipe), count, self.coordinator.needs_consensus)
        self.plugins = PluginSet(supervisor.claims, setup.replicas, rank.number)
        self.folders = Folders(supervisor, plan.resume_from, writes=not rank.number)
        self.progress = DataProgress(plan.source, setup.seed, plan.accumulate, supervisor)
        reserve = None if is_fed else self.folders.reserve
        services = Services(setup.replicas, rank, self.rates, self.team.steps.copy, reserve)
        self.bus = Bus(supervisor, services._replace(seed=setup.seed))
        self.interrupt = partial(_ring_too, self.progress.halt, supervisor.changed.ring)
        """Brings the replicas to rest, and has the run see to what is asked of it."""
        self.requests = Requests(self.interrupt)
        supervisor.watch(self.interrupt)
        self.is_fed, self.plugins_elsewhere = is_fed, plugins_elsewhere
        self._is_resting = self._is_savable = False
        self._samples_elsewhere = 0
        self._began, self._starting, self._seconds = time.perf_counter(), 0.0, 0.0

    async def run(self) -> None:
        supervisor = self.supervisor
        resumed_from = await self.build()
        supervisor.tell("run started", step=self.replicas.step, devices=self.setup.devices)
        self._starting = time.perf_counter() - self._began
        try:
            await self.hand_over()
            await self._start(resumed_from)
            await self._end(is_trained=await self._train())
        except BaseException as error:
            supervisor.fail(error)
            self.bus.emit(self._outcome(), None)
            raise
        else:
            outcome = self._outcome()
            supervisor.tell("run ended", step=outcome.step, message=outcome.message)
            too_late_to_save = Scope(self.scope.place._replace(save=None), self.scope.track)
            await self.bus.emit_and_wait(outcome, too_late_to_save)
            await self.bus.catch_up()
            self.enter(Phase.OVER)
        finally:
            self.close()

    async def build(self) -> Location | None:
        """Start the plugins, build the replicas and resume. Returns the checkpoint, if any."""
        setup, plan, supervisor = self.setup, self.plan, self.supervisor
        bus, coordinator, plugins, source = self.bus, self.coordinator, self.plugins, plan.source
        give_up_when(supervisor.out_of_patience)
        source.begin(supervisor)
        await coordinator.join("fit", setup.devices)
        await plugins.resolve(setup.plugins)
        await bus.start(plugins.members)
        source.tell("ready", bool(bus.hooks.on(CheckpointDue)))
        await plan.agree(coordinator, plugins, len(setup.devices))
        if source.is_one_shot and any(steps_by_epoch(setup.recipe, name) for name in self.rates):
            raise ValueError(
                'this source has only one epoch, so scheduler_interval="epoch" would never step '
                "while it trains. Leave that out, or pass a source that can be read again"
            )
        source.check(self)
        if plugins.shard_plan is not None and coordinator.needs_consensus:
            await self.folders.check_shared(coordinator)
        # It is closed before the observers are drained, so that they hear of its last checkpoint.
        self.writer = Writer(bus, coordinator, self.folders)

        wake = partial(_ring_too, self.progress.wake, supervisor.changed.ring)
        replicas = self.replicas = ReplicaSet(setup, bus, self.team, plugins, wake)
        intake = source.collate and Intake(source.collate, source.batch_size, source.tell)
        await replicas.build(self.rates, plan.pace, intake or None)
        self.progress.length, _ = await measure(source, coordinator, replicas.thread)
        self._seed = await replicas.thread.run(DataSeed, coordinator, supervisor, plan, setup.seed)
        if setup.seed is None and self._seed.shared is not None:
            setup = replace(setup, seed=self._seed.shared)
            await replicas.thread.run(replicas.seed, self._seed.shared)
        scorer = None
        if plan.validations:
            sets = (plan.validations, plan.sources[1:], plan.prefetch)
            await (scorer := Scorer(supervisor, coordinator, setup, *sets)).open()
        self.validator = Validator(scorer, replicas, self.writer, plan.is_steered)
        self.saver = Saver(self)
        place = Place(bus, replicas.thread, replicas.model, self.saver.from_a_hook)
        self.scope = Scope(place, replicas.track)

        resumed_from = await replicas.thread.run(restoring.resume, self)
        if resumed_from and plan.goes_on:  # A stream is given as many epochs again.
            plan.epochs += self.progress.epochs_done
        self.model_requests = ModelRequests(replicas, wake)
        self.serving = Server(setup, supervisor, self.model_requests)
        self._source = source.attach(self)
        return resumed_from

    def close(self) -> None:
        self._seconds = time.perf_counter() - self._began
        if self.supervisor.failure is None:
            self.serving.clear()
        self.model_requests.close()
        self.requests.close()
        self.supervisor.changed.ring()

    async def rest(
        self,
        until: Callable[[], bool] = lambda: True,
        waiting_for: str | None = None,
        *,
        ending: bool = False,
    ) -> bool:
        """Stay parked, serving requests, until there is reason to go on. False on a stop.

        With `ending`, these are the last requests that may change or save the run. The processes
        of a job rest together, and get the same answer.
        """
        supervisor, coordinator, requests = self.supervisor, self.coordinator, self.requests

        def may_go_on() -> bool:
            paused = supervisor.pausing and not (ending or self.phase >= Phase.ENDING)
            return supervisor.stopping or (until() and not paused)

        def has_news() -> bool:
            is_asked = bool(requests or self.model_requests)
            return is_asked or may_go_on() or (activity is not None and until())

        stopping, poll = False, coordinator.poll_interval
        while not supervisor.aborted:
            if self.model_requests:
                await self.replicas.thread.run(self.model_requests.serve)
            is_waiting, is_saving, stopping = await coordinator.any_of(
                requests or not may_go_on(), self.saver.put_off, supervisor.stopping
            )
            if not (is_saving or is_waiting):
                break
            if stopping:
                await self._stop_together()
            if is_saving:
                await self.saver.catch_up()
            self._is_resting = not ending
            self.bus.delivery.flush()
            supervisor.changed.ring()
            activity = None if until() else waiting_for
            limit = anyio.move_on_after(poll) if coordinator.needs_consensus else nullcontext()
            with self.replicas.track.doing(activity), limit:
                await supervisor.changed.until(has_news)
            if requests:
                await requests.serve_one()
        self._is_resting = False
        self.enter(Phase.ENDING if ending else Phase.TRAINING)
        if supervisor.aborted:
            raise Aborted
        if stopping:
            await self._stop_together()
        return not stopping

    async def emit(self, event: object, *, observed: bool = True) -> None:
        """The hooks on a run-wide event may change the weights, and may ask for saves."""
        if await self.bus.emit_and_wait(event, self.scope, observed=observed):
            self.serving.outdate()
        # In a job, only one process may have this event. `rest` then makes the saves.
        if not (isinstance(event, CheckpointDue) and self.coordinator.needs_consensus):
            await self.saver.catch_up()

    async def start_the_replicas(self) -> None:
        self.serving.outdate()
        await self.replicas.start()

    async def end_the_replicas(self, reason: Literal["finished", "stopped"]) -> None:
        self.serving.outdate()
        await self.replicas.end(reason)

    async def ask_for_a_checkpoint(self, reason: Literal["ticket", "restore", "clock"]) -> None:
        await self.emit(CheckpointDue(step=self.replicas.step, reason=reason))

    def stateful_parts(self) -> dict[str, Any]:
        """By their keys in a checkpoint, and in the order in which they are restored."""
        parts: dict[str, Any] = {"plugins": self.plugins}
        if not self.is_fed:
            parts |= {"order_seed": self._seed, "data": self.progress}
        parts |= {"replicas": self.replicas, "loss": self.replicas.loss_state, "rate": self.rates}
        return parts if self.is_fed else parts | {"validation": self.validator}

    # What its handles ask of it.

    async def ask(
        self, work: Callable[[], Awaitable[T]], is_ready: Callable[[], bool] = lambda: True
    ) -> T:
        """Have `work` done while the replicas are parked, unless the run is ending by then."""

        async def unless_ending() -> T:
            if self.phase >= Phase.ENDING or (self.is_fed and self.supervisor.stopping):
                raise Over
            return await work()

        return cast(T, await self.requests.ask(unless_ending, is_ready))

    def position(self) -> tuple[int, int]:
        return self.replicas.step, self.replicas.revision

    def metrics(self) -> dict[str, float]:
        scores = with_prefix("validation", self.validator.metrics)
        if (last := self.replicas.first.reports.last_trained) is None:
            return scores
        return with_prefix("train", {"loss": last.loss, **last.metrics}) | scores

    def is_paused(self) -> bool:
        return self.supervisor.pausing and (self._is_at_rest() or self.phase < Phase.TRAINING)

    async def pause(self) -> None:
        self.supervisor.pausing = True
        self.plan.source.tell("pause", True)
        self.interrupt()
        await self.supervisor.until(lambda: self._is_at_rest() or not self.supervisor.pausing)

    def resume(self) -> None:
        self.supervisor.pausing = False
        self.plan.source.tell("pause", False)
        self.supervisor.changed.ring()

    async def set_learning_rate(self, lr: float, optimizer: str | None) -> None:
        async def set_it() -> None:
            self.rates.set(lr, optimizer)

        await self.ask(set_it)

    async def save(self, folder: Location, weights: Weights) -> Location:
        outcome = await self.ask(
            lambda: self.saver.from_outside(folder, weights),
            lambda: self.replicas.is_model_at_hand(),
        )
        if not await self.supervisor.until(lambda: outcome.is_decided):
            raise Over
        path, written = outcome.winner
        if (error := await written.wait()) is not None:
            raise error
        return path

    async def edit(self, function: Callable[[Context], object]) -> None:
        restoring.check_a_revision(self, "edit")
        edit = partial(restoring.edit, self, function, "run.edit")
        await self.ask(edit, self.validator.is_done_with_the_model)

    async def restore(self, path: Location) -> None:
        restoring.check_a_revision(self, "restore")
        found = await restoring.read_off_the_loop(path, self.supervisor.log().warning)

        async def restore_and_save() -> None:
            await restoring.restore(self, *found)
            self.plan.source.tell("restore")
            try:
                await self.ask_for_a_checkpoint("restore")
            except Exception as error:
                self.supervisor.fail(error)

        await self.ask(restore_and_save, self.validator.is_done_with_the_model)
        await self.writer.drain()
        self.supervisor.raise_the_failure()

    def result(self) -> Result:
        replicas, clock = self.replicas, self.supervisor.clock
        return Result(
            model=replicas.first.model,
            reason="finished" if self.is_finished else "stopped",
            message=self._outcome().message,
            steps=replicas.step,
            samples=replicas.samples + self._samples_elsewhere,
            metrics=self.validator.metrics,
            history=list(self.validator.history),
            unconsumed=self.progress.unconsumed,
            timings=read_timings(clock, replicas.track, self._starting, self._seconds),
        )

    # The parts of `run`, in their order.

    async def _start(self, resumed_from: Location | None) -> None:
        plan, replicas, progress = self.plan, self.replicas, self.progress
        await self.start_the_replicas()
        wait = partial(self.rest, waiting_for=DATA)
        await load_partitions(
            plan.sources, self.supervisor, self.coordinator, wait, self.bus.announce
        )
        progress.length, longest = await measure(plan.source, self.coordinator, replicas.thread)
        total = plan.max_steps
        if longest is not None and self.team.in_lockstep:
            per_epoch = math.ceil(longest / (len(replicas.all) * plan.accumulate))
            total = min(total, per_epoch * plan.epochs)
        started = RunStarted(
            step=replicas.step,
            epoch=progress.epoch,
            epochs=None if plan.epochs == math.inf else int(plan.epochs),
            total_steps=None if total == math.inf else int(total),
            validates=bool(plan.validations),
            validation_sets=tuple(filter(None, plan.validations)),
            settings=await replicas.thread.run(plan.describe, self.setup, replicas.first),
            resumed_from=resumed_from,
        )
        await self.emit(started)
        await self.validator.check()
        self.validator.start()
        Timers(self)

    async def _train(self) -> bool:
        """Train until the plan is met, and return True, or until the run is stopped."""
        plan, replicas, progress = self.plan, self.replicas, self.progress
        while progress.epochs_done < plan.epochs and replicas.step < plan.max_steps:
            await self.validator.score_if_owed(progress.epoch, self.rest)
            if not await self.rest():
                return False
            if not progress.in_epoch:
                # Before the hooks, so that one that sets the source's epoch has the last word.
                await replicas.thread.run(progress.begin_an_epoch)
                for replica in replicas.all:
                    replica.reports.begin_an_epoch()
                await self.emit(EpochStarted(step=replicas.step, epoch=progress.epoch))
            dispatcher = progress.dispatcher = await self._open_the_source()
            try:
                ran_out = await self._train_on(dispatcher)
            finally:
                progress.unconsumed = await dispatcher.close()
            stopping, had_data, has_more = await self.coordinator.any_of(
                self.supervisor.stopping, dispatcher.batches_in_epoch, not ran_out
            )
            if stopping:
                return False
            if not (had_data or plan.source.may_drop_all):
                is_spent = progress.epoch > 1 and (plan.goes_on or plan.epochs == math.inf)
                if is_spent or plan.source.may_be_empty:
                    return True  # A stream that has no more to give.
                raise blame(
                    plan.source.emptiness(), f"the training source, in epoch {progress.epoch}"
                )
            if not has_more:
                await self._end_the_epoch()
        return True

    async def _open_the_source(self) -> Dispatcher:
        plan, replicas, team, epoch = self.plan, self.replicas, self.team, self.progress.epoch
        start = await replicas.thread.run(self.progress.find_the_start)
        if self.folders.reserved and not self._is_savable:
            self._is_savable = True
            await replicas.thread.run(self.saver.check_savable)

        def where() -> str:
            return f"epoch {epoch}, with replica 0 at step {team.steps[0]}"

        size = plan.accumulate * (len(replicas.all) if team.in_lockstep else 1)
        seed = derive_seed(self._seed.value, "data", epoch)
        order = Order(self._source, team.devices, seed, start, where, size)
        ahead = plan.source.most_rounds_ahead
        prefetch = plan.prefetch if ahead is None else min(plan.prefetch, ahead * size)
        rounds = Rounds(prefetch, plan.accumulate, plan.max_steps - replicas.step, team.in_lockstep)
        if self.coordinator.needs_consensus:
            vote = partial(self.rates.vote, self.coordinator.control)
            return VotingDispatcher(vote, self.supervisor, order, rounds)
        return Dispatcher(self.supervisor, order, rounds)

    async def _train_on(self, dispatcher: Dispatcher) -> bool:
        """Return whether the source has run out, if the run has not been stopped."""
        replicas, most = self.replicas, self.plan.max_steps
        while replicas.step < most and not (dispatcher.exhausted or dispatcher.failure is not None):
            if not await self.rest():
                break
            await self._burst(dispatcher)
        ran_out = replicas.step < most
        if ran_out and not self.supervisor.stopping:
            dispatcher.raise_the_failure()
        if not ran_out and dispatcher.batches_in_epoch == self.progress.length:
            ran_out = await replicas.thread.run(dispatcher.is_at_the_end)
        if not dispatcher.exhausted:
            await replicas.thread.run(dispatcher.bookmark)  # While the last batch is still there.
        return ran_out

    async def _burst(self, dispatcher: Dispatcher) -> None:
        """Let the replicas run to the next step at which all of them must be parked."""
        replicas, supervisor, epoch = self.replicas, self.supervisor, self.progress.epoch
        before, most = replicas.step, self.plan.max_steps
        intervals = [
            *self.validator.every.values(),
            *(h.every for _, h in self.bus.hooks.on(StepEnded)),
        ]
        dispatcher.allow(min([most - before, *(n - before % n for n in intervals if n)]))
        # These may have come since the processes last met.
        if self.requests or supervisor.pausing or self.validator.due:
            dispatcher.halt()
        await supervisor.together(
            *(partial(each.thread.run, self._updates, each, dispatcher) for each in replicas.all)
        )
        if replicas.step > before:
            self.validator.note_a_step()
            # The observers have been told of each step as it ended.
            await self.emit(StepEnded(step=replicas.step, epoch=epoch), observed=False)
        if (
            await self.validator.note_the_time() or replicas.step > before
        ) and replicas.step < most:
            await self.validator.score_if_owed(epoch, self.rest)

    def _updates(self, replica: Replica, dispatcher: Dispatcher) -> None:
        """What a replica's thread does in one burst."""
        bus, epoch, notes = self.bus, self.progress.epoch, self.plan.source.notes
        index, track = replica.index, replica.track
        asked = () if index else self.model_requests.waiting

        def flush_the_events() -> None:
            replica.reports.settle()
            bus.delivery.flush_soon()

        def before_idling() -> None:
            if asked:
                self.model_requests.serve()
            flush_the_events()
            track.switch(SYNC if replica.awaited or dispatcher.is_uneven else DATA)

        replica.gradients.refresh()
        track.switch(DATA)
        while (batches := dispatcher.take(index, before_idling, replica.awaited)) is not None:
            if asked:
                self.model_requests.serve()
            replica.update(batches, epoch, notes.get(replica.step + 1) if notes else None)
            track.switch(DATA)
            del batches
            if dispatcher.finish(index) and StepEnded in bus.delivery.observed:
                replica.reports.settle()
                bus.emit(StepEnded(step=replica.step, epoch=epoch), None)
        track.switch(None)
        flush_the_events()

    async def _end_the_epoch(self) -> None:
        replicas, epoch = self.replicas, self.progress.epoch
        own = [replica.reports.state_dict() for replica in replicas.all]
        everyone = await self.coordinator.all_gather(with_the_inherited(own))
        shares = [share for process in everyone for share in process]
        metrics = merge_means(shares, list(replicas.first.optimizers))
        if any(share["totals"] for share in shares):
            scores = await replicas.thread.run(self._score_totals, shares)
            for each in await self.coordinator.all_gather(scores):  # One may have had no batch.
                metrics |= each
        for replica in replicas.all:
            replica.reports.epoch = None
            if any(each.schedule.by_epoch for each in replica.optimizers.values()):
                await replica.thread.run(replica.end_an_epoch)
        self.progress.end_the_epoch()
        self.validator.note_an_epoch()
        self.supervisor.tell("epoch ended", step=replicas.step, epoch=epoch, metrics=metrics)
        await self.emit(EpochEnded(step=replicas.step, epoch=epoch, metrics=metrics))

    def _score_totals(self, shares: list[dict[str, Any]]) -> dict[str, float]:
        with blaming(f"a metric, at the end of epoch {self.progress.epoch}"):
            return merge_totals(self.replicas.metric_objects(), shares)

    async def _end(self, is_trained: bool) -> None:
        replicas, validator, epoch = self.replicas, self.validator, self.progress.epoch
        is_trained = await self.rest(ending=True) and is_trained
        await validator.let_it_stop()
        reason: Literal["finished", "stopped"] = "finished" if is_trained else "stopped"
        await self.emit(RunEnding(step=replicas.step, epoch=epoch, reason=reason))
        await self.end_the_replicas(reason)
        if is_trained:
            self.is_finished = await validator.score_the_final_weights(epoch, self.rest)
        with replicas.track.doing(SAVING):
            await self.writer.drain()
        everyone = await self.coordinator.all_gather(replicas.samples)
        self._samples_elsewhere = sum(everyone) - replicas.samples
        await self.bus.catch_up()

    def _outcome(self) -> RunEnded:
        supervisor, step = self.supervisor, self.replicas.step
        if supervisor.failure is not None:
            return RunEnded(step=step, reason="failed", message=repr(supervisor.failure))
        if not self.is_finished:
            return RunEnded(step=step, reason="stopped", message=supervisor.stop_message)
        why = "max_steps was reached" if step >= self.plan.max_steps else "the data ended"
        return RunEnded(step=step, reason="finished", message=why)

    def _is_at_rest(self) -> bool:
        return self._is_resting and self.phase < Phase.ENDING

    async def _stop_together(self) -> None:
        supervisor = self.supervisor
        own = supervisor.stop_message if supervisor.stopping else None
        messages = await self.coordinator.all_gather(own)
        if not supervisor.stopping:
            supervisor.stop(next(message for message in messages if message is not None))


def _ring_too(act: Callable[[], None], ring: Callable[[], None]) -> None:
    act()
    ring()


_SHARE = 0.05  # Of a busy run's time, for the saves that it makes without being told when.
_BETWEEN_TICKETS, _BY_THE_CLOCK = 1.0, 10.0  # The fewest seconds from one such save to the next.


class Timers:
    """Making it starts its tasks, which end with the run's own."""

    def __init__(self, session: Session) -> None:
        self._session, start = session, session.supervisor.start_worker
        for timed in session.bus.hooks.timed:
            call = partial(self._while_parked, partial(self._call, timed))
            start(partial(self._every, timed[1].interval, call))
        for name, seconds in session.validator.intervals.items():
            start(partial(self._every, seconds, partial(self._validate, name)))
        start(self._save_for_the_source)
        if session.progress.length is None and session.bus.hooks.on(CheckpointDue):
            start(partial(self._every, _BY_THE_CLOCK, self._save_by_the_clock))

    async def _every(self, seconds: float | None, act: Callable[[], Awaitable[None]]) -> None:
        """Act at that interval, whenever there are new weights."""
        seen = self._session.replicas.version
        while True:
            await anyio.sleep(seconds or 0)
            if self._session.replicas.version != seen:
                seen = self._session.replicas.version
                await act()

    async def _call(self, timed: tuple[Registered, Handler]) -> None:
        session = self._session
        event = StepEnded(step=session.replicas.step, epoch=session.progress.epoch)
        await session.replicas.thread.run(session.bus.hooks.dispatch, event, session.scope, [timed])
        session.serving.outdate()

    async def _validate(self, name: str | None) -> None:
        self._session.validator.due.add(name)
        self._session.interrupt()

    async def _save_for_the_source(self) -> None:
        """Tickets that begin to wait during the pause after one save share the next."""
        pauses = (0.0, 0.0)
        while True:
            await self._session.plan.source.until_a_save_is_wanted(*pauses)
            held_up, writing = await self._save("ticket"), self._session.writer.seconds
            if_idle = min(writing, _BETWEEN_TICKETS)
            pauses = (if_idle, max(_BETWEEN_TICKETS, writing, held_up / _SHARE))

    async def _save_by_the_clock(self) -> None:
        await self._save("clock")
        await anyio.sleep(max(self._session.writer.seconds / _SHARE - _BY_THE_CLOCK, 0))

    async def _save(self, reason: Literal["ticket", "clock"]) -> float:
        """Returns how long training has waited for it."""
        held_up = 0.0

        async def save() -> None:
            nonlocal held_up
            if self._session.saver.last_saved != self._session.replicas.version:
                began = time.monotonic()
                await self._session.ask_for_a_checkpoint(reason)
                held_up = time.monotonic() - began

        await self._session.writer.drain()  # Or training would wait for that, too.
        await self._while_parked(save)
        await self._session.writer.drain()
        return held_up

    async def _while_parked(self, work: Callable[[], Awaitable[None]]) -> None:
        with suppress(Over):
            await self._session.ask(work, self._session.validator.is_done_with_the_model)
