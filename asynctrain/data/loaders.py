"""Reading a DataLoader over tensors a batch at a time, where it would go row by row."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from ..batch import take_rows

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
