"""Ways to send a change in the weights in fewer bytes. The caller keeps what they leave out."""

import math
from typing import Any, Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor

from .checks import check_fraction

_BLOCK = 2**15
_SCALED_TOGETHER = 256


@runtime_checkable
class Compression(Protocol):
    """One instance serves every replica, in both directions, and so keeps nothing in itself."""

    def encode(self, values: Tensor, state: dict[str, Any]) -> list[Tensor]:
        """The payload for a flat vector on the CPU, which must be left as it is.

        `state` belongs to one sender and one receiver, starts empty, and is checkpointed.
        """

    def decode(self, payload: list[Tensor], size: int) -> Tensor:
        """What the payload makes of the `size` values."""


def check_compression(compression: Compression) -> Compression:
    if isinstance(compression, type) or not isinstance(compression, Compression):
        raise TypeError(
            "a compression is TopK(0.01), Quantize(8), Threshold(), or an object of your own with "
            f"encode and decode; got {compression!r}"
        )
    return compression


class TopK:
    """Sends the largest `fraction` of the entries, each with a two-byte index."""

    def __init__(self, fraction: float) -> None:
        self.fraction = check_fraction("fraction", fraction, 0.01)

    def encode(self, values: Tensor, state: dict[str, Any]) -> list[Tensor]:
        indices = _largest(values.abs(), math.ceil(self.fraction * len(values)))
        return [*_pack(indices), values[indices]]

    def decode(self, payload: list[Tensor], size: int) -> Tensor:
        counts, offsets, values = payload
        return values.new_zeros(size).index_put_((_unpack(counts, offsets),), values)


class Threshold:
    """Sends the signs of the entries above a threshold, at two bytes each, and their mean size.

    The threshold starts at 1e-4. It moves whenever less than 1e-4 of the entries would be sent,
    or more than 1e-2, and just so far that this message is within those bounds.
    """

    def encode(self, values: Tensor, state: dict[str, Any]) -> list[Tensor]:
        sizes = values.abs()
        indices = (sizes >= state.setdefault("threshold", 1e-4)).nonzero().flatten()
        count = max(math.ceil(len(values) / 10_000), min(len(indices), len(values) // 100))
        if count != len(indices) and len(indices := _largest(sizes, count)):
            state["threshold"] = sizes[indices].min().item()
        counts, offsets = _pack(indices)
        mean = sizes[indices].sum() / max(1, len(indices))
        return [counts, offsets.where(values[indices] > 0, ~offsets), mean]

    def decode(self, payload: list[Tensor], size: int) -> Tensor:
        counts, signed, mean = payload
        indices = _unpack(counts, signed.where(signed >= 0, ~signed))
        return mean.new_zeros(size).index_put_((indices,), mean.where(signed >= 0, -mean))


class Quantize:
    """Sends every entry as an integer of 16, 8 or 4 bits, with a float32 scale for each 256."""

    def __init__(self, bits: int) -> None:
        if not isinstance(bits, int) or bits not in (16, 8, 4):
            raise ValueError(f"bits must be 16, 8 or 4, as in Quantize(8); got {bits!r}")
        self.bits = bits

    def encode(self, values: Tensor, state: dict[str, Any]) -> list[Tensor]:
        blocks, top = _in_blocks(values), 2 ** (self.bits - 1) - 1
        scales = (blocks.abs().amax(1) / top).float().clamp_(min=torch.finfo(torch.float32).tiny)
        levels = (blocks / scales[:, None]).round_().clamp_(-top, top).flatten()
        if self.bits == 4:
            pairs = levels[: len(values) + len(values) % 2].add_(8).to(torch.uint8)
            return [scales, pairs[::2] << 4 | pairs[1::2]]
        return [scales, levels[: len(values)].to(torch.int16 if self.bits == 16 else torch.int8)]

    def decode(self, payload: list[Tensor], size: int) -> Tensor:
        scales, levels = payload
        if self.bits == 4:
            levels = torch.stack([levels >> 4, levels & 15], 1).flatten().to(torch.int8) - 8
        return (_in_blocks(levels) * scales[:, None]).flatten()[:size]


BUNDLED: dict[str, type[Compression]] = {k.__name__: k for k in (TopK, Threshold, Quantize)}


def _in_blocks(values: Tensor) -> Tensor:
    return F.pad(values, (0, -len(values) % _SCALED_TOGETHER)).view(-1, _SCALED_TOGETHER)


def _largest(sizes: Tensor, count: int) -> Tensor:
    """Rising indices. Zeros are not worth sending."""
    largest, indices = sizes.topk(count, sorted=False)
    return indices[largest > 0].sort().values


def _pack(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Rising indices, as how many fall in each block and their 15-bit offsets there."""
    return (indices // _BLOCK).bincount().int(), (indices % _BLOCK).short()


def _unpack(counts: Tensor, offsets: Tensor) -> Tensor:
    if counts.sum() != len(offsets):
        raise ValueError("the payload's counts do not match its indices")
    return torch.repeat_interleave(counts.long()) * _BLOCK + offsets
