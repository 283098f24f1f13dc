"""Checks of the plugins' arguments."""

import json
from collections.abc import Mapping
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from asynctrain import Context, locate


def check_count(name: str, value: int, example: int, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(
            f"{name} must be a whole number of at least {least}, such as {name}={example}; "
            f"got {value!r}"
        )
    return int(value)


def check_fraction(name: str, value: float, example: float) -> float:
    if not isinstance(value, int | float) or not 0 < value < 1:
        raise ValueError(f"{name} must be between 0 and 1, such as {name}={example}; got {value!r}")
    return value


def check_seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0.001 <= value <= 1e8:
        raise ValueError(f"{name} must be a number of seconds, such as {name}=30; got {value!r}")
    return float(value)


def check_json(name: str, value: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Return `value`, unless it is too large for a checkpoint, or JSON cannot hold it."""
    try:
        size = len(json.dumps({} if value is None else {**value}, allow_nan=False, indent=2))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a dict that JSON can hold: {error}") from None
    if size > 100_000:
        raise ValueError(f"{name} is {size:,} bytes of JSON, and 100,000 is the most")
    return value


def check_local(name: str, value: str | PathLike[str]) -> Path:
    if not isinstance(place := locate(value), Path):
        raise ValueError(f"{name} must be on a disk, and not on a store; got {place}")
    return place


def refuse_schedule_free(ctx: Context, plugin: str, fix: str) -> None:
    """For a plugin that replaces the weights, and leaves the optimizer's state as it is."""
    for optimizer in ctx.optimizers.values():
        if all(hasattr(optimizer, name) for name in ("train", "eval")):
            raise ValueError(
                f"{type(optimizer).__name__} keeps weights of its own, which {plugin} would leave "
                f"behind. Use {fix}"
            )
