"""Where the threads of lock-step replicas meet, for `ctx.all_gather`."""

import threading
from typing import Any

from ..errors import Aborted, StateError
from ..runtime.supervisor import Supervisor
from ..signals import ThreadBell


class Gather:
    def __init__(self, supervisor: Supervisor, replicas: int) -> None:
        self._supervisor = supervisor
        self._mutex = threading.Lock()
        self._bells = [ThreadBell() for _ in range(replicas)]
        self._meeting: dict[int, Any] = {}
        self.events_passed = [0] * replicas
        """How many hooked events each replica has left behind. All of them have the same ones."""
        supervisor.watch(self._wake_all)

    def exchange(self, replica: int, value: Any) -> list[Any]:
        everyone = range(len(self._bells))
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
