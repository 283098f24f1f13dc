"""Giving a model, for a while, the weights that are shown in place of those that train."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from .members import named_tensors
from .memory import has_the_same_bits, is_dense
from .sharded import local

Shown: TypeAlias = Mapping[str, Tensor]
"""Other values for some parameters and buffers, by name. For most runs it is empty."""


def has_modes(optimizer: Optimizer) -> bool:
    """Whether it has other weights for evaluation, as a schedule-free optimizer does."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def eval_weights(optimizer: Any, model: nn.Module) -> dict[str, Tensor]:
    """Those that `optimizer.eval()` gives. Its `train()` would not bring back the very bits."""
    held = {p for group in optimizer.param_groups for p in group["params"]}
    with ExitStack() as undo:
        for parameter in held:
            undo.callback(_write, parameter, parameter.detach().clone())
        optimizer.eval()
        undo.callback(optimizer.train)
        return {name: p.detach().clone() for name, p in model.named_parameters() if p in held}


def start_from_here(optimizer: Optimizer, parameter: Tensor) -> None:
    """Have such an optimizer take up a new value, which its own iterate would pull back."""
    if isinstance(iterate := optimizer.state.get(parameter, {}).get("z"), Tensor):
        _write(iterate, parameter.detach())
    else:
        optimizer.state.pop(parameter, None)


def show(model: nn.Module, shown: Shown) -> None:
    """For good."""
    for tensor, value in _differing(model, shown).items():
        _write(tensor, value)


@contextmanager
def showing(model: nn.Module, shown: Shown) -> Iterator[Mapping[Tensor, Tensor]]:
    """Use it on a model that is parked. It gives the tensors that differ, with their values."""
    differing = _differing(model, shown)
    with ExitStack() as undo:
        for tensor, value in differing.items():
            undo.callback(_write, tensor, tensor.detach().clone())
            _write(tensor, value)
        yield differing


def shown_entries(model: nn.Module, shown: Shown) -> dict[str, Tensor]:
    """The entries of the state dict that differ when it is shown, under whatever names it uses."""
    if not shown:
        return {}
    trained = model.state_dict()
    with showing(model, shown) as differing:
        storages = {each.untyped_storage() for each in differing if is_dense(each)}

        def differs(name: str, entry: Tensor) -> bool:
            if entry in differing or not is_dense(entry):
                return entry in differing
            is_a_view = entry.untyped_storage() in storages
            return is_a_view or not has_the_same_bits(entry.detach(), trained[name])

        entries = model.state_dict(keep_vars=True).items()
        return {
            n: e.detach().clone() for n, e in entries if isinstance(e, Tensor) and differs(n, e)
        }


def _differing(model: nn.Module, shown: Shown) -> dict[Tensor, Tensor]:
    """A frozen tensor that is right already is not written to, since it may be shared."""
    members = named_tensors(model) if shown else {}
    return {
        tensor: value
        for name, value in shown.items()
        if (tensor := members[name]).requires_grad
        or not (is_dense(tensor) and has_the_same_bits(tensor, value))
    }


def _write(tensor: Tensor, value: Tensor) -> None:
    """Through `data`, since an update function may hold a graph that refers to it."""
    local(tensor).data.copy_(local(value))
