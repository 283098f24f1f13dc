"""Sparse rows, kept compressed until some of them are wanted."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from ...batch import as_signed, map_tensors


class Sparse:
    """Row r has `values[bounds[r]:bounds[r + 1]]`, at those `places` of the flattened row.

    Plain tensors, because torch's own CSR layout can neither gather rows nor be filled in parts.
    """

    def __init__(self, shape: tuple[int, ...], bounds: Tensor, places: Tensor, values: Tensor):
        self.shape, self.dtype = shape, values.dtype
        self.bounds, self.places, self.values = bounds, places, values
        self.nbytes = bounds.nbytes + places.nbytes + values.nbytes

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        csr = matrix.tocsr()
        if not csr.has_canonical_format:
            csr = csr.copy()
            csr.sum_duplicates()
        bounds, places, values = map_tensors((csr.indptr, csr.indices, csr.data), only_read=True)
        return cls(csr.shape, bounds.long(), places, values)

    @classmethod
    def from_torch(cls, tensor: Tensor) -> Self:
        if tensor.layout is torch.strided:
            kept = as_signed(tensor) != 0
            if tensor.is_floating_point():  # Keep -0.0, or the layout would show in a batch's bits.
                kept |= tensor.signbit()
            indices, values = kept.nonzero().T, as_signed(tensor)[kept].view(tensor.dtype)
        else:
            tensor = tensor.to_sparse_coo().coalesce()
            indices, values = tensor.indices(), tensor.values()
        places = torch.zeros_like(indices[0])
        for size, index in zip(tensor.shape[1:], indices[1:], strict=True):
            places = places * size + index
        bounds = torch.searchsorted(indices[0].contiguous(), torch.arange(len(tensor) + 1))
        return cls(tuple(tensor.shape), bounds, places, values)

    @classmethod
    def room_for(cls, parts: list[Self]) -> Self:
        """Its bounds are final, and its entries are for `put` to fill."""
        counts = [torch.zeros(1, dtype=torch.int64), *(part.bounds.diff() for part in parts)]
        bounds, row = torch.cat(counts).cumsum(0), parts[0].shape[1:]
        size, index = int(bounds[-1]), torch.int32 if math.prod(row) < 2**31 else torch.int64
        places, values = torch.empty(size, dtype=index), torch.empty(size, dtype=parts[0].dtype)
        return cls((len(bounds) - 1, *row), bounds, places, values)

    def put(self, start: int, part: Self) -> None:
        first, size = int(self.bounds[start]), int(part.bounds[-1])
        self.places[first : first + size] = part.places[:size]
        self.values[first : first + size] = part.values[:size]

    def take_rows(self, rows: Tensor) -> Tensor:
        """Those rows, dense."""
        starts = self.bounds[rows]
        owners, entries = spans(starts, self.bounds[rows + 1] - starts)
        values = as_signed(self.values)
        dense = torch.zeros(len(rows), math.prod(self.shape[1:]), dtype=values.dtype)
        dense[owners, self.places[entries].long()] = values[entries]
        return dense.view(self.dtype).view(len(rows), *self.shape[1:])


def spans(starts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Lay ranges end to end. For each number in them: which range it is from, and the number."""
    owners = torch.repeat_interleave(sizes)
    return owners, torch.arange(len(owners)) + (starts - sizes.cumsum(0) + sizes)[owners]
