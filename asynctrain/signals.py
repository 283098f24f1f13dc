"""Signals that any thread may give and any coroutine may await. Giving one never blocks."""

import asyncio
import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import anyio

from .errors import StateError, check_count

T = TypeVar("T")


class Bell:
    """Makes the coroutines of one loop look again at what they are waiting for."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._event = anyio.Event()
        self._ringing = False
        self._waiters = 0

    def ring(self) -> None:
        if self._waiters and not self._ringing:
            self._ringing = True
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                self._loop.call_soon_threadsafe(self.ring_on_loop)

    async def until(self, condition: Callable[[], object]) -> None:
        self._waiters += 1
        try:
            while not condition():
                await self._event.wait()
        finally:
            self._waiters -= 1

    def ring_on_loop(self) -> None:
        """Cheaper than `ring`, whose system calls each hand the GIL back and forth."""
        self._ringing = False
        if self._waiters:
            event, self._event = self._event, anyio.Event()
            event.set()


class ThreadBell:
    """Wakes one thread. A ring that comes before the wait is kept for it."""

    def __init__(self) -> None:
        self._silent = threading.Lock()

    def ring(self) -> None:
        if self._silent.locked():
            with suppress(RuntimeError):  # Another thread rang first.
                self._silent.release()

    def wait(self, timeout: float = -1) -> None:
        self._silent.acquire(timeout=timeout)


class Election(Generic[T]):
    """A choice that is made once: the first candidate wins, unless a failure comes first."""

    def __init__(self, name: str = "an election") -> None:
        self.name = name
        # One slot, filled by dict.setdefault: that is atomic, so no caller waits for a lock.
        self._slot: dict[None, tuple[T] | BaseException] = {}
        self._waiters: set[Bell] = set()

    def nominate(self, candidate: T) -> bool:
        """Put `candidate` forward, and return whether it won."""
        return self._decide((candidate,))

    def fail(self, error: BaseException) -> bool:
        """Wake every waiter, now and later, with `error`. Returns False if already decided."""
        if not isinstance(error, BaseException):
            raise TypeError(f"fail takes an exception, as in fail(OSError('why')); got {error!r}")
        return self._decide(error)

    @property
    def is_decided(self) -> bool:
        """Whether there is a winner or a failure, so that `wait` would not wait."""
        return bool(self._slot)

    @property
    def winner(self) -> T:
        """The winner. Raises the failure if there was one, and StateError if undecided."""
        if not self._slot:
            raise StateError(f"{self.name} is not decided yet; use `await election.wait()`")
        outcome = self._slot[None]
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome[0]

    async def wait(self, timeout: float | None = None) -> T:
        """Return the winner, or raise the failure, or TimeoutError after `timeout` seconds."""
        bell = Bell()
        self._waiters.add(bell)
        try:
            with anyio.move_on_after(timeout):
                await bell.until(lambda: self._slot)
        finally:
            self._waiters.discard(bell)
        if not self._slot:
            raise TimeoutError(f"waited {timeout} s for {self.name}")
        return self.winner

    def _decide(self, outcome: tuple[T] | BaseException) -> bool:
        if self._slot or self._slot.setdefault(None, outcome) is not outcome:
            return False
        for bell in self._waiters.copy():
            bell.ring()
        return True


class Latch:
    """Opens for good once `count_down` has been called `count` times."""

    def __init__(self, count: int = 1, name: str = "a latch") -> None:
        self._count = check_count("count", count, least=0)
        self._arrivals = itertools.count(1)
        self._opening: Election[None] = Election(name)
        self._open = count == 0 and self._opening.nominate(None)

    def count_down(self) -> None:
        if next(self._arrivals) == self._count:
            self._open = self._opening.nominate(None)

    def fail(self, error: BaseException) -> bool:
        """Wake every waiter, now and later, with `error`. Returns False if already open."""
        return self._opening.fail(error)

    @property
    def is_open(self) -> bool:
        return self._open

    async def wait(self, timeout: float | None = None) -> None:
        """Return once open, or raise the failure, or TimeoutError after `timeout` seconds."""
        await self._opening.wait(timeout)
        self._open = True  # The opener's own thread may not have got that far yet.
