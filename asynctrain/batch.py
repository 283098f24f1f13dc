"""Batches: any nest of tensors, NumPy arrays and other values."""

import copy
import dataclasses
import inspect
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .torch_compat import count_writes

_ONLY_TENSORS = frozenset([Tensor])
_PLAIN = (tuple, list)
_MOVES = {"to", "cpu", "cuda", "pin_memory"}
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclasses.dataclass(frozen=True)
class Batch:
    """Features and labels with optional masks: one tensor per field, or a tuple of them.

    A mask covers the leading dimensions of its tensor, and is non-zero where a value counts.

    Attributes:
        features: What the model is called with. A tuple is passed by position.
        labels: What the output is compared with.
        features_mask: Features outside it are set to 0. A `forward` that has a parameter of this
            name is given the mask too.
        labels_mask: Labels and outputs outside it are left out of the loss and the metrics.
    """

    features: Any
    labels: Any
    features_mask: Any = None
    labels_mask: Any = None


class Staged(NamedTuple):
    """A batch on its way to a device, and the batch as its source gave it."""

    batch: Any
    original: Any
    arrived: Any

    @classmethod
    def in_place(cls, batch: Any) -> "Staged":
        return cls(map_tensors(batch), batch, None)


def map_tensors(
    batch: Any, change: Callable[[Tensor], Tensor] | None = None, *, only_read: bool = False
) -> Any:
    """Rebuild `batch` with its NumPy arrays as tensors, and `change` applied to each tensor.

    Containers keep their types, the original is never altered, and what did not change is reused.
    A read-only array, such as a memory map, is copied unless its tensor will be `only_read`.
    """
    if type(batch) in _PLAIN and change is None and _ONLY_TENSORS.issuperset(map(type, batch)):
        return batch  # The usual case, on every step's path.

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            if type(leaf) is not np.ndarray:
                refuse_a_mask(leaf)
            if not leaf.dtype.isnative:
                leaf = leaf.astype(leaf.dtype.newbyteorder())
            if only_read and not leaf.flags.writeable:
                leaf = np.asarray(_Unlocked(leaf))
            shareable = leaf.flags.writeable and min(leaf.strides, default=0) >= 0
            leaf = torch.from_numpy(leaf if shareable else leaf.copy())
        return change(leaf) if change is not None and isinstance(leaf, Tensor) else leaf

    return map_leaves(batch, convert)


def refuse_a_mask(value: object) -> None:
    """A tensor of a masked array would have the values that lie under its mask."""
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and np.ma.is_masked(value):
        raise TypeError(
            f"a masked array of {describe(value)} cannot become a tensor without losing its mask. "
            "Use .filled(value), and pass the mask as an array of its own, as in Batch(...)"
        )


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild `batch` with `change` applied to each of its leaves that is not None, in order."""
    if type(batch) is tuple and batch and _ONLY_TENSORS.issuperset(map(type, batch)):
        return (*map(change, batch),)  # The usual case, on every batch's path.
    if not (parts := [] if isinstance(batch, Tensor) else list(parts_of(batch))):
        return None if batch is None else change(batch)
    changed = {key: new for key, part in parts if (new := map_leaves(part, change)) is not part}
    return with_parts(batch, changed) if changed else batch


def leaves_of(batch: Any) -> Iterator[Any]:
    """Whatever in `batch` is not a container with something in it, in order."""
    parts = [part for _, part in parts_of(batch)]
    if not parts:
        yield batch
    for part in parts:
        yield from leaves_of(part)


def tensors_in(batch: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves_of(batch) if isinstance(leaf, Tensor))


def _copy_array(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.copy(order="K")
    if torch.is_inference_mode_enabled():  # A generator may yield from inside such a block.
        with torch.inference_mode(False):
            return _copy_array(array)
    return array if array.requires_grad else array.clone()


def copy_batch(batch: Any, is_field: bool = False) -> Any:
    """A copy with containers, tensors and arrays of its own. Other objects stay themselves."""
    if isinstance(batch, Tensor | np.ndarray):
        return _copy_array(batch)
    if type(batch) in _PLAIN:
        return type(batch)([copy_batch(part, is_field=True) for part in batch])
    is_container = isinstance(batch, tuple | list | Mapping)
    parts = dict(parts_of(batch)) if is_container else _fields_of_a_record(batch, is_field)
    if not parts:
        return copy.copy(batch) if type(batch) in (dict, bytearray) else batch
    copies = {key: copy_batch(part, is_field=True) for key, part in parts.items()}
    with suppress(Exception):  # What cannot be built again is at least no worse off than before.
        if (
            not is_container
            or hasattr(type(batch), "_fields")
            or isinstance(batch, dict | UserDict)
        ):
            return with_parts(batch, copies)
        return copy.deepcopy(batch, {id(parts[key]): copies[key] for key in parts})
    return batch


def _fields_of_a_record(value: object, is_field: bool) -> dict[str, Any]:
    """The attributes of an object that holds arrays as data, and is not a live thing in a batch.

    A field that has methods of its own, such as the replay buffer that a batch came from, is live.
    """
    if isinstance(value, str | int | float | None) or callable(value):
        return {}
    members = {name: each for kind in type(value).__mro__ for name, each in vars(kind).items()}
    methods = {name for name, each in members.items() if inspect.isfunction(each)}
    if is_field and any(name == "__iter__" or name[0] != "_" for name in methods - _MOVES):
        return {}
    slots = [name for name, each in members.items() if inspect.ismemberdescriptor(each)]
    fields = {
        name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)
    }
    fields |= getattr(value, "__dict__", {})
    return (
        fields if any(isinstance(each, Tensor | np.ndarray) for each in leaves_of(fields)) else {}
    )


def count_rows(batch: Any) -> int | None:
    """The number of samples in `batch`, or its first tensor's rows if its fields disagree."""
    if (rows := agreed_rows(batch)) is not None:
        return rows
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), None)


