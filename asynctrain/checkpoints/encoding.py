"""Copying state into a form that `torch.load(weights_only=True)` reads, and back."""

import io
from collections import Counter, OrderedDict, defaultdict, deque
from copy import deepcopy
from pathlib import Path, PurePath
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..batch import map_tensors
from ..errors import CheckpointError
from ..models.memory import is_strided
from ..models.sharded import is_sharded, is_split_by_rows, local, whole
from ..runtime.devices import can_pin, finish_work_on
from ..storage import Url, locate
from .shards import IN_THE_SHARDS, Piece

_TAG = "__asynctrain__"
_PLAIN = {type(None), bool, int, float, complex, str}
_PLAIN |= {torch.dtype, torch.device, torch.Size, torch.qscheme}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}

# torch allows its other schemes of quantization by itself. Quantized embeddings have this one.
_BY_FLOATS = torch.per_channel_affine_float_qparams
torch.serialization.add_safe_globals([(cast(Any, _BY_FLOATS), str(_BY_FLOATS))])


class StateCopier:
    """Makes copies that training cannot alter. Each `freeze` overwrites the last one's tensors.

    Writing to fresh memory takes five times as long, and training waits for this.
    """

    def __init__(self) -> None:
        self.pieces: dict[str, Piece] = {}
        """This process's rows of the sharded tensors in the last state, by their keys."""
        self._spare: dict[str, Tensor] = {}
        self._used: dict[str, Tensor] = {}
        self._loadable: set[object] = set()
        self._copying_from: set[torch.device] = set()

    def freeze(self, state: dict[str, Any]) -> dict[str, Any]:
        self._spare, self._used, self.pieces = self._used, {}, {}
        try:
            return {name: self._copy(value, name) for name, value in state.items()}
        finally:
            self._spare = {}
            while self._copying_from:
                finish_work_on(self._copying_from.pop())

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
        if kind in (np.ndarray, np.memmap) and value.dtype.kind in "biufc":
            return {_TAG: "ndarray", "tensor": map_tensors(np.array(value))}
        if kind is Url:
            return {_TAG: "url", "url": str(value)}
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
        if not is_strided(tensor):
            return self._copy_odd_tensor(tensor, where)
        copy = self._spare.pop(where, None)
        form, is_pinned = (tensor.shape, tensor.dtype), can_pin(tensor.device)
        if copy is None or (copy.shape, copy.dtype) != form:
            copy = torch.empty_like(tensor, device="cpu", pin_memory=is_pinned)
        self._used[where] = copy
        if is_pinned:  # The copies are queued, and waited for together.
            self._copying_from.add(tensor.device)
        return copy.copy_(tensor, non_blocking=is_pinned)

    def _copy_odd_tensor(self, tensor: Tensor, where: str) -> Tensor:
        """The first of each kind is tried out, or the resume would be the first to refuse it."""
        try:
            copy = deepcopy(tensor) if tensor.is_cpu else tensor.cpu()
            if (kind := (type(copy), copy.layout, copy.dtype)) not in self._loadable:
                torch.save(copy, file := io.BytesIO())
                torch.load(io.BytesIO(file.getvalue()), weights_only=True)
                self._loadable.add(kind)
        except Exception as error:
            raise CheckpointError(
                f"{where} is a {type(tensor).__name__} of {tensor.dtype}, which a checkpoint could "
                "not load without unpickling. Give its class to "
                "torch.serialization.add_safe_globals, or keep it out of the state_dict()"
            ) from error
        return copy


class _Rehearsal(StateCopier):
    def _copy_tensor(self, tensor: Tensor, where: str) -> Tensor:
        return tensor if is_strided(tensor) else self._copy_odd_tensor(tensor, where)

    def _copy_sharded(self, tensor: Tensor, where: str) -> Tensor:
        return tensor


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
            return locate(value["url"])
        case "path":
            return Path(value["path"])
    return type(value)((key, thaw(part)) for key, part in value.items())
