"""The one way in which a model is copied, for a replica, a snapshot or a score.

`copy.deepcopy` does the walking, so that modules' own `__deepcopy__` and `__getstate__` are obeyed.
It is told how to copy the things that it would get wrong: tensors, and whatever can be called.
"""

import copy
import importlib.util
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..batch import leaves_of
from ..errors import StateError
from ..runtime.claims import refuse_if_claimed
from ..torch_compat import TorchCriterion, add_gradient_hooks, base_of, gradient_hooks
from .graph import (
    IMMUTABLE,
    LINKS,
    Global,
    Graph,
    contents,
    global_variables,
    globals_of,
    is_users,
    variables_of,
)
from .losses import bypass, held_by, is_a_setting, own_state, places_of_hooks, stateful_parts
from .members import named_tensors
from .memory import Block, find_blocks
from .sharded import is_sharded_model

M = TypeVar("M", bound=nn.Module)

_SPECIAL = (*LINKS, types.CellType, Tensor)


def _find_deepcopy() -> Callable[[Any, "Memo"], Any]:
    """From Python 3.14 on, deepcopy shares functions and weak references without asking its memo.

    So this loads a second instance of its module, and has that one ask.
    """
    links = {types.FunctionType, types.BuiltinFunctionType, weakref.ref}
    if links.isdisjoint(getattr(copy, "_atomic_types", ())):
        return copy.deepcopy
    spec: Any = copy.__spec__
    own: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(own)
    own._atomic_types = own._atomic_types - links
    own._deepcopy_dispatch.update(dict.fromkeys(links, lambda link, memo: link))
    return cast(Callable[[Any, "Memo"], Any], own.deepcopy)


_deepcopy = _find_deepcopy()


