"""Dealing one pass over a source to the replicas."""

import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from ..batch import tensors_in
from ..runtime.clock import Track
from ..runtime.devices import Device, Staged
from ..runtime.floor import Speaker
from ..runtime.supervisor import Supervisor
from ..runtime.torch_compat import count_writes
from ..signals import ThreadBell
from .bookmark import Bookmark
from .digests import digest_batch
from .prefetch import Position, Prefetch
from .sources import Source


class Dealer:
    """A step has begun once it is dealt.

    In lock-step a whole round is dealt at once, and every replica takes that step. Otherwise each
    is dealt a hand when it comes free, and the rounds are replica 0's hands.

    There is one way to park: when the dealing halts, each replica plays out its hands and comes
    to rest. The loop only sets flags here; it waits for no lock.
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
        in_lockstep: bool = True,
        track: Track,
        where: Callable[[], str],
    ) -> None:
        self.rounds = 0
        self.batches = 0
        self._supervisor = supervisor
        self._source = source
        self._start = start or Bookmark()
        self._position = Position(self._start.state, self._start.random_after)
        self._last: Staged | None = None
        self._digest = self._start.last_batch
        self._devices = devices
        self._in_lockstep = in_lockstep
        self._size = accumulate * (len(devices) if in_lockstep else 1)
        self._ahead = prefetch
        self._max_batches = max_rounds * self._size if in_lockstep else math.inf
        self._limit = 0.0
        self._mutex = threading.Lock()
        self._hands: list[deque[list[Staged]]] = [deque() for _ in devices]
        self._finished = [0] * len(devices)
        self._bells = [ThreadBell() for _ in devices]
        # Replicas that wait for each other at every step cannot take the floor in turn.
        self._speaker = Speaker(self._is_halting, track) if len(devices) == 1 else None
        held = prefetch + 2 * accumulate * len(devices) + 1
        self._reader = Prefetch(supervisor, source, devices, seed, start, held, self.wake, where)

    @property
    def exhausted(self) -> bool:
        """Whether the source has ended, and all of it was dealt."""
        return self._is_dry()

    @property
    def is_uneven(self) -> bool:
        """Whether a replica that waits is waiting for a slower one, and not for the source."""
        return len(self._hands) > 1 and len(self._reader.ready) >= self._size

    @property
    def failure(self) -> Exception | None:
        """The source's error, once all the batches before it have been dealt."""
        return self._reader.error if self._is_dry() else None

    @property
    def batches_in_epoch(self) -> int:
        """Those that have been dealt, here and before a resume."""
        return self._start.batches + self.batches

    def bookmark(self) -> Bookmark:
        """The place after the last batch that was dealt. On a worker thread."""
        return Bookmark(
            batches=self.batches_in_epoch,
            random=self._reader.opening,
            samplers=self._start.samplers,
            state=self._position.state,
            random_after=self._position.random,
            last_batch=self.digest_the_last_batch(),
        )

    def digest_the_last_batch(self) -> str | None:
        """On a worker thread. Call it before `close` if a bookmark may be wanted afterwards."""
        if self._last is not None:
            # A replay would not show what a loss has done to the batch in place.
            is_changed = any(map(count_writes, tensors_in(self._last.batch)))
            self._digest = None if is_changed else digest_batch(self._last.original)
            self._last = None
        return self._digest

    def is_at_the_end(self) -> bool:
        """Read one batch further to find out, on replica 0's thread. Not for streams."""
        self._reader.allow(self.batches + 1, 0)
        while not (self._reader.ready or self._reader.exhausted or self._supervisor.stopping):
            self._bells[0].wait()
        return self._is_dry() and self.failure is None

    def allow(self, rounds: float) -> None:
        """Deal up to `rounds` more. Only while every replica is parked."""
        self._limit = self.rounds + rounds

    def halt(self) -> None:
        self._limit = 0
        if (speaker := self._speaker) is not None:
            speaker.wake()
        self.wake()

    def wake(self) -> None:
        for bell in self._bells:
            bell.ring()

    def take(
        self,
        replica: int,
        before_idling: Callable[[], object],
        is_held: Callable[[], bool] = lambda: False,
    ) -> list[Staged] | None:
        """The batches of a replica's next update, or None when it should park. On its thread."""
        supervisor, hands, speaker = self._supervisor, self._hands[replica], self._speaker
        while not supervisor.aborted:
            if speaker is not None:
                speaker.take()
            with self._mutex:
                # Independent replicas go on for as long as replica 0 is at work.
                rounds = self.rounds if self._in_lockstep else self._finished[0]
                if not hands and (supervisor.stopping or rounds >= self._limit):
                    break
                if not is_held():
                    if not hands and (count := self._count_ready()):
                        self._hand_out(replica, count)
                    if hands:
                        return hands.popleft()
                if self.exhausted and not hands:
                    self.wake()
                    break
            self._leave_the_floor()
            before_idling()
            self._bells[replica].wait()
        self._leave_the_floor()
        return None

    def finish(self, replica: int) -> bool:
        """Count a replica's update as over, and say whether that ends a round."""
        with self._mutex:
            self._finished[replica] += 1
            if self._in_lockstep:
                return self._finished[replica] == min(self._finished)
        self.wake()
        return replica == 0

    async def close(self) -> list[Any]:
        """End the pass, and return the batches taken from a stream that were never dealt."""
        if self._speaker is not None:
            self._speaker.close()
        self._last = self._speaker = None
        await self._reader.close()
        if self._reader.error is not None and self._supervisor.stopping:
            self._supervisor.log().warning(
                f"{self._source.name} failed, and the run ended before it came to that batch",
                error=repr(self._reader.error),
            )
        left = [self._reader.ready.popleft().original for _ in range(len(self._reader.ready))]
        return left if self._source.is_stream else []

    def _is_halting(self) -> bool:
        return self._supervisor.stopping or self.rounds >= self._limit

    def _leave_the_floor(self) -> None:
        if (speaker := self._speaker) is not None:
            speaker.leave()

    def _is_dry(self) -> bool:
        return self._reader.exhausted and not self._reader.ready

    def _count_ready(self) -> int | None:
        """How many batches the next deal has, or None if it has to wait for them."""
        reader, size = self._reader, self._size
        # What was dealt to a slower replica, and waits in its hands, counts as prefetched.
        lead = (self.rounds - min(self._finished)) * size if self._in_lockstep else 0
        if lead > self._ahead:
            return None
        if reader.on_demand and size <= len(reader.ready):
            return size
        needed = self.batches + size
        reader.allow(needed, int(min(self._ahead - lead, self._max_batches - needed)))
        ended = reader.exhausted  # Read first: the reader adds its last batch before it says so.
        count = min(len(reader.ready), size)
        return count if count == size or ended else None

    def _hand_out(self, replica: int, count: int) -> None:
        reader = self._reader
        dealt = [reader.ready.popleft() for _ in range(count)]
        if reader.positions and dealt:
            self._position = [reader.positions.popleft() for _ in dealt][-1]
        elif dealt and self._source.replays:
            self._last, self._digest = dealt[-1], None
        if len(self._hands) == 1:
            self._hands[0].append(dealt)
        elif self._in_lockstep:
            for index, hands in enumerate(self._hands):
                hands.append(dealt[index :: len(self._hands)])
        else:
            self._hands[replica].append(self._restage(dealt, self._devices[replica]))
        self.rounds += self._in_lockstep or replica == 0
        self.batches += count
        if len(self._hands) > 1:
            self.wake()

    def _restage(self, dealt: list[Staged], device: Device) -> list[Staged]:
        """The reader sends batches to the devices in turn, which holds only in lock-step."""
        if all(other.where == device.where for other in self._devices):
            return dealt
        return [device.stage(each.original) for each in dealt]
