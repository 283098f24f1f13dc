"""One epoch over `Partitions`: the order of its windows and rows, and which rows are done."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ...runtime.randomness import derive_seed
from ..arrays import permutation
from .rows import Rows

if TYPE_CHECKING:
    from .partitions import Partitions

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
    options: "Partitions",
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
