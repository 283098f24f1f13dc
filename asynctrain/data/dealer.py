"""Dealing one pass over a source to lock-step replicas, in whole rounds."""

import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from ..runtime.devices import Device, Staged
from ..runtime.supervisor import Supervisor
from ..signals import ThreadBell
from .bookmark import Bookmark
from .prefetch import Prefetch
from .sources import Source


class Dealer:
    """A step has begun once its round is dealt, and every replica then takes that step.

    That is the one way to park: when the dealing halts, each replica plays out its hands and
    comes to rest at the highest step begun. The loop only sets flags here; it takes no lock.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        source: Source,
        devices: list[Device],
        *,
        seed: int | None,
        start: Bookmark | None = None,
        accumulate: int = 1,
        prefetch: int,
        max_rounds: float = math.inf,
        where: Callable[[], str],
    ) -> None:
        self.rounds = 0
        self.batches = 0
        self._supervisor = supervisor
        self._source = source
        self._start = start or Bookmark()
        self._state = self._start.state
        self._size = len(devices) * accumulate
        self._ahead = prefetch
        self._max_batches = max_rounds * self._size
        self._limit = 0.0
        self._mutex = threading.Lock()
        self._hands: list[deque[list[Staged]]] = [deque() for _ in devices]
        self._finished = [0] * len(devices)
        self._bells = [ThreadBell() for _ in devices]
        self._reader = Prefetch(supervisor, source, devices, seed, start, self.wake, where)

    @property
    def exhausted(self) -> bool:
        """Whether the source has ended, and all of it was dealt."""
        return self._reader.exhausted and not self._reader.ready

    def bookmark(self) -> Bookmark:
        """The place after the last batch that was dealt."""
        batches = self._start.batches + self.batches
        return Bookmark(batches, self._reader.opening, self._start.samplers, self._state)

    def is_at_the_end(self) -> bool:
        """Read one batch further to find out, on replica 0's thread. Not for streams."""
        self._reader.allow(self.batches + 1, 0)
        while not (self._reader.ready or self._reader.exhausted or self._supervisor.stopping):
            self._bells[0].wait()
        return self.exhausted

    def allow(self, rounds: float) -> None:
        """Deal up to `rounds` more. Only while every replica is parked."""
        self._limit = self.rounds + rounds

    def halt(self) -> None:
        self._limit = 0
        self.wake()

    def wake(self) -> None:
        for bell in self._bells:
            bell.ring()

    def take(self, replica: int, before_idling: Callable[[], object]) -> list[Staged] | None:
        """The batches of a replica's next update, or None when it should park. On its thread."""
        supervisor, hands = self._supervisor, self._hands[replica]
        while not supervisor.aborted:
            with self._mutex:
                if not hands and (supervisor.stopping or self.rounds >= self._limit):
                    return None
                if hands or self._deal():
                    return hands.popleft()
                if self.exhausted:
                    self.wake()
                    return None
            before_idling()
            self._bells[replica].wait()
        return None

    def finish(self, replica: int) -> bool:
        """Count a replica's update as over, and say whether it was the last of its round."""
        with self._mutex:
            self._finished[replica] += 1
            return self._finished[replica] == min(self._finished)

    async def close(self) -> list[Any]:
        """End the pass, and return the batches taken from a stream that were never dealt."""
        await self._reader.close()
        left = [self._reader.ready.popleft().original for _ in range(len(self._reader.ready))]
        return left if self._source.is_stream else []

    def _deal(self) -> bool:
        reader, size = self._reader, self._size
        # What was dealt to a slower replica, and waits in its hands, counts as prefetched.
        lead = (self.rounds - min(self._finished)) * size
        if lead > self._ahead:
            return False
        needed = self.batches + size
        reader.allow(needed, int(min(self._ahead - lead, self._max_batches - needed)))
        ended = reader.exhausted  # Read first: the reader adds its last batch before it says so.
        count = min(len(reader.ready), size)
        if not count or (count < size and not ended):
            return False
        dealt = [reader.ready.popleft() for _ in range(count)]
        if reader.states:
            self._state = [reader.states.popleft() for _ in dealt][-1]
        for index, hands in enumerate(self._hands):
            hands.append(dealt[index :: len(self._hands)])
        self.rounds += 1
        self.batches += count
        if len(self._hands) > 1:
            self.wake()
        return True
