"""Where the threads of lock-step replicas meet, for `ctx.all_gather` and `ctx.all_reduce`."""

import threading
from typing import Any

from torch import Tensor

from ..batch import describe
from ..errors import Aborted, StateError
from ..runtime.devices import Device
from ..runtime.supervisor import Supervisor
from ..signals import ThreadBell


class Gather:
    def __init__(self, supervisor: Supervisor, replicas: int) -> None:
        self.devices: list[Device] = []
        self._supervisor = supervisor
        self._mutex = threading.Lock()
        self._bells = [ThreadBell() for _ in range(replicas)]
        self._meeting: dict[int, Any] = {}
        self.events_passed = [0] * replicas
        """How many hooked events each replica has left behind. All of them have the same ones."""
        supervisor.watch(self._wake_all)

    def exchange(self, replica: int, value: Any) -> list[Any]:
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

    def any_of(self, replica: int, *flags: bool) -> list[bool]:
        """For each flag, whether any replica has raised it."""
        return [any(votes) for votes in zip(*self.exchange(replica, flags), strict=True)]

    def add_up(self, replica: int, flat: Tensor) -> None:
        """Each thread sums one stretch of the tensors, and writes it to all of them."""
        flats: list[Tensor] = self.exchange(replica, flat)
        if len(flats) == 1:
            return
        if any((other.shape, other.dtype) != (flat.shape, flat.dtype) for other in flats):
            raise ValueError(f"ctx.all_reduce needs tensors of one form; got {describe(flats)}")
        start, end = (len(flat) * index // len(flats) for index in (replica, replica + 1))
        total, *others = [each[start:end] for each in flats]
        if total.device != flat.device:  # This thread's stream is on its own device.
            total, others = total.to(flat.device), [total, *others]
        for other in others[1 - len(flats) :]:
            total.add_(other.to(total.device))
        for other in others:
            other.copy_(total)
        self.exchange(replica, None)

    def _wake_all(self) -> None:
        for bell in self._bells:
            bell.ring()
