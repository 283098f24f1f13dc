"""What a run may change about a model besides its values, and making those changes again.

That is a tensor's dtype and `requires_grad`, a module's mode, a buffer's shape and whether it is
there, and `torch.nn.utils.prune`.
"""

import sys
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import prune

from ..torch_compat import BatchNorm, persistent_buffers, plain_name
from .sharded import is_sharded

CHANGED = "__asynctrain_changed_forms__"
"""Saved weights have under this name, for each tensor that has changed, whether it is a buffer.

For a buffer that is in no state dict, they have the name of its dtype.
"""


class Forms:
    """Only changes are saved, so that a checkpoint of another model is still refused."""

    def __init__(self, model: nn.Module) -> None:
        self._built, self._unsaved = _read(model), _unsaved_dtypes(model)
        self._names = {
            plain_name(n).removesuffix("_orig")
            for n, _ in model.named_parameters(remove_duplicate=False)
        }
        self._inherited: dict[str, bool | str] = {}

    def go_on_from(self, weights: Mapping[str, Any]) -> None:
        """The model may be the very module that an earlier run has changed."""
        self._inherited = weights.get(CHANGED, {})

    def changes(self, model: nn.Module) -> dict[str, dict[str, bool | str]]:
        """What to add to the weights of the model, or of a copy of it."""
        now, changed = _read(model), self._inherited.copy()
        for name, form in (self._built | now).items():
            if now.get(name) != self._built.get(name):
                changed[name] = form[0]
        for name, dtype in _unsaved_dtypes(model).items():
            if name in changed or self._unsaved.get(name, dtype) != dtype:
                changed[name] = dtype
        return {CHANGED: changed} if changed else {}

    def new_parameters(self, model: nn.Module) -> list[str]:
        """Those that a resume cannot add by itself."""
        names = (plain_name(name) for name, _ in model.named_parameters())
        return [name for name in names if name.removesuffix("_orig") not in self._names]


