"""Stages that change the length of the deltas, and not their direction."""

from collections.abc import Sequence

import torch
from torch import nn

from asynctrain import DeltaGroup

from .options import CheckedStage


class LearningRate(CheckedStage):
    """Multiplies by `lr`. A chain's first is the one that schedulers and a run's controls set."""

    def __init__(self, lr: float = 1e-3) -> None:
        super().__init__(lr=lr)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            group.scale(group.options["lr"])


class ClipNorm(CheckedStage):
    """Shrinks the deltas if the norm of all of them together, in every group, passes `max_norm`."""

    def __init__(self, max_norm: float, *, norm_type: float = 2.0) -> None:
        super().__init__(max_norm=max_norm)
        # There is one norm, so a group has no say in its kind.
        self._norm_type = self.check("norm_type", norm_type)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        every = [delta for group in groups for delta in group.deltas]
        norm = nn.utils.get_total_norm(every, self._norm_type)
        for group in groups:
            # The factor stays a tensor, since reading it would wait for a GPU.
            factor = (group.options["max_norm"] / (norm + 1e-6)).clamp(max=1.0)
            group.replace(torch._foreach_mul(group.deltas, factor.to(group.deltas[0])), fresh=True)
