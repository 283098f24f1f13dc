"""Weighted sums of named tensors over the replicas, in one flat all-reduce."""

from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from asynctrain import Context, Plugin, Revised, TrainerStarted, hook

from ..tensors import Layout, ModelTensors, as_real, can_average

K = TypeVar("K")
V = TypeVar("V")


class Reducer:
    """One replica's side of a weighted all-reduce of named tensors.

    The tensors share one flat buffer, which grows when a replica first contributes a new one.
    Replicas may contribute different tensors, as when only some of them use a branch of the model.
    The buffer has a header, so the same all-reduce also sums the flags and the weights. The
    layout is kept in the plugin's state, under `key`.
    """

    def __init__(self, ctx: Context, model: ModelTensors, key: str) -> None:
        self.weight = 0.0
        """The total weight of all replicas in the last all-reduce."""
        self.weights: dict[str, float] = {}
        """For each tensor in the last all-reduce, the weight of the replicas that had it."""
        self.is_anyone_idle = False
        self._ctx, self.model, self._key = ctx, model, key
        self._filled: dict[str, bool] = {}
        """The tensors that are in the buffer ahead of time, and whether each had any values."""
        self._allocate(ctx.state.get(key, {}))

    def all_reduce(self, tensors: Mapping[str, Tensor], weight: float, flag: bool = False) -> bool:
        """Sum `weight` times the dense `tensors` over the replicas, for `divide` to read.

        A replica whose `weight` is 0 contributes nothing. Returns whether any replica set `flag`.
        """
        local = {name: as_real(tensor) for name, tensor in tensors.items()} if weight else {}
        while True:
            is_new = self._is_outdated(local)
            shares = [0.0 if is_new or name not in local else weight for name in self._sums]
            for (name, view), share in zip(self._sums.items(), shares, strict=True):
                if name in self._filled:
                    continue
                if share:
                    torch.mul(local[name].to(view), weight, out=view)
                else:
                    view.zero_()
            header = [is_new, flag, not weight, weight, *shares]
            self._header.copy_(torch.tensor(header, dtype=self._header.dtype))
            self._exchange()
            is_new, flagged, idle, self.weight, *shares = self._header.tolist()
            if not is_new:
                break
            self._extend_layout(local)
        self.weights = {n: share for n, share in zip(self._sums, shares, strict=True) if share}
        self.is_anyone_idle = bool(idle)
        return bool(flagged)

    def divide(self, name: str, by: float, into: Tensor) -> None:
        """Write the sum of the tensor `name`, divided by `by`, to `into`."""
        torch.div(self._sums[name], by, out=as_real(into))

    def load_buffers(self) -> None:
        """Set each of the model's buffers that was in the last all-reduce to its mean."""
        for name, buffer in self.model.buffers().items():
            if name in self.weights:
                # Through .data, since an update function may hold a graph that refers to it.
                own, mean = as_real(buffer.data), self._sums[name].div_(self.weights[name])
                if own.shape != mean.shape:
                    self.model.load(name, mean.to(own.dtype))
                    continue
                # Keep the old value where the mean differs only by rounding or overflow, so that
                # constants do not drift and masks do not become infinite.
                wide, rounding = own.to(mean.dtype), 4 * torch.finfo(mean.dtype).eps
                has_overflowed = mean.isinf() & (wide * self.weights[name] == mean)
                own.copy_(own.where(wide.isclose(mean, rounding, 0) | has_overflowed, mean))

    def _is_outdated(self, local: dict[str, Tensor]) -> bool:
        """Whether all replicas will have to agree on the layout, and sum again."""
        return any(self._shapes.get(name) != tensor.shape for name, tensor in local.items())

    def _exchange(self) -> None:
        self._ctx.all_reduce(self._flat)

    def _extend_layout(self, local: dict[str, Tensor]) -> None:
        """Agree with the other replicas on a layout that includes everyone's tensors."""
        shapes: dict[str, list[int]] = {}
        for theirs in self._ctx.all_gather({name: list(t.shape) for name, t in local.items()}):
            for name, shape in theirs.items():
                if shapes.setdefault(name, shape) != shape:
                    raise ValueError(
                        f"{name} cannot be averaged: it is {shapes[name]} in one replica and "
                        f"{shape} in another. Register such a buffer with persistent=False"
                    )
        self._allocate(self._ctx.state[self._key] | shapes)

    def _allocate(self, shapes: dict[str, list[int]]) -> None:
        # The layout is checkpointed. Across processes, an element's position decides the order of
        # its sum, so an exact resume needs the same positions.
        # Parameters come last, so that their end of the buffer can be sent while the rest waits.
        shapes = dict(sorted(shapes.items(), key=lambda entry: entry[0] in self.model.parameters))
        layout, self._ctx.state[self._key] = Layout(shapes), shapes
        head, model = 4 + len(shapes), self.model
        self._flat = torch.empty(head + layout.size, dtype=model.dtype, device=model.device)
        self._header, self._sums = self._flat[:head], layout.views(self._flat[head:])
        self._shapes = {name: view.shape for name, view in self._sums.items()}


def split_buffers(model: ModelTensors) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the buffers that can be averaged, and the tensors that cannot, such as counters."""
    buffers = model.buffers()
    floats = {name: buffer for name, buffer in buffers.items() if can_average(buffer)}
    others = {name: t for name, t in (buffers | model.trained()).items() if not can_average(t)}
    return floats, others


def gather_first(ctx: Context, local: dict[K, V]) -> dict[K, V]:
    """Return, for each key, the value from the first replica that has it.

    The values may be shared between replicas, so they must not be modified afterwards.
    """
    return {key: value for each in reversed(ctx.all_gather(local)) for key, value in each.items()}


def broadcast_counters(ctx: Context, model: ModelTensors, weight: float) -> None:
    """Copy the buffers that cannot be averaged from the first replica that had data."""
    counters = split_buffers(model)[1] if weight else {}
    for name, value in gather_first(ctx, {n: c.clone() for n, c in counters.items()}).items():
        model.load(name, value)


class Averaging(Plugin):
    """Gives each replica its `Reducer`s, unless it is alone and there is nothing to average."""

    sync = "lockstep"

    def __init__(self) -> None:
        self._models: dict[int, ModelTensors] = {}
        self._reducers: dict[tuple[int, str], Reducer] = {}

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._models.clear()
            self._reducers.clear()

    @hook(TrainerStarted)
    def start(self, event: TrainerStarted, ctx: Context) -> None:
        if ctx.replicas > 1:
            self._models[ctx.replica] = ModelTensors(ctx, self.name)

    @hook(Revised)
    def follow(self, event: Revised, ctx: Context) -> None:
        """An edit may have changed shapes."""
        for key in [key for key in ctx.state if key.startswith("layout")]:
            del ctx.state[key]
            self._reducers.pop((ctx.replica, key), None)

    def _reducer(
        self, ctx: Context, purpose: str | None = None, kind: type[Reducer] = Reducer
    ) -> Reducer:
        """Each purpose has a buffer of its own, so that no exchange carries another's tensors."""
        key = "layout" if purpose is None else f"layout of {purpose}"
        if (ctx.replica, key) not in self._reducers:
            self._reducers[ctx.replica, key] = kind(ctx, self._models[ctx.replica], key)
        return self._reducers[ctx.replica, key]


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
