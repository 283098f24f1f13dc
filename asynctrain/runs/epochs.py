"""The training part of a run: epoch after epoch, and within one, burst after burst."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ..data.arrays import Arrays
from ..data.dealer import Dealer
from ..data.job_dealer import JobDealer
from ..errors import blame
from ..events.hooks import Steps, drive
from ..events.types import EpochEnded, EpochStarted, StepEnded
from ..runtime.clock import DATA, SYNC
from ..runtime.randomness import derive_seed
from ..training.copies.losses import metric_objects
from ..training.replica import Replica
from ..training.reports import EpochScores, merge_means, merge_totals
from .agreement import vote
from .announcer import Announcer
from .controls import Controls
from .examiner import Examiner


class Epochs:
    """Between calls of `_advance`, every replica is parked."""

    def __init__(self, run: Controls, announcer: Announcer, examiner: Examiner) -> None:
        self._run, self._announcer, self._examiner = run, announcer, examiner
        self._thread = run.state.replicas[0].thread
        self._has_checked = False
        for replica in [] if run.bus.plugins.in_lockstep else run.state.replicas:
            replica.schedule.pace = partial(self._pace, replica)

    async def train(self) -> bool:
        """Train until the plan is met, and return True, or until the run is stopped."""
        run, plan, state = self._run, self._run.plan, self._run.state
        self._examiner.start()
        while state.epoch - state.in_epoch < state.epochs and run.step < plan.max_steps:
            await self._examiner.validate_if_owed()
            if not await run.rest():
                return False
            if not state.in_epoch:
                state.epoch, state.in_epoch, state.dealer = state.epoch + 1, True, None
                # Before the hooks, so that one that sets an epoch of its own has the last word.
                await self._thread.run(plan.source.set_epoch, state.epoch - 1)
                await self._announcer.emit(EpochStarted(step=run.step, epoch=state.epoch))
            dealer = await self._open_epoch()
            try:
                while self._has_more(dealer) and await run.rest():
                    await self._advance(dealer)
                ran_out = run.step < plan.max_steps
                if ran_out and dealer.failure is not None and not run.supervisor.stopping:
                    raise dealer.failure
                if not ran_out and dealer.batches_in_epoch == state.length:
                    ran_out = await self._thread.run(dealer.is_at_the_end)
                if not dealer.exhausted:
                    await self._thread.run(dealer.digest_the_last_batch)
            finally:
                state.unconsumed = await dealer.close()
            plan.source.was_rewound = False
            stopping, had_data, has_more = await run.team.any_of(
                run.supervisor.stopping, dealer.batches_in_epoch, not ran_out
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

    def _has_more(self, dealer: Dealer) -> bool:
        is_over = dealer.exhausted or dealer.failure is not None
        return self._run.step < self._run.plan.max_steps and not is_over

    async def _open_epoch(self) -> Dealer:
        run, plan, state = self._run, self._run.plan, self._run.state
        start = state.resumed_at or await self._thread.run(state.mark_the_source)
        if run.saver.writer.expects_saves and not self._has_checked:
            self._has_checked = True
            await self._thread.run(state.check_savable, start)
        state.resumed_at = None
        team, seed = run.team, run.setup.seed
        make: Callable[..., Dealer] = Dealer
        if team.size > 1:
            make = partial(JobDealer, vote=partial(vote, team, state.replicas[0].rate))
            is_common = isinstance(plan.source.batches, Arrays)
            seed = state.order_seed if is_common else derive_seed(seed, "rank", team.rank)
        state.dealer = make(
            run.supervisor,
            plan.source,
            [replica.device for replica in state.replicas],
            seed=derive_seed(seed, "data", state.epoch),
            start=start,
            accumulate=plan.accumulate,
            prefetch=plan.prefetch,
            max_rounds=plan.max_steps - run.step,
            in_lockstep=run.bus.plugins.in_lockstep,
            track=state.replicas[0].track,
            where=lambda: f"epoch {state.epoch}, with replica 0 at step {run.step}",
        )
        return state.dealer

    async def _advance(self, dealer: Dealer) -> None:
        """Let the replicas run to the next step at which all of them must be parked."""
        run, plan, state = self._run, self._run.plan, self._run.state
        before = run.step
        every = plan.validation.every if plan.validation else None
        intervals = [every, *(handler.every for _, handler in run.bus.hooks.on(StepEnded))]
        dealer.allow(min([plan.max_steps - before, *(n - before % n for n in intervals if n)]))
        if run.requests or run.supervisor.pausing:  # Since the processes last met.
            dealer.halt()
        await run.supervisor.together(
            *(partial(drive, each.thread, self._updates(each, dealer)) for each in state.replicas)
        )
        if run.step > before:
            state.validation_owed = bool(every and run.step % every == 0)
            await self._announcer.call_hooks(StepEnded(step=run.step, epoch=state.epoch))
            if run.step < plan.max_steps:
                await self._examiner.validate_if_owed()

    def _updates(self, replica: Replica, dealer: Dealer) -> Steps:
        """What a replica's thread does, in one burst unless an async hook falls due."""
        bus, epoch = self._run.bus, self._run.state.epoch

        def hand_over() -> None:
            replica.reports.settle()
            bus.mail.flush_soon()

        def before_idling() -> None:
            hand_over()
            replica.track.switch(SYNC if replica.is_held() or dealer.is_uneven else DATA)

        replica.wake, is_held = dealer.wake, replica.is_held
        replica.track.switch(DATA)
        while (batches := dealer.take(replica.index, before_idling, is_held)) is not None:
            yield from replica.update(batches, epoch)
            replica.track.switch(DATA)
            del batches
            if dealer.finish(replica.index) and StepEnded in bus.mail.observed:
                replica.reports.settle()
                bus.mail.post(StepEnded(step=replica.step, epoch=epoch))
        replica.track.switch(None)
        hand_over()

    def _pace(self, updating: Replica) -> int:
        """Where independent replicas are in the schedule: it follows whatever ends the run."""
        run = self._run
        steps = [each.step + (each is updating) for each in run.state.replicas]
        if run.plan.epochs == math.inf or (run.plan.goes_on and run.plan.max_steps < math.inf):
            return steps[0]
        return int(min(sum(steps) // len(steps), run.plan.max_steps))

    async def _end_epoch(self) -> None:
        run, plan, state = self._run, self._run.plan, self._run.state
        own = [replica.reports.epoch for replica in state.replicas if replica.reports.epoch]
        everyone = await run.team.gather([scores.state_dict() for scores in own])
        shares = [share for process in everyone for share in process]
        metrics = merge_means(shares) or {"loss": math.nan}
        if any(share["totals"] for share in shares):
            metrics |= await self._thread.run(self._score_totals, own, shares)
        for replica in state.replicas:
            replica.reports.epoch = EpochScores(run.supervisor.warn_once)
        state.in_epoch = False
        state.validation_owed |= plan.validation is not None and plan.validation.every is None
        run.supervisor.tell("epoch ended", step=run.step, epoch=state.epoch, metrics=metrics)
        await self._announcer.emit(EpochEnded(step=run.step, epoch=state.epoch, metrics=metrics))

    def _score_totals(
        self, own: list[EpochScores], shares: list[dict[str, Any]]
    ) -> dict[str, float]:
        first = self._run.state.replicas[0]
        patterns = metric_objects(first.recipe.loss, first.model)
        for scores in own:
            patterns |= scores.totals.metrics
        try:
            return merge_totals(patterns, shares)
        except Exception as error:
            raise blame(error, f"a metric, at the end of epoch {self._run.state.epoch}")  # noqa: B904
