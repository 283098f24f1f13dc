"""Reading a DataLoader by way of a copy: in bulk where it can be, and noting which rows it gave."""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from ..batch import take_rows
from ..torch_compat import with_batch_sampler

_MOST_ROWS = 2**24  # A dataset with more may be a virtual one, too long for a bit for each row.
_GIVE_ROW_NUMBERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


def in_bulk(loader: Any) -> Iterable[Any]:
    """`loader`, or a quicker one with the same batches and the same random draws."""
    is_plain = (
        type(loader) is data.DataLoader
        and type(loader.dataset) is data.TensorDataset
        and type(loader.batch_sampler) is data.BatchSampler
        and type(loader.batch_sampler.sampler) in _GIVE_ROW_NUMBERS
        and loader.collate_fn is data.default_collate
        and not (loader.num_workers or loader.pin_memory)
        and all(map(_is_plain, loader.dataset.tensors))
    )
    if not is_plain:
        return loader  # type: ignore[no-any-return]
    rows, sampler = _Rows(loader.dataset.tensors), loader.batch_sampler
    return data.DataLoader(rows, batch_sampler=sampler, collate_fn=list, generator=loader.generator)


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided
    return bool(is_dense and tensor.is_cpu and tensor.is_contiguous())


class _Rows(data.Dataset[Any]):
    def __init__(self, tensors: tuple[Tensor, ...]) -> None:
        self._tensors = tensors

    def __getitems__(self, numbers: list[int]) -> list[Tensor]:
        rows = torch.tensor(numbers, device="cpu")
        return [take_rows(tensor, rows) for tensor in self._tensors]


class NotedLoader:
    """Notes the rows of each batch, so that another number of processes can do the rest.

    It is the batch sampler of its own copy of the loader. A set of rows is a dict with the
    dataset's "length", and a bit for each row in "bits".
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._copy: Any = None
        self._left_out: Any = None
        self._rows, self._ends = array("q"), array("q")
        self._are_numbers = True

    @classmethod
    def of(cls, loader: Any, is_a_job: bool) -> Self | None:
        """None unless its batches follow its sampler, and all processes number the rows alike."""
        sampler = getattr(loader.batch_sampler, "sampler", None)
        is_plain = type(loader).__iter__ is data.DataLoader.__iter__ and loader.in_order
        if not is_plain or loader.batch_sampler is None:
            return None
        if isinstance(sampler, data.DistributedSampler):  # It lists all rows anyway.
            return cls(loader)
        with suppress(TypeError, NotImplementedError, OverflowError):  # It has no length.
            return None if is_a_job or len(loader.dataset) > _MOST_ROWS else cls(loader)
        return None

    def without(self, rows: dict[str, Any] | None) -> Iterable[Any]:
        """The loader for one pass. Persistent workers keep one copy for all passes."""
        self._left_out = rows and np.unpackbits(rows["bits"].numpy())
        self._rows, self._ends = array("q"), array("q")
        if self._copy is not None:
            return self._copy  # type: ignore[no-any-return]
        copy = with_batch_sampler(in_bulk(self._loader), self)
        self._copy = copy if self._loader.persistent_workers else None
        return copy

    def close(self) -> None:
        self._copy = None

    def rows_in(self, batches: int, known: dict[str, Any] | None) -> dict[str, Any] | None:
        """Those of the pass's first `batches`, or the `known` ones until it has got that far."""
        if batches > len(self._ends):
            return known if self._are_numbers else None
        rows = np.array(self._rows[: self._ends[batches - 1] if batches else 0])
        marks = np.zeros(len(self._loader.dataset), dtype=bool)
        marks[rows[(rows >= 0) & (rows < len(marks))]] = True
        if marks.sum() < len(rows):  # It draws with replacement, so no row is ever done.
            return None
        return {"length": len(marks), "bits": torch.from_numpy(np.packbits(marks))}

    def merge(self, sets: list[Any]) -> dict[str, Any] | None:
        length = len(self._loader.dataset)
        if not all(isinstance(each, dict) and each["length"] == length for each in sets):
            return None
        bits = np.bitwise_or.reduce([each["bits"].numpy() for each in sets])
        return {"length": length, "bits": torch.from_numpy(bits)}

    def __iter__(self) -> Iterator[Any]:
        sampler, done = self._loader.batch_sampler, self._left_out
        if done is not None and type(sampler) is data.BatchSampler:  # So the batches stay full.
            rest = (row for row in sampler.sampler if not done[row])
            sampler = data.BatchSampler(rest, sampler.batch_size, sampler.drop_last)
        elif done is not None:
            sampler = filter(None, ([row for row in rows if not done[row]] for rows in sampler))
        return map(self._note, sampler)

    def _note(self, rows: Any) -> Any:
        if self._are_numbers:
            try:
                self._rows.fromlist(rows if type(rows) is list else rows.tolist())
                self._ends.append(len(self._rows))
            except (AttributeError, TypeError, OverflowError):
                self._are_numbers = False
        return rows
