"""Batches cut from arrays that are in memory."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..batch import describe, leaves_of, map_leaves, map_tensors, take_rows, tensors_in
from ..errors import check_count


class Arrays:
    """Cuts tensors or NumPy arrays into batches of rows. The last batch may be short.

    `Arrays(x, y, ...)` gives `(x_rows, y_rows)`. An argument may be a nest of arrays, such as a
    dict or a `Batch`; given only one argument, the batches have its form.

    Args:
        *arrays: Tensors or numeric arrays, all with one row for each sample. They are not copied.
        batch_size: The number of rows in a batch.
        shuffle: Whether each pass has a new order.

    Raises:
        TypeError: If one of them is no dense array.
        ValueError: If they differ in their number of rows.
    """

    def __init__(self, *arrays: Any, batch_size: int, shuffle: bool = False) -> None:
        self.batch_size = check_count("batch_size", batch_size)
        self.shuffle = shuffle
        self._data = map_tensors(arrays[0] if len(arrays) == 1 else arrays, only_read=True)
        uncut = [part for part in leaves_of(self._data) if not _can_be_cut(part)]
        if uncut or not any(True for _ in tensors_in(self._data)):
            raise TypeError(
                "Arrays takes dense tensors or numeric NumPy arrays with one row per sample, as in "
                f"Arrays(x, y, batch_size=32); got {describe(uncut[0] if uncut else arrays)}. "
                "Convert a list with torch.tensor(...), and a frame with .to_numpy()"
            )
        lengths = [len(tensor) for tensor in tensors_in(self._data)]
        if len(set(lengths)) > 1:
            raise ValueError(f"the arrays must have the same number of rows; they have {lengths}")
        self._rows = lengths[0]
        self._first, self._share = 0, slice(None)

    def __len__(self) -> int:
        return len(self._starts())

    def __iter__(self) -> Iterator[Any]:
        return self._batches(draw_seed(self.shuffle))

    def _batches(self, seed: int | None) -> Iterator[Any]:
        order = permutation(self._rows, seed)
        for start in self._starts():
            yield map_leaves(self._data, partial(_take, order[start : start + self.batch_size]))

    def _starts(self) -> range:
        return range(self._first, self._rows, self.batch_size)[self._share]


def share_of(arrays: Arrays, share: slice, may_shuffle: bool) -> Arrays:
    """That slice of each pass's batches. Those who share a pass must open it with one seed."""
    own = copy.copy(arrays)
    own._share, own.shuffle = share, arrays.shuffle and may_shuffle
    return own


def from_row(arrays: Arrays, first: int) -> Arrays:
    """Without the `first` so many rows of each pass's order."""
    own = copy.copy(arrays)
    own._first = first
    return own


def outline(arrays: Arrays) -> str:
    return f"{arrays._rows} rows, batch_size={arrays.batch_size}, shuffle={arrays.shuffle}"


def draw_seed(shuffle: bool) -> int | None:
    """A pass's one draw from the global generator. Make it in `__iter__`, in the run's stream."""
    return int(torch.randint(2**62, ())) if shuffle else None


def permutation(count: int, seed: int | None) -> Tensor:
    if seed is None:
        return torch.arange(count)
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def _can_be_cut(part: object) -> bool:
    return part is None or (isinstance(part, Tensor) and part.ndim > 0 and not part.is_sparse)


def _take(rows: Tensor, tensor: Tensor) -> Tensor:
    """A copy, even of neighbouring rows: a model that works in place must not alter the data."""
    return take_rows(tensor, rows if tensor.is_cpu else rows.to(tensor.device))
