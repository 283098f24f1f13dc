"""Stages that carry a part of earlier deltas into this one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from asynctrain import DeltaGroup

from .options import CheckedStage


class Momentum(CheckedStage):
    """Replaces each delta by the velocity, `momentum * velocity + (1 - dampening) * delta`.

    Args:
        momentum: The decay of the velocity, at least 0 and below 1. With 0 the stage does nothing.
        dampening: The fraction of each delta to leave out, from 0 to 1. The first is not dampened.

    Raises:
        ValueError: An option has the wrong type or is out of range.
    """

    def __init__(self, momentum: float = 0.9, *, dampening: float = 0.0) -> None:
        super().__init__(momentum=momentum, dampening=dampening)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            if group.options["momentum"]:
                # As in torch's SGD, the first delta is not dampened.
                share = 1.0 if group.step == 1 else 1 - group.options["dampening"]
                group.replace(_update_velocity(group, share))


class Nesterov(CheckedStage):
    """Applies Nesterov momentum, which adds `momentum` times the new velocity to each delta.

    Args:
        momentum: The decay of the velocity, at least 0 and below 1.

    Raises:
        ValueError: An option has the wrong type or is out of range.
    """

    def __init__(self, momentum: float = 0.9) -> None:
        super().__init__(momentum=momentum)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            if momentum := group.options["momentum"]:
                group.add(_update_velocity(group, 1.0), momentum)


def _update_velocity(group: DeltaGroup, share: float) -> list[Tensor]:
    velocities = group.state("velocity")
    torch._foreach_mul_(velocities, group.options["momentum"])
    torch._foreach_add_(velocities, group.deltas, alpha=share)
    return velocities
