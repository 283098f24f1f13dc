"""The lock on torch's default generators, which all runs of a process share."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ..errors import Aborted
from ..signals import ThreadBell
from .logs import get_logger

_PATIENCE = 1.0  # Seconds.


@dataclass(eq=False)
class Contender:
    """Someone who takes the lock, such as "replica 0" of the run "3fa81c07"."""

    run: str
    part: str
    gives_up: Callable[[], bool]
    is_slow: bool = False
    """Whether it has kept another run waiting, so that those who need not wait no longer do."""
    complaints: set[bool] = field(default_factory=set)
    """It says once that it goes on without the lock, and once that it cannot."""


class GeneratorLock:
    """A first-come lock that is held either shared or alone."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._holders: dict[Contender, bool] = {}
        self._queue: deque[tuple[Contender, bool, ThreadBell]] = deque()

    def acquire(self, contender: Contender, alone: bool, must: bool = True) -> bool:
        """Wait for the lock, and return True. Raise Aborted if the contender gives up.

        Unless it `must` have the lock, return False in place of waiting long for another run.
        """
        with self._mutex:
            if not self._queue and self._admits(alone):
                self._holders[contender] = alone
                return True
            bell = ThreadBell()
            self._queue.append((contender, alone, bell))
        deadline = time.monotonic() + _PATIENCE
        while contender not in self._holders:
            if contender.gives_up():
                self.release(contender)
                raise Aborted
            others = [holder for holder in list(self._holders) if holder.run != contender.run]
            if others and time.monotonic() > deadline:
                _complain(contender, others, must)
            if not must and any(holder.is_slow for holder in others):
                self.release(contender)
                return False
            bell.wait(0.05)
        return True

    def release(self, contender: Contender) -> None:
        """Let go of the lock, or leave the queue for it."""
        with self._mutex:
            if self._holders.pop(contender, None) is None:
                self._queue = deque(entry for entry in self._queue if entry[0] is not contender)
            while self._queue and self._admits(self._queue[0][1]):
                waiter, self._holders[waiter], bell = self._queue.popleft()
                bell.ring()

    def _admits(self, alone: bool) -> bool:
        return not self._holders or not (alone or any(self._holders.values()))


def _complain(contender: Contender, holders: list[Contender], must: bool) -> None:
    for holder in holders:
        holder.is_slow = True
    if must in contender.complaints:
        return
    contender.complaints.add(must)
    names = " and ".join(f"{holder.part} of run {holder.run}" for holder in holders)
    outcome = "It goes on without the generator if it can, to the same result but more slowly"
    if must:
        outcome = "It cannot go on until that pass ends"
    get_logger(run=contender.run).warning(
        f"{contender.part} has waited for a second for torch's random generator, which {names} "
        f"holds during a forward and backward pass. {outcome}. To keep runs from waiting for each "
        'other, give one of them isolation="process"'
    )
