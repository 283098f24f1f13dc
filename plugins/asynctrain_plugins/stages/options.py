"""The values that the bundled stages' options may take."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor

from asynctrain import Stage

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
