"""An exponential moving average of the weights."""

from collections.abc import Container

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from asynctrain import (
    Context,
    GradientsReady,
    Members,
    Plugin,
    PostUpdate,
    Revised,
    TrainerEnded,
    hook,
)

from .checks import check_fraction
from .tensors import is_trained


class WeightAverage(Plugin):
    """Keeps an exponential moving average of the weights, and gives it to the model at the end.

    Starting from the first applied update, it keeps `average = decay * average + (1 - decay) *
    weights`. Floating-point buffers, such as batch norm's, are averaged too. A parameter that is
    frozen throughout is left as it is.

    The model gets the average after the last checkpoint and before the final validation, so a
    resume continues from the raw weights. `run.restore` starts the average afresh, and `run.edit`
    does so for the tensors that it changes.

    Args:
        decay: How much of the old average each update keeps.

    Raises:
        ValueError: `decay` is not strictly between 0 and 1.
    """

    def __init__(self, decay: float = 0.999) -> None:
        self.decay = check_fraction("decay", decay, 0.999)

    @hook(GradientsReady)
    def include(self, event: GradientsReady, ctx: Context) -> None:
        """Start the average of a newly unfrozen parameter at its value before this update."""
        averages = ctx.state
        for name, parameter in ctx.model.named_parameters() if averages else ():
            if parameter.grad is not None and name not in averages:
                averages[name] = _at_least_float32(parameter).clone()

    @hook(PostUpdate)
    def update(self, event: PostUpdate, ctx: Context) -> None:
        if event.skipped and not ctx.has_stepped:
            return
        averages = ctx.state
        for name, tensor in _tensors_to_average(ctx.model, averages).items():
            live = _at_least_float32(tensor)
            if name not in averages or averages[name].shape != live.shape:
                averages[name] = live.clone()
            else:
                averages[name] = averages[name].to(live.device).lerp_(live, 1 - self.decay)

    @hook(Revised)
    def forget(self, event: Revised, ctx: Context) -> None:
        for name in list(ctx.state) if event.restored else event.changed:
            ctx.state.pop(name, None)

    @hook(TrainerEnded)
    def apply(self, event: TrainerEnded, ctx: Context) -> None:
        for name, tensor in _tensors_to_average(ctx.model, ctx.state).items():
            if name in ctx.state and ctx.state[name].shape == tensor.shape:
                # Keep the entries that are not finite, since a mask's infinities average to NaN.
                average = ctx.state[name].to(tensor.device)
                tensor.detach().copy_(average.where(tensor.isfinite(), tensor.detach()))


def _at_least_float32(tensor: Tensor) -> Tensor:
    """Widen half precision, in which the average's small steps would be rounded away."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def _tensors_to_average(model: nn.Module, averaged: Container[str]) -> dict[str, Tensor]:
    trained = {name: p for name, p in model.named_parameters() if is_trained(p) or name in averaged}
    saved = set(Members(model).buffers)
    buffers = {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.is_floating_point() and (module, name) in saved
    }
    return {name: tensor for name, tensor in (trained | buffers).items() if not is_lazy(tensor)}
