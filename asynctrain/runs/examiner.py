"""When a run's weights go to the validation worker, and when training waits for it."""

from contextlib import suppress

from ..runtime.clock import VALIDATION
from ..training.copies.copying import copy_model
from ..training.copies.independence import CannotCopy
from ..training.copies.memory import keep
from ..training.models import fingerprint
from .controls import Controls
from .validation import Job, StandIn


class Examiner:
    """For use while every replica is parked. In a run without validation it does nothing."""

    def __init__(self, run: Controls) -> None:
        self._run, self._state = run, run.state
        self._validator, self._first = run.state.validator, run.state.replicas[0]

    def start(self) -> None:
        if self._validator is not None and self._run.team.size == 1:
            self._run.supervisor.start_worker(self._validator.serve)

    async def validate_if_owed(self) -> None:
        """Have the weights of this step scored. Training waits for room in the backlog."""
        run, state, validator, first = self._run, self._state, self._validator, self._first
        if not state.validation_owed or validator is None or run.plan.validation is None:
            return
        if not await run.rest(lambda: validator.has_room, VALIDATION):
            return
        # No update follows the last score, so it needs no copy either.
        # In a job, what plugins decide on a score has to reach every process at one step.
        background = run.plan.validation.background and not run.ending and run.team.size == 1

        def take() -> Job:
            job = validator.make_job(first.model, first.step, state.epoch, on_a_copy=background)
            if job.subject.is_copy:
                validator.latest = (first.step, fingerprint(first.model))
            elif run.plan.is_steered and run.team.size == 1:
                with suppress(CannotCopy):
                    copy = copy_model(first.model, "stand-in", first.recipe.loss).model
                    validator.stand_in = StandIn(copy, keep(state.loss.state_dict()))
            return job

        with first.track.doing(VALIDATION):
            job = await first.thread.run(take)
        state.validation_owed = False
        validator.has_the_model = not job.subject.is_copy
        validator.submit(job)
        if run.team.size > 1:
            with first.track.doing(VALIDATION):
                await validator.validate_next()
        elif not job.subject.is_copy:
            await self._wait_for_the_scores()

    async def validate_final_weights(self) -> bool:
        """Return whether every validation, this one included, came to its end."""
        state, first = self._state, self._first
        if self._validator is None:
            return True
        final = (first.step, await first.thread.run(fingerprint, first.model))
        (state.validation_owed,) = await self._run.team.any_of(final != self._validator.latest)
        await self.validate_if_owed()
        await self._wait_for_the_scores()
        return not state.validation_owed and not self._validator.backlog

    async def let_it_stop(self) -> None:
        if (validator := self._validator) is not None and self._run.supervisor.stopping:
            await self._run.supervisor.changed.until(lambda: not validator.busy)

    async def _wait_for_the_scores(self) -> None:
        if (validator := self._validator) is not None:
            await self._run.rest(lambda: not validator.backlog, VALIDATION)
            await self.let_it_stop()
            validator.give_the_model_back()  # A stop may have come before the score began.
