"""What `load` returns for one part, as dense and sparse columns."""

import math
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ...batch import as_signed, describe, leaves_of, map_leaves, map_tensors, refuse_a_mask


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
        return cls(csr.shape, bounds.to(torch.int64, copy=True), places.clone(), values.clone())

    @classmethod
    def from_torch(cls, tensor: Tensor) -> Self:
        if tensor.layout is torch.strided:
            kept = as_signed(tensor) != 0
            if tensor.is_floating_point():  # Keep -0.0, or the layout would show in a batch's bits.
                kept |= tensor.signbit()
            indices, values = kept.nonzero().T, as_signed(tensor)[kept].view(tensor.dtype)
        else:
            tensor = tensor.to_sparse_coo().coalesce()
            indices, values = tensor.indices(), tensor.values().clone()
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


class Form(NamedTuple):
    """What all of a dataset's parts must have in common."""

    arrays: str
    columns: list[Hashable]

    def reorders(self, other: "Form") -> bool:
        return self.columns != other.columns and Counter(self.columns) == Counter(other.columns)

    def misfit(self, other: "Form") -> str:
        ours, theirs = dict.fromkeys(self.columns), dict.fromkeys(other.columns)
        extra, missing = [c for c in ours if c not in theirs], [c for c in theirs if c not in ours]
        if extra or missing:
            return f"it lacks the columns {missing[:9]}, and has the extra columns {extra[:9]}"
        if self.columns != other.columns:
            return "its columns are in another order"
        return f"it has {self.arrays}, not {other.arrays}"


class Part:
    """`data` is `(features, labels)`. With groups, row r has the key `keys[codes[r]]`.

    pandas and SciPy are told by their methods, so that neither has to be imported.
    """

    def __init__(self, loaded: Any) -> None:
        if not isinstance(loaded, tuple | list) or len(loaded) not in (2, 3):
            raise TypeError(
                "load must return (features, labels) or (features, labels, groups); "
                f"got {describe(loaded)}"
            )
        data, groups = tuple(loaded[:2]), loaded[2] if len(loaded) == 3 else None
        arrays = [leaf for leaf in leaves_of(data) if leaf is not None]
        self.keys: list[Hashable] = []
        self.codes: Tensor | None = None
        counts = [_count(array) for array in arrays]
        if groups is not None:
            self.keys, self.codes = _factorize(groups)
            counts.append(len(self.codes))
        if len(set(counts)) != 1:
            raise ValueError(f"a part's arrays must have the same number of rows; got {counts}")
        self.rows = counts[0]
        # An empty part's dtypes are whatever its reader guessed, so they are not looked at.
        self.data = map_leaves(data, _convert) if self.rows else None
        self.is_sparse = any(isinstance(leaf, Sparse) for leaf in leaves_of(self.data))
        shown = str(map_leaves(self.data, _show)).replace("'", "")
        columns = [name for array in arrays for name in getattr(array, "columns", ())]
        self.form = Form(shown + " with groups" * (groups is not None), columns)


def _show(array: Tensor | Sparse) -> str:
    sizes = ", ".join(["rows", *map(str, array.shape[1:])])
    return f"{str(array.dtype).removeprefix('torch.')}[{sizes}]"


def _count(array: Any) -> int:
    if isinstance(array, list) and not array:
        return 0
    if not getattr(array, "shape", None):
        raise _refusal(array)
    return int(array.shape[0])


def _convert(array: Any) -> Tensor | Sparse:
    """A copy, since `load` may write its next part into the same memory, unless that is a file."""
    if hasattr(array, "tocsr") and array.ndim == 2:
        return Sparse.from_scipy(array)
    tensor = map_tensors(_from_pandas(array) if hasattr(array, "iloc") else array, only_read=True)
    if not isinstance(tensor, Tensor):
        raise _refusal(array)
    tensor = tensor.detach().cpu()
    if tensor.layout is torch.strided:
        is_a_file = isinstance(array, np.memmap) and array.mode == "r"
        return tensor if is_a_file else tensor.clone()
    return tensor.to_dense() if tensor.dense_dim() else Sparse.from_torch(tensor)


def _from_pandas(table: Any) -> Any:
    """`to_numpy` alone gives objects for nullable columns, and for bools beside numbers."""
    dtypes, columns = [], list(table.items()) if table.ndim == 2 else [(table.name, table)]
    for name, column in columns:
        dtype = getattr(column.dtype, "numpy_dtype", column.dtype)
        if not isinstance(dtype, np.dtype) or dtype.kind not in "biufc":
            raise TypeError(
                f"the column {name!r} holds {column.dtype}, not plain numbers; drop it, encode it, "
                'or convert it, as with .astype("float32")'
            )
        if dtype.kind in "biu" and column.hasnans:
            raise ValueError(f"the column {name!r} has missing values; use .fillna or .dropna")
        dtypes.append(dtype)
    common = np.result_type(bool, *dtypes)
    for (name, column), dtype in zip(columns, dtypes, strict=True):
        is_widened = common.kind in "fc" and dtype.kind in "iu" and dtype.itemsize == 8
        if is_widened and max(-int(column.min()), int(column.max())) > 2**53:
            raise ValueError(
                f"the column {name!r} has integers that {common} would round. Return it as an "
                "array of its own, in a tuple or dict with the other columns"
            )
    return table.to_numpy(common, **{"na_value": np.nan} if common.kind == "f" else {})


def _factorize(groups: Any) -> tuple[list[Hashable], Tensor]:
    refuse_a_mask(groups)
    keys = groups.tolist() if hasattr(groups, "tolist") else groups
    try:
        if not isinstance(keys, list | tuple | range):
            raise TypeError
        codes = {key: code for code, key in enumerate(dict.fromkeys(keys))}
        if any(isinstance(key, Tensor) for key in codes):  # They are hashed by identity.
            raise TypeError
    except TypeError:
        raise TypeError(
            "groups must be a list, array or Series with one hashable key for each row; "
            f"got {describe(groups)}"
        ) from None
    if getattr(groups, "hasnans", False) or any(key != key for key in codes):
        raise ValueError("some rows have a missing group key; drop them, or give them a key")
    return list(codes), torch.from_numpy(np.fromiter(map(codes.__getitem__, keys), np.int64))


def _refusal(array: object) -> TypeError:
    return TypeError(
        "features and labels must be tensors, numeric NumPy arrays, pandas frames or sparse "
        f"matrices, or tuples or dicts of them; got {describe(array)}. Convert a list with "
        "torch.tensor(...), and an Arrow table with .to_pandas()"
    )
