"""Stages that pull the weights towards 0."""

from collections.abc import Sequence

import torch

from asynctrain import DeltaGroup

from .options import CheckedStage


class L1(CheckedStage):
    """Adds `l1_decay * sign(weight)` to each delta.

    Args:
        l1_decay: The strength of the penalty, at least 0.

    Raises:
        ValueError: An option has the wrong type or is out of range.
    """

    def __init__(self, l1_decay: float = 0.01) -> None:
        super().__init__(l1_decay=l1_decay)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            if decay := group.options["l1_decay"]:
                group.add(torch._foreach_sign(group.weights), decay)


class L2(CheckedStage):
    """Adds `weight_decay * weight` to each delta.

    Before an `Adam` stage, this is the weight decay of `torch.optim.Adam`. After one, it is the
    decoupled decay of `torch.optim.AdamW`.

    Args:
        weight_decay: The strength of the penalty, at least 0.

    Raises:
        ValueError: An option has the wrong type or is out of range.
    """

    def __init__(self, weight_decay: float = 0.01) -> None:
        super().__init__(weight_decay=weight_decay)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            if decay := group.options["weight_decay"]:
                group.add(group.weights, decay)
