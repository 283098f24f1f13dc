"""An exponential moving average of the weights."""

import torch
from torch import Tensor, nn

from asynctrain import Context, Plugin, PostUpdate, TrainerEnded, hook

from .checks import check_fraction


class WeightAverage(Plugin):
    """Keeps `average = decay * average + (1 - decay) * weights`, from the first applied update.

    The model gets the average when training ends: after the last checkpoint, so a resume goes on
    from the raw weights, and before the final validation. Buffers, such as batch norm's, are
    averaged too.
    """

    def __init__(self, decay: float = 0.999) -> None:
        self.decay = check_fraction("decay", decay, 0.999)

    @hook(PostUpdate)
    def update(self, event: PostUpdate, ctx: Context) -> None:
        if event.skipped:
            return
        averages = ctx.state
        for name, tensor in _moving(ctx.model).items():
            # In half precision, a step of a thousandth would be rounded away.
            live = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
            if name not in averages:
                averages[name] = live.clone()
            else:
                averages[name] = averages[name].to(live.device).lerp_(live, 1 - self.decay)

    @hook(TrainerEnded)
    def apply(self, event: TrainerEnded, ctx: Context) -> None:
        for name, tensor in _moving(ctx.model).items():
            if name in ctx.state:
                # A mask's infinities average to NaN.
                average = ctx.state[name].to(tensor.device)
                tensor.detach().copy_(average.where(tensor.isfinite(), tensor.detach()))


def _moving(model: nn.Module) -> dict[str, Tensor]:
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    buffers = {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.is_floating_point() and name not in module._non_persistent_buffers_set
    }
    return trained | buffers
