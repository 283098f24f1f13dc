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
from .clock import Track

_SMALL = 0.001  # Processor seconds for a step or a batch. Larger ones gain from running at once.
_CROWDED = 4 * _SMALL  # What a small piece can cost while other threads fight it for the GIL.
_SLICE = 0.02
_SHORT_SLICE = 0.002
_STALL = 0.005
_ABSENCE = 0.5

_mutex = threading.Lock()
_queue: deque["Speaker"] = deque()
"""The holder, and then those who wait."""
_brief: set["Speaker"] = set()
"""Those who wait, and left early the last time. For them, other runs' slices are short."""


class Speaker:
    """One thread's place in the queue. It calls `take` before each piece of work."""

    def __init__(self, give_up: Callable[[], bool], track: Track) -> None:
        self._track = track
        self._give_up = give_up
        self._bell = ThreadBell()
        self._is_queued = self._holds = False
        self._abstains = self._has_spoken = self._seemed_unfit = False
        self._seen = self._review_at = 0.0
        self._pieces, self._held, self._spent = 0, 0.0, 0.0
        self._began: tuple[float, float] | None = None

    def take(self) -> None:
        self._seen = now = perf_counter()
        began = self._began
        if (
            began is None
            or now > self._review_at
            or not (self._holds or self._abstains)
            or (_brief and self._holds and now > began[0] + _SHORT_SLICE and self._keeps_out())
        ):
            self.leave()
            if now > self._review_at:
                self._review(now)
            if not self._abstains:
                self._wait(is_brief=began is None and self._has_spoken)
            self._began, self._has_spoken = (perf_counter(), thread_time()), True
        self._pieces += 1

    def wake(self) -> None:
        """Have it look again at whether to give up. From any thread."""
        self._bell.ring()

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

    def _keeps_out(self) -> bool:
        return any(other._track.clock is not self._track.clock for other in tuple(_brief))

    def _review(self, now: float) -> None:
        """Work that is large, or that mostly waits, is better done beside the others'.

        Beside threads that are off the floor, small work also seems large and seems to wait. If
        that sent it off, it would do the same to the next holder. So such work leaves only after
        two turns in a row, and comes back to be measured again.
        """
        # One piece proves nothing: the first are slow, and so is any that meets a collection.
        if self._pieces > 2 or self._held > _ABSENCE:
            is_large = self._spent > _CROWDED * self._pieces
            if self._abstains:
                self._abstains = is_large
            else:
                seems_unfit = self._spent > _SMALL * self._pieces or self._held > 2 * self._spent
                self._abstains = is_large or (seems_unfit and self._seemed_unfit)
                self._seemed_unfit = seems_unfit
            self._pieces, self._held, self._spent = 0, 0.0, 0.0
        self._review_at = now + (_ABSENCE if self._abstains else _SLICE)

    def _wait(self, is_brief: bool) -> None:
        with _mutex:
            _queue.append(self)
            self._is_queued, self._holds = True, len(_queue) == 1
            if self._holds:
                return
            if is_brief:
                _brief.add(self)
        began, activity = perf_counter(), self._track.switch(None)
        # One that is given the floor, and slow to wake, may have lost it again: it then goes ahead.
        while self._is_queued and not (self._holds or self._give_up()):
            with _mutex:
                is_next = len(_queue) > 1 and _queue[1] is self
                if is_next and perf_counter() - _queue[0]._seen > _STALL:
                    _queue[0]._step_down()
            if self._is_queued and not self._holds:
                self._bell.wait(_STALL if is_next else _ABSENCE)
        self._track.switch(activity)
        self._review_at += perf_counter() - began

    def _step_down(self) -> None:
        if self._is_queued:
            _queue.remove(self)
            _brief.discard(self)
        self._is_queued = self._holds = False
        if _queue and not _queue[0]._holds:
            _queue[0]._seen, _queue[0]._holds = perf_counter(), True
            _brief.discard(_queue[0])
            _queue[0]._bell.ring()
        if len(_queue) > 1:
            _queue[1]._bell.ring()
