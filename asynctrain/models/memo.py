"""Teaching `copy.deepcopy` to copy functions, methods and weak references, which it shares."""

import copy
import importlib.util
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from .graph import IMMUTABLE, LINKS, Global, Graph, contents, global_variables, globals_of, is_users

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
        raise NotImplementedError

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
        twin = self[id(function)] = types.FunctionType(code, space, closure=closure)
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(twin, name, getattr(function, name))
        for cell in new:
            for value in contents(cell):
                self[id(cell)].cell_contents = self.copy_variable(value, optional)
        space.update({name: self.copy_of(value) for name, value in named.items()})
        twin.__defaults__ = tuple(self.copy_variable(each, optional) for each in defaults) or None
        twin.__kwdefaults__ = {k: self.copy_variable(v, optional) for k, v in keywords.items()}
        vars(twin).update({k: self.copy_variable(v, optional) for k, v in vars(function).items()})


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
