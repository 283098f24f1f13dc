"""When a run's weights go to the validation worker, and when training waits for it."""

from torch import nn

from ..runtime.clock import VALIDATION
from ..training.models import fingerprint
from .controls import Controls
from .serving import take_snapshot
from .validation import Job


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

        def take() -> nn.Module:
            state.validated = (first.step, fingerprint(first.model))
            return take_snapshot(first.model, first.step).model if background else first.model

        with first.track.doing(VALIDATION):
            model = await first.thread.run(take)
        state.validation_owed = False
        validator.submit(Job(model, first.step, state.epoch))
        if run.team.size > 1:
            with first.track.doing(VALIDATION):
                await validator.validate_next()
        elif not background:
            await self._wait_for_the_scores()

    async def validate_final_weights(self) -> bool:
        """Return whether every validation, this one included, came to its end."""
        state, first = self._state, self._first
        if self._validator is None:
            return True
        final = (first.step, await first.thread.run(fingerprint, first.model))
        (state.validation_owed,) = await self._run.team.any_of(final != state.validated)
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
