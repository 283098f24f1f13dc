"""Two stages of one's own, a function and a class, in a chain that learns a checkerboard."""

import asyncio
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asynctrain import (
    Arrays,
    DeltaGroup,
    DeltaOptimizer,
    Orchestrator,
    Recipe,
    Stage,
    accuracy,
    supervised,
)
from asynctrain_plugins.stages import L2, LearningRate


def cautious(weight: Tensor, original_delta: Tensor, delta: Tensor) -> Tensor:
    """Moves only the elements where the stages so far agree with the gradient's sign."""
    return delta * (delta * original_delta > 0)


class SignOfMean(Stage):
    """Gives the sign of a moving mean. Its option is per group, and its state is checkpointed."""

    def __init__(self, decay: float = 0.9) -> None:
        super().__init__(decay=decay)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            means = group.state("mean")
            torch._foreach_lerp_(means, group.deltas, 1 - group.options["decay"])
            group.replace(torch._foreach_sign(means))


async def main() -> None:
    x = torch.randn(3000, 2)
    y = (x[:, 0] * x[:, 1] > 0).long()
    recipe = Recipe(
        model=lambda: nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)),
        optimizer=lambda model: DeltaOptimizer(
            model.parameters(), SignOfMean(), cautious, L2(0.01), LearningRate(0.02)
        ),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98),
        loss=supervised(F.cross_entropy, metrics={"accuracy": accuracy}),
    )
    result = await Orchestrator(recipe).fit(
        Arrays(x[:2000], y[:2000], batch_size=50, shuffle=True),
        validation=Arrays(x[2000:], y[2000:], batch_size=500),
        epochs=5,
    )
    print(f"held-out accuracy: {result.metrics['accuracy']:.4f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    asyncio.run(main())
