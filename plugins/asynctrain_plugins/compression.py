"""Codecs that send a change in the weights in fewer bytes.

They are lossy. The caller keeps what a codec leaves out, and adds it to the next message.
"""

import math
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .checks import check_fraction

_INDEX_BLOCK = 2**15
_QUANTIZE_BLOCK = 256
_PIECE = 2**16  # Entries that are worked on together, so that no step allocates a whole vector.
_SAMPLE = 2**15


@runtime_checkable
class Compression(Protocol):
    """The interface of a codec for `ParameterServerHook(compression=...)`.

    One instance serves every replica in both directions, so it must keep anything that changes in
    the `state` argument of `encode`, and not on itself.
    """

    def encode(self, values: Tensor, state: dict[str, Any]) -> list[Tensor]:
        """Compress a vector.

        Args:
            values: A flat tensor on the CPU, which must not be modified.
            state: A dict for one sender and one receiver. It starts empty and is checkpointed.

        Returns:
            The tensors to send.
        """

    def decode(self, payload: list[Tensor], size: int) -> Tensor:
        """Rebuild a vector from the result of `encode`.

        Args:
            payload: The tensors that `encode` returned.
            size: The length of the original vector.

        Returns:
            A flat tensor of `size` entries that approximates the original.
        """


def check_compression(compression: Compression) -> Compression:
    if isinstance(compression, type) or not isinstance(compression, Compression):
        raise TypeError(
            "a compression is TopK(0.01), Quantize(8), Threshold(), or an object of your own with "
            f"encode and decode; got {compression!r}"
        )
    return compression


class TopK:
    """Sends only the entries of largest magnitude, each with a two-byte index.

    Args:
        fraction: The fraction of the entries to send.

    Raises:
        ValueError: `fraction` is not strictly between 0 and 1.
    """

    def __init__(self, fraction: float) -> None:
        self.fraction = check_fraction("fraction", fraction, 0.01)

    def encode(self, values: Tensor, state: dict[str, Any]) -> list[Tensor]:
        """Select the largest entries, leaving out any zeros.

        Args:
            values: A flat tensor.
            state: Unused.

        Returns:
            Two tensors of packed indices, and the entries' values.
        """
        indices = _largest(values, math.ceil(self.fraction * len(values)))
        return [*_pack(indices), values[indices]]

    def decode(self, payload: list[Tensor], size: int) -> Tensor:
        """Rebuild the vector, with zeros for the entries that were not sent.

        Args:
            payload: The tensors that `encode` returned.
            size: The length of the original vector.

        Returns:
            A flat tensor of `size` entries.

        Raises:
            ValueError: The packed indices are inconsistent.
        """
        counts, offsets, values = payload
        return values.new_zeros(size).index_put_((_unpack(counts, offsets),), values)


