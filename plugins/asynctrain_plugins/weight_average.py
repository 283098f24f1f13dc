"""A moving average of the weights."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import torch
from torch import Tensor, nn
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
        self._tensors: dict[int, _Tensors] = {}

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._tensors = {}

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
        for name, tensor in self._refreshed(ctx).to_average(averages).items():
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
        averages, tensors = ctx.state, self._tensors.get(ctx.replica)
        if tensors is None or tensors.model is not ctx.model:  # Its run has not begun, or is over.
            tensors = _Tensors(ctx.model)
        _drop(ctx, tensors.refresh())
        return {
            name: averages[name].to(tensor.device).where(tensor.isfinite(), tensor.detach())
            for name, tensor in tensors.to_average(averages).items()
            if name in averages and averages[name].shape == tensor.shape
        }

    def _refreshed(self, ctx: Context) -> "_Tensors":
        """It drops the average of a parameter that a hook has replaced."""
        if ctx.replica not in self._tensors:
            self._tensors[ctx.replica] = _Tensors(ctx.model)
        _drop(ctx, self._tensors[ctx.replica].refresh())
        return self._tensors[ctx.replica]


class _Tensors:
    """A replica's parameters and buffers by name, which are listed again only after a change."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters: dict[str, Tensor] = {}
        self.model, self._members = model, Members(model)
        self._listed: list[Tensor] | None = None

    def refresh(self) -> list[str]:
        """Return the names that have another parameter now."""
        self._members.refresh()
        if self._listed is self._members.parameters:
            return []
        before, self._listed = self.parameters, self._members.parameters
        self.parameters = dict(self.model.named_parameters())
        paths = {module: path for path, module in self.model.named_modules()}
        self._buffers = {f"{paths[m]}.{n}".lstrip("."): (m, n) for m, n in self._members.buffers}
        return [
            name for name, each in self.parameters.items() if before.get(name, each) is not each
        ]

    def to_average(self, averaged: dict[str, Tensor]) -> dict[str, Tensor]:
        found = {
            name: p for name, p in self.parameters.items() if is_trained(p) or name in averaged
        }
        for name, place in self._buffers.items():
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
