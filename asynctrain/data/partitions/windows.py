"""One epoch over `Partitions`: the order of its windows, and of the rows in each."""

from collections.abc import Callable, Iterator
from typing import Any

from ...runtime.randomness import derive_seed
from ..arrays import permutation
from .options import Options
from .rows import Rows


def cut_windows(
    options: Options,
    seed: int | None,
    load: Callable[[list[list[int]], int], Iterator[Rows | None]],
    start: dict[str, Any] | None = None,
    compare: Callable[[str, str], object] = lambda then, now: None,
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each batch with the place after it, which counts whole windows and then batches.

    `load(windows, first)` gives the rows of each window from the `first` on. When the epoch goes
    on from `start`, `compare` is told how the data was cut then, and how it is cut now.
    """
    start, count, size = start or {}, len(options.parts), options.window
    turns = permutation(count, derive_seed(seed, "parts") if size else None).tolist()
    windows = [turns[n : n + size] for n in range(0, count, size)] if size else [turns]
    window, skip = start.get("windows", 0), start.get("batches", 0)
    cut = f"{count} parts, batch_size={options.batch_size}, window={size}"
    compare(start.get("cut", cut), cut)
    for rows in load(windows, window):
        if skip:
            compare(f"{start['rows']} rows", f"{len(rows or ())} rows")
        if rows is not None:
            own_seed = derive_seed(seed, window) if size else seed
            order, bounds = rows.arrange(options.batch_size, own_seed)
            for done in range(skip + 1, len(bounds)):
                ended, batches = divmod(done, len(bounds) - 1)
                place = {
                    "windows": window + ended,
                    "batches": batches,
                    "cut": cut,
                    "rows": len(rows),
                }
                yield rows[order[bounds[done - 1] : bounds[done]]], place
        window, skip = window + 1, 0
        del rows  # Before a third window is begun.
