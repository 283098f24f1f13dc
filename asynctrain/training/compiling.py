"""A replica's model under torch.compile, and what CUDA graphs need from whoever calls it."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from ..batch import map_tensors, tensors_in
from ..loss import Scored
from ..runtime.devices import Device
from ..torch_compat import make_room_for_graphs
from .optimizers import Gradients

_MAX_SHAPES = 64

_replaying: "WeakSet[Compiled]" = WeakSet()


class Compiled:
    def __init__(self, model: nn.Module, mode: bool | str, device: Device) -> None:
        self._model = torch.compile(model, mode=mode if isinstance(mode, str) else None)
        self._shapes: set[object] = set()
        self._replays = device.where.type == "cuda" and mode in ("reduce-overhead", "max-autotune")
        self._device = device
        if self._replays:
            _replaying.add(self)
            make_room_for_graphs()

    def for_an_update(self) -> Any:
        if self._replays:
            torch.compiler.cudagraph_mark_step_begin()
        return self._model

    def keep(self, gradients: Gradients, scored: Scored, is_the_first: bool) -> None:
        """After each batch. Any copy of the model replays its graphs in the same memory."""
        if self._replays:
            for kept in (scored.scalars, scored.observations):
                kept.update(map_tensors(kept, Tensor.clone))
            if is_the_first:  # Later batches add to these.
                gradients.refresh()
                gradients.move_to_new_memory()
            if len(_replaying) > 1:  # The next may be on another stream.
                self._device.synchronize()

    def must_be_alone(self, loss: object, batches: tuple[Any, ...]) -> bool:
        """Compiling rewinds the generator under other threads, and graphs share one step count."""
        known = len(self._shapes)
        if known < _MAX_SHAPES:
            self._shapes.add((loss, *(tensor.shape for tensor in tensors_in(batches))))
        return self._replays or len(self._shapes) > known
