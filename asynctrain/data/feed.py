"""One run's use of a `Partitions`, and its passes over the windows."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..runtime.randomness import derive_seed
from ..signals import Election
from .arrays import draw_seed, permutation
from .preparation import Crew, Preparation, Role, Site
from .rows import Rows
from .shared import Forms

if TYPE_CHECKING:
    from .partitions import Partitions


class Feed:
    """Holds what was loaded, so that a `Partitions` holds nothing and can serve many runs."""

    crew: Crew

    def __init__(self, partitions: "Partitions", role: Role) -> None:
        self.partitions, self.role = partitions, role
        self.forms: Forms = (Election(), Election())
        self.rows: Rows | None = None
        self.is_empty = False

    def __iter__(self) -> Iterator[Any]:
        return iter(Pass(self))

    def length(self) -> int | None:
        if self.rows is None:
            return 0 if self.is_empty else None
        return self.rows.count(self.partitions.batch_size, self.partitions.shuffle)

    def release(self) -> None:
        self.rows = None


async def prepare(
    feeds: list[Feed], site: Site, wait: Callable[[Callable[[], bool]], Awaitable[object]]
) -> None:
    """Load, in one SharedState, the feeds that have no window. `wait` may give up on a stop."""
    for feed in feeds:
        feed.forms = feeds[0].forms
        feed.crew = Crew(feed, site)
        site.supervisor.defer(feed.release)  # A Run may be kept long after it has ended.
    # Together, so that loaders that are stuck in both sources use up one grace period, not two.
    site.supervisor.defer(lambda: asyncio.gather(*(feed.crew.close() for feed in feeds)))
    if whole := [feed for feed in feeds if feed.partitions.window is None]:
        preparation = Preparation({feed.crew: range(len(feed.partitions.parts)) for feed in whole})
        await wait(lambda: preparation.is_ready)
        if not preparation.is_ready:
            preparation.cancel()
            return
        for feed in whole:
            feed.rows = preparation.rows(feed.crew)
            feed.is_empty = feed.rows is None
            await feed.crew.close()


class Pass:
    """One epoch, from `place` on. Reading it blocks while a window is not ready.

    A place counts the windows that are finished, and the batches of the next.
    """

    def __init__(self, feed: Feed, place: dict[str, Any] | None = None) -> None:
        self.place = place or {}
        self._feed = feed
        self._coming: Preparation | None = None
        self._cancelled = False

    def __iter__(self) -> Iterator[Any]:
        return self._batches(draw_seed(self._feed.partitions.shuffle))

    def cancel(self) -> None:
        """Give up the window that is on its way, and wake the reader. From any thread."""
        self._cancelled = True
        coming, self._coming = self._coming, None
        if coming is not None:
            coming.cancel()

    def _batches(self, seed: int | None) -> Iterator[Any]:
        source, resumed = self._feed.partitions, self.place
        count, size = len(source.parts), source.window
        turns = permutation(count, derive_seed(seed, "parts") if size else None).tolist()
        windows = [turns[n : n + size] for n in range(0, count, size)] if size else [turns]
        window, skip = resumed.get("windows", 0), resumed.get("batches", 0)
        cut = f"{count} parts, batch_size={source.batch_size}, window={size}"
        self._compare(resumed.get("cut", cut), cut)
        for rows in self._datasets(windows, window):
            if skip:
                self._compare(f"{resumed['rows']} rows", f"{len(rows or ())} rows")
            if rows is not None:
                own_seed = derive_seed(seed, window) if size else seed
                order, bounds = rows.arrange(source.batch_size, own_seed)
                for done in range(skip + 1, len(bounds)):
                    ended, batches = divmod(done, len(bounds) - 1)
                    self.place = {"windows": window + ended, "batches": batches}
                    self.place |= {"cut": cut, "rows": len(rows)}
                    yield rows[order[bounds[done - 1] : bounds[done]]]
            window, skip = window + 1, 0
            del rows  # Before a third window is begun.

    def _datasets(self, windows: list[list[int]], first: int) -> Iterator[Rows | None]:
        feed = self._feed
        if feed.partitions.window is None:
            yield from [feed.rows][first:]
            return
        coming = self._begin(windows, first)
        for index in range(first + 1, len(windows) + 1):
            assert coming is not None
            rows = coming.rows(feed.crew)
            coming = self._begin(windows, index)
            yield rows
            del rows

    def _begin(self, windows: list[list[int]], index: int) -> Preparation | None:
        coming = None
        if index < len(windows):
            coming = Preparation({self._feed.crew: windows[index]}, index + 1)
        self._coming = coming
        if self._cancelled:
            self.cancel()
        return coming

    def _compare(self, then: str, now: str) -> None:
        if then != now:
            self._feed.crew.site.supervisor.log().warning(
                f"the {self._feed.role} source may not resume exactly: it had {then}, and has "
                f"{now} now"
            )