class Memo(dict[int, Any]):
    """What deepcopy asks whether an object has been copied. This one makes some on demand."""

    def __init__(self, graph: Graph, globals: "Globals") -> None:
        self.graph, self.globals = graph, globals
        self._special = {id(node): node for node in graph.of_type(_SPECIAL)}
        self._needed: set[int] = set()
        """The ids of what leads to the original, and so has to be copied."""

    # Versions of Python ask in one way or the other.

    def get(self, key: int, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __contains__(self, key: Any) -> bool:
        if key in self._special and not dict.__contains__(self, key):
            self.prepare(self._special[key])
        return dict.__contains__(self, key)

    def prepare(self, node: Any) -> None:
        """Enter a copy of `node`, if deepcopy would not make the right one."""
        kind = type(node)
        if kind is types.FunctionType:
            self._copy_function(node)
        elif kind is types.CellType:
            self[id(node)] = cell = types.CellType()
            for value in contents(node):
                cell.cell_contents = self.copy_variable(value)
        elif kind is types.MethodType:
            self[id(node)] = kind(self.copy_of(node.__func__), self.copy_of(node.__self__))
        elif kind is types.BuiltinMethodType and self.must_copy(node.__self__):
            self[id(node)] = getattr(self.copy_of(node.__self__), node.__name__)
        elif kind is weakref.ref and self.must_copy(node()):
            self[id(node)] = weakref.ref(self.copy_of(node()))
        elif kind in weakref.ProxyTypes:
            target = node.__repr__.__self__
            self[id(node)] = weakref.proxy(self.copy_of(target)) if self.must_copy(target) else node

    def copy_of(self, value: Any) -> Any:
        return _deepcopy(value, self)

    def must_copy(self, value: object) -> bool:
        return id(value) in self._needed

    def may_copy(self, value: object) -> bool:
        """Whether a variable of the user's that need not be copied is better copied."""
        return False

    def copy_variable(self, value: Any, is_optional: bool = True) -> Any:
        if self.must_copy(value):
            return self.copy_of(value)
        if not (is_optional and self.may_copy(value)):
            return value
        known = set(self)
        try:
            return self.copy_of(value)
        except Exception:  # A lock or a connection, say. It does not lead to the model.
            for key in set(self) - known:
                del self[key]
            return value

    def _copy_function(self, function: types.FunctionType) -> None:
        optional, cells = is_users(function), function.__closure__ or ()
        defaults, keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
        extras = (*defaults, *keywords.values(), *vars(function).values())
        has_state = any(self.may_copy(each) and not isinstance(each, IMMUTABLE) for each in extras)
        wanted = [self.must_copy(cell) or (optional and self.may_copy(cell)) for cell in cells]
        has_state = has_state or (any(wanted) and not _is_importable(function))
        if not (self.must_copy(function) or (optional and has_state)):
            return
        # Made empty and filled in afterwards, since what it holds may lead back to it.
        new = [cell for cell, is_wanted in zip(cells, wanted, strict=True) if is_wanted]
        new = [cell for cell in new if not dict.__contains__(self, id(cell))]
        self.update({id(cell): types.CellType() for cell in new})
        closure = tuple(dict.get(self, id(cell), cell) for cell in cells)
        named = {k: v for k, v in globals_of(function).items() if self.must_copy(v)}
        space, code = function.__globals__, function.__code__
        if named or self.globals.are_used_by(function):
            # torch.compile keeps its results with the code, and finds them among the globals.
            space, code = self.globals.of(function), code.replace()
        copied = self[id(function)] = types.FunctionType(code, space, closure=closure)
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(copied, name, getattr(function, name))
        for cell in new:
            for value in contents(cell):
                self[id(cell)].cell_contents = self.copy_variable(value, optional)
        space.update({name: self.copy_of(value) for name, value in named.items()})
        copied.__defaults__ = tuple(self.copy_variable(each, optional) for each in defaults) or None
        copied.__kwdefaults__ = {k: self.copy_variable(v, optional) for k, v in keywords.items()}
        vars(copied).update({k: self.copy_variable(v, optional) for k, v in vars(function).items()})


def _is_importable(function: types.FunctionType) -> bool:
    """As a decorated function is. Programs compare those by identity, and pickle them by name."""
    return getattr(sys.modules.get(function.__module__), function.__qualname__, None) is function


class Globals:
    """The global variables of one copy. It has its own of those that are `private`."""

    def __init__(self, private: set[Global]) -> None:
        self.private = private
        self._spaces: dict[int, _Overlay] = {}

    def are_used_by(self, function: types.FunctionType) -> bool:
        uses = (global_variables([function], operation) for operation in ("LOAD", "STORE"))
        return any(used & self.private for used in uses) if self.private else False

    def of(self, function: types.FunctionType) -> dict[str, Any]:
        return self._spaces.setdefault(id(function.__globals__), _Overlay(function.__globals__))


class _Overlay(dict[str, Any]):
    """A module's globals as they are at each moment, but for the few that are set here."""

    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__({k: original[k] for k in ("__builtins__", "__name__") if k in original})
        self._original = original

    def __missing__(self, name: str) -> Any:
        return self._original[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._original

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, self._original.get(name, default))


Purpose: TypeAlias = Literal["replica", "snapshot", "stand-in"]

_helpers: weakref.WeakKeyDictionary[nn.Module, tuple[set[type], list[types.FunctionType]]]
_helpers = weakref.WeakKeyDictionary()
_moved: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Copy(NamedTuple):
    model: nn.Module
    function: Callable[..., Any]
    """The loss or scoring function as it is to be called with this model. Most often, itself."""


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A copy of replica 0's model, in eval mode. Others may hold the same one: do not alter it.

    Attributes:
        model: The copy, which training does not change.
        step: How many updates the model had made when it was copied.
        revision: How many edits and restores there had been, which give one step other weights.
    """

    model: nn.Module = field(repr=False)
    step: int
    revision: int = 0


class CannotCopy(TypeError):
    """There can be no independent copy of this model. The message says why."""


@contextmanager
def needing_a_copy(reason: str, fix: str = "Keep that out of the model") -> Iterator[None]:
    """If the block can make no copy, its error also says why one was needed, and what to do."""
    try:
        yield
    except CannotCopy as error:
        raise CannotCopy(f"{reason}, and {error}. {fix}") from error


def independent_copy(model: M) -> M:
    """Copy a model, so that nothing done to either changes the other. Keep this off the loop.

    Large frozen tensors are held once, until one side writes to them. So freeze a base with
    `requires_grad_(False)` before you copy it for each of its adapters.

    Args:
        model: The module. Its tied weights stay tied, and its hooks work on the copy.

    Raises:
        TypeError: If there can be no independent copy. The message says why.
        StateError: If the model is in a live run.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"copy_model takes a module; got {type(model)}")
    refuse_if_claimed(model)
    return cast(M, copy_model(model).model)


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
        copied = copier.copy_of(model)
        followed = copier.follow(loss if purpose == "replica" else function)
    except CannotCopy:
        raise
    except Exception as error:
        raise CannotCopy(f"copying it raised {type(error).__name__}: {error}") from error
    _check_the_copy(model, copied, copier.graph)
    if followed is not None and (why := bypass(followed, model)):
        raise CannotCopy(why)
    exchanges_with = None if purpose == "replica" else loss
    _check_the_classes(model, copier.graph, copier.globals.private, exchanges_with)
    for module in copied.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants one block, which a copy is not.
    return Copy(copied, followed or loss)


