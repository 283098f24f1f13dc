"""Threads that would only slow each other down take the floor in turn.

Every torch call gives up the GIL. Two threads that make small calls pass it back and forth, and
take three times as long as one after the other. The floor is a courtesy and not a lock: it is
taken from a holder that stalls, so nothing can deadlock on it.
"""

import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter, thread_time

from ..signals import ThreadBell

_SMALL = 0.001  # Processor seconds for a step or a batch. Larger ones gain from running at once.
_SLICE = 0.02
_STALL = 0.005
_ABSENCE = 0.5
_PULSE = 0.1

_mutex = threading.Lock()
_queue: deque["Speaker"] = deque()
"""The holder, and then those who wait."""


class Speaker:
    """One thread's place in the queue. It calls `take` before each piece of work."""

    def __init__(self, give_up: Callable[[], bool]) -> None:
        self._give_up = give_up
        self._bell = ThreadBell()
        self._is_queued = self._holds = False
        self._abstains = False
        self._seen = self._review_at = 0.0
        self._pieces, self._held, self._spent = 0, 0.0, 0.0
        self._began: tuple[float, float] | None = None

    def take(self) -> None:
        self._seen = now = perf_counter()
        if now > self._review_at or self._began is None or not (self._holds or self._abstains):
            self.leave()
            if now > self._review_at:
                self._review(now)
            if not self._abstains:
                self._wait()
            self._began = perf_counter(), thread_time()
        self._pieces += 1

    def leave(self) -> None:
        """Call before waiting for anything else."""
        if self._began is not None:
            self._held += perf_counter() - self._began[0]
            self._spent += thread_time() - self._began[1]
            self._began = None
        self.close()

    def close(self) -> None:
        """From any thread, in case its own has failed while it held the floor."""
        if self._is_queued:
            with _mutex:
                self._step_down()

    def _review(self, now: float) -> None:
        """Work that is large, or that mostly waits, is better done beside the others'."""
        is_large = self._spent > _SMALL * self._pieces
        waits = not self._abstains and self._held > 2 * self._spent
        # One piece proves nothing: the first are slow, and so is any that meets a collection.
        if self._pieces > 2 or self._held > _ABSENCE:
            self._abstains = is_large or waits
            self._pieces, self._held, self._spent = 0, 0.0, 0.0
        self._review_at = now + (_ABSENCE if self._abstains else _SLICE)

    def _wait(self) -> None:
        with _mutex:
            _queue.append(self)
            self._is_queued, self._holds = True, len(_queue) == 1
        began = perf_counter()
        # One that is given the floor, and slow to wake, may have lost it again: it then goes ahead.
        while self._is_queued and not (self._holds or self._give_up()):
            with _mutex:
                is_next = len(_queue) > 1 and _queue[1] is self
                if is_next and perf_counter() - _queue[0]._seen > _STALL:
                    _queue[0]._step_down()
            if self._is_queued and not self._holds:
                self._bell.wait(_STALL if is_next else _PULSE)
        self._review_at += perf_counter() - began

    def _step_down(self) -> None:
        if self._is_queued:
            _queue.remove(self)
        self._is_queued = self._holds = False
        if _queue and not _queue[0]._holds:
            _queue[0]._seen, _queue[0]._holds = perf_counter(), True
            _queue[0]._bell.ring()
        if len(_queue) > 1:
            _queue[1]._bell.ring()
