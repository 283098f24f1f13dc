"""The samples of an `Inbox`, from when they are put in until they are in a checkpoint."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ...errors import StateError
from ...signals import Election
from ...storage import Location

_NO_CHECKPOINTER = (
    "ticket.saved() needs a run that saves. Add Checkpointer(folder) to plugins=, or wait for "
    "ticket.trained() instead"
)


class Period:
    """Stands for all the samples that were trained between two checkpoints, and holds none."""

    def __init__(self) -> None:
        self.path: Election[Location] = Election()
        self.is_wanted = False
        """Whether someone has begun to wait for it, and the run has not been told yet."""


Outcome = Election[tuple[int, Period]]


class Sample(NamedTuple):
    number: int
    value: Any


class Verdict(NamedTuple):
    """What one update made of its samples."""

    step: int
    trained: list[int]
    failed: list[tuple[int, Exception | None]]
    """One without an error is good, but cannot make a batch by itself, as under batch norm."""


class Ledger:
    """For the loop of the inbox's owner. A run calls its `take`, and tells it the `on_` news."""

    def __init__(self, batch_size: int, max_wait: float, capacity: int) -> None:
        self.batch_size, self._max_wait, self.capacity = batch_size, max_wait, capacity
        self.open: dict[int, Outcome] = {}
        """Those that have been neither trained nor failed."""
        self.refusal: str | None = None
        """Why it takes no more samples."""
        self.can_save: bool | None = None
        self.is_closed = self._has_a_run = self._is_paused = False
        self._waiting: deque[tuple[float, Sample]] = deque()
        self._taken: dict[int, Sample] = {}
        self._least = 1
        """How many samples the model needs in a batch."""
        self._numbers = itertools.count()
        self._period = Period()
        self._being_saved: dict[Location, Period] = {}
        self._sleepers: dict[asyncio.Future[None], Callable[[], object]] = {}

    def add(self, value: Any) -> Outcome:
        number = next(self._numbers)
        outcome: Outcome = Election("a sample's update")
        self.open[number] = outcome
        self._waiting.append((time.monotonic(), Sample(number, value)))
        self.wake()
        return outcome

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            sleeper = asyncio.get_running_loop().create_future()
            self._sleepers[sleeper] = condition
            try:
                await sleeper
            finally:
                del self._sleepers[sleeper]

    def wake(self) -> None:
        for sleeper, condition in self._sleepers.items():
            if not sleeper.done() and condition():
                sleeper.set_result(None)

    async def saved(self, outcome: Outcome) -> Location:
        await self.until(lambda: self.can_save is not None or outcome.is_decided)
        if self.can_save is False:
            raise StateError(_NO_CHECKPOINTER)
        _, period = await outcome.wait()
        if not period.is_wanted:
            period.is_wanted = True
            self.wake()
        return await period.path.wait()

    # What a run calls.

    def begin(self) -> None:
        if self._has_a_run:
            raise StateError("this Inbox feeds a live run; give each run an Inbox of its own")
        self._has_a_run, self._is_paused, self.can_save, self._least = True, False, None, 1
        self.refusal = self.refusal if self.is_closed else None

    async def take(self, batches: int) -> list[list[Sample]]:
        """Up to so many batches, of which the last may be short, or none once it has closed."""
        waiting, size = self._waiting, self.batch_size
        enough = min(batches * size, self.capacity)
        await self.until(
            lambda: len(waiting) >= self._least or (self.is_closed and not self._taken)
        )
        if len(waiting) < self._least:
            return []
        if len(waiting) < enough:
            with suppress(TimeoutError):
                async with asyncio.timeout(waiting[0][0] + self._max_wait - time.monotonic()):
                    await self.until(lambda: len(waiting) >= enough or self.is_closed)
        taken = [waiting.popleft()[1] for _ in range(min(len(waiting), enough))]
        self._taken.update((sample.number, sample) for sample in taken)
        return [taken[start : start + size] for start in range(0, len(taken), size)]

    async def until_a_save_is_wanted(self, if_idle: float, if_busy: float) -> None:
        """That is when someone waits for `saved`, and so many seconds have passed."""

        def is_idle() -> bool:
            return self._is_paused or (not self._taken and len(self._waiting) < self._least)

        due = time.monotonic() + if_busy
        await asyncio.sleep(if_idle)
        while True:
            await self.until(lambda: self._period.is_wanted)
            with suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await self.until(is_idle)
            if self._period.is_wanted:  # A save that was due anyway may have come meanwhile.
                self._period.is_wanted = False
                return

    def on_ready(self, can_save: bool) -> None:
        self.can_save = can_save
        self.wake()

    def on_pause(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        self.wake()

    def on_verdict(self, verdict: Verdict) -> None:
        for number in verdict.trained:
            del self._taken[number]
            self.open.pop(number).nominate((verdict.step, self._period))
        for number, error in verdict.failed:
            sample = self._taken.pop(number)
            if error is None and self.capacity > 1:
                self._waiting.appendleft((time.monotonic(), sample))
                self._least = 2
            else:
                self.open.pop(number).fail(
                    error or StateError("the model needs capacity=2 or more")
                )
        self.wake()

    def on_checkpoint_taken(self, path: Location) -> None:
        self._being_saved[path], self._period = self._period, Period()

    def on_checkpoint_saved(self, path: Location) -> None:
        self._being_saved.pop(path).path.nominate(path)

    def on_restore(self) -> None:
        error = StateError(
            "run.restore has undone this sample's update before it was saved. Put the sample in "
            "again if it is still to be learned"
        )
        self._period.path.fail(error)
        self._period = Period()

    def end(self, failure: BaseException | None, why: str) -> None:
        """Settle every ticket. Another run may take the inbox up."""
        self._has_a_run = False
        self.refusal = self.refusal if self.is_closed else f"its run has ended ({why})"
        for outcome in self.open.values():
            outcome.fail(
                failure or StateError(f"the run ended before it trained this sample ({why})")
            )
        for period in (*self._being_saved.values(), self._period):
            period.path.fail(
                failure or StateError(f"the run ended before it saved this sample ({why})")
            )
        self.open.clear()
        self._waiting.clear()
        self._taken.clear()
        self._period, self._being_saved = Period(), {}
        self.wake()
