"""The rows of many parts in one piece, and how they are cut into batches."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...batch import leaves_of, map_leaves, take_rows
from ...errors import check_count
from ..arrays import draw_seed, permutation
from .part import Sparse, spans


class Rows:
    """A dataset. `rows[indices]` is a dense copy, in the form in which the parts were given."""

    def __init__(self, parts: dict[int, Any], groups: Tensor | None, is_sparse: bool) -> None:
        """Make room for `parts`, which `put` then moves in. Room takes no memory until written."""
        self._waiting = {
            index: [leaf for leaf in leaves_of(data) if leaf is not None]
            for index, data in parts.items()
        }
        self.spans: dict[int, slice] = {}
        """Where the rows of each part lie."""
        self._length = 0
        for index, arrays in self._waiting.items():
            self.spans[index] = slice(self._length, self._length + arrays[0].shape[0])
            self._length += arrays[0].shape[0]
        first = next(iter(parts.values()))
        self._arrays = [self._make_room(n, is_sparse) for n in range(len(arrays))]
        rooms = iter(self._arrays)
        self._data = map_leaves(first, lambda array: next(rooms))
        self._groups: tuple[Tensor, Tensor] | None = None
        if groups is not None:
            self._data = (*self._data, groups)
            ids, by_group = groups.sort(stable=True)
            self._groups = by_group, ids.unique_consecutive(return_counts=True)[1]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, indices: Tensor | slice | Sequence[int]) -> Any:
        chosen = range(self._length)[indices] if isinstance(indices, slice) else indices
        rows = torch.as_tensor(chosen, dtype=torch.int64)
        return map_leaves(self._data, lambda array: _take(array, rows))

    def batches(self, batch_size: int, *, shuffle: bool = False) -> Iterator[Any]:
        """One pass over the rows, with each group whole."""
        order, bounds = self.arrange(check_count("batch_size", batch_size), draw_seed(shuffle))
        return (self[order[start:end]] for start, end in pairwise(bounds))

    def arrange(
        self, batch_size: int, seed: int | None, left_out: Tensor | None = None
    ) -> tuple[Tensor, list[int]]:
        """An order of the rows, and the places in it at which batches begin and end."""
        if left_out is not None and left_out.all():
            return torch.arange(0), [0]
        if self._groups is None:
            order = permutation(self._length, seed)
            order = order if left_out is None else order[~left_out[order]]
            return order, [*range(0, len(order), batch_size), len(order)]
        by_group, sizes = self._groups
        if left_out is not None:
            kept = ~left_out[by_group]
            ids = torch.repeat_interleave(sizes)[kept]
            by_group, sizes = by_group[kept], ids.unique_consecutive(return_counts=True)[1]
        turns = permutation(len(sizes), seed)
        bounds, end = [0], 0
        for size in sizes[turns].tolist():
            if end + size - bounds[-1] > batch_size and end > bounds[-1]:
                bounds.append(end)
            end += size
        return by_group[spans((sizes.cumsum(0) - sizes)[turns], sizes[turns])[1]], [*bounds, end]

    def count(self, batch_size: int, shuffle: bool) -> int | None:
        """Batches in a pass. None where that depends on how the groups fall."""
        if self._groups is None:
            return -(-self._length // batch_size)
        return None if shuffle else len(self.arrange(batch_size, None)[1]) - 1

    def put(self, index: int) -> int:
        """Move a part to its place, let go of it, and return how many bytes it had."""
        if index not in self._waiting:
            return 0
        start, nbytes = self.spans[index].start, sum(each.nbytes for each in self._waiting[index])
        for room, array in zip(self._arrays, self._waiting.pop(index), strict=True):
            if room is array:
                continue
            if isinstance(room, Sparse):
                room.put(start, array)
            else:
                if isinstance(array, Sparse):
                    array = array.take_rows(torch.arange(array.shape[0]))
                room[start : start + len(array)] = array
        return nbytes

    def _make_room(self, n: int, is_sparse: bool) -> Tensor | Sparse:
        """For the nth array of each part. One that no part gave as sparse stays dense."""
        parts = list(self._waiting.values())
        if is_sparse and any(isinstance(arrays[n], Sparse) for arrays in parts):
            for arrays in parts:
                if isinstance(arrays[n], Tensor):
                    arrays[n] = Sparse.from_torch(arrays[n])
            return parts[0][n] if len(parts) == 1 else Sparse.room_for([each[n] for each in parts])
        first = parts[0][n]
        if len(parts) == 1 and isinstance(first, Tensor) and first.is_contiguous():
            return first
        return torch.empty(self._length, *first.shape[1:], dtype=first.dtype)


def _take(array: Tensor | Sparse, rows: Tensor) -> Tensor:
    return array.take_rows(rows) if isinstance(array, Sparse) else take_rows(array, rows)
