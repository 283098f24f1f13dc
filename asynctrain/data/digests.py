"""Short digests of data, by which a resumed run notices that it has been given other data."""

import hashlib
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from ..batch import leaves_of, map_tensors
from .arrays import Arrays, outline

_ROWS, _COLUMNS, _BATCHES = 4096, 64, 64


def digest_batch(batch: Any) -> str:
    """Covers all of a small batch, and evenly spaced values of a large one."""
    digest = hashlib.blake2b(digest_size=8)
    for leaf in leaves_of(map_tensors(batch, only_read=True)):
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
            digest.update(f"{leaf.dtype}{list(leaf.shape)}".encode())
            digest.update(_sample(leaf))
        elif isinstance(leaf, str | int | float):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


def digest_source(source: object) -> str | None:
    """What can be told of a source's rows without running any of the user's code."""
    if isinstance(source, Arrays):
        return digest_batch([outline(source), source._data])
    if type(source) in (list, tuple):
        batches: Any = source
        return digest_batch(batches[:: len(batches) // _BATCHES + 1])
    if isinstance(source, DataLoader) and type(source.dataset) is TensorDataset:
        return digest_batch([source.batch_size, source.dataset.tensors])
    return None


def _sample(tensor: Tensor) -> bytes:
    if not tensor.numel() or tensor.is_quantized or tensor.is_meta:
        return b""
    sample = torch.atleast_1d(tensor.detach())
    sample = sample[:: len(sample) // _ROWS + 1]
    while sample[0].numel() > _COLUMNS:  # By slices, so that a memory map is not read whole.
        longest = max(range(1, sample.ndim), key=sample.size)
        sample = sample[(*[slice(None)] * longest, slice(None, None, 2))]
    flat = sample.cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
    return bytes(flat.view(torch.uint8).numpy().data)
