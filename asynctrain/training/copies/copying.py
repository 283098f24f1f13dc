"""The one way in which a model is copied, for a replica, a snapshot or a score.

`copy.deepcopy` does the walking, so that modules' own `__deepcopy__` and `__getstate__` are obeyed.
It is told how to copy the things that it would get wrong: tensors, and whatever can be called.
"""

import copy
import types
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...runtime.torch_compat import add_gradient_hooks, base_of, gradient_hooks
from .graph import IMMUTABLE, LINKS, Graph, is_users, variables_of
from .losses import captured_for, held_by, stateful_parts
from .memo import Memo
from .memory import Block, find_blocks

Purpose: TypeAlias = Literal["replica", "snapshot", "stand-in"]


class CannotCopy(TypeError):
    """There can be no independent copy of this model. The message says why."""


class Copy(NamedTuple):
    model: nn.Module
    losses: list[Callable[..., Any]]
    """Each loss as it is to be called with this model, which is most often the loss itself."""


def copy_model(
    model: nn.Module, purpose: Purpose = "snapshot", losses: Sequence[Callable[..., Any]] = ()
) -> Copy:
    """A copy that computes as `model` does, and that nothing done to either changes in the other.

    Tied weights stay tied, and hooks and wrapped methods work on the copy. Large frozen tensors
    share their memory until one side writes to them. A loss that reads what the model's hooks
    have captured gets a twin that reads the copy's. Raises CannotCopy.

    A "replica" goes on sharing with the program whatever the program can reach, such as a dict
    of settings that a hook reads. A "snapshot" has its own of those, and of the losses' state. A
    "stand-in" is a snapshot that is dropped before the next update, so it shares trainable
    tensors too.
    """
    try:
        copier = _Copier(model, purpose, losses)
        twin = copy.deepcopy(model, copier)
        twins = copier.follow(losses)
    except Exception as error:
        raise CannotCopy(f"copying it raised {type(error).__name__}: {error}") from error
    _check_independence(model, twin, copier)
    for module in twin.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants one block, which a copy is not.
    return Copy(twin, twins)


class _Copier(Memo):
    def __init__(
        self, model: nn.Module, purpose: Purpose, losses: Sequence[Callable[..., Any]]
    ) -> None:
        self._model, self._is_brief = model, purpose == "stand-in"
        self._states = list(stateful_parts(losses, model).values()) if purpose != "replica" else []
        roots = [model, *self._states]
        graph = Graph(roots)
        # This counts references, so it comes before anything here takes one.
        self._shared = graph.held_from_outside() if purpose == "replica" else set()
        super().__init__(graph)
        self._captured: set[int] = set()
        self._needed: set[int] = set()
        self.has_links = bool(self.graph.of_type(LINKS))
        """Whether it holds anything that deepcopy could leave pointing at the original."""
        if self.has_links:
            own = Graph([model], lambda node: not isinstance(node, LINKS))
            state = {key for key, node in own.nodes.items() if not isinstance(node, IMMUTABLE)}
            self._captured = captured_for(losses, model, self.graph, purpose != "replica")
            self._needed = self.graph.leading_to(state | self._captured)
        blocks = find_blocks(self.graph.of_type(Tensor))
        self._blocks = {id(tensor): block for block in blocks for tensor in block.tensors}
        self._copied: dict[Block, Tensor] = {}
        self[id(torch.default_generator)] = torch.default_generator

    def must_copy(self, value: object) -> bool:
        return id(value) in self._needed

    def may_copy(self, value: object) -> bool:
        is_shared = id(value) in self._shared and not isinstance(value, IMMUTABLE)
        return id(value) in self.graph.nodes and not is_shared

    def prepare(self, node: Any) -> None:
        if not issubclass(type(node), Tensor):
            super().prepare(node)
            return
        twin = self[id(node)] = self._copy_tensor(node)
        for name, value in vars(node).items():
            if name not in vars(twin):
                vars(twin)[name] = self.copy_of(value)
        hooks = gradient_hooks(node) if node.is_leaf else []
        add_gradient_hooks(twin, [(method, self.copy_of(hook)) for method, hook in hooks])

    def follow(self, losses: Sequence[Callable[..., Any]]) -> list[Callable[..., Any]]:
        """The losses, with the copy's in place of whatever they had in common with the model."""
        twins = {key: self.copy_of(self.graph.nodes[key]) for key in self._captured}
        twins |= {id(part): self.copy_variable(part) for part in self._states}
        if not twins:
            return list(losses)
        follower = _Follower(held_by(losses, self._model), twins)
        return [follower.copy_of(loss) for loss in losses]

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        base, kind = base_of(tensor), type(tensor)
        if is_lazy(tensor):
            blank: Any = kind
            return cast(Tensor, blank(tensor.requires_grad, tensor.device, tensor.dtype))
        if not tensor.is_leaf:  # deepcopy refuses these, such as the weight that weight_norm keeps.
            if base is None or not base.is_leaf or id(base) not in self._blocks:
                return tensor.detach().clone()
            offset = tensor.storage_offset() - base.storage_offset()
            twin: Tensor = self.copy_of(base)
            return twin.as_strided(tensor.shape, tensor.stride(), twin.storage_offset() + offset)
        if (block := self._blocks.get(id(tensor))) is None or kind not in (Tensor, nn.Parameter):
            return copy.deepcopy(tensor)
        if block not in self._copied:
            self._copied[block] = block.copy(lazily=block.is_frozen or self._is_brief)
        values = block.place(tensor, self._copied[block])
        if kind is nn.Parameter:
            return nn.Parameter(values, tensor.requires_grad)
        return values.requires_grad_(tensor.requires_grad)


class _Follower(Memo):
    """Copies only what lies on the way to the objects that have `twins`."""

    def __init__(self, graph: Graph, twins: dict[int, Any]) -> None:
        super().__init__(graph)
        self._needed = graph.leading_to(twins)
        self.update({key: node for key, node in graph.nodes.items() if key not in self._needed})
        self.update(twins)

    def must_copy(self, value: object) -> bool:
        return id(value) in self._needed


def _check_independence(model: nn.Module, twin: nn.Module, copier: _Copier) -> None:
    names = {id(part): name or "the model" for name, part in model.named_modules()}
    names |= {id(part): name for name, part in (*model.named_parameters(), *model.named_buffers())}
    copied = (node for node in copier.graph.nodes.values() if not issubclass(type(node), Tensor))
    is_in_doubt = copier.has_links or any(
        hasattr(k, "__deepcopy__") for k in set(map(type, copied))
    )
    for key in names.keys() & Graph([twin]).nodes.keys() if is_in_doubt else ():
        raise CannotCopy(f"a copy would still refer to {names[key]} of the original")
    for kind in {base for module in model.modules() for base in type(module).__mro__}:
        for name, method in vars(kind).items():
            if isinstance(method, types.FunctionType) and is_users(method) and name != "__init__":
                for variable, value in variables_of(method).items():
                    if id(value) in names:
                        raise CannotCopy(
                            f"{method.__qualname__} refers to {names[id(value)]} through the "
                            f"variable {variable!r}, so in a copy it would use the original's"
                        )
