"""Batches from data that comes in parts, such as files or shards."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ..callables import is_async
from ..errors import check_count, check_positive
from ..runtime.supervisor import GRACE, Supervisor
from .feed import Feed, Pass
from .preparation import Crew, Preparation, Site
from .rows import Rows


@dataclass(frozen=True, eq=False)
class Partitions:
    """Loads `parts`, `workers` at a time, into one dataset, and cuts that into batches.

    `load(part)` returns `(features, labels)` or `(features, labels, groups)`, and batches have the
    same form. It is async, or plain and called on threads, or with `processes` in child processes.
    `timeout` is in seconds for each part. With `window`, only that many parts are trained on at a
    time, while the next are loaded.
    """

    parts: Sequence[Any]
    _: KW_ONLY
    load: Callable[[Any], Any]
    batch_size: int
    shuffle: bool = False
    workers: int = 4
    window: int | None = None
    timeout: float | None = None
    processes: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.parts, Iterable) or isinstance(self.parts, str | bytes | Set):
            raise TypeError(
                "parts must list what load is to be called with, in a fixed order, as in "
                f'sorted(folder.glob("*.csv")) or range(8); got {type(self.parts).__name__}'
            )
        if not callable(self.load):
            raise TypeError(
                f"load must be a function part -> (features, labels); got {self.load!r}"
            )
        if self.processes and is_async(self.load):
            raise TypeError("processes=True needs a plain load; an async one runs on the loop")
        vars(self).update(
            parts=tuple(self.parts),
            batch_size=check_count("batch_size", self.batch_size),
            workers=check_count("workers", self.workers),
            window=None if self.window is None else check_count("window", self.window),
            timeout=None if self.timeout is None else check_positive("timeout", self.timeout),
        )

    def __iter__(self) -> Iterator[Any]:
        """Outside a run: block while each window is loaded, with none loaded ahead."""
        return iter(_LonePass(Feed(self, "training")))


class _LonePass(Pass):
    """Nothing runs between two of its batches, so it may be dropped at any point."""

    def _datasets(self, windows: list[list[int]], first: int) -> Iterator[Rows | None]:
        for index, numbers in enumerate(windows, 1):
            with ThreadPoolExecutor(1) as thread:  # The caller's own thread may have a loop.
                loading = thread.submit(asyncio.run, self._load(numbers, index))
            yield loading.result()

    async def _load(self, numbers: list[int], index: int) -> Rows | None:
        feed, supervisor = self._feed, Supervisor(GRACE)
        crew = Crew(feed, Site(supervisor, asyncio.get_running_loop()))
        supervisor.defer(crew.close)
        preparation = Preparation({crew: numbers}, feed.partitions.window and index)
        async with supervisor.owning(
            lambda: supervisor.changed.until(lambda: preparation.is_ready or preparation.error)
        ):
            await supervisor.until(lambda: supervisor.ended and supervisor.failure is None)
        return preparation.rows(crew)
