"""Telling which tensors of a nest are the same as rank 0's, so that they need not be sent."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..models.memory import hash_tensor

SAME = "__asynctrain_as_on_rank_0__"


def digests(nest: Any) -> Any:
    """The nest, with a digest in place of each tensor."""
    return _pair(nest, None, lambda own, _: _digest(own) if isinstance(own, Tensor) else None)


def leave_out_the_same(nest: Any, own_digests: Any, first_digests: Any) -> Any:
    """The nest, with a marker in place of each tensor that rank 0 has in the same place."""
    is_same = _pair(own_digests, first_digests, lambda own, first: own is not None and own == first)
    return _pair(nest, is_same, lambda value, same: SAME if same else value)


def fill_in_the_same(nest: Any, first: Any) -> Any:
    """Undo `leave_out_the_same`, given rank 0's nest."""
    return _pair(
        nest, first, lambda own, base: base if isinstance(own, str) and own == SAME else own
    )


def _pair(nest: Any, other: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine each leaf with what `other` has in the same place, or with None."""
    if type(nest) in (dict, OrderedDict):
        theirs = other if isinstance(other, dict) else {}
        return type(nest)((k, _pair(v, theirs.get(k), combine)) for k, v in nest.items())
    if type(nest) in (list, tuple):
        theirs = dict(enumerate(other)) if isinstance(other, list | tuple) else {}
        return type(nest)(_pair(v, theirs.get(i), combine) for i, v in enumerate(nest))
    return combine(nest, other)


def _digest(tensor: Tensor) -> str | None:
    is_plain = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return hash_tensor(tensor) if is_plain else None
