"""Dispatching the batches of one pass over a source to the replicas."""

import math
import threading
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..batch import Staged, tensors_in
from ..runtime.devices import Device
from ..runtime.supervisor import Supervisor
from ..signals import ThreadBell
from ..torch_compat import count_writes
from .digests import digest_batch
from .prefetch import Order, start_prefetch
from .source import Bookmark, Position

_PULSE = 0.05


class Rounds(NamedTuple):
    """How batches are grouped into the rounds of updates."""

    prefetch: int
    accumulate: int = 1
    most: float = math.inf
    in_lockstep: bool = True


class Dispatcher:
    """Gives each replica the batches of its next update. An update has begun once it has them.

    In lock-step a whole round is dispatched at once, and every replica takes that step. Otherwise
    a replica gets batches whenever it comes free, and replica 0's updates count as the rounds.

    There is one way to park: when dispatching halts, each replica makes the updates that are in
    its queue and comes to rest. The loop only sets flags here, and waits for no lock.
    """

    def __init__(self, supervisor: Supervisor, order: Order, rounds: Rounds) -> None:
        replicas = len(order.devices)
        self.rounds = 0
        self.batches = 0
        self._supervisor, self._order, self._plan = supervisor, order, rounds
        self._size = rounds.accumulate * (replicas if rounds.in_lockstep else 1)
        self._limit = 0.0
        self._mutex = threading.Lock()
        self._queues: list[deque[list[Staged]]] = [deque() for _ in range(replicas)]
        self._finished = [0] * replicas
        self._bells = [ThreadBell() for _ in range(replicas)]
        self._last: Staged | Position | str | None = None
        """What marks the last batch that was dispatched: itself, its digest or its position."""
        self._prefetch = start_prefetch(supervisor, order, partial(_ring, self._bells))

    @property
    def exhausted(self) -> bool:
        """Whether the source has ended, and all of it was dispatched."""
        return self._is_dry()

    @property
    def failure(self) -> Exception | None:
        """The source's error, once all the batches before it have been dispatched."""
        return self._prefetch.error if self._is_dry() else None

    def raise_the_failure(self) -> None:
        """If there is one. It is then no longer this pass's to report."""
        if (failure := self.failure) is not None:
            self._prefetch.error = None
            raise failure

    @property
    def is_uneven(self) -> bool:
        """Whether a replica that waits is waiting for a slower one, and not for the source."""
        return len(self._queues) > 1 and len(self._prefetch.ready) >= self._size

    @property
    def batches_in_epoch(self) -> int:
        """Those that have been dispatched, here and before a resume."""
        return (self._order.start or Bookmark()).batches + self.batches

    def bookmark(self) -> Bookmark:
        """The place after the last batch that was dispatched. Call it on a worker thread.

        If it may be wanted after `close`, call it once before.
        """
        place = replace(self._order.start or Bookmark(), random=self._prefetch.reader.opening)
        if isinstance(last := self._last, Staged):
            # A replay would not show what a loss has done to the batch in place.
            is_changed = any(map(count_writes, tensors_in(last.batch)))
            last = self._last = None if is_changed else digest_batch(last.original)
        if isinstance(last, Position):
            place.state, place.random_after = last
        elif self.batches:
            place.last_batch = last
        return replace(place, batches=self.batches_in_epoch)

    def is_at_the_end(self) -> bool:
        """Read one batch further to find out, on replica 0's thread. Not for streams."""
        prefetch = self._prefetch
        prefetch.allow(self.batches + 1, 0)
        while not (prefetch.ready or prefetch.exhausted or self._supervisor.stopping):
            self._bells[0].wait()
        return self._is_dry() and self.failure is None

    def allow(self, rounds: float) -> None:
        """Dispatch up to `rounds` more. Call it only while every replica is parked."""
        self._limit = self.rounds + rounds

    def halt(self) -> None:
        self._limit = 0
        self.wake()

    def wake(self) -> None:
        _ring(self._bells)

    def take(
        self,
        replica: int,
        before_idling: Callable[[], object],
        awaited: Collection[object] = (),
    ) -> list[Staged] | None:
        """The batches of a replica's next update, or None when it should park. On its thread.

        It gets none while anything is `awaited`.
        """
        supervisor, queue = self._supervisor, self._queues[replica]
        while not supervisor.aborted:
            with self._mutex:
                # Independent replicas go on for as long as replica 0 is at work.
                rounds = self.rounds if self._plan.in_lockstep else self._finished[0]
                if not queue and (supervisor.stopping or rounds >= self._limit):
                    break
                if not awaited:
                    if not queue and (count := self._count_ready()):
                        self._dispatch(replica, count)
                    if queue:
                        return queue.popleft()
                if self.exhausted and not queue:
                    self.wake()
                    break
            before_idling()
            self._bells[replica].wait()
        return None

    def finish(self, replica: int) -> bool:
        """Count a replica's update as over, and say whether that ends a round."""
        with self._mutex:
            self._finished[replica] += 1
            if self._plan.in_lockstep:
                return self._finished[replica] == min(self._finished)
        self.wake()
        return replica == 0

    async def close(self) -> list[Any]:
        """End the pass, and return the batches taken from a stream that were never dispatched."""
        prefetch, source = self._prefetch, self._order.source
        self._last = None if isinstance(self._last, Staged) else self._last
        try:
            await prefetch.close()
        finally:
            unread = await prefetch.reader.finish()
        if prefetch.error is not None and self._supervisor.stopping:
            self._supervisor.log().warning(
                f"{source.name} failed, and the run ended before it came to that batch",
                error=repr(prefetch.error),
            )
        left = [prefetch.ready.popleft().original for _ in range(len(prefetch.ready))]
        return left + unread if source.is_stream else []

    def _is_halting(self) -> bool:
        return self._supervisor.stopping or self.rounds >= self._limit

    def _is_dry(self) -> bool:
        return self._prefetch.exhausted and not self._prefetch.ready

    def _count_ready(self) -> int | None:
        """How many batches the next round has, or None if it has to wait for them."""
        prefetch, plan, size = self._prefetch, self._plan, self._size
        # What was dispatched to a slower replica, and waits in its queue, counts as prefetched.
        lead = (self.rounds - min(self._finished)) * size if plan.in_lockstep else 0
        if lead > plan.prefetch:
            return None
        if prefetch.is_on_demand and size <= len(prefetch.ready):
            return size
        needed = self.batches + size
        most = plan.most * size if plan.in_lockstep else math.inf
        prefetch.allow(needed, int(min(plan.prefetch - lead, most - needed)))
        ended = prefetch.exhausted  # Read first: the reader adds its last batch before it says so.
        count = min(len(prefetch.ready), size)
        return count if count == size or ended else None

    def _dispatch(self, replica: int, count: int) -> None:
        prefetch, queues = self._prefetch, self._queues
        batches = [prefetch.ready.popleft() for _ in range(count)]
        if batches and prefetch.positions:
            self._last = [prefetch.positions.popleft() for _ in batches][-1]
        elif batches and prefetch.reader.replays:
            self._last = batches[-1]
        if len(queues) == 1:
            queues[0].append(batches)
        elif self._plan.in_lockstep:
            for index, queue in enumerate(queues):
                queue.append(batches[index :: len(queues)])
        else:
            queues[replica].append(self._restage(batches, self._order.devices[replica]))
        self.rounds += self._plan.in_lockstep or replica == 0
        self.batches += count
        if len(queues) > 1:
            self.wake()

    def _restage(self, batches: list[Staged], device: Device) -> list[Staged]:
        """The reader sends batches to the devices in turn, which is right only in lock-step."""
        if all(other.where == device.where for other in self._order.devices):
            return batches
        return [device.stage(each.original) for each in batches]


class VotingDispatcher(Dispatcher):
    """For a job. A round is dispatched everywhere or nowhere, and is empty where a share has ended.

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
        awaited: Collection[object] = (),
    ) -> list[Staged] | None:
        queue = self._queues[replica]
        while not self._supervisor.aborted:
            is_over = self._is_halted or self._is_exhausted  # Read first: no round comes after it.
            if queue and not awaited:
                return queue.popleft()
            if is_over and not queue:
                break
            if queue or replica:
                before_idling()
                self._bells[replica].wait()
            else:
                self._hold_a_vote(before_idling, awaited)
        return None

    def _hold_a_vote(
        self, before_idling: Callable[[], object], awaited: Collection[object]
    ) -> None:
        def count() -> int | None:
            if self._is_halting():
                return 0
            return None if awaited else self._count_ready()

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


def _ring(bells: list[ThreadBell]) -> None:
    for bell in bells:
        bell.ring()
