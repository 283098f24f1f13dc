"""Batches from data that comes in parts: the order of an epoch, and which of its rows are done."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ...errors import check_count, check_positive, is_async
from ...runtime.children.process import check_for_children
from ...runtime.randomness import derive_seed
from ...runtime.supervisor import GRACE, Supervisor
from ...signals import Election
from ..arrays import draw_seed, permutation
from .loading import LoaderPool, Preparation, Site
from .rows import Rows
from .shared import Forms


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


Trained: TypeAlias = dict[int, Any]
"""By a part's number among all the parts: None for all of it, or its `rows` and a bit for each."""


def is_finished(trained: Trained, number: int) -> bool:
    return number in trained and trained[number] is None


def as_mask(trained: Trained, spans: dict[int, slice], length: int) -> Tensor | None:
    """The trained rows of a dataset in which the parts lie at `spans`, if there are any."""
    mask = None
    for number in spans.keys() & trained.keys():
        mask = torch.zeros(length, dtype=torch.bool) if mask is None else mask
        part = mask[spans[number]]
        if (entry := trained[number]) is None:
            part.fill_(True)
        elif entry["rows"] == len(part):  # If not, these are other rows.
            part.copy_(torch.from_numpy(np.unpackbits(entry["bits"].numpy(), count=len(part))))
    return mask


def add_trained(
    before: Trained, whole: Iterable[int], spans: dict[int, slice], length: int, rows: Tensor
) -> Trained:
    """With the `whole` parts too, and those `rows` of a dataset in which parts lie at `spans`."""
    mask = as_mask(before, spans, length)
    mask = torch.zeros(length, dtype=torch.bool) if mask is None else mask
    mask[rows] = True
    parts = {number: _pack(mask[span]) for number, span in spans.items()}
    return before | parts | dict.fromkeys(whole)


def merge_trained(shares: Sequence[Trained]) -> Trained:
    """Only the process that has a part adds to its entry, so that one's has the most rows."""
    numbers = {number for share in shares for number in share}
    return {n: max((share[n] for share in shares if n in share), key=_count) for n in numbers}


def _count(entry: Any) -> float:
    return np.inf if entry is None else int(np.unpackbits(entry["bits"].numpy()).sum())


def _pack(mask: Tensor) -> Any:
    if mask.all():
        return None
    return {"rows": len(mask), "bits": torch.from_numpy(np.packbits(mask.numpy()))}


def cut_windows(
    options: Partitions,
    seed: int | None,
    load: Callable[[list[list[int]], int], Iterator[Rows | None]],
    start: dict[str, Any] | None = None,
    compare: Callable[[str, str], object] = lambda then, now: None,
    numbers: Sequence[int] | None = None,
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each batch with the place after it, which counts whole windows and then batches.

    `load(windows, first)` gives the rows of each window from the `first` on. When the epoch goes
    on from `start`, `compare` is told how the data was cut then, and how it is cut now. What
    `start` has under "before" was trained by other processes, and is left out. It knows the parts
    by their `numbers` in the whole job. A place's "trained" is a function that adds to that.
    """
    start, count, size = start or {}, len(options.parts), options.window
    numbers, before = numbers or range(count), start.get("before", {})
    turns = permutation(count, derive_seed(seed, "parts") if size else None).tolist()
    windows = [turns]
    if size:
        turns = [turn for turn in turns if not is_finished(before, numbers[turn])]
        windows = [turns[n : n + size] for n in range(0, len(turns), size)]
    window, skip = start.get("windows", 0), start.get("batches", 0)
    cut = f"{count} parts, batch_size={options.batch_size}, window={size}"
    compare(start.get("cut", cut), cut)
    for rows in load(windows, window):
        if skip:
            compare(f"{start['rows']} rows", f"{len(rows or ())} rows")
        if rows is not None:
            spans = {numbers[windows[window][index]]: span for index, span in rows.spans.items()}
            left_out = as_mask(before, spans, len(rows))
            own_seed = derive_seed(seed, window) if size else seed
            order, bounds = rows.arrange(options.batch_size, own_seed, left_out)
            whole = [numbers[turn] for turn in turns[: window * (size or 0)]]
            describe = partial(add_trained, before, whole, spans, len(rows))
            for done in range(skip + 1, len(bounds)):
                ended, batches = divmod(done, len(bounds) - 1)
                place = {
                    "windows": window + ended,
                    "batches": batches,
                    "cut": cut,
                    "rows": len(rows),
                    "before": before,
                    "trained": partial(_so_far, describe, order, bounds[done]),
                }
                yield rows[order[bounds[done - 1] : bounds[done]]], place
        window, skip = window + 1, 0
        del rows  # Before a third window is begun.


def _so_far(describe: Callable[[Tensor], Any], order: Tensor, count: int) -> Any:
    return describe(order[:count])