def move_criteria(
    losses: Iterable[Callable[..., Any] | None], model: nn.Module, device: torch.device
) -> None:
    """In place, as the model is. One that the user has put on an accelerator is left there."""
    if device.type != "cpu" or _moved:
        for module in _criteria([loss for loss in losses if loss is not None], model):
            if module in _moved or all(each.is_cpu for each in named_tensors(module).values()):
                _moved.add(module.to(device))


def with_criteria_on(
    device: torch.device, loss: Callable[..., Any], model: nn.Module
) -> Callable[..., Any]:
    """The loss for a replica on another device than replica 0's, with criteria of its own."""
    if not (criteria := _criteria([loss], model)):
        return loss
    copies: dict[int, Any] = {id(each): copy.deepcopy(each).to(device) for each in criteria}
    follower = _Follower(held_by([loss], model), Globals(set()), copies)
    return cast(Callable[..., Any], follower.copy_of(loss))


def _criteria(losses: list[Callable[..., Any]], model: nn.Module) -> list[nn.Module]:
    """Any other module that a function merely refers to may be a teacher, with its own place."""
    given = set(map(id, stateful_parts(losses, model, variables=False).values()))
    return [
        part
        for part in stateful_parts(losses, model).values()
        if isinstance(part, nn.Module) and named_tensors(part)
        if id(part) in given or isinstance(part, TorchCriterion) or not list(part.parameters())
    ]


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
        if graph.of_type(LINKS):
            self._follow_the_links(held_by([loss, function or loss], model))
        blocks = find_blocks(graph.of_type(Tensor))
        self._blocks = {id(tensor): block for block in blocks for tensor in block.tensors}
        self._copied: dict[Block, Tensor] = {}
        self.update({key: graph.nodes[key].copy() for key in graph.tables})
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

    def may_copy(self, value: object) -> bool:
        is_shared = id(value) in self._shared and not isinstance(value, IMMUTABLE)
        return id(value) in self.graph.nodes and not is_shared

    def prepare(self, node: Any) -> None:
        if not issubclass(type(node), Tensor):
            super().prepare(node)
            return
        copied = self[id(node)] = self._copy_tensor(node)
        for name, value in vars(node).items():
            if name not in vars(copied):
                vars(copied)[name] = self.copy_of(value)
        hooks = gradient_hooks(node) if node.is_leaf else []
        add_gradient_hooks(copied, [(method, self.copy_of(hook)) for method, hook in hooks])

    def follow(self, function: Callable[..., Any] | None) -> Callable[..., Any] | None:
        """The function, with the copy's in place of whatever it has in common with the model."""
        if function is None or not (self._captured or self._states or self.globals.private):
            return function
        copies = {key: self.copy_of(self.graph.nodes[key]) for key in self._captured}
        # A wrapper that merely refers to the loss is not copied for the sake of the loss's state.
        given = held_by([function], self._model, variables=False).nodes
        copies |= {id(part): self.copy_variable(part) for part in self._states if id(part) in given}
        follower = _Follower(held_by([function], self._model), self.globals, copies)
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
            copied: Tensor = self.copy_of(base)
            return copied.as_strided(
                tensor.shape, tensor.stride(), copied.storage_offset() + offset
            )
        if (block := self._blocks.get(id(tensor))) is None or kind not in (Tensor, nn.Parameter):
            return copy.deepcopy(tensor)
        if block not in self._copied:
            self._copied[block] = block.copy(lazily=block.is_frozen or self._purpose == "stand-in")
        values = block.place(tensor, self._copied[block])
        if kind is nn.Parameter:
            return nn.Parameter(values, tensor.requires_grad)
        return values.requires_grad_(tensor.requires_grad)


