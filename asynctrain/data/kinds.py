"""The kinds of source, telling which of them the user has given, and reading each once."""

from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal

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
from ..errors import Aborted
from ..runtime.randomness import RandomStream
from ..runtime.supervisor import Supervisor
from ..torch_compat import end_loader_workers
from .arrays import Arrays, from_row, share_of
from .digests import digest_batch
from .inbox import Inbox, InboxSource
from .loaders import NotedLoader, in_bulk
from .partitions.partitions import Partitions
from .partitions.source import PartitionSource
from .samplers import restore_parts
from .source import END, Batches, Bookmark, Pass, Position, Reading, Role, Source, dealt_anew


def _may_be_spent(source: Source, reading: Reading, replays: bool) -> bool:
    """A state that was saved between two epochs may give the old one's empty rest first."""
    return source.was_rewound and (replays or not reading.start.batches) and not source.is_one_shot


class IteratorPass(Pass):
    """The source `draws` random numbers "never", only "to open" it, or also "to read" it."""

    def __init__(
        self, source: Source, reading: Reading, draws: Literal["never", "to open", "to read"]
    ) -> None:
        self.opening = reading.start.random
        self._source, self._reading, self._draws = source, reading, draws
        self.must_copy = source.read_by != "replica" and not _stacks(source.batches)
        # Getting back to a place in the others would throw batches away.
        self.replays = not (source.has_state or source.is_one_shot)
        self.has_positions = source.has_state
        self._iterator: Iterator[Any] | None = None
        self._random: RandomStream | None = None
        self._is_cancelled = False

    def read(self) -> Any:
        return self._first_batch() if self._iterator is None else self._next_batch()

    @contextmanager
    def reading(self) -> Iterator[Iterable[Any]]:
        if self._iterator is None or self.must_copy or self._source.has_state:
            yield self._one_by_one()
        else:
            with self._drawing():
                yield self._iterator

    def position(self) -> Position | None:
        if not self._source.has_state:
            return None
        states = self._random and self._random.states
        return Position(self._source.saved_state(), states[0] if states else None)

    def cancel(self) -> None:
        self._is_cancelled = True

    def close(self) -> None:
        iterator, self._iterator, self._random = self._iterator, None, None
        # An iterator that the user gave stays open.
        if isinstance(iterator, Generator) and iterator is not self._source.batches:
            iterator.close()
        end_loader_workers(iterator)

    def _first_batch(self) -> Any:
        start = self._reading.start
        batch = self._open()
        if batch is END and _may_be_spent(self._source, self._reading, self.replays):
            self.close()
            restore_parts(self._source.batches, start.samplers, state_dicts=False)
            batch = self._open()
        # They are read and not jumped over, since reading them may have drawn random numbers.
        for count in range(1, start.own_batches + 1) if self.replays else ():
            if self._is_cancelled:
                raise Aborted
            if batch is END:
                break
            if count == start.own_batches:
                self._check_the_replay(batch)
            batch = self._next_batch()
        return batch

    def _open(self) -> Any:
        start, random = self._reading.start, None
        if self._draws != "never":
            random = self._random = self._reading.make_stream()
            if start.random is not None:
                random.restore([start.random])
            self.opening = random.generator().get_state()
        with nullcontext() if random is None else random.routed():
            self._iterator = iter(self._source.iterable(start))
        if random is not None and start.random_after is not None:
            random.restore([start.random_after])
        return self._next_batch()

    def _next_batch(self) -> Any:
        assert self._iterator is not None
        with self._drawing():
            return next(self._iterator, END)

    def _drawing(self) -> AbstractContextManager[None]:
        return self._random.routed() if self._random and self._draws == "to read" else nullcontext()

    def _check_the_replay(self, batch: Any) -> None:
        start = self._reading.start
        if start.last_batch not in (None, digest_batch(batch)):
            self._reading.warn(
                f"{self._source.name} does not resume exactly: its batch {start.batches} is not "
                "the one that was trained on before the checkpoint. Either its data has changed, "
                "or it keeps a state that is not in a state_dict(), or it draws from Python's or "
                "NumPy's global generator"
            )


class AsyncPass(Pass):
    must_copy = True

    def __init__(self, source: Source, reading: Reading) -> None:
        self._source, self._reading = source, reading
        self._iterator: AsyncIterator[Any] | None = None

    async def read(self) -> Any:
        if self._iterator is not None:
            return await anext(self._iterator, END)
        for _ in range(1 + _may_be_spent(self._source, self._reading, replays=False)):
            await close_async_iterator(self._iterator, self._source)
            self._iterator = aiter(self._source.batches)
            if (batch := await anext(self._iterator, END)) is not END:
                break
        return batch

    def position(self) -> Position | None:
        return Position(self._source.saved_state()) if self._source.has_state else None

    async def aclose(self) -> None:
        await close_async_iterator(self._iterator, self._source)


async def close_async_iterator(iterator: object, source: Source) -> None:
    """Close a generator that was made for one pass. One that the user gave stays open."""
    if isinstance(iterator, AsyncGenerator) and iterator is not source.batches:
        try:
            await iterator.aclose()
        except* GeneratorExit:  # A task group in the generator wraps even this.
            pass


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
        return IteratorPass(self, reading, draws="to read")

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
        return IteratorPass(self, reading, draws="to read")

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
