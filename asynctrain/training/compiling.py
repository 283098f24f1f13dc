"""A replica's model under torch.compile, and what CUDA graphs need from whoever calls it."""

from collections import defaultdict
from threading import Lock
from typing import Any

import torch
from torch import nn

from ..batch import tensors_in
from ..runtime.devices import Device
from .gradients import Gradients

_MAX_SHAPES = 64


class Compiled:
    def __init__(self, model: nn.Module, mode: bool | str, device: Device) -> None:
        self._model = torch.compile(model, mode=mode if isinstance(mode, str) else None)
        self._shapes: set[object] = set()
        self._replays = device.where.type == "cuda" and mode in ("reduce-overhead", "max-autotune")
        if self._replays:
            _make_room_for_graphs()

    def for_an_update(self) -> Any:
        if self._replays:
            torch.compiler.cudagraph_mark_step_begin()
        return self._model

    def keep(self, gradients: Gradients) -> None:
        """Before an update's second batch, whose replay would overwrite the first one's results."""
        if self._replays:
            gradients.move_to_new_memory()

    def may_compile_for(self, batches: tuple[Any, ...]) -> bool:
        known = len(self._shapes)
        if known < _MAX_SHAPES:
            self._shapes.add(tuple(tensor.shape for tensor in tensors_in(batches)))
        return len(self._shapes) > known


def _make_room_for_graphs() -> None:
    """Some versions of torch keep graphs only for the thread that first imported this module."""
    from torch._inductor.cudagraph_trees import local

    locks: dict[int, object] = defaultdict(Lock)
    for name, value in (("tree_manager_containers", {}), ("tree_manager_locks", locks)):
        if not hasattr(local, name):
            setattr(local, name, value)
            torch._C._stash_obj_in_tls(name, value)
