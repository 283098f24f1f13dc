"""A moving average of the weights."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from asynctrain import Context, GradientsReady, Members, Plugin, PostUpdate, Revised, hook

from .checks import check_fraction
from .tensors import is_trained

_COUNTS = ".counts"  # No tensor has such a name. It holds the lengths of the young averages.


class WeightAverage(Plugin):
    """Keeps a moving average of the weights, which the run shows in place of those that train.

    It is the plain mean of the first `1 / (1 - decay)` applied updates, and from then on `average =
    decay * average + (1 - decay) * weights`. Floating-point buffers, such as batch norm's, are
    averaged too. A parameter that is frozen throughout is left as it is.

    `run.restore` starts the average afresh, and an edit does so for the tensors that it changes.

    Args:
        decay: How much of the old average each update keeps.

    Raises:
        ValueError: `decay` is not strictly between 0 and 1.
    """

    def __init__(self, decay: float = 0.999) -> None:
        self.decay = check_fraction("decay", decay, 0.999)
        self._members: dict[int, Members] = {}

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._members = {}

    @hook(GradientsReady)
    def include(self, event: GradientsReady, ctx: Context) -> None:
        """Start the average of a newly unfrozen parameter at its value before this update."""
        averages = ctx.state
        for name, parameter in self._refreshed(ctx).parameters.items() if averages else ():
            if parameter.grad is not None and name not in averages:
                _start(ctx, name, parameter)

    @hook(PostUpdate)
    def update(self, event: PostUpdate, ctx: Context) -> None:
        if event.skipped and not ctx.has_stepped:
            return
        averages = ctx.state
        counts = averages.setdefault(_COUNTS, {})
        for name, tensor in _to_average(self._refreshed(ctx), averages).items():
            if name not in averages or averages[name].shape != tensor.shape:
                _start(ctx, name, tensor)
                continue
            share, count = 1 - self.decay, counts.pop(name, None)
            if count is not None and 1 / (count + 1) > share:
                share, counts[name] = 1 / (count + 1), count + 1
            averages[name] = averages[name].to(tensor.device).lerp_(_widened(tensor), share)

    @hook(Revised)
    def forget(self, event: Revised, ctx: Context) -> None:
        _drop(ctx, list(ctx.state) if event.restored else event.changed)

    def shown_weights(self, ctx: Context) -> dict[str, Tensor]:
        """Entries that are not finite are kept, since a mask's infinities average to NaN."""
        averages, known = ctx.state, self._members.get(ctx.replica)
        # It is not live before its run has begun, or after that is over.
        is_live = known is not None and known.model is ctx.model
        members = self._refreshed(ctx) if is_live else Members(ctx.model)
        return {
            name: averages[name].to(tensor.device).where(tensor.isfinite(), tensor.detach())
            for name, tensor in _to_average(members, averages).items()
            if name in averages and averages[name].shape == tensor.shape
        }

    def _refreshed(self, ctx: Context) -> Members:
        """It drops the average of a parameter that a hook has replaced."""
        if (members := self._members.get(ctx.replica)) is None:
            members = self._members[ctx.replica] = Members(ctx.model)
        before = members.parameters
        members.refresh()
        if members.parameters is not before:
            _drop(ctx, [n for n, p in members.parameters.items() if before.get(n, p) is not p])
        return members


def _to_average(members: Members, averaged: dict[str, Tensor]) -> dict[str, Tensor]:
    found = {name: p for name, p in members.parameters.items() if is_trained(p) or name in averaged}
    for name, place in members.buffers.items():
        if (buffer := getattr(*place)) is not None and buffer.is_floating_point():
            found[name] = buffer
    return {name: tensor for name, tensor in found.items() if not is_lazy(tensor)}


def _start(ctx: Context, name: str, tensor: Tensor) -> None:
    ctx.state[name] = _widened(tensor).clone()
    ctx.state.setdefault(_COUNTS, {})[name] = 1


def _drop(ctx: Context, names: Iterable[str]) -> None:
    for name in names:
        ctx.state.pop(name, None)


def _widened(tensor: Tensor) -> Tensor:
    """To float32, since in half precision the average's small steps would be rounded away."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
