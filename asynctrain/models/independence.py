"""Making sure that a copy of a model cannot reach the original."""

import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .graph import LINKS, Global, Graph, global_variables, is_users, variables_of
from .losses import held_by, is_a_setting, places_of_hooks


class CannotCopy(TypeError):
    """There can be no independent copy of this model. The message says why."""


def _names_in(model: nn.Module) -> dict[int, str]:
    named = (*model.named_modules(), *model.named_parameters(), *model.named_buffers())
    return {id(part): name or "the model" for name, part in named}


def check_the_copy(model: nn.Module, twin: nn.Module, graph: Graph) -> None:
    """`graph` is the original's."""
    kinds = {type(node) for node in graph.nodes.values()}
    has_own_way = any(hasattr(k, "__deepcopy__") and not issubclass(k, Tensor) for k in kinds)
    if has_own_way or any(issubclass(kind, LINKS) for kind in kinds):
        names = _names_in(model)
        for key in names.keys() & Graph([twin]).nodes.keys():
            raise CannotCopy(f"a copy would still refer to {names[key]} of the original")


def check_the_classes(
    model: nn.Module, graph: Graph, private: set[Global], loss: Callable[..., Any] | None
) -> None:
    """A copy has the very classes of the original, so their methods have the same variables.

    With a `loss`, that also rules out a method that exchanges something with it or with a hook.
    """
    methods = [
        method
        for kind in {base for module in model.modules() for base in type(module).__mro__}
        for name, method in vars(kind).items()
        if isinstance(method, types.FunctionType) and name != "__init__" and is_users(method)
    ]
    if not methods:
        return
    helpers = Graph(methods, lambda node: isinstance(node, types.FunctionType | types.CellType))
    functions = list(filter(is_users, helpers.of_type(types.FunctionType)))
    names, read = _names_in(model), set[Global]()
    if loss is not None:
        held = held_by([loss], model)
        read = global_variables(held.of_type(types.FunctionType), "LOAD")
        places = places_of_hooks(graph, model, with_settings=False) | held.nodes.keys()
        for key, node in helpers.nodes.items():
            if key in places and isinstance(node, dict) and not is_a_setting(node):
                names[key] = "a dict that a hook or the loss uses too"
    for function in functions:
        found = [(name, names.get(id(value))) for name, value in variables_of(function).items()]
        shared = global_variables([function], "STORE") & read
        shared |= global_variables([function], "LOAD") & private
        found += [(name, "what a hook or the loss uses too") for _, name in shared]
        for name, what in (each for each in found if each[1]):
            raise CannotCopy(
                f"{function.__qualname__} refers to {what} through the variable {name!r}, so in a "
                "copy it would use the original's"
            )
