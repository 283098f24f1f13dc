"""What users see of an inbox."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate

from ...batch import copy_batch
from ...callables import is_plain
from ...errors import Overloaded, StateError, check_count, check_seconds
from .ledger import Ledger, Ticket


class Inbox:
    """A training source that you put single samples into, from the event loop.

    A bad sample fails its own ticket, and the rest of its batch is trained.

    Args:
        batch_size: How many samples make a batch.
        max_wait: How many seconds a sample waits for its batch to fill. A short one then trains.
        capacity: How many samples may be in it, counting those that are being trained.
        collate: A function from a list of samples to a batch. The default is torch's
            `default_collate`. It runs on the replica's thread.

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
        self._collate = default_collate if collate is None else collate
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
        ledger = self._ledger
        await ledger.until(lambda: ledger.refusal or len(ledger.open) < ledger.capacity)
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
        self._ledger.wake()


def parts_of_an_inbox(inbox: Inbox) -> tuple[Ledger, Callable[[list[Any]], Any]]:
    return inbox._ledger, inbox._collate