def agreed_rows(batch: Any) -> int | None:
    """The number of samples that all fields of `batch` have, if there is such a number."""
    if type(batch) in _PLAIN and len(batch) == 2:  # The usual case, on every step's path.
        features, labels = batch
        if type(features) is Tensor is type(labels):
            one, other = features.shape, labels.shape
            if one and other and one[0] == other[0]:
                return one[0]
    counts = _possible_rows(batch, is_field=False)
    if isinstance(batch, list) and batch and all(type(part) is tuple for part in batch):
        # Samples that were not collated, unless they are sub-batches with the same rows.
        return len(batch) if not counts or any(map(_is_scalar, batch[0])) else counts[0]
    if counts and counts[1:]:  # A field of plain numbers, such as labels, settles the matter.
        fields = [part for _, part in parts_of(batch) if type(part) in _PLAIN]
        sizes = {len(field) for field in fields if all(map(_is_scalar, field))}
        counts = [count for count in counts if count in sizes] or counts
    return counts[0] if counts else None


def _is_scalar(value: object) -> bool:
    return isinstance(value, Number) or (isinstance(value, Tensor) and not value.ndim)


def _possible_rows(batch: Any, is_field: bool) -> list[int] | None:
    """The likeliest first. None says nothing, and an empty list says that the fields disagree."""
    if isinstance(batch, PackedSequence):
        return [int(batch.batch_sizes[0])]
    if isinstance(batch, Tensor):
        return [batch.size(0)] if batch.ndim else None
    fields = [_possible_rows(part, is_field=True) for _, part in parts_of(batch)]
    known = [counts for counts in fields if counts is not None]
    agreed = [n for n in known[0] if all(n in counts for counts in known)] if known else None
    # A field that is a sequence holds either several inputs, or one entry for each sample.
    may_be_samples = agreed is not None or all(isinstance(p, Tensor) for _, p in parts_of(batch))
    if is_field and fields and type(batch) in _PLAIN and may_be_samples:
        return [*(agreed or ()), len(batch)]
    return agreed


def as_signed(tensor: Tensor) -> Tensor:
    """The same bits in a type that torch can index, which the wider unsigned ones are not."""
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """A copy of those rows."""
    if tensor.dtype in _SIGNED:
        return as_signed(tensor).index_select(0, rows).view(tensor.dtype)
    return tensor.index_select(0, rows)


def describe(batch: Any) -> str:
    """The form of `batch` for an error message, such as `tuple(float32[8, 4], int64[8])`."""
    if isinstance(batch, Tensor | np.ndarray):
        return f"{str(batch.dtype).removeprefix('torch.')}{list(batch.shape)}"
    parts = list(parts_of(batch))
    shown = [f"{k}=" * isinstance(k, str) + describe(v) for k, v in parts[:5] if v is not None]
    inside = ", ".join(shown + ["..."] * (len(parts) > 5))
    return f"{type(batch).__name__}({inside})" if parts else type(batch).__name__


def remember_the_original(tensor: Tensor, copy: Tensor) -> Tensor:
    """Let the GPU's `copy` remember `tensor`, so that `on_host` needs no sync."""
    copy.__dict__["_on_the_host"] = (tensor, count_writes(copy))
    return copy


def on_host(tensor: Tensor) -> Tensor:
    original, version = tensor.__dict__.get("_on_the_host", (None, None))
    return original if original is not None and version == count_writes(tensor) else tensor.cpu()


class _Unlocked:
    """The memory of a read-only array, without the flag that torch warns about."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def parts_of(batch: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(batch, PackedSequence):  # Its batch_sizes must stay on the CPU.
        return ((index, batch[index]) for index in (0, 2, 3))
    if isinstance(batch, tuple | list):
        return enumerate(batch)
    if isinstance(batch, Mapping):
        return iter(batch.items())
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return ((field.name, getattr(batch, field.name)) for field in dataclasses.fields(batch))
    return iter(())


def with_parts(batch: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(batch, tuple | list):
        parts = [changed.get(index, part) for index, part in enumerate(batch)]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if isinstance(batch, MutableMapping):
        clone = copy.copy(batch)
        for key, part in changed.items():
            clone[key] = part
        return clone
    if isinstance(batch, Mapping):
        return {**batch, **changed}
    record = copy.copy(batch)
    for name, part in changed.items():
        object.__setattr__(record, name, part)
    return record
