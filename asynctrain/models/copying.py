"""The one way in which a model is copied, for a replica, a snapshot or a score.

`copy.deepcopy` does the walking, so that modules' own `__deepcopy__` and `__getstate__` are obeyed.
It is told how to copy the things that it would get wrong: tensors, and whatever can be called.
"""

import copy
import types
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..errors import StateError
from ..runtime.torch_compat import add_gradient_hooks, base_of, gradient_hooks
from .graph import IMMUTABLE, LINKS, Graph, global_variables
from .independence import CannotCopy, check_the_classes, check_the_copy
from .losses import held_by, is_a_setting, own_state, places_of_hooks
from .memo import Globals, Memo
from .memory import Block, find_blocks
from .sharded import is_sharded_model

Purpose: TypeAlias = Literal["replica", "snapshot", "stand-in"]


class Copy(NamedTuple):
    model: nn.Module
    function: Callable[..., Any]
    """The loss or scoring function as it is to be called with this model. Most often, itself."""


def _no_loss() -> None:
    pass


def copy_model(
    model: nn.Module,
    purpose: Purpose = "snapshot",
    loss: Callable[..., Any] = _no_loss,
    function: Callable[..., Any] | None = None,
) -> Copy:
    """A copy that computes as `model` does, and that nothing done to either changes in the other.

    Tied weights stay tied, and hooks and wrapped methods work on the copy. Large frozen tensors
    share their memory until one side writes to them. `loss` is the one that trains `model`, and
    `function` is what the copy will be given to, if not that. Where either reads what the model's
    hooks have put aside, the copy has its own place for that. Raises CannotCopy.

    A "replica" goes on sharing with the program whatever the program can reach, such as a dict
    of settings that a hook reads. A "snapshot" has its own of those, and a `function` has its own
    of the loss's state. A "stand-in" is a snapshot that is dropped before the next update, so it
    shares trainable tensors too.
    """
    if is_sharded_model(model):
        raise StateError(
            "under Sharding no process has the whole model, so there can be no snapshot, "
            "prediction or call. Save a checkpoint, and load_checkpoint it into a plain model"
        )
    try:
        copier = _Copier(model, purpose, loss, function)
        twin = copier.copy_of(model)
        followed = copier.follow(loss if purpose == "replica" else function)
    except CannotCopy:
        raise
    except Exception as error:
        raise CannotCopy(f"copying it raised {type(error).__name__}: {error}") from error
    check_the_copy(model, twin, copier.graph)
    check_the_classes(
        model, copier.graph, copier.globals.private, None if purpose == "replica" else loss
    )
    for module in twin.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants one block, which a copy is not.
    return Copy(twin, followed or loss)


def with_twins(
    function: Callable[..., Any], model: nn.Module, twins: dict[int, Any]
) -> Callable[..., Any]:
    """A function like this one, which has the `twins` in place of the objects with those ids."""
    follower = _Follower(held_by([function], model), Globals(set()), twins)
    return cast(Callable[..., Any], follower.copy_of(function))


class _Copier(Memo):
    def __init__(
        self,
        model: nn.Module,
        purpose: Purpose,
        loss: Callable[..., Any],
        function: Callable[..., Any] | None,
    ) -> None:
        self._model, self._purpose = model, purpose
        self._states = [] if function is None else own_state(loss, model)
        graph = Graph([model, *self._states])
        # This counts references, so it comes before anything here takes one.
        self._shared = graph.held_from_outside() if purpose == "replica" else set()
        super().__init__(graph, Globals(set()))
        self._captured: set[int] = set()
        self._needed: set[int] = set()
        if graph.of_type(LINKS):
            self._follow_the_links(held_by([loss, function or loss], model))
        blocks = find_blocks(graph.of_type(Tensor))
        self._blocks = {id(tensor): block for block in blocks for tensor in block.tensors}
        self._copied: dict[Block, Tensor] = {}
        self[id(torch.default_generator)] = torch.default_generator
        for node in (graph.nodes[key] for key in self._shared - self._captured):
            if not isinstance(node, Tensor | types.CellType) and is_a_setting(node):
                self[id(node)] = node

    def _follow_the_links(self, losses: Graph) -> None:
        graph, model, is_replica = self.graph, self._model, self._purpose == "replica"
        own = Graph([model], lambda node: not isinstance(node, LINKS))
        state = {key for key, node in own.nodes.items() if not isinstance(node, IMMUTABLE)}
        hooks = Graph([model]) if self._states else graph
        self._captured = places_of_hooks(hooks, model, not is_replica) & losses.nodes.keys()
        functions = hooks.of_type(types.FunctionType)
        assigned = global_variables(functions, "STORE")
        read = global_variables(losses.of_type(types.FunctionType), "LOAD")
        self.globals.private = assigned & read if is_replica else assigned
        users = {id(function) for function in functions if self.globals.are_used_by(function)}
        self._needed = graph.leading_to(state | self._captured | users)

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

    def follow(self, function: Callable[..., Any] | None) -> Callable[..., Any] | None:
        """The function, with the copy's in place of whatever it has in common with the model."""
        if function is None or not (self._captured or self._states or self.globals.private):
            return function
        twins = {key: self.copy_of(self.graph.nodes[key]) for key in self._captured}
        # A wrapper that merely refers to the loss is not copied for the sake of the loss's state.
        given = held_by([function], self._model, variables=False).nodes
        twins |= {id(part): self.copy_variable(part) for part in self._states if id(part) in given}
        follower = _Follower(held_by([function], self._model), self.globals, twins)
        followed: Callable[..., Any] = follower.copy_of(function)
        for each in (
            follower.graph.of_type(types.FunctionType) if self._purpose != "replica" else ()
        ):
            is_moved = dict.get(follower, id(each), each).__globals__ is not each.__globals__
            for _, name in (
                global_variables([each], "STORE") - self.globals.private if is_moved else ()
            ):
                raise CannotCopy(
                    f"{each.__qualname__} reads what a hook leaves in a global variable, and also "
                    f"assigns the global {name!r}, which it could not do for a copy"
                )
        return followed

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
            self._copied[block] = block.copy(lazily=block.is_frozen or self._purpose == "stand-in")
        values = block.place(tensor, self._copied[block])
        if kind is nn.Parameter:
            return nn.Parameter(values, tensor.requires_grad)
        return values.requires_grad_(tensor.requires_grad)


class _Follower(Memo):
    """Copies only what lies on the way to the objects that have `twins`."""

    def __init__(self, graph: Graph, globals: Globals, twins: dict[int, Any]) -> None:
        super().__init__(graph, globals)
        users = filter(globals.are_used_by, graph.of_type(types.FunctionType))
        self._needed = graph.leading_to([*twins, *map(id, users)])
        self.update({key: node for key, node in graph.nodes.items() if key not in self._needed})
        self.update(twins)

    def must_copy(self, value: object) -> bool:
        return id(value) in self._needed
