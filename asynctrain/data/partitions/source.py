"""One run's use of a `Partitions`: loading its parts, and passing over its windows."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any

from ...distributed.coordinator import Coordinator
from ...runtime.supervisor import Supervisor
from ...signals import Election
from ..arrays import draw_seed
from ..source import END, Bookmark, Pass, Position, Reading, Role, Source, dealt_anew
from .loading import LoaderPool, Preparation, Site
from .partitions import Partitions, cut_windows, merge_trained
from .rows import Rows
from .shared import Forms


class PartitionSource(Source):
    """Holds what was loaded. `load_partitions` has to come before it is opened."""

    has_a_fixed_length = False
    pool: LoaderPool

    def __init__(self, options: Partitions, role: Role, share: slice) -> None:
        super().__init__(replace(options, parts=options.parts[share]), role)
        self.read_by = "replica" if options.window is None else "thread"
        self.numbers = range(len(options.parts))[share]
        """Those of its parts among the parts of the whole job."""
        self.rows: Rows | None = None
        self.is_empty = False

    def open(self, reading: Reading) -> Pass:
        return _WindowPass(self, reading)

    def length(self) -> int | None:
        if self.rows is None:
            return 0 if self.is_empty else None
        return self.rows.count(self.batches.batch_size, self.batches.shuffle)

    def to_save(self, state: Any) -> Any:
        describe = state and state.get("trained")
        return state | {"trained": describe()} if callable(describe) else state

    def after_a_resize(self, places: list[Bookmark], rank: int, size: int) -> Bookmark | str:
        states = [place.state for place in places if place.state]
        if not all("trained" in state for state in states):
            return "its checkpoint does not say which rows are done"
        done = merge_trained([state["trained"] for state in states])
        return replace(dealt_anew(places, rank, size), state={"before": done, "trained": done})

    def emptiness(self) -> ValueError:
        return ValueError(
            f"{self.name} is empty: there are no rows in its {len(self.batches.parts)} parts. "
            "Check the list of parts, and what load returns for them"
        )

    def release(self) -> None:
        self.rows = None


async def load_partitions(
    sources: list[Source],
    supervisor: Supervisor,
    coordinator: Coordinator,
    wait: Callable[[Callable[[], bool]], Awaitable[object]],
    announce: Callable[[object], None] = lambda event: None,
) -> None:
    """Get those of `sources` that are Partitions ready to be read, unless `wait` gives up.

    Those that have no window are loaded whole: the training and first validation sources in one
    SharedState, so that they number their groups together.
    """
    site = Site(supervisor, announce)
    own, training = [each for each in sources if isinstance(each, PartitionSource)], Election[Any]()
    held_out = [source for source in own if source.role == "validation"]
    forms: Forms = (training, Election())
    for source in own:  # Each further validation set may have a form of its own.
        its_forms = (training, Election[Any]()) if source in held_out[1:] else forms
        source.pool = LoaderPool(source.batches, source.role, its_forms, site)
        supervisor.defer(source.release)  # A Run may be kept long after it has ended.
    # Together, so that loaders that are stuck in both sources use up one grace period, not two.
    supervisor.defer(lambda: asyncio.gather(*(source.pool.close() for source in own)))
    for group in ([s for s in own if s not in held_out[1:]], *([s] for s in held_out[1:])):
        if whole := [source for source in group if source.batches.window is None]:
            await _load_whole(whole, wait)
    for source in own:
        if all(await coordinator.all_gather(source.is_empty)):
            raise source.emptiness()


async def _load_whole(
    sources: list[PartitionSource], wait: Callable[[Callable[[], bool]], Awaitable[object]]
) -> None:
    preparation = Preparation({each.pool: range(len(each.batches.parts)) for each in sources})
    await wait(lambda: preparation.is_ready)
    for source in sources if preparation.is_ready else ():
        source.rows = preparation.rows(source.pool)
        source.is_empty = source.rows is None
        await source.pool.close()
    if not preparation.is_ready:
        preparation.cancel()


class _WindowPass(Pass):
    """Reading it blocks while a window is not ready."""

    def __init__(self, source: PartitionSource, reading: Reading) -> None:
        self.opening = reading.start.random
        self._source, self._reading = source, reading
        self._batches: Iterator[tuple[Any, dict[str, Any]]] | None = None
        self._place: dict[str, Any] = {}
        self._coming: Preparation | None = None
        self._is_cancelled = False

    def read(self) -> Any:
        if self._batches is None:
            options, start = self._source.batches, self._reading.start.state
            self._batches = cut_windows(
                options, self._draw_seed(), self._load, start, self._compare, self._source.numbers
            )
        batch, self._place = next(self._batches, (END, self._place))
        return batch

    def position(self) -> Position:
        return Position(self._place)

    def cancel(self) -> None:
        """Give up the window that is on its way, and wake the reader. From any thread."""
        self._is_cancelled = True
        coming, self._coming = self._coming, None
        if coming is not None:
            coming.cancel()
        if self._source.read_by == "replica":
            self.close()

    def close(self) -> None:
        self._batches = iter(())  # The run's last pass must not keep its rows alive.

    def _draw_seed(self) -> int | None:
        if not self._source.batches.shuffle:
            return None
        random = self._reading.make_stream()
        if self.opening is not None:
            random.restore([self.opening])
        self.opening = random.generator().get_state()
        with random.routed():
            return draw_seed(shuffle=True)

    def _load(self, windows: list[list[int]], first: int) -> Iterator[Rows | None]:
        source = self._source
        if source.batches.window is None:
            yield from [source.rows][first:]
            return
        coming = self._begin(windows, first)
        for index in range(first + 1, len(windows) + 1):
            assert coming is not None
            rows = coming.rows(source.pool)
            coming = self._begin(windows, index)
            yield rows
            del rows

    def _begin(self, windows: list[list[int]], index: int) -> Preparation | None:
        coming = None
        if index < len(windows):
            coming = Preparation({self._source.pool: windows[index]}, index + 1)
        self._coming = coming
        if self._is_cancelled:
            self.cancel()
        return coming

    def _compare(self, then: str, now: str) -> None:
        if then != now:
            name = self._source.name
            self._reading.warn(f"{name} may not resume exactly: it had {then}, and has {now} now")
