"""Stages that scale each element by the size of its past deltas."""

from collections.abc import Sequence

import torch
from torch import Tensor

from asynctrain import DeltaGroup

from .options import CheckedStage


class Adagrad(CheckedStage):
    """Divides each delta by the square root of the sum of its squares so far.

    Args:
        lr_decay: The result is also divided by `1 + (step - 1) * lr_decay`.
        initial_accumulator_value: The value that the sum starts at.
        eps: Added to the square root, to avoid dividing by 0.

    Raises:
        ValueError: An option has the wrong type or is out of range.
    """

    def __init__(
        self, *, lr_decay: float = 0.0, initial_accumulator_value: float = 0.0, eps: float = 1e-10
    ) -> None:
        super().__init__(
            lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value, eps=eps
        )

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            sums = group.state("sum", fill=group.options["initial_accumulator_value"])
            torch._foreach_addcmul_(sums, group.deltas, group.deltas)
            _divide_by_root(group, group.deltas, sums, group.options["eps"])
            group.scale(1 / (1 + (group.step - 1) * group.options["lr_decay"]))


class RMSprop(CheckedStage):
    """Divides each delta by the square root of a moving average of its squares.

    Args:
        alpha: The decay of the moving average, at least 0 and below 1.
        eps: Added to the square root, to avoid dividing by 0.
        centered: Whether to use the variance in place of the mean square.

    Raises:
        ValueError: An option has the wrong type or is out of range.
    """

    def __init__(self, alpha: float = 0.99, *, eps: float = 1e-8, centered: bool = False) -> None:
        super().__init__(alpha=alpha, eps=eps, centered=centered)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            squares = _mean_squares(group, group.options["alpha"])
            if group.options["centered"]:
                means = _means(group, group.options["alpha"])
                squares = list(torch._foreach_addcmul(squares, means, means, -1))
                torch._foreach_clamp_min_(squares, 0)  # Rounding can take a variance below 0.
            _divide_by_root(group, group.deltas, squares, group.options["eps"])


class Adam(CheckedStage):
    """Replaces each delta by its moving average over the root of that of its squares.

    Both averages are bias-corrected, as in `torch.optim.Adam`.

    Args:
        betas: The decays of the two moving averages, each at least 0 and below 1.
        eps: Added to the square root, to avoid dividing by 0.
        amsgrad: Whether to divide by the largest average of the squares so far.

    Raises:
        ValueError: An option has the wrong type or is out of range.
    """

    def __init__(
        self, betas: tuple[float, float] = (0.9, 0.999), *, eps: float = 1e-8, amsgrad: bool = False
    ) -> None:
        super().__init__(betas=betas, eps=eps, amsgrad=amsgrad)

    def apply(self, groups: Sequence[DeltaGroup]) -> None:
        for group in groups:
            first, second = group.options["betas"]
            means, squares = _means(group, first), _mean_squares(group, second)
            if group.options["amsgrad"]:
                peaks = group.state("peak_square")
                torch._foreach_maximum_(peaks, squares)
                squares = peaks
            # Folding the bias correction into `eps` and the scale saves a pass over memory.
            correction = (1 - second**group.step) ** 0.5
            _divide_by_root(group, means, squares, group.options["eps"] * correction)
            group.scale(correction / (1 - first**group.step))


def _means(group: DeltaGroup, decay: float) -> list[Tensor]:
    means = group.state("mean")
    torch._foreach_lerp_(means, group.deltas, 1 - decay)
    return means


def _mean_squares(group: DeltaGroup, decay: float) -> list[Tensor]:
    squares = group.state("mean_square")
    torch._foreach_mul_(squares, decay)
    torch._foreach_addcmul_(squares, group.deltas, group.deltas, 1 - decay)
    return squares


def _divide_by_root(
    group: DeltaGroup, numerators: list[Tensor], squares: list[Tensor], eps: float
) -> None:
    # Multiply by the reciprocal in place, since a division would allocate a second temporary.
    result = torch._foreach_sqrt(squares)
    torch._foreach_add_(result, eps)
    torch._foreach_reciprocal_(result)
    torch._foreach_mul_(result, numerators)
    group.replace(result, fresh=True)
