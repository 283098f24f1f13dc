"""Teaching `copy.deepcopy` to copy functions, methods and weak references, which it shares."""

import copy
import types
import weakref
from typing import Any

from torch import Tensor

from .graph import LINKS, Graph, contents, globals_of, is_users

_SPECIAL = (*LINKS, types.CellType, Tensor)


class Memo(dict[int, Any]):
    """What deepcopy asks whether an object has been copied. This one makes some on demand."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._special = {id(node): node for node in graph.of_type(_SPECIAL)}

    def get(self, key: int, default: Any = None) -> Any:
        if key in self._special and key not in self:
            self.prepare(self._special[key])
        return dict.get(self, key, default)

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
        return copy.deepcopy(value, self)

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
        wanted = [self.must_copy(cell) or (optional and self.may_copy(cell)) for cell in cells]
        has_defaults = function.__defaults__ or function.__kwdefaults__ or vars(function)
        if not (self.must_copy(function) or any(wanted) or (optional and has_defaults)):
            return
        # Made empty and filled in afterwards, since what it holds may lead back to it.
        new = [cell for cell, is_wanted in zip(cells, wanted, strict=True) if is_wanted]
        new = [cell for cell in new if id(cell) not in self]
        self.update({id(cell): types.CellType() for cell in new})
        closure = tuple(dict.get(self, id(cell), cell) for cell in cells)
        named = {k: v for k, v in globals_of(function).items() if self.must_copy(v)}
        space = _Globals(function.__globals__) if named else function.__globals__
        twin = self[id(function)] = types.FunctionType(function.__code__, space, closure=closure)
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(twin, name, getattr(function, name))
        for cell in new:
            for value in contents(cell):
                self[id(cell)].cell_contents = self.copy_variable(value, optional)
        space.update({name: self.copy_of(value) for name, value in named.items()})
        defaults, keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
        twin.__defaults__ = tuple(self.copy_variable(each, optional) for each in defaults) or None
        twin.__kwdefaults__ = {k: self.copy_variable(v, optional) for k, v in keywords.items()}
        vars(twin).update({k: self.copy_variable(v, optional) for k, v in vars(function).items()})


class _Globals(dict[str, Any]):
    """A module's globals as they are at each moment, but for the few that are set here."""

    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__({k: original[k] for k in ("__builtins__", "__name__") if k in original})
        self._original = original

    def __missing__(self, name: str) -> Any:
        return self._original[name]
