"""A plugin in a package of its own. Once it is installed, plugins=["spike_guard"] finds it."""

from dataclasses import dataclass

import torch

from asynctrain import Context, GradientsReady, Plugin, hook


@dataclass(frozen=True)
class Spike:
    """Published for each update that is skipped."""

    replica: int
    step: int
    norm: float


class SpikeGuard(Plugin):
    """Skips an update whose gradients are `factor` times as long as they have lately been."""

    def __init__(self, factor: float = 10.0) -> None:
        self.factor = factor

    @hook(GradientsReady)
    def check(self, event: GradientsReady, ctx: Context) -> None:
        gradients = [p.grad for p in ctx.model.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).item()
        usual = ctx.state.get("usual") or norm  # ctx.state is per replica, and is checkpointed.
        if norm > self.factor * usual:
            ctx.skip_update()
            ctx.publish(Spike(event.replica, event.step, norm))
        if 0 < norm < torch.inf:
            ctx.state["usual"] = 0.9 * usual + 0.1 * min(norm, self.factor * usual)
