"""Which objects a model or a loss can reach, through attributes, hooks and closures."""

import dis
import gc
import re
import sys
import types
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_compat import gradient_hooks

CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinMethodType, partial)
LINKS = (*CALLABLES, weakref.ref, *weakref.ProxyTypes)
"""What leads to an object without owning it."""
IMMUTABLE = (tuple, frozenset, torch.dtype, torch.device, torch.layout, *LINKS)

_VALUES = frozenset([type(None), bool, int, float, complex, str, bytes, range])
_DICTS = frozenset([dict, OrderedDict])
_TABLES = frozenset([dict, OrderedDict, list, set])
MANY = 256
_NOT_DATA = (type, Enum, types.ModuleType, types.CodeType, types.FrameType)
_RUNNING = (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)
# Objects of these packages stand for something that is going on, and lead to all of the process.
_LIVE = re.compile(
    r"(_?asyncio|_io|_?socket|_thread|anyio|concurrent|logging|multiprocessing|_?queue|structlog"
    r"|threading|torch\.distributed\.(_composable|device_mesh|fsdp)|uvloop"
    r"|asynctrain\.(engine|isolation|run|runtime|sharding|signals|testing|trainer))\b"
)
_OURS = sys.stdlib_module_names | {"torch", "numpy", "asynctrain"}

Global = tuple[int, str]
"""A global variable: the id of its module's namespace, and its name."""


class Graph:
    """All that `roots` reach. It goes past an object only if that object `leads_on`."""

    def __init__(
        self, roots: Iterable[object], leads_on: Callable[[object], bool] = lambda node: True
    ) -> None:
        self.nodes: dict[int, Any] = {id(root): root for root in roots}
        self._edges: list[int] = []
        """Each object's id and its holder's, in turn. A list for each would cause collections."""
        self._globals: Counter[int] = Counter()
        self.tables: set[int] = set()
        """The ids of the large containers that hold only numbers and text, such as a vocabulary."""
        waiting = list(self.nodes.values())
        nodes, edges = self.nodes, self._edges
        for node in waiting:
            if not leads_on(node):
                continue
            if type(node) in _TABLES and len(node) > MANY and _is_a_table(node):
                self.tables.add(id(node))
                continue
            children, holder = _references(node), id(node)
            if type(node) is types.FunctionType:
                named = list(globals_of(node).values())
                self._globals.update(map(id, named))
                children += named
            for child in children:
                kind, key = type(child), id(child)
                if kind in _VALUES or (kind not in _DICTS and issubclass(kind, _NOT_DATA)):
                    continue
                edges += (key, holder)
                if key not in nodes:
                    nodes[key] = child
                    if kind not in _DICTS or child:  # Most of a module's dicts of hooks are empty.
                        waiting.append(child)

    @cached_property
    def _holders(self) -> dict[int, list[int]]:
        holders = defaultdict(list)
        for key, holder in zip(self._edges[::2], self._edges[1::2], strict=True):
            holders[key].append(holder)
        return holders

    def of_type(self, kind: Any) -> list[Any]:
        return [node for node in self.nodes.values() if issubclass(type(node), kind)]

    def leading_to(self, targets: Iterable[int]) -> set[int]:
        """The ids of those of `targets` that are here, and of all that can reach one of them."""
        found = {target for target in targets if target in self.nodes}
        waiting = list(found)
        for key in waiting:
            new = set(self._holders.get(key, ())) - found
            found |= new
            waiting += new
        return found

    def held_from_outside(self) -> set[int]:
        """The ids of the objects that something beyond this graph refers to as well.

        That tells a wrapper's private counter from a dict of settings that the program changes.
        It is found as Python's collector finds it, from the references that are unaccounted for.
        """
        self.nodes[0] = []  # Nothing else refers to this, so it shows what the counting adds.
        counts = {key: sys.getrefcount(self.nodes[key]) for key in self.nodes}
        del self.nodes[0]
        base = counts.pop(0)
        return {
            key
            for key, count in counts.items()
            if self._globals[key] or count - base > len(self._holders.get(key, ()))
        }


def is_users(function: types.FunctionType) -> bool:
    """Whether it is anyone's but Python's, torch's, NumPy's or ours, whose variables are shared."""
    return function.__globals__.get("__name__", "").partition(".")[0] not in _OURS


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """The global variables that a function of the user's reads."""
    found = {}
    for name in names_in(function.__code__, "LOAD_GLOBAL") if is_users(function) else ():
        with suppress(KeyError):  # It is a built-in, or is not defined yet.
            found[name] = function.__globals__[name]
    return found


def variables_of(function: types.FunctionType) -> dict[str, Any]:
    """All the variables from outside itself that a function uses, by name."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: value for name, cell in cells for value in contents(cell)} | globals_of(function)


def contents(cell: types.CellType) -> list[Any]:
    """What a closure's cell holds: one value, or none if the variable is not set."""
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def attributes(node: object) -> dict[str, Any] | None:
    """The object's `__dict__`, without asking any `__getattr__` of the user's."""
    try:
        found = object.__getattribute__(node, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


def _is_a_table(node: Any) -> bool:
    if isinstance(node, dict) and not _VALUES.issuperset(map(type, node.values())):
        return False
    return not gc.is_tracked(node) or _VALUES.issuperset(map(type, node))  # Those are its keys.


def _references(node: Any) -> list[Any]:
    kind = type(node)
    if kind in _DICTS:  # The collector would see the keys of an OrderedDict twice.
        return [*node, *node.values()]
    if is_opaque(node):
        return []
    own = attributes(node)  # Asking makes Python keep them in a real dict.
    if kind is types.FunctionType:
        return [*(node.__closure__ or ()), node.__defaults__, node.__kwdefaults__, own]
    if issubclass(kind, Tensor):
        return [own, *(hook for _, hook in gradient_hooks(node))]
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(node)]
    if kind in weakref.ProxyTypes:
        with suppress(ReferenceError):
            return [node.__repr__.__self__]
    return gc.get_referents(node)


def is_opaque(node: object) -> bool:
    """Whether it is of a kind that is not looked into."""
    kind = type(node)
    if issubclass(kind, nn.Module):
        return False  # Even one to which `fully_shard` has given a class of torch's own.
    return _is_live(str(kind.__module__)) or issubclass(kind, _NOT_DATA + _RUNNING)


@lru_cache(maxsize=1024)
def _is_live(module: str) -> bool:
    return bool(_LIVE.match(module))


@lru_cache(maxsize=4096)
def names_in(code: types.CodeType, operation: str) -> tuple[str, ...]:
    """The variables that `code` uses with an `operation` of bytecode, such as "STORE_GLOBAL"."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname == operation]
    for inner in code.co_consts:
        names += names_in(inner, operation) if isinstance(inner, types.CodeType) else ()
    return tuple(dict.fromkeys(names))


def global_variables(functions: Iterable[types.FunctionType], operation: str) -> set[Global]:
    """Those that the user's functions among these read ("LOAD") or assign ("STORE")."""
    return {
        (id(function.__globals__), name)
        for function in filter(is_users, functions)
        for name in names_in(function.__code__, f"{operation}_GLOBAL")
    }
