"""Taking a loss's modules, such as a criterion with class weights, to the model's device."""

import copy
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from .copying import with_twins
from .losses import stateful_parts

_moved: WeakSet[nn.Module] = WeakSet()


def move_criteria(
    losses: Iterable[Callable[..., Any] | None], model: nn.Module, device: torch.device
) -> None:
    """In place, as the model is. One that the user has put on an accelerator is left there."""
    if device.type != "cpu" or _moved:
        for module in _criteria([loss for loss in losses if loss is not None], model):
            if module in _moved or all(each.is_cpu for each in _tensors(module)):
                _moved.add(module.to(device))


def with_criteria_on(
    device: torch.device, loss: Callable[..., Any], model: nn.Module
) -> Callable[..., Any]:
    """The loss for a replica on another device than replica 0's, with criteria of its own."""
    if not (criteria := _criteria([loss], model)):
        return loss
    twins: dict[int, Any] = {id(each): copy.deepcopy(each).to(device) for each in criteria}
    return with_twins(loss, model, twins)


def _criteria(losses: list[Callable[..., Any]], model: nn.Module) -> list[nn.Module]:
    """Any other module that a function merely refers to may be a teacher, with its own place."""
    given = set(map(id, stateful_parts(losses, model, variables=False).values()))
    return [
        part
        for part in stateful_parts(losses, model).values()
        if isinstance(part, nn.Module) and _tensors(part)
        if id(part) in given or type(part).__name__.endswith(("Loss", "Criterion"))
    ]


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]