class Threshold:
    """Sends the signs of the entries above a threshold, and their mean magnitude.

    Each entry that is sent takes two bytes. The threshold starts at 1e-4. If a message would hold
    less than 0.01% of the entries or more than 1%, the threshold moves just far enough to bring
    that message within those bounds.
    """

    def encode(self, values: Tensor, state: dict[str, Any]) -> list[Tensor]:
        """Select the entries whose magnitude reaches the threshold, and adapt the threshold.

        Args:
            values: A flat tensor.
            state: Where the threshold is kept between calls.

        Returns:
            Two tensors of packed indices and signs, and the entries' mean magnitude.
        """
        indices = _reaching(values, state.setdefault("threshold", 1e-4))
        count = max(math.ceil(len(values) / 10_000), min(len(indices), len(values) // 100))
        if count != len(indices) and len(indices := _largest(values, count)):
            state["threshold"] = values[indices].abs().min().item()
        counts, offsets = _pack(indices)
        mean = values[indices].abs().sum() / max(1, len(indices))
        # An offset uses 15 bits, so inverting it marks a negative entry with the sign bit.
        return [counts, offsets.where(values[indices] > 0, ~offsets), mean]

    def decode(self, payload: list[Tensor], size: int) -> Tensor:
        """Rebuild the vector: plus or minus the mean where an entry was sent, and zero elsewhere.

        Args:
            payload: The tensors that `encode` returned.
            size: The length of the original vector.

        Returns:
            A flat tensor of `size` entries.

        Raises:
            ValueError: The packed indices are inconsistent.
        """
        counts, signed, mean = payload
        indices = _unpack(counts, signed.where(signed >= 0, ~signed))
        return mean.new_zeros(size).index_put_((indices,), mean.where(signed >= 0, -mean))


class Quantize:
    """Sends every entry as a small integer, with one float32 scale for each 256 entries.

    Args:
        bits: The size of each integer: 16, 8 or 4.

    Raises:
        ValueError: `bits` is any other value.
    """

    def __init__(self, bits: int) -> None:
        if not isinstance(bits, int) or bits not in (16, 8, 4):
            raise ValueError(f"bits must be 16, 8 or 4, as in Quantize(8); got {bits!r}")
        self.bits = bits

    def encode(self, values: Tensor, state: dict[str, Any]) -> list[Tensor]:
        """Scale each block by its largest magnitude, and round to integers.

        Args:
            values: A flat tensor.
            state: Unused.

        Returns:
            The blocks' scales and the integers. At 4 bits, two integers share each byte.
        """
        if len(values) > _PIECE:
            pieces = [Quantize.encode(self, piece, state) for piece in values.split(_PIECE)]
            return [torch.cat(each) for each in zip(*pieces, strict=True)]
        blocks, top = _in_blocks(values), 2 ** (self.bits - 1) - 1
        scales = (blocks.abs().amax(1) / top).float().clamp_(min=torch.finfo(torch.float32).tiny)
        levels = (blocks / scales[:, None]).round_().clamp_(-top, top).flatten()
        if self.bits == 4:
            pairs = levels[: len(values) + len(values) % 2].add_(8).to(torch.uint8)
            return [scales, pairs[::2] << 4 | pairs[1::2]]
        return [scales, levels[: len(values)].to(torch.int16 if self.bits == 16 else torch.int8)]

    def decode(self, payload: list[Tensor], size: int) -> Tensor:
        """Multiply the integers by their blocks' scales.

        Args:
            payload: The tensors that `encode` returned.
            size: The length of the original vector.

        Returns:
            A flat tensor of `size` entries.
        """
        scales, levels = payload
        if self.bits == 4:
            levels = torch.stack([levels >> 4, levels & 15], 1).flatten().to(torch.int8) - 8
        if len(blocks := _in_blocks(levels)) != len(scales):
            raise ValueError("the payload's scales do not match its integers")
        return (blocks * scales[:, None]).flatten()[:size]


BUNDLED: dict[str, type[Compression]] = {k.__name__: k for k in (TopK, Threshold, Quantize)}


def add_decoded(compression: Compression, payload: list[Tensor], to: Tensor, sign: int = 1) -> None:
    """Add to a vector what `decode` gives, if possible without making a second one of its size."""
    if type(compression) is TopK:
        counts, offsets, values = payload
        to.index_put_((_unpack(counts, offsets),), sign * values.to(to.dtype), accumulate=True)
    elif type(compression) is Quantize and len(to) > _PIECE:
        scales = payload[0].split(_PIECE // _QUANTIZE_BLOCK)
        levels = payload[1].split(_PIECE // (2 if compression.bits == 4 else 1))
        for *piece, part in zip(scales, levels, to.split(_PIECE), strict=True):
            add_decoded(compression, piece, part, sign)
    else:
        values = compression.decode(payload, len(to))
        if not isinstance(values, Tensor) or values.shape != to.shape:
            raise ValueError(
                f"{type(compression).__name__}.decode must return a tensor of shape [{len(to)}]; "
                f"got {getattr(values, 'shape', values)!r}"
            )
        to.add_(values.to(to.dtype), alpha=sign)


def _in_blocks(values: Tensor) -> Tensor:
    padding = -len(values) % _QUANTIZE_BLOCK
    return (F.pad(values, (0, padding)) if padding else values).reshape(-1, _QUANTIZE_BLOCK)


def _largest(values: Tensor, count: int) -> Tensor:
    """Return the sorted indices of the `count` entries of largest magnitude, leaving out zeros.

    A sample says how large they are likely to be. If too few reach that, all are compared.
    """
    candidates = None
    if (stride := len(values) // _SAMPLE) > 1:
        sample = values[:: stride | 1].abs()
        expected = count * len(sample) / len(values)
        generous = min(math.ceil(expected + 5 * math.sqrt(expected) + 5), len(sample))
        least = sample.topk(generous, sorted=False).values.min().item()
        candidates = _reaching(values, least)
        if len(candidates) < count and least:
            candidates = None
    sizes = (values if candidates is None else values[candidates]).abs()
    largest, indices = sizes.topk(min(count, len(sizes)), sorted=False)
    indices = torch.from_numpy(np.sort(indices[largest > 0].numpy()))
    return indices if candidates is None else candidates[indices]


def _reaching(values: Tensor, least: float) -> Tensor:
    """Return the indices of the entries that are not zero, and at least that large in magnitude."""
    found = []
    for number, piece in enumerate(values.split(_PIECE)):
        sizes = piece.abs().to(torch.promote_types(piece.dtype, torch.float32)).numpy()
        found.append(np.flatnonzero(sizes >= least if least else sizes > 0) + number * _PIECE)
    return torch.from_numpy(np.concatenate(found))


def _pack(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Encode sorted indices as a count for each block and a 15-bit offset for each index."""
    return (indices // _INDEX_BLOCK).bincount().int(), (indices % _INDEX_BLOCK).short()


def _unpack(counts: Tensor, offsets: Tensor) -> Tensor:
    if counts.sum() != len(offsets) or (counts < 0).any():
        raise ValueError("the payload's counts do not match its indices")
    return torch.repeat_interleave(counts.long()) * _INDEX_BLOCK + offsets