class _Follower(Memo):
    """Copies only what lies on the way to the objects that have `copies`."""

    def __init__(self, graph: Graph, globals: Globals, copies: dict[int, Any]) -> None:
        super().__init__(graph, globals)
        users = filter(globals.are_used_by, graph.of_type(types.FunctionType))
        self._needed = graph.leading_to([*copies, *map(id, users)])
        self.update({key: node for key, node in graph.nodes.items() if key not in self._needed})
        self.update(copies)


def _names_in(model: nn.Module) -> dict[int, str]:
    named = (*model.named_modules(), *model.named_parameters(), *model.named_buffers())
    return {id(part): name or "the model" for name, part in named}


def _check_the_copy(model: nn.Module, copied: nn.Module, graph: Graph) -> None:
    """`graph` is the original's."""
    kinds = {type(node) for node in graph.nodes.values()}
    has_own_way = any(hasattr(k, "__deepcopy__") and not issubclass(k, Tensor) for k in kinds)
    if has_own_way or any(issubclass(kind, LINKS) for kind in kinds):
        names = _names_in(model)
        for key in names.keys() & Graph([copied]).nodes.keys():
            raise CannotCopy(f"a copy would still refer to {names[key]} of the original")


def _check_the_classes(
    model: nn.Module, graph: Graph, private: set[Global], loss: Callable[..., Any] | None
) -> None:
    """A copy has the very classes of the original, so their methods have the same variables.

    With a `loss`, that also rules out a method that exchanges something with it or with a hook.
    """
    if not (functions := _functions_of_the_classes(model)):
        return
    variables = {function: variables_of(function) for function in functions}
    names, read = _names_in(model), set[Global]()
    if loss is not None:
        held = held_by([loss], model)
        read = global_variables(held.of_type(types.FunctionType), "LOAD")
        places = places_of_hooks(graph, model, with_settings=False) | held.nodes.keys()
        for node in (value for each in variables.values() for value in each.values()):
            if id(node) in places and isinstance(node, dict) and _may_be_filled_in(node):
                names[id(node)] = "a dict that a hook or the loss uses too"
    for function, own in variables.items():
        found = [(name, names[id(value)]) for name, value in own.items() if id(value) in names]
        shared = global_variables([function], "STORE") & read if read else set()
        shared |= global_variables([function], "LOAD") & private if private else set()
        found += [(name, "what a hook or the loss uses too") for _, name in shared]
        for name, what in found:
            raise CannotCopy(
                f"{function.__qualname__} refers to {what} through the variable {name!r}, so in a "
                "copy it would use the original's"
            )


def _may_be_filled_in(table: dict[Any, Any]) -> bool:
    """Settings are only read, and so is a registry of functions or classes."""
    is_a_registry = all(isinstance(v, types.FunctionType | type) for v in leaves_of(table))
    return not (is_a_setting(table) or is_a_registry)


def _functions_of_the_classes(model: nn.Module) -> list[types.FunctionType]:
    """Their methods, and what those call. For a large library, the search is slower than a copy."""
    kinds = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    if _helpers.get(model, (None,))[0] != kinds:
        methods = [
            method
            for kind in kinds
            for name, method in vars(kind).items()
            if isinstance(method, types.FunctionType) and name != "__init__" and is_users(method)
        ]
        graph = Graph(methods, lambda node: isinstance(node, types.FunctionType | types.CellType))
        _helpers[model] = kinds, list(filter(is_users, graph.of_type(types.FunctionType)))
    return _helpers[model][1]
