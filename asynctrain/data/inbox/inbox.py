"""An `Inbox` as users fill it, and as a run reads it, a round of batches at a time."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from ...batch import copy_batch
from ...callables import is_plain
from ...collating import collate_samples
from ...errors import Overloaded, StateError, check_count, check_seconds
from ...runtime.supervisor import Supervisor
from ..source import END, Pass, Reading, Source
from .ledger import Ledger, Sample, Ticket


class Inbox:
    """A training source that you put single samples into, from the event loop.

    A bad sample fails its own ticket, and the rest of its batch is trained.

    Args:
        batch_size: How many samples make a batch.
        max_wait: How many seconds a sample waits for its batch to fill. A short one then trains.
        capacity: How many samples may be in it, counting those that are being trained.
        collate: A function from a list of samples to a batch. It runs on the replica's thread. The
            default is like torch's, and also makes numbers and lists of them into tensors.

    Raises:
        TypeError: If an argument is of the wrong kind.
        ValueError: If an argument is out of range.
    """

    def __init__(
        self,
        *,
        batch_size: int = 32,
        max_wait: float = 0.05,
        capacity: int = 4096,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if collate is not None and not is_plain(collate, 1):
            raise TypeError(f"collate must be a plain function (samples) -> batch; got {collate!r}")
        self._collate = collate_samples if collate is None else collate
        self._ledger = Ledger(
            check_count("batch_size", batch_size),
            check_seconds("max_wait", max_wait),
            check_count("capacity", capacity),
        )

    @property
    def waiting(self) -> int:
        """How many samples are in it, counting those that are being trained."""
        return len(self._ledger.open)

    async def put(self, sample: Any) -> Ticket:
        """Add a sample, and wait first if the inbox is full. Cancelling this adds nothing.

        Raises:
            StateError: If the inbox has been closed, or its run has ended.
        """
        await self._ledger.until_there_is_room()
        return self.put_nowait(sample)

    def put_nowait(self, sample: Any) -> Ticket:
        """Add a sample now. Its tensors and arrays are copied, so you may reuse them.

        Raises:
            Overloaded: If the inbox is full.
            StateError: If the inbox has been closed, or its run has ended.
        """
        ledger = self._ledger
        if ledger.refusal is not None:
            raise StateError(f"this Inbox takes no more samples, since {ledger.refusal}")
        if len(ledger.open) >= ledger.capacity:
            raise Overloaded(
                f"the Inbox holds {ledger.capacity} samples. Try again later, wait for room with "
                "`await inbox.put(sample)`, or raise capacity="
            )
        return ledger.add(copy_batch(sample))

    def close(self) -> None:
        """Take no more samples. Those that are in it are trained, and then the run finishes."""
        self._ledger.is_closed, self._ledger.refusal = True, "it has been closed"
        self._ledger.let_in()
        self._ledger.wake()


def parts_of_an_inbox(inbox: Inbox) -> tuple[Ledger, Callable[[list[Any]], Any]]:
    return inbox._ledger, inbox._collate


class SampleBatch:
    """The samples of one batch. A short round is filled up with empty ones."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples


class InboxSource(Source):
    """It reaches the `Ledger` only through `ask` and `tell`, which may cross to another process."""

    read_by = "task"
    is_one_shot = may_be_empty = True
    most_rounds_ahead = 1
    collate: Callable[[list[Any]], Any]
    ledger: Ledger

    def __init__(self, inbox: Inbox, is_a_job: bool) -> None:
        if is_a_job:
            raise ValueError(
                "an Inbox cannot feed a run with distributed=True. Use replicas= in one process, "
                "or separate runs that share a parameter server"
            )
        super().__init__(None, "training")
        self.ledger, self.collate = parts_of_an_inbox(inbox)
        self.batch_size = min(self.ledger.batch_size, self.ledger.capacity)

    def begin(self, supervisor: Supervisor) -> None:
        async def end() -> None:
            await asyncio.sleep(0)  # The news that is on its way comes first.
            why = supervisor.stop_message if supervisor.stopping else "it has finished"
            self.ledger.end(supervisor.failure, why)

        self.ledger.begin()
        self._loop = asyncio.get_running_loop()
        supervisor.defer(end)

    async def ask(self, method: str, *args: Any) -> Any:
        return await getattr(self.ledger, method)(*args)

    def open(self, reading: Reading) -> Pass:
        return _Rounds(self, reading.round_size)

    def tell(self, news: str, *args: Any) -> None:
        self._loop.call_soon_threadsafe(getattr(self.ledger, f"on_{news}"), *args)

    async def until_a_save_is_wanted(self, if_idle: float, if_busy: float) -> None:
        await self.ask("until_a_save_is_wanted", if_idle, if_busy)


class _Rounds(Pass):
    def __init__(self, source: InboxSource, size: int) -> None:
        self._source, self._size = source, size
        self._batches: deque[SampleBatch] = deque()

    async def read(self) -> Any:
        if not self._batches:
            if not (batches := await self._source.ask("take", self._size)):
                return END
            self._batches += map(SampleBatch, batches + [[]] * (self._size - len(batches)))
        return self._batches.popleft()

    async def close(self) -> None:
        pass