class Switches:
    """Only changes are saved, so a recipe that is edited before a resume decides the rest."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._built = read_switches(model)

    def state_dict(self, stand_in: nn.Module | None = None) -> dict[str, dict[str, bool]]:
        """Those of the model, or of a copy that was made before the model was borrowed."""
        return {
            kind: {name: on for name, on in now.items() if self._built[kind].get(name) != on}
            for kind, now in read_switches(self._model if stand_in is None else stand_in).items()
        }

    def load_state_dict(self, changes: dict[str, dict[str, bool]]) -> None:
        """Call before the weights are loaded, since a change of mode may rewrite them."""
        set_switches(self._model, changes)
        for kind, changed in changes.items():  # They are changes in the next checkpoint too.
            self._built[kind] |= {name: not on for name, on in changed.items()}


def read_switches(model: nn.Module) -> dict[str, dict[str, bool]]:
    return {
        "requires_grad": {plain_name(n): p.requires_grad for n, p in model.named_parameters()},
        "training": {plain_name(name): module.training for name, module in model.named_modules()},
    }


def set_switches(model: nn.Module, switches: dict[str, Any]) -> None:
    """What `switches` does not name stays as it is."""
    modes, flags = switches.get("training", {}), switches.get("requires_grad", {})
    flags = read_switches(model)["requires_grad"] | flags
    set_modes({m: modes.get(plain_name(name), m.training) for name, m in model.named_modules()})
    for name, parameter in model.named_parameters():
        parameter.requires_grad = flags[plain_name(name)]


def every_form(model: nn.Module) -> dict[str, dict[str, bool]]:
    """Like `Forms.changes`, for weights that are sure to be for the model that will load them."""
    return {CHANGED: {name: form[0] for name, form in _read(model).items()}}


def take_the_forms(
    model: nn.Module, weights: Mapping[str, Any], undo: ExitStack, dtypes: bool = True
) -> None:
    """Change `model` as the run that saved `weights` did. Closing `undo` takes that back."""
    saved = {plain_name(name): value for name, value in weights.items()}
    changed: dict[str, bool | str] = saved.pop(CHANGED, {})
    modules = {plain_name(name): each for name, each in model.named_modules(remove_duplicate=False)}
    own = _read(model)
    for name in dict.fromkeys([*changed, *saved, *own]):
        path, _, attribute = name.rpartition(".")
        if (module := modules.get(path)) is None:
            continue
        whole_name = name.removesuffix("_orig")
        if whole_name != name and (name in saved) != (name in own):
            _follow_the_pruning(module, attribute.removesuffix("_orig"), whole_name, saved, undo)
        if isinstance(change := changed.get(name), bool):
            _take_the_form(module, attribute, saved.get(name), change, dtypes, undo)
        elif change and dtypes and (buffer := getattr(module, attribute, None)) is not None:
            undo.callback(setattr, module, attribute, buffer)
            setattr(module, attribute, buffer.to(getattr(torch, change)))


def apply_the_masks(model: nn.Module) -> None:
    """A pruned weight is computed before each forward pass, and would be stale until the next."""
    for module in model.modules():
        for name in [name for name in vars(module) if _is_pruned(module, name)]:
            original = getattr(module, f"{name}_orig")
            setattr(module, name, getattr(module, f"{name}_mask").to(original.dtype) * original)


def _follow_the_pruning(
    module: nn.Module, attribute: str, name: str, saved: Mapping[str, Any], undo: ExitStack
) -> None:
    if f"{name}_mask" in saved and isinstance(getattr(module, attribute, None), nn.Parameter):
        prune.identity(module, attribute)
        undo.callback(prune.remove, module, attribute)
    elif name in saved and _is_pruned(module, attribute):
        mask = getattr(module, f"{attribute}_mask")
        setattr(module, f"{attribute}_mask", torch.ones_like(mask))  # Or it would be applied.
        prune.remove(module, attribute)
        undo.callback(prune.custom_from_mask, module, attribute, mask)


def _take_the_form(
    module: nn.Module, name: str, saved: Any, is_a_buffer: bool, dtypes: bool, undo: ExitStack
) -> None:
    own: Any = getattr(module, name, None)
    if is_sharded(own) or is_lazy(own) or not isinstance(saved, Tensor | None):
        return
    if isinstance(own, nn.Parameter):
        if saved is not None and dtypes and own.dtype != saved.dtype:
            undo.callback(setattr, own, "data", own.data)
            own.data = own.data.to(saved.dtype)
    elif is_a_buffer and (own is None or name in persistent_buffers(module)):
        if saved is not None and own is not None and _form(own) == _form(saved):
            return
        if saved is not None:
            like: Any = next(module.parameters(), saved) if own is None else own
            dtype = saved.dtype if dtypes or own is None else own.dtype
            saved = saved.to(like.device, dtype, copy=True)
        undo.callback(module.register_buffer, name, own)
        module.register_buffer(name, saved)


def _is_pruned(module: nn.Module, name: str) -> bool:
    is_computed = isinstance(vars(module).get(name), Tensor)
    return is_computed and all(hasattr(module, name + end) for end in ("_orig", "_mask"))


def _form(tensor: Tensor) -> tuple[bool, torch.Size, torch.dtype]:
    return not isinstance(tensor, nn.Parameter), tensor.shape, tensor.dtype


def _read(model: nn.Module) -> dict[str, tuple[bool, torch.Size, torch.dtype]]:
    """Of the parameters, and of the buffers that are in the state dict."""
    forms = {}
    for path, module in model.named_modules(remove_duplicate=False):
        buffers = ((name, getattr(module, name)) for name in persistent_buffers(module))
        for name, tensor in (*module.named_parameters(recurse=False), *buffers):
            if tensor is not None and not (is_lazy(tensor) or tensor.is_nested):
                forms[plain_name(f"{path}.{name}".lstrip("."))] = _form(tensor)
    return forms


def _unsaved_dtypes(model: nn.Module) -> dict[str, str]:
    return {
        plain_name(f"{path}.{name}".lstrip(".")): str(buffer.dtype).removeprefix("torch.")
        for path, module in model.named_modules(remove_duplicate=False)
        for name, buffer in module.named_buffers(recurse=False)
        if name not in persistent_buffers(module)
    }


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
