"""Stages for `asynctrain.DeltaOptimizer`. Their options have torch.optim's names."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from asynctrain import DeltaGroup, Stage

_Rule = tuple[str, Callable[[float], bool]]

_AMOUNT: _Rule = ("a finite number of at least 0", lambda x: 0 <= x < math.inf)
_DECAY: _Rule = ("a number of at least 0 and below 1", lambda x: 0 <= x < 1)
_NUMBERS: dict[str, _Rule] = {
    "alpha": _DECAY,
    "dampening": ("a number from 0 to 1", lambda x: 0 <= x <= 1),
    "each of betas": _DECAY,
    "eps": _AMOUNT,
    "initial_accumulator_value": _AMOUNT,
    "l1_decay": _AMOUNT,
    "lr": _AMOUNT,
    "lr_decay": _AMOUNT,
    "max_norm": ("a number above 0", lambda x: x > 0),
    "momentum": _DECAY,
    "norm_type": ("a number above 0, or math.inf", lambda x: x > 0),
    "weight_decay": _AMOUNT,
}


class CheckedStage(Stage):
    """A base that validates options, and stores numbers as floats so that checkpoints load them."""

    def check(self, option: str, value: Any) -> Any:
        if option in ("amsgrad", "centered"):
            self._require(isinstance(value, bool), option, "True or False", value)
        elif option == "betas":
            is_pair = isinstance(value, tuple | list) and len(value) == 2
            self._require(is_pair, option, "a pair, such as betas=(0.9, 0.999)", value)
            return tuple(self.check("each of betas", beta) for beta in value)
        elif option in _NUMBERS:
            wanted, allows = _NUMBERS[option]
            value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            self._require(is_number and allows(value), option, wanted, value)
            return float(value)
        return value

    def _require(self, holds: bool, option: str, wanted: str, value: object) -> None:
        if not holds:
            raise ValueError(f"in {self.name}, {option} must be {wanted}; got {value!r}")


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


__all__ = [
    "L1",
    "L2",
    "Adagrad",
    "Adam",
    "ClipNorm",
    "LearningRate",
    "Momentum",
    "Nesterov",
    "RMSprop",
]
