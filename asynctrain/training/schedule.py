"""A replica's place in the learning-rate schedule."""

import copy
import math
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..errors import CheckpointError
from ..runtime.torch_compat import mark_as_stepped

# What stands in a scheduler's saved state for an object that it holds.
_INNER, _REMADE = "__state_dict__", "__made_by_the_recipe__"
_BY_GROUP = ("base_lrs", "lr_lambdas", "max_lrs", "base_momentums", "max_momentums")


class Schedule:
    """Moves one step for each applied update or, given a `pace`, to wherever that says.

    Independent replicas have a pace: by their own counts, a fast one would run off the end of
    the schedule while a slow one was still warming up. A scheduler that goes `by_epoch` is moved
    only by `end_an_epoch`.
    """

    def __init__(
        self, scheduler: LRScheduler | None, pace: Callable[[], int] | None, by_epoch: bool
    ) -> None:
        self.by_epoch = by_epoch
        self.scheduler = scheduler
        self.pace = pace
        self.step = 0
        self._head_start = self._groups = 0

    def advance(self) -> None:
        if self.pace is None and self.scheduler is None:
            self.step += 1
        else:
            self._move_to(self.step + 1 if self.pace is None else self._head_start + self.pace())

    def end_an_epoch(self) -> None:
        if self.by_epoch and self.scheduler is not None:
            _admit_new_groups(self.scheduler)
            mark_as_stepped(self.scheduler.optimizer)  # This replica may have had no data.
            self.scheduler.step()

    def jump_to(self, step: int) -> None:
        if step > self.step:
            self._head_start += step - self.step
            if self.scheduler is not None:  # Or it would warn that no update has been made yet.
                mark_as_stepped(self.scheduler.optimizer)
            self._move_to(step)

    def state_dict(self) -> dict[str, Any]:
        own = {} if self.scheduler is None else _capture(self.scheduler, ())[_INNER]
        return {"scheduler": own, "schedule": [self.step, self._head_start]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scheduler is not None:
            _restore({_INNER: state["scheduler"]}, self.scheduler)
        self.step, self._head_start = state["schedule"]

    def _move_to(self, step: int) -> None:
        if self.scheduler is not None and not self.by_epoch:
            if self._groups != (groups := len(self.scheduler.optimizer.param_groups)):
                self._groups = groups
                _admit_new_groups(self.scheduler)
            # OneCycleLR raises past its end, which is no fault of a replica that follows others.
            follows = self._head_start or self.pace
            last = getattr(self.scheduler, "total_steps", math.inf) - 1 if follows else math.inf
            for _ in range(self.step, int(min(step, last))):
                self.scheduler.step()
            for group in self.scheduler.optimizer.param_groups if follows else ():
                if group["lr"] < 0:  # A linear decay, past its end.
                    group["lr"] *= 0
        self.step = max(self.step, step)


def _admit_new_groups(scheduler: LRScheduler) -> None:
    """torch's schedulers know only the groups that they were made with. Others follow the first."""
    optimizer = scheduler.optimizer
    first, *others = optimizer.param_groups
    for group in others if "initial_lr" in first else ():
        if "initial_lr" not in group:
            group["initial_lr"] = copy.copy(group["lr"])
            if "max_lr" in first:  # OneCycleLR has put rates of its own in the recipe's place.
                scale = group["lr"] / (optimizer.defaults["lr"] or 1)
                group |= {key: first[key] * scale for key in ("initial_lr", "max_lr", "min_lr")}
            group |= {key: first[key] for key in first.keys() & {"base_momentum", "max_momentum"}}
    for name, values in vars(scheduler).items():
        if isinstance(values, list) and values:
            for inner in (each for each in values if isinstance(each, LRScheduler)):
                _admit_new_groups(inner)
            if name in _BY_GROUP:
                new = optimizer.param_groups[len(values) :]
                values += [
                    g.get("initial_lr", g["lr"]) if name == "base_lrs" else values[0] for g in new
                ]


def _capture(value: Any, within: tuple[object, ...]) -> Any:
    """A scheduler's state is all of its attributes, such as other schedulers and functions."""
    if isinstance(value, Optimizer | nn.Module) or any(value is outer for outer in within):
        return {_REMADE: True}
    if all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict")):
        return {_INNER: _capture(value.state_dict(), (*within, value))}
    if type(value) is dict:
        return {key: _capture(part, within) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_capture(part, within) for part in value)
    return {_REMADE: True} if callable(value) else value


def _restore(saved: Any, own: Any) -> Any:
    """The state that was captured, with the objects that are in the same places in `own`."""
    if type(saved) in (list, tuple):
        parts = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
        return type(saved)(_restore(part, parts.get(index)) for index, part in enumerate(saved))
    if type(saved) is not dict:
        return saved
    if _REMADE in saved:
        return own
    if _INNER not in saved:
        parts = own if isinstance(own, dict) else {}
        return {key: _restore(part, parts.get(key)) for key, part in saved.items()}
    if not hasattr(own, "load_state_dict"):
        raise CheckpointError(
            "the saved scheduler held another scheduler that the recipe's does not. Have the "
            "recipe build it with all of its parts"
        )
    own.load_state_dict(_restore(saved[_INNER], own.state_dict()))
    return own
