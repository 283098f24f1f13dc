"""An optimizer's saved state: its groups by their parameters' names, and the recipe's settings."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from ..batch import map_tensors, tensors_in
from ..models.sharded import is_sharded, sharded_like
from ..torch_compat import SCHEDULER_COUNTERS, plain_name

_OUTSIDE, _REPLACED = "<a tensor outside the model, number {}>", "<a replaced parameter>"
_NO_SETTINGS = {"params", "param_names", "base_lrs", "last_epoch", *SCHEDULER_COUNTERS}


class Groups:
    """`torch.optim` matches state to parameters by position, whatever they are."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        inside = set(model.parameters())
        held = [p for group in optimizer.param_groups for p in group["params"] if p not in inside]
        self._outside = {_OUTSIDE.format(number): p for number, p in enumerate(held, 1)}
        self._built = self._names()

    def state_dict(self) -> dict[str, Any]:
        return {"built": self._built, "now": self._names(), "outside": self._outside}

    def mismatches(self, saved: dict[str, Any], state: dict[str, Any]) -> list[str]:
        """The recipe must build the groups either as they were built before, or as they became."""
        own, known = list(map(sorted, self._names())), self._tensors()
        if own not in (list(map(sorted, saved["built"])), list(map(sorted, saved["now"]))):
            return _differences(saved["now"], own)
        is_reordered = own == list(map(sorted, saved["now"])) and self._names() != saved["now"]
        if is_reordered and "param_groups" not in state:
            return [
                "its optimizer, whose state has a form of its own, has another order of parameters"
            ]
        faults = [
            f"{name} is {list(value.shape)}, not {list(known[name].shape)}"
            for name, value in saved["outside"].items()
            if name in known and known[name].shape != value.shape
        ]
        lost = {name for group in saved["now"] for name in group} - known.keys() - {_REPLACED}
        return faults + [f"its optimizer holds {name}, which is not here" for name in sorted(lost)]

    def load_state_dict(self, saved: dict[str, Any], state: dict[str, Any]) -> None:
        """Change the groups as the saved run had changed them, and load the optimizer's `state`."""
        groups, known, own = self._optimizer.param_groups, self._tensors(), self._names()
        del groups[len(saved["now"]) :]
        for index, names in enumerate(saved["now"]):
            if index < len(own) and sorted(own[index]) == sorted(names):
                continue
            # One that was taken out of the model gets no gradient again, so any tensor will do.
            held = [known[n] if n in known else nn.Parameter(torch.zeros(0)) for n in names]
            if index < len(own):
                groups[index]["params"] = held
            else:
                has_names = "param_names" in groups[0]
                self._optimizer.add_param_group(
                    {"params": list(zip(names, held, strict=True)) if has_names else held}
                )
        for index, (theirs, ours) in enumerate(zip(saved["now"], self._names(), strict=True)):
            if theirs != ours:
                _reorder(state["param_groups"][index], theirs, ours)
        for saved_group, group in zip(state.get("param_groups", ()), groups, strict=False):
            for number, parameter in zip(saved_group["params"], group["params"], strict=True):
                if is_sharded(parameter) and number in state["state"]:
                    shard = partial(sharded_like, parameter)
                    state["state"][number] = map_tensors(state["state"][number], shard)
        load_exactly(self._optimizer, state)
        self._built = saved["built"]
        for name, tensor in self._outside.items():
            tensor.detach().copy_(saved["outside"].get(name, tensor.detach()))

    def roll_back(self, saved: dict[str, Any], state: dict[str, Any]) -> None:
        """Give each parameter its saved state, or none, and keep the groups as they are now."""
        names, own = self._names(), self._optimizer.state_dict()
        theirs, ours = _numbers(saved["now"], state), _numbers(names, own)
        entries = {
            ours[n]: state["state"][theirs[n]] for n in ours if theirs.get(n) in state["state"]
        }
        groups = state["param_groups"] if saved["now"] == names else own["param_groups"]
        load_exactly(self._optimizer, state | {"state": entries, "param_groups": groups})
        for name, tensor in self._outside.items():
            tensor.detach().copy_(saved["outside"].get(name, tensor.detach()))

    def _tensors(self) -> dict[str, Tensor]:
        return {plain_name(n): p for n, p in self._model.named_parameters()} | self._outside

    def _names(self) -> list[list[str]]:
        names = {tensor: name for name, tensor in self._tensors().items()}
        groups = self._optimizer.param_groups
        return [[names.get(p, _REPLACED) for p in group["params"]] for group in groups]


def load_exactly(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """torch would cast each tensor of the state to the dtype of its parameter."""
    with _KeepingDtypes(state):
        optimizer.load_state_dict(state)


class _KeepingDtypes(TorchFunctionMode):
    """As a mode, it also reaches the optimizers that another one wraps."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self._saved = {id(tensor): tensor for tensor in tensors_in(state)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.to and kwargs and id(args[0]) in self._saved:
            kwargs = {name: value for name, value in kwargs.items() if name != "dtype"}
        return func(*args, **kwargs or {})


def _numbers(names: list[list[str]], state: dict[str, Any]) -> dict[str, int]:
    """By which an optimizer's `state` knows each parameter."""
    groups = zip(names, state["param_groups"], strict=True)
    pairs = (pair for own, group in groups for pair in zip(own, group["params"], strict=True))
    return {name: number for name, number in pairs if name != _REPLACED}


def _reorder(group: dict[str, Any], theirs: list[str], ours: list[str]) -> None:
    places = {name: place for place, name in enumerate(theirs)}
    for key in {"params", "param_names"} & group.keys():
        group[key] = [group[key][places[name]] for name in ours]


def _differences(theirs: list[list[str]], ours: list[list[str]]) -> list[str]:
    if len(theirs) != len(ours):
        sizes = [[len(group) for group in groups] for groups in (theirs, ours)]
        return [f"its optimizer has groups of {sizes[0]} parameters, not {sizes[1]}"]
    faults = []
    for index, (saved, own) in enumerate(zip(theirs, ours, strict=True)):
        group = f"its optimizer's group {index}"
        faults += [
            f"{group} holds {name}, and this one's does not" for name in saved if name not in own
        ]
        faults += [f"{group} does not hold {name}" for name in own if name not in saved]
    return faults[:5]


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
