"""Keeping replicas in step with each other while each runs its own copy of an update function."""

from collections.abc import Sequence
from typing import Any, TypeVar

from ..batch import copy_batch
from ..distributed.lookalikes import from_plain, to_plain
from ..distributed.replica_group import ReplicaGroup
from ..errors import NonFiniteError, StateError
from ..runtime.clock import SYNC
from .worker import Worker

T = TypeVar("T")

_RETRY = "a bad sample"


class NotFinite(NonFiniteError):
    """A pass was not finite, which may be a sample's fault or the loss scale's."""


class Retry(BaseException):
    """Unwinds an update function. It has an `error`, unless another replica has asked for this."""

    def __init__(self, error: Exception | None = None) -> None:
        self.error = error


class TrialOver(BaseException):
    """Unwinds a dry run of an update function, which has come to its first step."""


class Lockstep:
    """If it is not `active`, a replica hears only itself, at no cost.

    It is active where replicas in lock-step have to take the same branches: in a user's update
    function, in an optimizer that calls a closure, and where a bad sample has them retry.
    """

    def __init__(self, group: ReplicaGroup, worker: Worker, is_active: bool) -> None:
        self.is_active = is_active
        self._group, self._worker = group, worker

    def meet(self, call: str, value: T) -> list[T]:
        """Wait until every replica has come to the same `call`, and return all their values."""
        if not self.is_active:
            return [value]
        with self._worker.track.doing(SYNC):
            everyone = self._group.all_gather(self._worker.index, (call, value))
        if call != _RETRY and any(theirs == _RETRY for theirs, _ in everyone):
            raise Retry
        for number, (theirs, _) in enumerate(everyone):
            if theirs != everyone[0][0] and call != _RETRY:
                raise StateError(
                    f"replica 0 came to {everyone[0][0]}, and replica {number} to {theirs}. In "
                    "lock-step, all must make the same calls. Branch only on update.step and on "
                    "what minimize returns, and cut every replica's batches into as many pieces"
                )
        return [each for _, each in everyone]

    def call_for_a_retry(self) -> None:
        """Raise Retry in the other replicas, at whichever call they come to next."""
        self.meet(_RETRY, None)

    def begin(self, batches: tuple[Any, ...], is_skipped: bool) -> tuple[tuple[Any, ...], bool]:
        """The batches for the function, and whether a hook in any replica has skipped the update.

        A replica without data gets a copy of another's, so that it makes the same calls.
        """
        everyone = self.meet("the start of an update", (bool(batches), is_skipped))
        has_data, skips = zip(*everyone, strict=True)
        if any(skips) or all(has_data) or not any(has_data):
            return batches, any(skips)
        return self.lend(batches, has_data), False

    def lend(self, batches: tuple[Any, ...], has_data: Sequence[bool]) -> tuple[Any, ...]:
        """These `batches` or, if there are none, copies of the first replica's that has some."""
        lender, device = has_data.index(True), self._worker.device
        lent = copy_batch(batches) if lender == self._worker.number else None
        is_a_job = self._group.spans_processes
        lent = self.meet("a stand-in batch", to_plain(lent) if is_a_job else lent)[lender]
        if batches:
            return batches
        stand_ins = copy_batch(from_plain(lent) if is_a_job else lent)
        return tuple(device.receive(device.stage(batch)) for batch in stand_ins)
