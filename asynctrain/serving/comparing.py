"""Whether two of a model's outputs are the same but for rounding."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..batch import leaves_of, map_tensors, tensors_in


def is_finite(output: Any) -> bool:
    return all(each.isfinite().all() for each in tensors_in(output) if each.is_floating_point())


def differ(one: Any, other: Any) -> bool:
    if type(one) is type(other) is Tensor and one.layout is other.layout is torch.strided:
        return not torch.equal(one, other)
    return gap_between(one, other) > 0


def gap_between(one: Any, other: Any) -> float:
    """The largest difference between two outputs, as a share of the first one's largest value."""
    ours, theirs = list(leaves_of(one)), list(leaves_of(other))
    if len(ours) != len(theirs):
        return math.inf
    gap, floats = 0.0, list[tuple[float, float]]()
    for own, their in zip(map_tensors(ours), map_tensors(theirs), strict=True):
        if isinstance(own, Tensor) and isinstance(their, Tensor):
            gap = max(gap, _gap_of_tensors(own, their))
        elif isinstance(own, float) and isinstance(their, float):
            floats.append((own, their))
        elif isinstance(own, str | bytes | int | None) and own != their:
            return math.inf
    return max(gap, _gap_of_tensors(*torch.tensor(floats, device="cpu").T)) if floats else gap


def _gap_of_tensors(one: Tensor, other: Tensor) -> float:
    if one.ndim != other.ndim:
        return math.inf
    common = tuple(slice(min(sizes)) for sizes in zip(one.shape, other.shape, strict=True))
    one, other = (each.to_dense()[common].cpu() for each in (one, other))  # Less any padding.
    if torch.equal(one, other):
        return 0.0
    if not (one.is_floating_point() or one.is_complex()):
        return math.inf
    is_same = (one == other) | (one.isnan() & other.isnan())
    gaps = (one - other).abs().double().masked_fill(is_same, 0).nan_to_num(math.inf)
    # A mask's huge values would hide every other difference.
    sizes = one.abs().double().nan_to_num(0, 0)
    usual = sizes.masked_fill(sizes > 1e4 * sizes.median().clamp(min=1), 0).max()
    return (gaps / sizes.maximum(usual).clamp(min=1e-6)).max().item()


def tolerance(dtype: torch.dtype) -> float:
    return math.sqrt(torch.finfo(dtype).eps) / 3


def models_tolerance(model: nn.Module) -> float:
    """For the coarsest type that it computes in. An accelerator may round float32 as float16."""
    kind = next(model.parameters()).device.type
    dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()}
    dtypes.add(torch.float32 if kind == "cpu" else torch.float16)
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        dtypes.add(torch.get_autocast_dtype(kind))
    return max(map(tolerance, dtypes))
