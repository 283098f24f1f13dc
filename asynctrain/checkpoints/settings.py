"""The hyperparameters that a recipe gave, so that a resume can say which of them it overrides."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

_NO_SETTINGS = {"params", "param_names", "base_lrs", "last_epoch", "_last_lr", "_step_count"}


def read_settings(groups: list[dict[str, Any]], scheduler: dict[str, Any]) -> dict[str, str]:
    """Each setting as text, by a name such as "lr of group 0". `scheduler` is its saved state."""
    settings: dict[str, str] = {}
    for index, group in enumerate(groups):
        options = dict(group)
        if "initial_lr" in options:  # A scheduler has moved the rate that the recipe gave.
            options["lr"] = options.pop("initial_lr")
        settings |= {f"{name} of group {index}": text for name, text in _flatten(options)}
    return settings | {f"the scheduler's {name}": text for name, text in _flatten(scheduler)}


def override_warning(saved: dict[str, str], own: dict[str, str]) -> str | None:
    differences = [
        f"{name} is {saved[name]} in the checkpoint, and {text} in the recipe"
        for name, text in own.items()
        if saved.get(name, text) != text
    ]
    if not differences:
        return None
    return (
        "the run goes on with the checkpoint's settings, not the recipe's: "
        f"{'; '.join(differences)}. For a new rate, call run.set_learning_rate or "
        "ctx.set_learning_rate. For any other value, set it on ctx.optimizer or ctx.scheduler in a "
        "hook on TrainerStarted, or load the weights with load_checkpoint and start a new run"
    )


def _flatten(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        for key, part in value.items():
            if key not in _NO_SETTINGS:
                yield from _flatten(part, path if key.startswith("__") else f"{path}.{key}")
    elif isinstance(value, list | tuple) and any(isinstance(part, dict) for part in value):
        for index, part in enumerate(value):
            yield from _flatten(part, f"{path}.{index}")
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield path[1:], f"{value:.15g}"
    elif isinstance(value, list | tuple | dict | bool | str | None) and " at 0x" not in repr(value):
        yield path[1:], repr(value)
