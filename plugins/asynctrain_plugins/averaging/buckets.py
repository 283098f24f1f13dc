"""Summing gradients over processes while the backward pass is still computing others."""

from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from asynctrain import Context

from ..tensors import ModelTensors, as_real
from .reducer import Reducer

BUCKET_BYTES = 8 * 2**20


class BucketReducer(Reducer):
    """Sums its buffer a bucket at a time, from the end, as a backward pass fills it.

    Every process sends the same buckets in the same order, whether it has `begun` early or not. So
    the sums have the same bits either way, and a process that has no data need not know.
    """

    def __init__(self, ctx: Context, model: ModelTensors, key: str) -> None:
        self._hooks: list[RemovableHandle] = []
        self._under_way: list[Future[None]] = []
        self._is_spoiled = False
        self._early_weight = 0.0
        super().__init__(ctx, model, key)

    def begin(self, weight: float, factor: float) -> None:
        """Call just before the last backward pass of an update."""
        self._early_weight = weight
        parameters = dict(self._ctx.model.named_parameters())
        for name, view in self._sums.items():
            if (parameter := parameters.get(name)) is None:
                continue
            if parameter.requires_grad:
                # Registered anew each time, so that it comes after any hook of the user's.
                arrive = partial(self._arrive, name, factor)
                self._hooks.append(parameter.register_post_accumulate_grad_hook(arrive))
            elif parameter.grad is None:
                view.zero_()
                self._filled[name] = False

    def _arrive(self, name: str, factor: float, parameter: Tensor) -> None:
        gradient, view = parameter.grad, self._sums[name]
        if name in self._filled:  # As when two checkpointed segments share a weight.
            self._is_spoiled = True
        elif gradient is not None and not gradient.is_sparse:
            values = as_real(gradient if factor == 1 else gradient * factor)
            if values.shape == view.shape:
                torch.mul(values.to(view), self._early_weight, out=view)
                self._filled[name] = True
                self._send_the_full_buckets()

    def _send_the_full_buckets(self) -> None:
        while self._unfilled and self._unfilled[-1] in self._filled:
            self._full_from = int(self._sums[self._unfilled.pop()].storage_offset())
        while self._unsent[-1].storage_offset() >= self._full_from:  # The header's never is.
            bucket = self._unsent.pop()
            stream = _stream_of(bucket)
            filled = stream and stream.record_event()
            self._under_way.append(self._ctx.offload(self._send, bucket, filled))

    def _send(self, bucket: Tensor, filled: Any) -> None:
        if filled is not None:
            filled.synchronize()
        self._ctx.all_reduce(bucket)
        if filled is not None:
            _stream_of(bucket).synchronize()

    def _is_outdated(self, local: dict[str, Tensor]) -> bool:
        is_wrong = any((name in local) != had_values for name, had_values in self._filled.items())
        return is_wrong or self._is_spoiled or super()._is_outdated(local)

    def _exchange(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        while self._under_way:
            self._ctx.wait_for(self._under_way.pop(0))
        while self._unsent:
            self._ctx.all_reduce(self._unsent.pop())
        self._start_afresh()

    def _allocate(self, shapes: dict[str, list[int]]) -> None:
        super()._allocate(shapes)
        size = BUCKET_BYTES // self._flat.element_size()
        ends = range(len(self._flat), 0, -size)
        self._buckets = [self._flat[max(end - size, 0) : end] for end in reversed(ends)]
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._filled.clear()
        self._unsent, self._unfilled = list(self._buckets), list(self._sums)
        self._full_from, self._is_spoiled = len(self._flat), False


def _stream_of(tensor: Tensor) -> Any:
    """This thread's stream on its device, if there are streams."""
    backend = torch.get_device_module(tensor.device)
    has_streams = hasattr(backend, "Stream") and not tensor.is_cpu
    return backend.current_stream(tensor.device) if has_streams else None
