"""Stages that pull the weights towards 0."""

from collections.abc import Sequence

import torch

from asynctrain import DeltaGroup

from .options import CheckedStage


class L1(CheckedStage):
    """Adds `l1_decay * sign(weight)`."""

    def __init__(self, l1_decay: float = 0.01) -> None:
        super().__init__(l1_decay=l1_decay)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            if decay := group.options["l1_decay"]:
                group.add(torch._foreach_sign(group.weights), decay)


class L2(CheckedStage):
    """Adds `weight_decay * weight`. Before `Adam` that is Adam's decay, and after it AdamW's."""

    def __init__(self, weight_decay: float = 0.01) -> None:
        super().__init__(weight_decay=weight_decay)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            if decay := group.options["weight_decay"]:
                group.add(group.weights, decay)
