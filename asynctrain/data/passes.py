"""Reading a user's iterable or async iterable once, from the top or from a bookmark."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

from ..errors import Aborted
from ..runtime.randomness import RandomStream
from ..torch_compat import end_loader_workers
from .digests import digest_batch
from .samplers import restore_parts
from .source import END, Pass, Position, Reading, Source


def _may_be_spent(source: Source, reading: Reading, replays: bool) -> bool:
    """A state that was saved between two epochs may give the old one's empty rest first."""
    return source.was_rewound and (replays or not reading.start.batches) and not source.is_one_shot


class IteratorPass(Pass):
    """The source `draws` random numbers "never", only "to open" it, or also "to read" it."""

    def __init__(
        self,
        source: Source,
        reading: Reading,
        draws: Literal["never", "to open", "to read"],
        copies: bool = False,
    ) -> None:
        self.opening = reading.start.random
        self._source, self._reading, self._draws, self.must_copy = source, reading, draws, copies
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
            self.opening = random.cpu_state()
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

    async def close(self) -> None:
        await close_async_iterator(self._iterator, self._source)


async def close_async_iterator(iterator: object, source: Source) -> None:
    """Close a generator that was made for one pass. One that the user gave stays open."""
    if isinstance(iterator, AsyncGenerator) and iterator is not source.batches:
        try:
            await iterator.aclose()
        except* GeneratorExit:  # A task group in the generator wraps even this.
            pass
