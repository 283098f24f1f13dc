"""Stages that change the length of the deltas, and not their direction."""

from collections.abc import Sequence

import torch
from torch import nn

from asynctrain import DeltaGroup

from .options import CheckedStage


class LearningRate(CheckedStage):
    """Multiplies each delta by `lr`.

    Schedulers and `set_learning_rate` act on the first `LearningRate` in a chain.

    Args:
        lr: The learning rate, at least 0.

    Raises:
        ValueError: An option has the wrong type or is out of range.
    """

    def __init__(self, lr: float = 1e-3) -> None:
        super().__init__(lr=lr)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            group.scale(group.options["lr"])


class ClipNorm(CheckedStage):
    """Scales the deltas down when their total norm exceeds `max_norm`.

    The norm is taken over all parameter groups together.

    Args:
        max_norm: The largest norm to allow, above 0.
        norm_type: The order of the norm, above 0 or `math.inf`. A group cannot override it.

    Raises:
        ValueError: An option has the wrong type or is out of range.
    """

    def __init__(self, max_norm: float, *, norm_type: float = 2.0) -> None:
        super().__init__(max_norm=max_norm)
        # This is not a per-group option, because one norm is taken over all groups.
        self._norm_type = self.check("norm_type", norm_type)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        every = [delta for group in groups for delta in group.deltas]
        norm = nn.utils.get_total_norm(every, self._norm_type)
        for group in groups:
            # The factor stays a tensor, since reading it would wait for a GPU.
            factor = (group.options["max_norm"] / (norm + 1e-6)).clamp(max=1.0)
            group.replace(torch._foreach_mul(group.deltas, factor.to(group.deltas[0])), fresh=True)
