"""Dispatching in a distributed job, where the processes vote on each round."""

from collections.abc import Callable
from typing import Any

from ..runtime.devices import Staged
from .dispatcher import Dispatcher

_PULSE = 0.05


class VotingDispatcher(Dispatcher):
    """A round is dispatched everywhere or nowhere, and is empty where the share has ended.

    A process that waits for a batch keeps voting, so that the others can still stop and pause.
    `vote(*flags)` says for each flag whether any process has raised it.
    """

    def __init__(self, vote: Callable[..., list[bool]], *args: Any) -> None:
        super().__init__(*args)
        self._vote = vote
        self._is_halted = self._is_exhausted = False

    @property
    def exhausted(self) -> bool:
        return self._is_exhausted

    def allow(self, rounds: float) -> None:
        super().allow(rounds)
        self._is_halted = False

    def take(
        self,
        replica: int,
        before_idling: Callable[[], object],
        is_parked: Callable[[], bool] = lambda: False,
    ) -> list[Staged] | None:
        queue = self._queues[replica]
        while not self._supervisor.aborted:
            is_over = self._is_halted or self._is_exhausted  # Read first: no round comes after it.
            if queue and not is_parked():
                return queue.popleft()
            if is_over and not queue:
                break
            if queue or replica:
                before_idling()
                self._bells[replica].wait()
            else:
                self._hold_a_vote(before_idling, is_parked)
        return None

    def _hold_a_vote(
        self, before_idling: Callable[[], object], is_parked: Callable[[], bool]
    ) -> None:
        def count() -> int | None:
            if self._is_halting():
                return 0
            return None if is_parked() else self._count_ready()

        if (ready := count()) is None:
            before_idling()
            self._bells[0].wait(_PULSE)
            ready = count()
        halts = self._is_halting() or (not ready and self.failure is not None)
        self._is_halted, is_waiting, has_data = self._vote(halts, ready is None, ready)
        if is_waiting:
            before_idling()
        elif has_data and not self._is_halted:
            self._dispatch(0, ready or 0)
        elif not self._is_halted:
            self._is_exhausted = True
        for bell in self._bells[1:]:
            bell.ring()

    def finish(self, replica: int) -> bool:
        if replica:  # Replica 0 may be as far ahead as the prefetch allows.
            self._bells[0].ring()
        return super().finish(replica)
