"""What a loss function holds besides its arguments: state of its own, and parts of the model."""

import types
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..batch import leaves_of
from ..criteria import Layouts, Supervised
from ..loss import is_metric_object
from ..runtime.claims import live_models
from .graph import IMMUTABLE, MANY, Graph, attributes, is_opaque, is_users, names_in, variables_of

_CONTAINERS = (tuple, list, dict)


def held_by(
    losses: Iterable[Callable[..., Any]], model: nn.Module, variables: bool = True
) -> Graph:
    """What the losses hold directly, in small containers, or by way of what can be called.

    Without `variables`, that leaves out what their functions merely refer to.
    """
    in_the_model = set(map(id, model.modules()))
    in_a_run = set(map(id, live_models()))
    entered: set[int] = set()

    def leads_on(node: Any) -> bool:
        if id(node) in in_the_model or id(node) in in_a_run or is_metric_object(node):
            return False
        if type(node) is types.FunctionType:
            return variables
        if type(node) is types.MethodType:
            entered.add(id(node.__self__))
        is_small = type(node) in _CONTAINERS and len(node) <= MANY
        is_plain = is_small or type(node) in (types.CellType, types.SimpleNamespace)
        if not (is_plain or callable(node) or id(node) in entered):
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
    covered.update(map(id, live_models()))  # A teacher that another run is training, say.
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


def own_state(loss: Callable[..., Any], model: nn.Module) -> list[Any]:
    """The training loss and its criteria, where they have a state that validation must not move."""
    parts = stateful_parts([loss], model, variables=False).values()
    live = set(map(id, live_models())) - {id(model)}
    return [
        part
        for part in parts
        if _has_any_state(part)
        and not isinstance(part, Layouts)  # What any batch has shown holds for all.
        and not (isinstance(part, nn.Module) and live & set(map(id, part.modules())))
    ]


def _has_any_state(part: Any) -> bool:
    try:
        return bool(part.state_dict())
    except Exception:  # A checkpoint would warn of that, and a score need not.
        return False


def places_of_hooks(graph: Graph, model: nn.Module, with_settings: bool) -> set[int]:
    """The ids of the places where the hooks and wrappers in a model's `graph` can leave something.

    Settings are what they may read, but do not seem meant to fill in.
    """
    places: list[Any] = [method.__self__ for method in graph.of_type(types.MethodType)]
    for function in filter(is_users, graph.of_type(types.FunctionType)):
        places += [*variables_of(function).values(), *(function.__defaults__ or ())]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        places += [
            cell for name, cell in cells if name in names_in(function.__code__, "STORE_DEREF")
        ]
    for each in graph.of_type(partial):
        places += [*each.args, *each.keywords.values()]
    parts = set(map(id, (*model.modules(), *model.parameters(), *model.buffers())))
    return {
        id(place)
        for place in places
        if id(place) in graph.nodes
        and id(place) not in parts
        and not (isinstance(place, IMMUTABLE) or is_opaque(place))
        and (with_settings or not is_a_setting(place))
    }


def is_a_setting(place: object) -> bool:
    """Whether it holds only plain numbers and text, or is a tensor, and so seems to be read."""
    values = leaves_of(attributes(place) or place)
    return isinstance(place, Tensor) or all(isinstance(v, str | int | float) for v in values)


def bypass(loss: Callable[..., Any], model: nn.Module, but: nn.Module | None = None) -> str | None:
    """How a loss reaches a part of `model` that trains, whichever model it is called with."""
    trained = {id(p) for p in model.parameters() if p.requires_grad}
    trained |= {id(m) for m in model.modules() if any(id(p) in trained for p in m.parameters())}
    trained -= set() if but is None else set(map(id, (*but.modules(), *but.parameters())))
    graph = held_by([loss], model)
    functions = list(filter(is_users, graph.of_type(types.FunctionType)))
    found = [
        f"the variable {name!r}"
        for function in functions
        for name, value in variables_of(function).items()
        for each in (value, *map((attributes(value) or {}).get, function.__code__.co_names))
        if id(each) in trained
    ]
    found += ["`self`" for each in graph.of_type(types.MethodType) if id(each.__self__) in trained]
    found += ["what it holds"] * bool(trained & graph.nodes.keys())
    if not found:
        return None
    return f"the loss reaches the live model through {found[0]}, and not through its first argument"
