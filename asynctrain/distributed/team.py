"""What the replicas of a process have in common, and where their threads meet."""

import threading
from typing import Any, TypeVar

from torch import Tensor

from ..batch import describe
from ..errors import Aborted, StateError
from ..runtime.devices import Device
from ..runtime.supervisor import Supervisor
from ..signals import ThreadBell
from .coordinator import Coordinator

T = TypeVar("T")

RETRY = "a bad sample"
"""A replica that comes to `agree` with this call has the others raise `Retry`."""


class Retry(BaseException):
    """Unwinds an update function. It has an `error`, unless another replica has asked for this."""

    def __init__(self, error: Exception | None = None) -> None:
        self.error = error


class Team:
    """In a job, each process's first replica speaks for all of its replicas."""

    def __init__(self, supervisor: Supervisor, coordinator: Coordinator, replicas: int) -> None:
        self.size = replicas * coordinator.size
        self.steps = [0] * replicas
        """How many updates each replica of this process has made."""
        self.in_lockstep, self.averages_gradients = True, False
        self.coordinator = coordinator
        self.devices: list[Device] = []
        self._supervisor = supervisor
        self._mutex = threading.Lock()
        self._bells = [ThreadBell() for _ in range(replicas)]
        self._meeting: dict[int, Any] = {}
        self.events_passed = [0] * replicas
        """How many hooked events each replica has left behind. All of them have the same ones."""
        self.changing: dict[int, set[Tensor]] = {}
        """The tensors that each replica's training writes to."""
        supervisor.watch(self._wake_all)

    def agree(self, replica: int, call: str, value: T) -> list[T]:
        """Wait until every replica has come to the same `call`, and return all their values."""
        everyone = self.all_gather(replica, (call, value))
        if call != RETRY and any(theirs == RETRY for theirs, _ in everyone):
            raise Retry
        for number, (theirs, _) in enumerate(everyone):
            if theirs != everyone[0][0] and call != RETRY:
                raise StateError(
                    f"replica 0 came to {everyone[0][0]}, and replica {number} to {theirs}. In "
                    "lock-step, all must make the same calls. Branch only on update.step and on "
                    "what minimize returns, and cut every replica's batches into as many pieces"
                )
        return [each for _, each in everyone]

    def all_gather(self, replica: int, value: Any) -> list[Any]:
        values = self._barrier(replica, value)
        if self.coordinator.size == 1:
            return values
        everyone = self._barrier(replica, replica or self.coordinator.replicas.all_gather(values))[
            0
        ]
        return [each for process in everyone for each in process]

    def any_of(self, replica: int, *flags: bool) -> list[bool]:
        """For each flag, whether any replica has raised it."""
        here = [any(votes) for votes in zip(*self._barrier(replica, flags), strict=True)]
        if self.coordinator.size == 1:
            return here
        return list(self._barrier(replica, replica or self.coordinator.replicas.any_of(*here))[0])

    def all_reduce(self, replica: int, flat: Tensor) -> None:
        flats: list[Tensor] = self._barrier(replica, flat)
        if any((other.shape, other.dtype) != (flat.shape, flat.dtype) for other in flats):
            raise ValueError(f"ctx.all_reduce needs tensors of one form; got {describe(flats)}")
        if len(flats) > 1:
            _reduce_a_slice(flats, replica)
            self._barrier(replica, None)
        if self.coordinator.size > 1:
            if replica == 0:
                self.coordinator.replicas.all_reduce(flat)
                for other in flats[1:]:
                    other.copy_(flat)
            self._barrier(replica, None)

    def _barrier(self, replica: int, value: Any) -> list[Any]:
        everyone = range(len(self._bells))
        if len(everyone) == 1:
            return [value]
        self.devices[replica].synchronize()
        with self._mutex:
            meeting = self._meeting
            meeting[replica] = (self.events_passed[replica], value)
            if len(meeting) == len(everyone):
                self._meeting = {}
                self._wake_all()
        while True:
            # Read first: a replica that did come has entered its value before it moves on.
            furthest = max(self.events_passed)
            if len(meeting) == len(everyone) and len({at for at, _ in meeting.values()}) == 1:
                return [meeting[each][1] for each in everyone]
            if self._supervisor.aborted:
                raise Aborted
            if furthest > self.events_passed[replica]:
                raise StateError(
                    "another replica went past this event without calling ctx.all_gather; every "
                    "replica must call it as often as the others, so drop replica= and conditions"
                )
            self._bells[replica].wait(0.2)

    def _wake_all(self) -> None:
        for bell in self._bells:
            bell.ring()


def _reduce_a_slice(flats: list[Tensor], replica: int) -> None:
    """Each thread sums its own stretch of the tensors, in one order, and writes it to them all."""
    start, end = (len(flats[0]) * index // len(flats) for index in (replica, replica + 1))
    stretches = [each[start:end] for each in flats]
    total = stretches[0].to(flats[replica].device)  # This thread's stream is on that device.
    for other in stretches[1:]:
        total.add_(other.to(total.device))
    for other in stretches:
        if other is not total:
            other.copy_(total)
