"""Copying state into a form that `torch.load(weights_only=True)` reads, and back."""

from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import CheckpointError
from ..models.sharded import is_sharded, is_split_by_rows, local, whole
from ..storage import Url
from .shards import IN_THE_SHARDS, Piece

_TAG = "__asynctrain__"
_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size)
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}


class Freezer:
    """Makes copies that training cannot alter. Each `freeze` overwrites the last one's tensors.

    Writing to fresh memory takes five times as long, and training waits for this.
    """

    def __init__(self) -> None:
        self.pieces: dict[str, Piece] = {}
        """This process's rows of the sharded tensors in the last state, by their keys."""
        self._spare: dict[str, Tensor] = {}
        self._used: dict[str, Tensor] = {}

    def freeze(self, state: dict[str, Any]) -> dict[str, Any]:
        self._spare, self._used, self.pieces = self._used, {}, {}
        try:
            return {name: self._copy(value, name) for name, value in state.items()}
        finally:
            self._spare = {}

    def _copy(self, value: Any, where: str) -> Any:
        if type(value) in _PLAIN:
            return value
        if is_sharded(value):
            return self._copy_sharded(value.detach(), where)
        if isinstance(value, Tensor):
            return self._copy_tensor(value.detach(), where)
        if isinstance(value, np.generic):
            return self._copy(value.item(), where)
        # By exact type: a subclass would come back as its base, and fail only after the resume.
        kind: Any = type(value)
        if kind in (dict, OrderedDict, Counter, defaultdict):
            items = {
                self._copy(k, where): self._copy(v, f"{where}[{k!r}]") for k, v in value.items()
            }
            if kind is not defaultdict:
                return kind(items)
            if value.default_factory in _FACTORIES.values():
                return {_TAG: "defaultdict", "items": items, "of": value.default_factory.__name__}
        if kind in (list, tuple, set, deque):
            parts = [self._copy(part, f"{where}[{index}]") for index, part in enumerate(value)]
            if kind is deque:
                return {_TAG: "deque", "items": parts, "maxlen": value.maxlen}
            return kind(parts)
        if kind is bytes:  # torch.load refuses empty ones.
            return {_TAG: "bytes", "hex": value.hex()}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return {_TAG: "ndarray", "tensor": torch.from_numpy(value.copy())}
        if kind is Url:
            return {_TAG: "url", "url": value.text}
        if isinstance(value, PurePath):
            return {_TAG: "path", "path": str(value)}
        raise CheckpointError(
            f"{where} is a {type(value).__name__}, which a checkpoint could not load without "
            "unpickling. Keep state as tensors, arrays, numbers, strings and plain dicts and lists"
        )

    def _copy_sharded(self, tensor: Tensor, where: str) -> Tensor | str:
        if not is_split_by_rows(tensor):
            return self._copy_tensor(whole(tensor), where)
        self.pieces[where] = Piece(self._copy_tensor(local(tensor), where), list(tensor.shape))
        return IN_THE_SHARDS + where

    def _copy_tensor(self, tensor: Tensor, where: str) -> Tensor:
        if tensor.layout is not torch.strided:
            return tensor.to("cpu", copy=True)
        copy = self._spare.pop(where, None)
        form = (tensor.shape, tensor.dtype)
        if copy is None or (copy.shape, copy.dtype) != form:
            copy = torch.empty_like(tensor, device="cpu")
        self._used[where] = copy
        return copy.copy_(tensor)


class _Rehearsal(Freezer):
    def _copy_tensor(self, tensor: Tensor, where: str) -> Tensor:
        return tensor

    _copy_sharded = _copy_tensor


def check_savable(value: Any, name: str) -> None:
    """Raise the CheckpointError that saving `value` would, without copying its tensors."""
    _Rehearsal().freeze({name: value})


def thaw(value: Any) -> Any:
    """Undo what `freeze` did to the types that torch.load refuses."""
    if type(value) in (list, tuple):
        return type(value)(map(thaw, value))
    if type(value) not in (dict, OrderedDict):
        return value
    match value.get(_TAG):
        case "deque":
            return deque(thaw(value["items"]), value["maxlen"])
        case "defaultdict":
            return defaultdict(_FACTORIES[value["of"]], thaw(value["items"]))
        case "bytes":
            return bytes.fromhex(value["hex"])
        case "ndarray":
            return value["tensor"].numpy()
        case "url":
            return Url(value["url"])
        case "path":
            return Path(value["path"])
    return type(value)((key, thaw(part)) for key, part in value.items())
