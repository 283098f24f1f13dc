"""The kinds of source, and telling which of them the user has given."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    default_collate,
)

from ..batch import Batch, describe
from ..runtime.supervisor import Supervisor
from .arrays import Arrays, from_row, share_of
from .inbox.inbox import Inbox, InboxSource
from .loaders import NotedLoader, in_bulk
from .partitions.partitions import Partitions
from .partitions.source import PartitionSource
from .passes import AsyncPass, IteratorPass
from .source import Batches, Bookmark, Pass, Reading, Role, Source, dealt_anew


def make_source(
    batches: Batches | Inbox | Source, role: Role, share: slice = slice(None)
) -> Source:
    """Check what the user gave. Of Arrays and Partitions, a job's process reads only a `share`."""
    if isinstance(batches, Source):
        return batches
    if isinstance(batches, Inbox):
        return InboxSource(batches, is_a_job=share != slice(None))
    check_batches(batches, role)
    if isinstance(batches, Partitions):
        return PartitionSource(batches, role, share)
    if isinstance(batches, Arrays) and share != slice(None):
        batches = share_of(batches, share, may_shuffle=role == "training")
    if isinstance(batches, AsyncIterable):
        return AsyncStream(batches, role)
    if type(batches) in (list, tuple, Arrays):
        return InMemory(batches, role)
    if isinstance(batches, DataLoader) and not isinstance(batches.dataset, IterableDataset):
        return IndexedLoader(batches, role, is_a_job=share != slice(None))
    return Stream(batches, role)


class InMemory(Source):
    """A list or tuple of batches, or Arrays."""

    read_by = "replica"

    def open(self, reading: Reading) -> Pass:
        shuffles = isinstance(self.batches, Arrays) and self.batches.shuffle
        return IteratorPass(self, reading, draws="to open" if shuffles else "never")

    def iterable(self, start: Bookmark) -> Iterable[Any]:
        return from_row(self.batches, start.left_out["rows"]) if start.left_out else self.batches

    def length(self) -> int:
        return len(self.batches)

    def rows_trained(self, place: Bookmark) -> int | None:
        """Batches are dealt in turn, so between them the processes have done the first rows."""
        is_cut = isinstance(self.batches, Arrays)
        return place.own_batches * self.batches.batch_size if is_cut else None

    def rows_done(self, places: list[Bookmark]) -> int | None:
        if isinstance(self.batches, Arrays) and all(type(p.trained) is int for p in places):
            before = places[0].left_out["rows"] if places[0].left_out else 0
            return int(before + sum(place.trained for place in places))
        return None

    def after_a_resize(self, places: list[Bookmark], rank: int, size: int) -> Bookmark | str:
        if isinstance(self.batches, Arrays):
            return dealt_anew(places, rank, size)
        return super().after_a_resize(places, rank, size)


class IndexedLoader(Source):
    """A DataLoader over a map-style dataset."""

    def __init__(self, batches: Any, role: Role, is_a_job: bool) -> None:
        super().__init__(batches, role)
        self._noted = NotedLoader.of(batches, is_a_job) if role == "training" else None

    def begin(self, supervisor: Supervisor) -> None:
        if self._noted is not None and self.batches.persistent_workers:
            supervisor.defer(partial(supervisor.executor("loader").submit, self._noted.close))

    def iterable(self, start: Bookmark) -> Iterable[Any]:
        if self._noted is None:
            return in_bulk(self.batches)
        return self._noted.without(start.left_out and start.left_out["rows"])

    def rows_trained(self, place: Bookmark) -> Any:
        return self._noted and self._noted.rows_in(place.own_batches, place.trained)

    def rows_done(self, places: list[Bookmark]) -> Any:
        before = [places[0].left_out["rows"]] if places[0].left_out else []
        return self._noted and self._noted.merge([*before, *(each.trained for each in places)])

    def open(self, reading: Reading) -> Pass:
        return IteratorPass(self, reading, draws="to read", copies=not _stacks(self.batches))

    def length(self) -> int | None:
        try:
            return len(self.batches)
        except TypeError:  # A sampler need not have a length.
            return None

    def after_a_resize(self, places: list[Bookmark], rank: int, size: int) -> Bookmark | str:
        if not isinstance(self.batches.sampler, DistributedSampler):
            return super().after_a_resize(places, rank, size)
        # It deals rows and not batches, so all go back to the last round that is complete.
        return replace(dealt_anew(places, size - 1, size), random=None)

    def why_inexact(self) -> str | None:
        if self.batches.persistent_workers:
            fix = "set persistent_workers=False"
            return f"its persistent workers keep random states of their own; {fix}"
        if not getattr(self.batches, "in_order", True):
            return "its batches come in no fixed order; set in_order=True"
        return None


class Stream(Source):
    """Any other iterable, such as a generator, or a DataLoader over an iterable dataset."""

    is_stream = True
    _without_a_state = "the epoch's batches are skipped"

    def __init__(self, batches: Any, role: Role) -> None:
        super().__init__(batches, role)
        self.is_one_shot = isinstance(batches, Iterator | AsyncIterator)
        self.has_state = all(hasattr(batches, name) for name in ("state_dict", "load_state_dict"))

    def open(self, reading: Reading) -> Pass:
        return IteratorPass(self, reading, draws="to read", copies=not _stacks(self.batches))

    def why_inexact(self) -> str | None:
        if self.has_state or self.is_one_shot:
            return None
        return f"it has no state_dict() and load_state_dict(), so {self._without_a_state}"

    def after_a_resize(self, places: list[Bookmark], rank: int, size: int) -> Bookmark | str:
        if not self.has_state and (self.is_one_shot or self.read_by == "task"):
            return replace(dealt_anew(places, rank, size), random=None)  # It goes on as it is.
        return super().after_a_resize(places, rank, size)


class AsyncStream(Stream):
    read_by = "task"
    _without_a_state = "it goes on from where it is"

    def open(self, reading: Reading) -> Pass:
        return AsyncPass(self, reading)

    def mark(self) -> Bookmark:
        return Bookmark(state=self.saved_state())


def _stacks(loader: object) -> bool:
    """Whether each of its batches is sure to be in new memory."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    collates = loader.batch_sampler is not None and loader.collate_fn is default_collate
    return collates or loader.num_workers > 0


def check_batches(batches: object, role: str) -> None:
    if isinstance(batches, Dataset) and not isinstance(batches, IterableDataset):
        fix = "wrap it: DataLoader(dataset, batch_size=32)"
    elif isinstance(batches, Tensor | np.ndarray | Mapping | Batch) or (
        isinstance(batches, tuple)
        and batches
        and all(isinstance(b, Tensor | np.ndarray) for b in batches)
    ):
        fix = (
            "to cut arrays into batches use Arrays(x, y, batch_size=32), and for one batch, [batch]"
        )
    elif isinstance(batches, Iterable | AsyncIterable) and not isinstance(batches, str | bytes):
        return
    elif isinstance(batches, Inbox):
        fix = "an Inbox gives each sample only once, so it is only for training"
    elif callable(batches):
        fix = "call it, and pass what it returns"
    else:
        fix = "for example Arrays(x, y, batch_size=32)"
    raise TypeError(
        f"the {role} source must be a DataLoader, Arrays, Partitions, or an iterable or async "
        f"iterable of batches; got {describe(batches)}: {fix}"
    )
