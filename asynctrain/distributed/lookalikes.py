"""Sending a batch of any class to another process, which may unpickle nothing.

What arrives has the batch's tensors, fields and keys, but it is of a class made for the purpose,
unless it is a `Batch` or a `PackedSequence`.
"""

import dataclasses
from collections import namedtuple
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..batch import Batch


class _Fields(dict[Any, Any]):
    """Stands for a mapping whose keys are attributes too, such as a tokenizer's output."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def to_plain(value: Any) -> Any:
    """An object that is neither a container, a tensor, a number nor a string becomes None."""
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, Mapping):
        return "mapping", list(value), [to_plain(part) for part in value.values()]
    if isinstance(value, tuple | list):
        kind = "list" if isinstance(value, list) else "tuple"
        kind = "PackedSequence" if type(value) is PackedSequence else kind
        return kind, getattr(value, "_fields", None), [to_plain(part) for part in value]
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        kind = "Batch" if isinstance(value, Batch) and len(names) == 4 else "dataclass"
        return kind, names, [to_plain(getattr(value, name)) for name in names]
    return value if type(value) in (bool, int, float, str) else None


def from_plain(plain: Any) -> Any:
    if not isinstance(plain, tuple):
        return plain
    kind, names, parts = plain[0], plain[1], [from_plain(part) for part in plain[2]]
    if kind in ("Batch", "PackedSequence"):
        return Batch(*parts) if kind == "Batch" else PackedSequence(*parts)
    if kind == "mapping":
        return _Fields(zip(names, parts, strict=True))
    if kind == "dataclass":
        return dataclasses.make_dataclass("StandIn", names)(*parts)
    if names is not None:
        return namedtuple("StandIn", names)(*parts)
    return parts if kind == "list" else tuple(parts)
