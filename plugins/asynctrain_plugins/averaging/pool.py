"""Weighted sums of named tensors over the replicas, in one flat all-reduce."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from asynctrain import Context

from ..tensors import Layout, ModelTensors, can_average, real

K = TypeVar("K")
V = TypeVar("V")


class Pool:
    """One replica's side. A tensor gets its place in the flat vector when first it is offered.

    Replicas may offer different tensors, as when a branch of the model is used by only some.
    """

    def __init__(self, ctx: Context, model: ModelTensors) -> None:
        self.weight = 0.0
        self.weights: dict[str, float] = {}
        """For each tensor that anyone offered, the weight of those who did."""
        self.is_anyone_idle = False
        self._ctx, self._model = ctx, model
        self._lay_out(ctx.state.get("layout", {}))

    def add_up(self, tensors: Mapping[str, Tensor], weight: float, flag: bool = False) -> bool:
        """Offer dense `tensors`, unless `weight` is 0. Returns whether anyone raised the flag."""
        offered = {name: real(tensor) for name, tensor in tensors.items()} if weight else {}
        while True:
            new = {n: list(t.shape) for n, t in offered.items() if self._shapes.get(n) != t.shape}
            shares = [0.0 if new or name not in offered else weight for name in self._sums]
            for (name, view), share in zip(self._sums.items(), shares, strict=True):
                if share:
                    torch.mul(offered[name].to(view), weight, out=view)
                else:
                    view.zero_()
            header = [bool(new), flag, not weight, weight, *shares]
            self._header.copy_(torch.tensor(header, dtype=self._header.dtype))
            self._ctx.all_reduce(self._flat)
            is_new, flagged, idle, self.weight, *shares = self._header.tolist()
            if not is_new:
                break
            self._make_room(offered)
        self.weights = {n: share for n, share in zip(self._sums, shares, strict=True) if share}
        self.is_anyone_idle = bool(idle)
        return bool(flagged)

    def divide(self, name: str, by: float, into: Tensor) -> None:
        torch.div(self._sums[name], by, out=real(into))

    def load_buffers(self) -> None:
        """Give each buffer that was offered its mean."""
        for name, buffer in self._model.buffers().items():
            if name in self.weights:
                own, mean = real(buffer), self._sums[name].div_(self.weights[name])
                if own.shape != mean.shape:
                    self._model.load(name, mean.to(own.dtype))
                    continue
                # A constant must not drift by the rounding of its mean, nor a mask's overflow.
                wide, rounding = own.to(mean.dtype), 4 * torch.finfo(mean.dtype).eps
                has_overflowed = mean.isinf() & (wide * self.weights[name] == mean)
                own.copy_(own.where(wide.isclose(mean, rounding, 0) | has_overflowed, mean))

    def _make_room(self, offered: dict[str, Tensor]) -> None:
        shapes: dict[str, list[int]] = {}
        for theirs in self._ctx.all_gather({name: list(t.shape) for name, t in offered.items()}):
            for name, shape in theirs.items():
                if shapes.setdefault(name, shape) != shape:
                    raise ValueError(
                        f"{name} cannot be averaged: it is {shapes[name]} in one replica and "
                        f"{shape} in another. Register such a buffer with persistent=False"
                    )
        self._lay_out(self._ctx.state["layout"] | shapes)

    def _lay_out(self, shapes: dict[str, list[int]]) -> None:
        # Checkpointed, since across processes a number's place decides the order of its sum.
        layout, self._ctx.state["layout"] = Layout(shapes), shapes
        size, model = layout.size + 4 + len(shapes), self._model
        self._flat = torch.empty(size, dtype=model.dtype, device=model.device)
        self._sums, self._header = (
            layout.views(self._flat[: layout.size]),
            self._flat[layout.size :],
        )
        self._shapes = {name: view.shape for name, view in self._sums.items()}


def split_buffers(model: ModelTensors) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Those that have a mean, and those that do not, such as counters."""
    buffers = model.buffers()
    floats = {name: buffer for name, buffer in buffers.items() if can_average(buffer)}
    return floats, {name: buffer for name, buffer in buffers.items() if name not in floats}


def first_offers(ctx: Context, offer: dict[K, V]) -> dict[K, V]:
    """For each key, the value of the first replica that has one. Nobody may alter it later."""
    return {key: value for each in reversed(ctx.all_gather(offer)) for key, value in each.items()}


def share_counters(ctx: Context, model: ModelTensors, weight: float) -> None:
    """Buffers that have no mean become the first contributor's."""
    counters = split_buffers(model)[1] if weight else {}
    for name, value in first_offers(ctx, {n: c.clone() for n, c in counters.items()}).items():
        model.load(name, value)
