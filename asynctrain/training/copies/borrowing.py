"""Using the model itself, and leaving it exactly as it was."""

import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import is_
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...runtime.generators import get_state, is_generator, set_state
from ...runtime.torch_compat import count_writes
from .graph import LINKS, Graph, contents
from .losses import stateful_parts
from .memory import find_blocks, is_dense


@contextmanager
def borrowed(model: nn.Module, losses: Sequence[Callable[..., Any]] = ()) -> Iterator[None]:
    """Use a parked model for a while, in any mode, and then undo all that has happened to it.

    Going back to training mode is not enough. An adapter that is merged and taken out again
    leaves other bits behind, and a forward pass may write to buffers and attributes.
    """
    modes = {module: module.training for module in model.modules()}
    with ExitStack() as undo:
        _back_up([model, *stateful_parts(losses, model).values()], undo)
        undo.callback(set_modes, modes)
        yield


def set_modes(modes: dict[nn.Module, bool]) -> None:
    """Give modules their modes by calling `train`, which may do work. Parents must come first."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)


def _back_up(roots: list[Any], undo: ExitStack) -> None:
    nodes = _belongings(roots)
    tensors = [node for node in nodes if issubclass(type(node), Tensor)]
    for block in find_blocks(tensors):
        undo.callback(block.put_back, block.copy(lazily=True))
    for node in nodes:
        if (restore := _remember(node)) is not None:
            undo.callback(restore)


def _belongings(roots: list[Any]) -> list[Any]:
    """Not what a hook shares with the program, such as a list that it reports to."""
    graph = Graph(roots)
    if not graph.of_type(LINKS):
        return list(graph.nodes.values())
    theirs = graph.held_from_outside()
    theirs -= Graph(roots, lambda node: not isinstance(node, LINKS)).nodes.keys()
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
    return partial(set_state, node, get_state(node)) if is_generator(node) else None


def _remember_tensor(tensor: Tensor) -> Callable[[], None] | None:
    """All but the contents of its memory."""
    if not tensor.is_leaf:
        return None
    kind, data, gradient, flag = type(tensor), tensor.data, tensor.grad, tensor.requires_grad
    values = None if is_lazy(tensor) or is_dense(tensor) else data.clone()
    writes, tensor.grad = None if values is None else count_writes(tensor), None

    def restore() -> None:
        if values is not None:
            if count_writes(tensor) != writes:
                tensor.detach().copy_(values)
        else:
            tensor.grad, tensor.data = None, data
        _set_class(tensor, kind)
        tensor.requires_grad, tensor.grad = flag, gradient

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
