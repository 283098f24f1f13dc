"""Using the model itself for a while, even with other weights, and leaving it as it was."""

import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from inspect import ismemberdescriptor
from itertools import zip_longest
from operator import is_
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..batch import leaves_of
from ..runtime.generators import get_state, is_generator, set_state
from ..torch_compat import count_writes, is_unwritten_copy, remember_gradient_hooks
from .forms import set_modes
from .graph import LINKS, Graph, contents, is_opaque
from .losses import own_state
from .members import named_tensors
from .memory import find_blocks, has_the_same_bits, is_dense, keep
from .sharded import local

_REGISTRIES = list(vars(nn.Module()))  # Where a module keeps its parameters, hooks and the like.


@contextmanager
def borrowed(model: nn.Module, loss: Callable[..., Any] | None = None) -> Iterator[None]:
    """Use a parked model for a while, in any mode, and then undo all that has happened to it.

    Going back to training mode is not enough. An adapter that is merged and taken out again
    leaves other bits behind, and a forward pass may write to buffers and attributes. The state
    of the `loss` that trains the model is put back too.
    """
    modes = {module: module.training for module in model.modules()}
    with ExitStack() as undo:
        for part in [] if loss is None else own_state(loss, model):
            undo.callback(_reload, part, keep(part.state_dict()))
        back_up(nodes := _belongings([model]), undo)
        for node in nodes:
            if issubclass(type(node), Tensor) and node.is_leaf:
                node.grad = None
        undo.callback(set_modes, modes)
        yield


def back_up(nodes: list[Any], undo: ExitStack) -> None:
    """Have closing `undo` put each of these objects back as it is now."""
    tensors = [node for node in nodes if issubclass(type(node), Tensor)]
    for block in find_blocks(tensors):
        undo.callback(block.put_back, block.copy(lazily=True))
    for node in nodes:
        if (restore := _remember(node)) is not None:
            undo.callback(restore)


def _reload(part: Any, state: Any) -> None:
    """Only if it has changed, since a large teacher may be part of it."""
    pairs = zip_longest(leaves_of(part.state_dict()), leaves_of(state))
    if not all(_is_same(now, then) for now, then in pairs):
        part.load_state_dict(state)


def _is_same(now: Any, then: Any) -> bool:
    if isinstance(now, Tensor) and isinstance(then, Tensor):
        return is_unwritten_copy(now) or (is_dense(now) and torch.equal(now, then))
    return isinstance(now, str | int | float) and now == then


def _belongings(roots: list[Any]) -> list[Any]:
    """Not what the model shares with the program, such as settings or a list that it reports to."""
    graph = Graph(roots)
    theirs = graph.held_from_outside()
    own = Graph(roots, lambda node: not isinstance(node, LINKS)) if graph.of_type(LINKS) else graph
    for key, node in own.nodes.items():
        if isinstance(node, nn.Module):
            theirs -= {key, id(vars(node)), *(id(vars(node).get(name)) for name in _REGISTRIES)}
        elif isinstance(node, Tensor) or is_generator(node):
            theirs.discard(key)
    if theirs:
        graph = Graph(roots, lambda node: id(node) not in theirs or isinstance(node, LINKS))
    return [node for key, node in graph.nodes.items() if key not in theirs]


def _remember(node: Any) -> Callable[[], object] | None:
    """Return what puts this one object back as it is now."""
    if isinstance(node, Tensor):
        return _remember_tensor(node)
    if isinstance(node, nn.Module):  # A lazy module changes its class in its first call.
        return partial(_set_class, node, type(node))
    if isinstance(node, dict):
        return partial(_refill_dict, node, dict(node))
    if isinstance(node, list | set | deque):
        return partial(_refill, node, list(node))
    if isinstance(node, types.CellType) and (held := contents(node)):
        return partial(setattr, node, "cell_contents", held[0])
    if isinstance(node, np.ndarray) and node.flags.writeable and not isinstance(node, np.memmap):
        return partial(np.copyto, node, node.copy())
    if is_generator(node):
        return partial(set_state, node, get_state(node))
    if hasattr(type(node), "__slots__") and not (isinstance(node, tuple) or is_opaque(node)):
        slots = [each for kind in type(node).__mro__ for each in vars(kind).values()]
        return partial(_refill_slots, node, _read_slots(node, slots))
    return None


def _read_slots(node: object, slots: list[Any]) -> dict[Any, Any]:
    values = {}
    for slot in filter(ismemberdescriptor, slots):
        with suppress(AttributeError):  # It is not set.
            values[slot] = slot.__get__(node)
    return values


def _refill_slots(node: object, values: dict[Any, Any]) -> None:
    now = _read_slots(node, list(values))
    for slot, value in values.items():
        if now.get(slot, now) is not value:
            with suppress(AttributeError):  # It is computed, and cannot be set.
                slot.__set__(node, value)


def _remember_tensor(tensor: Tensor) -> Callable[[], None] | None:
    """All but the contents of its memory."""
    if not tensor.is_leaf:
        return None
    kind, data, gradient, flag = type(tensor), tensor.data, tensor.grad, tensor.requires_grad
    gradients_data = None if gradient is None else gradient.data  # `Module.to` replaces both.
    values = None if is_lazy(tensor) or is_dense(tensor) else data.clone()
    writes, restore_the_hooks = count_writes(tensor), remember_gradient_hooks(tensor)

    def restore() -> None:
        if values is not None:
            if count_writes(tensor) != writes:
                tensor.detach().copy_(values)
        else:
            tensor.grad, tensor.data = None, data
        if gradient is not None and gradients_data is not None:
            gradient.data = gradients_data
        _set_class(tensor, kind)
        tensor.requires_grad, tensor.grad = flag, gradient
        restore_the_hooks()

    return restore


def _set_class(node: object, kind: type) -> None:
    if type(node) is not kind:
        node.__class__ = kind


def _refill_dict(node: dict[Any, Any], items: dict[Any, Any]) -> None:
    now, then = [*node, *node.values()], [*items, *items.values()]
    if len(now) != len(then) or not all(map(is_, now, then)):
        node.clear()
        for key, value in items.items():
            node[key] = value


def _refill(node: Any, items: list[Any]) -> None:
    if len(node) != len(items) or not all(map(is_, node, items)):
        node.clear()
        node.update(items) if isinstance(node, set) else node.extend(items)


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
