"""What a loss function holds besides its arguments: state of its own, and parts of the model."""

import types
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...batch import leaves_of
from ...criteria import Supervised
from ...metrics import is_metric_object
from .graph import IMMUTABLE, Graph, assigned_names, attributes, is_opaque, is_users, variables_of


def held_by(
    losses: Iterable[Callable[..., Any]], model: nn.Module, variables: bool = True
) -> Graph:
    """What the losses hold directly, or by way of other things that can be called.

    Without `variables`, that leaves out what their functions merely refer to.
    """
    in_the_model = set(map(id, model.modules()))
    entered: set[int] = set()

    def leads_on(node: Any) -> bool:
        if id(node) in in_the_model or is_metric_object(node):
            return False
        if type(node) is types.FunctionType:
            return variables
        if type(node) is types.MethodType:
            entered.add(id(node.__self__))
        if not (callable(node) or id(node) in entered or type(node) in (tuple, types.CellType)):
            return False
        if isinstance(node, nn.Module):  # It keeps its submodules in a dict among its attributes.
            entered.update(id(each) for each in vars(node).values() if isinstance(each, dict))
        entered.update(
            id(each) for each in (attributes(node), getattr(node, "keywords", 0)) if each
        )
        return True

    return Graph(losses, leads_on)


def stateful_parts(
    losses: Iterable[Callable[..., Any]], model: nn.Module, variables: bool = True
) -> dict[str, Any]:
    """The losses, criteria and other modules among them that have a `state_dict()`, by name."""
    graph = held_by(losses, model, variables)
    covered, names, parts = set(map(id, model.modules())), Counter[str](), {}
    owners = {id(method.__self__) for method in graph.of_type(types.MethodType)}
    for key, node in graph.nodes.items():
        is_stateful = all(hasattr(type(node), name) for name in ("state_dict", "load_state_dict"))
        if is_stateful and key not in covered and (callable(node) or key in owners):
            covered.update(map(id, node.modules()) if isinstance(node, nn.Module) else ())
            if not is_metric_object(node):
                names[name := type(node).__name__] += 1
                parts[name + f"#{names[name]}" * (names[name] > 1)] = node
    return parts


def metric_objects(loss: Callable[..., Any], model: nn.Module) -> dict[str, Any]:
    """Those that were given to `supervised`, by name, also if another function wraps it."""
    found = held_by([loss], model).of_type(Supervised)
    return {name: metric for each in found for name, metric in each.metric_objects.items()}


def captured_for(
    losses: Iterable[Callable[..., Any]], model: nn.Module, graph: Graph, with_settings: bool
) -> set[int]:
    """The ids of the places where the model's hooks can leave something for the losses to read.

    `graph` is the model's. Settings are what both may read, but no hook seems meant to fill in.
    """
    places: list[Any] = [method.__self__ for method in graph.of_type(types.MethodType)]
    for function in filter(is_users, graph.of_type(types.FunctionType)):
        places += [*variables_of(function).values(), *(function.__defaults__ or ())]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        places += [cell for name, cell in cells if name in assigned_names(function.__code__)]
    for each in graph.of_type(partial):
        places += [*each.args, *each.keywords.values()]
    parts = set(map(id, (*model.modules(), *model.parameters(), *model.buffers())))
    common = (graph.nodes.keys() & held_by(losses, model).nodes.keys()) - parts
    return {
        id(place)
        for place in places
        if id(place) in common
        and not (isinstance(place, IMMUTABLE) or is_opaque(place))
        and (with_settings or not _is_a_setting(place))
    }


def _is_a_setting(place: object) -> bool:
    values = leaves_of(attributes(place) or place)
    return isinstance(place, Tensor) or all(isinstance(v, str | int | float) for v in values)


def bypass_warning(loss: Callable[..., Any], model: nn.Module) -> str | None:
    """What to tell a user whose loss would reach the live model when it is given a copy."""
    trained = {id(p) for p in model.parameters() if p.requires_grad}
    trained |= {id(m) for m in model.modules() if any(id(p) in trained for p in m.parameters())}
    graph = held_by([loss], model)
    found = [
        f"the variable {name!r}"
        for function in graph.of_type(types.FunctionType)
        for name, value in variables_of(function).items()
        if id(value) in trained
    ]
    found += ["`self`" for each in graph.of_type(types.MethodType) if id(each.__self__) in trained]
    if not found:
        return None
    return (
        f"the loss refers to the model that is being trained through {found[0]}, and will do so "
        "too when it is given another replica or a snapshot. Have it reach the model only through "
        "its first argument"
    )
