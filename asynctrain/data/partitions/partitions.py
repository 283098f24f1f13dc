"""Batches from data that comes in parts, such as files or shards."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from ...callables import is_async
from ...errors import check_count, check_positive
from ...runtime.children.process import check_for_children
from ...runtime.supervisor import GRACE, Supervisor
from ...signals import Election
from ..arrays import draw_seed
from .loading import LoaderPool, Preparation, Site
from .rows import Rows
from .shared import Forms
from .windows import cut_windows


@dataclass(frozen=True, eq=False)
class Partitions:
    """Loads `parts`, `workers` at a time, into one dataset, and cuts that into batches.

    It holds no rows itself, so one instance can serve many runs.

    Args:
        parts: What `load` is to be called with, such as file names, in a fixed order.
        load: Returns `(features, labels)` or `(features, labels, groups)` for one part, and the
            batches have the same form. It is async, or plain and called on worker threads.
        batch_size: The number of rows in a batch. A batch holds whole groups.
        shuffle: Whether each epoch has a new order.
        workers: How many parts are loaded at a time.
        window: Train on only this many parts at a time, while the next are loaded.
        timeout: How many seconds each part may take to load.
        processes: Call a plain `load` in child processes, for code that holds the GIL.

    Raises:
        TypeError: If `parts` has no fixed order, or `load` cannot be called in that way.
        ValueError: If a number is out of range.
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
        if self.processes:
            check_for_children("processes=True", "leave it out, to load on threads")
        vars(self).update(
            parts=tuple(self.parts),
            batch_size=check_count("batch_size", self.batch_size),
            workers=check_count("workers", self.workers),
            window=None if self.window is None else check_count("window", self.window),
            timeout=None if self.timeout is None else check_positive("timeout", self.timeout),
        )

    def __iter__(self) -> Iterator[Any]:
        """Outside a run: block while each window is loaded, with none loaded ahead."""
        windows = partial(_load_in_turn, self, (Election(), Election()))
        return (batch for batch, _ in cut_windows(self, draw_seed(self.shuffle), windows))


def _load_in_turn(
    options: Partitions, forms: Forms, windows: list[list[int]], first: int
) -> Iterator[Rows | None]:
    """Nothing runs between two windows, so the pass may be dropped at any point."""

    async def load(numbers: list[int], index: int) -> Rows | None:
        supervisor = Supervisor(GRACE)
        pool = LoaderPool(options, "training", forms, Site(supervisor))
        supervisor.defer(pool.close)
        preparation = Preparation({pool: numbers}, options.window and index)
        work = partial(supervisor.changed.until, lambda: preparation.is_ready or preparation.error)
        async with supervisor.owning(work):
            await supervisor.until(lambda: supervisor.ended and supervisor.failure is None)
        return preparation.rows(pool)

    for index, numbers in enumerate(windows, 1):
        with ThreadPoolExecutor(1) as thread:  # The caller's own thread may have a loop.
            loading = thread.submit(asyncio.run, load(numbers, index))
        yield loading.result()
