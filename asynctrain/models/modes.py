"""Which of a model's modules are in train mode."""

import sys
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from ..torch_compat import BatchNorm

_LIBRARY_MODELS = {
    "transformers.modeling_utils": "PreTrainedModel",
    "peft.tuners.tuners_utils": "BaseTuner",
}


def set_modes(modes: dict[nn.Module, bool]) -> None:
    """Give modules their modes by calling `train`, which may do work. Parents must come first."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)


def enter_train_mode(model: nn.Module, trained: Collection[Tensor]) -> dict[str, nn.Module]:
    """Put the parts that hold a `trained` parameter in train mode, as `model.train()` does.

    Any other part keeps its mode, unless it is a piece of a library's model that trains. So does a
    layer that has been put in eval mode by itself, such as a batch norm. Returns the outermost
    parts that have changed their mode, by name.
    """
    kinds: tuple[Any, ...] = tuple(
        getattr(sys.modules.get(module), name, ()) for module, name in _LIBRARY_MODELS.items()
    )
    woken: dict[str, nn.Module] = {}
    kept: dict[nn.Module, bool] = {}
    waiting = [("", model, False, False)]
    for name, module, in_a_woken_part, in_a_library in waiting:
        parameters, is_a_model = list(module.parameters()), isinstance(module, kinds)
        is_a_norm = isinstance(module, BatchNorm)
        if module.training:
            wakes = False
        elif module is model or any(parameter in trained for parameter in parameters):
            wakes = in_a_woken_part or module is model or not is_a_norm
        else:
            is_a_piece = in_a_library and not (is_a_model or is_a_norm)
            wakes = in_a_woken_part and (is_a_piece or not parameters)
        if not (module.training or wakes):
            kept.update({each: each.training for each in module.modules()})
            continue
        if wakes and not in_a_woken_part:
            woken[name] = module
        for own, child in module.named_children():
            waiting.append((f"{name}.{own}".lstrip("."), child, wakes, in_a_library or is_a_model))
    if woken:
        model.train()  # A class that overrides this has the last word on what trains.
        set_modes(kept)
    return {name: module for name, module in woken.items() if module.training}
