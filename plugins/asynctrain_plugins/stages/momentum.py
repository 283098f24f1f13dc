"""Stages that carry a part of earlier deltas into this one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from asynctrain import DeltaGroup

from .options import CheckedStage


class Momentum(CheckedStage):
    """Gives the velocity: `momentum` times the last one, plus `1 - dampening` times the delta."""

    def __init__(self, momentum: float = 0.9, *, dampening: float = 0.0) -> None:
        super().__init__(momentum=momentum, dampening=dampening)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            if group.options["momentum"]:
                # As in torch's SGD, the first delta is taken whole.
                share = 1.0 if group.step == 1 else 1 - group.options["dampening"]
                group.replace(_accelerate(group, share))


class Nesterov(CheckedStage):
    """Looks ahead: adds `momentum` times the new velocity to the delta."""

    def __init__(self, momentum: float = 0.9) -> None:
        super().__init__(momentum=momentum)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            if momentum := group.options["momentum"]:
                group.add(_accelerate(group, 1.0), momentum)


def _accelerate(group: DeltaGroup, share: float) -> list[Tensor]:
    velocities = group.state("velocity")
    torch._foreach_mul_(velocities, group.options["momentum"])
    torch._foreach_add_(velocities, group.deltas, alpha=share)
    return velocities
