"""Signals that any thread can set without blocking, and that coroutines can await."""

import asyncio
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import anyio

from .errors import Failure, StateError, check_count

T = TypeVar("T")


def call_soon(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *args: Any) -> None:
    """From any thread. If the loop has closed, nobody is waiting for the call."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *args)


class Bell:
    """Wakes the coroutines of one event loop, so that they check their conditions again."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._event = anyio.Event()
        self._ringing = False
        self._waiters = 0

    def ring(self) -> None:
        """Wake the waiters. Any thread may call this."""
        if self._waiters and not self._ringing:
            self._ringing = True
            call_soon(self._loop, self.ring_on_loop)

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true, checking it now and after each ring."""
        self._waiters += 1
        try:
            while not condition():
                await self._event.wait()
        finally:
            self._waiters -= 1

    def ring_on_loop(self) -> None:
        """Wake the waiters from the loop's own thread.

        This is cheaper than `ring`, whose system calls each release and retake the GIL.
        """
        self._ringing = False
        if self._waiters:
            event, self._event = self._event, anyio.Event()
            event.set()


class ThreadBell:
    """Wakes one waiting thread. A ring that comes before the wait is not lost."""

    def __init__(self) -> None:
        self._silent = threading.Lock()

    def ring(self) -> None:
        if self._silent.locked():
            with suppress(RuntimeError):  # Another thread rang first.
                self._silent.release()

    def wait(self, timeout: float = -1) -> None:
        """Block until a ring, or for `timeout` seconds. The first call returns at once."""
        self._silent.acquire(timeout=timeout)


class Election(Generic[T]):
    """A result that is decided once, by the first candidate or the first failure.

    Any thread may call `nominate` or `fail`, and neither blocks. Any coroutine may await `wait`.

    Args:
        name: What error messages call this election.
    """

    def __init__(self, name: str = "an election") -> None:
        self.name = name
        # One slot, filled by dict.setdefault: that is atomic, so no caller waits for a lock.
        self._slot: dict[None, tuple[T] | Failure] = {}
        self._waiters: set[Bell] = set()

    def nominate(self, candidate: T) -> bool:
        """Offer a candidate, which wins if the election is still undecided.

        Args:
            candidate: Any value.

        Returns:
            Whether this candidate won.
        """
        return self._decide((candidate,))

    def fail(self, error: BaseException) -> bool:
        """Decide the election with an error, which every present and future waiter raises.

        Args:
            error: The exception to raise.

        Returns:
            True, or False if the election was already decided and nothing changed.

        Raises:
            TypeError: `error` is not an exception instance.
        """
        if not isinstance(error, BaseException):
            raise TypeError(f"fail takes an exception, as in fail(OSError('why')); got {error!r}")
        return self._decide(Failure(error))

    @property
    def is_decided(self) -> bool:
        """Whether there is a winner or a failure, so that `wait` would finish at once."""
        return bool(self._slot)

    @property
    def winner(self) -> T:
        """The winning candidate.

        Raises:
            StateError: The election is not decided yet.
            BaseException: The error given to `fail`, if that came first.
        """
        if not self._slot:
            raise StateError(f"{self.name} is not decided yet; use `await election.wait()`")
        outcome = self._slot[None]
        if isinstance(outcome, Failure):
            raise outcome.again()
        return outcome[0]

    async def wait(self, timeout: float | None = None) -> T:
        """Wait until the election is decided.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Returns:
            The winning candidate.

        Raises:
            TimeoutError: The timeout passed first.
            BaseException: The error given to `fail`, if that came first.
        """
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

    def _decide(self, outcome: tuple[T] | Failure) -> bool:
        if self._slot or self._slot.setdefault(None, outcome) is not outcome:
            return False
        for bell in self._waiters.copy():
            bell.ring()
        return True


class Latch:
    """A countdown that opens permanently once `count_down` has been called `count` times.

    Any thread may call `count_down` or `fail`, and neither blocks. Any coroutine may await `wait`.

    Args:
        count: The number of calls that open the latch. With 0 it starts open.
        name: What error messages call this latch.

    Raises:
        TypeError: `count` is not an integer.
        ValueError: `count` is negative.
    """

    def __init__(self, count: int = 1, name: str = "a latch") -> None:
        self._count = check_count("count", count, least=0)
        self._arrivals = iter(range(1, sys.maxsize))  # Unlike a count, it can be pickled.
        self._opening: Election[None] = Election(name)
        self._open = count == 0 and self._opening.nominate(None)

    def count_down(self) -> None:
        """Count one arrival. This has no effect once the latch is open or has failed."""
        if next(self._arrivals) == self._count:
            self._open = self._opening.nominate(None)

    def fail(self, error: BaseException) -> bool:
        """Fail the latch with an error, which every present and future waiter raises.

        Args:
            error: The exception to raise.

        Returns:
            True, or False if the latch had already opened or failed and nothing changed.

        Raises:
            TypeError: `error` is not an exception instance.
        """
        return self._opening.fail(error)

    @property
    def is_open(self) -> bool:
        """Whether the count has been reached. A latch that has failed never opens."""
        return self._open

    async def wait(self, timeout: float | None = None) -> None:
        """Wait until the latch is open.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The timeout passed first.
            BaseException: The error given to `fail`, if that came first.
        """
        await self._opening.wait(timeout)
        self._open = True  # The opener's own thread may not have got that far yet.
