"""An exponential moving average of the weights."""

from collections.abc import Container

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from asynctrain import Context, GradientsReady, Plugin, PostUpdate, TrainerEnded, hook

from .checks import check_fraction
from .tensors import is_trained


class WeightAverage(Plugin):
    """Keeps `average = decay * average + (1 - decay) * weights`, from the first applied update.

    The model gets the average when training ends: after the last checkpoint, so a resume goes on
    from the raw weights, and before the final validation. Buffers, such as batch norm's, are
    averaged too. A parameter that never has a gradient is left as it is.
    """

    def __init__(self, decay: float = 0.999) -> None:
        self.decay = check_fraction("decay", decay, 0.999)

    @hook(GradientsReady)
    def include(self, event: GradientsReady, ctx: Context) -> None:
        """A parameter that has been frozen until now has had its present value for an average."""
        averages = ctx.state
        for name, parameter in ctx.model.named_parameters() if averages else ():
            if parameter.grad is not None and name not in averages:
                averages[name] = _widened(parameter).clone()

    @hook(PostUpdate)
    def update(self, event: PostUpdate, ctx: Context) -> None:
        if event.skipped:
            return
        averages = ctx.state
        for name, tensor in _moving(ctx.model, averages).items():
            live = _widened(tensor)
            if name not in averages or averages[name].shape != live.shape:
                averages[name] = live.clone()
            else:
                averages[name] = averages[name].to(live.device).lerp_(live, 1 - self.decay)

    @hook(TrainerEnded)
    def apply(self, event: TrainerEnded, ctx: Context) -> None:
        for name, tensor in _moving(ctx.model, ctx.state).items():
            if name in ctx.state and ctx.state[name].shape == tensor.shape:
                # A mask's infinities average to NaN.
                average = ctx.state[name].to(tensor.device)
                tensor.detach().copy_(average.where(tensor.isfinite(), tensor.detach()))


def _widened(tensor: Tensor) -> Tensor:
    """In half precision, a step of a thousandth would be rounded away."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def _moving(model: nn.Module, averaged: Container[str]) -> dict[str, Tensor]:
    trained = {name: p for name, p in model.named_parameters() if is_trained(p) or name in averaged}
    buffers = {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.is_floating_point() and name not in module._non_persistent_buffers_set
    }
    return {name: tensor for name, tensor in (trained | buffers).items() if not is_lazy(tensor)}
