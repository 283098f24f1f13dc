"""The training part of a run: epoch after epoch, and within one, burst after burst."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..data.dispatcher import Dispatcher
from ..data.progress import DataProgress
from ..distributed.coordinator import Coordinator
from ..errors import blame
from ..events.bus import Bus
from ..events.types import EpochEnded, EpochStarted, StepEnded
from ..runtime.clock import DATA, SYNC
from ..training.replica import Replica
from ..training.replica_set import ReplicaSet
from ..training.reports import merge_means, merge_totals, with_the_inherited
from ..validation.validator import Validator
from .parking import Parking
from .plan import Plan
from .run_events import RunEvents


@dataclass(frozen=True)
class Epochs:
    """Between two bursts of updates, every replica is parked."""

    plan: Plan
    replicas: ReplicaSet
    progress: DataProgress
    open_the_source: Callable[[], Awaitable[Dispatcher]]
    parking: Parking
    validator: Validator
    events: RunEvents
    bus: Bus
    coordinator: Coordinator

    async def train(self) -> bool:
        """Train until the plan is met, and return True, or until the run is stopped."""
        plan, replicas, progress = self.plan, self.replicas, self.progress
        while progress.epochs_done < plan.epochs and replicas.step < plan.max_steps:
            await self.validator.score_if_owed(progress.epoch, self.parking.rest)
            if not await self.parking.rest():
                return False
            if not progress.in_epoch:
                # Before the hooks, so that one that sets the source's epoch has the last word.
                await replicas.thread.run(progress.begin_an_epoch)
                for replica in replicas.all:
                    replica.reports.begin_an_epoch()
                await self.events.emit(EpochStarted(step=replicas.step, epoch=progress.epoch))
            dispatcher = progress.dispatcher = await self.open_the_source()
            try:
                ran_out = await self._train_on(dispatcher)
            finally:
                progress.unconsumed = await dispatcher.close()
            stopping, had_data, has_more = await self.coordinator.any_of(
                self.bus.supervisor.stopping, dispatcher.batches_in_epoch, not ran_out
            )
            if stopping:
                return False
            if not had_data:
                is_spent = progress.epoch > 1 and (plan.goes_on or plan.epochs == math.inf)
                if is_spent or plan.source.may_be_empty:
                    return True  # A stream that has no more to give.
                raise blame(
                    plan.source.emptiness(), f"the training source, in epoch {progress.epoch}"
                )
            if not has_more:
                await self._end_the_epoch()
        return True

    async def _train_on(self, dispatcher: Dispatcher) -> bool:
        """Return whether the source has run out, if the run has not been stopped."""
        replicas, most = self.replicas, self.plan.max_steps
        while replicas.step < most and not (dispatcher.exhausted or dispatcher.failure is not None):
            if not await self.parking.rest():
                break
            await self._burst(dispatcher)
        ran_out = replicas.step < most
        if ran_out and not self.bus.supervisor.stopping:
            dispatcher.raise_the_failure()
        if not ran_out and dispatcher.batches_in_epoch == self.progress.length:
            ran_out = await replicas.thread.run(dispatcher.is_at_the_end)
        if not dispatcher.exhausted:
            await replicas.thread.run(dispatcher.bookmark)  # While the last batch is still there.
        return ran_out

    async def _burst(self, dispatcher: Dispatcher) -> None:
        """Let the replicas run to the next step at which all of them must be parked."""
        replicas, supervisor, epoch = self.replicas, self.bus.supervisor, self.progress.epoch
        before, most = replicas.step, self.plan.max_steps
        intervals = [
            *self.validator.every.values(),
            *(h.every for _, h in self.bus.hooks.on(StepEnded)),
        ]
        dispatcher.allow(min([most - before, *(n - before % n for n in intervals if n)]))
        # These may have come since the processes last met.
        if self.parking.requests or supervisor.pausing or self.validator.due:
            dispatcher.halt()
        await supervisor.together(
            *(
                partial(each.worker.thread.run, self._updates, each, dispatcher)
                for each in replicas.all
            )
        )
        if replicas.step > before:
            self.validator.note_a_step()
            # The observers have been told of each step as it ended.
            await self.events.emit(StepEnded(step=replicas.step, epoch=epoch), observed=False)
        if (
            await self.validator.note_the_time() or replicas.step > before
        ) and replicas.step < most:
            await self.validator.score_if_owed(epoch, self.parking.rest)

    def _updates(self, replica: Replica, dispatcher: Dispatcher) -> None:
        """What a replica's thread does in one burst."""
        bus, epoch, worker = self.bus, self.progress.epoch, replica.worker

        looks, notes = self.parking.looks, self.plan.source.notes
        asked = looks.waiting if replica is self.replicas.first else ()

        def flush_the_events() -> None:
            replica.reports.settle()
            bus.delivery.flush_soon()

        def before_idling() -> None:
            if asked:
                looks.take()
            flush_the_events()
            worker.track.switch(SYNC if worker.is_parked() or dispatcher.is_uneven else DATA)

        replica.look_again()
        worker.track.switch(DATA)
        while (
            batches := dispatcher.take(worker.index, before_idling, worker.is_parked)
        ) is not None:
            if asked:
                looks.take()
            replica.update(batches, epoch, notes[replica.step + 1] if notes else None)
            worker.track.switch(DATA)
            del batches
            if dispatcher.finish(worker.index) and StepEnded in bus.delivery.observed:
                replica.reports.settle()
                bus.emit(StepEnded(step=replica.step, epoch=epoch), None)
        worker.track.switch(None)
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
                await replica.worker.thread.run(replica.end_an_epoch)
        self.progress.end_the_epoch()
        self.validator.note_an_epoch()
        self.bus.supervisor.tell("epoch ended", step=replicas.step, epoch=epoch, metrics=metrics)
        await self.events.emit(EpochEnded(step=replicas.step, epoch=epoch, metrics=metrics))

    def _score_totals(self, shares: list[dict[str, Any]]) -> dict[str, float]:
        try:
            return merge_totals(self.replicas.metric_objects(), shares)
        except Exception as error:
            raise blame(error, f"a metric, at the end of epoch {self.progress.epoch}")  # noqa: B904
