"""All the optimizers of one replica."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..models.members import Members
from ..runtime.randomness import RandomStream
from .gradients import Gradients
from .optimization import Optimization, Shared
from .recipe import Name, Recipe, check_trains_the_model, make_optimizer


class Optimizers(dict[Name, Optimization]):
    """By name, in the recipe's order. One that has no name covers the whole model's gradients."""

    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module,
        members: Members,
        random: RandomStream,
        shared: Mapping[Name, Shared],
        make_gradients: Callable[..., Gradients],
    ) -> None:
        self.bare = {name: make_optimizer(recipe, name, model) for name in shared}
        """The user's own objects."""
        check_trains_the_model(self.bare.values(), model)
        self.gradients = make_gradients(members, list(self.bare.values()))
        """Those of the model, and of whatever else any optimizer holds."""
        for name, optimizer in self.bare.items():
            own = self.gradients if name is None else make_gradients(None, [optimizer])
            self[name] = Optimization(recipe, name, model, optimizer, own, random, shared[name])
        self.first = next(iter(self.values()))

    def state_dict(self) -> dict[str, Any]:
        states = {name: each.state_dict() for name, each in self.items()}
        return states.get(None) or {"optimizers": states}

    def misfits(self, state: dict[str, Any]) -> list[str]:
        """Why a saved state is not for these optimizers and their schedulers."""
        states = states_by_name(state)
        if states.keys() != self.keys():
            return [f"it has {_describe(states)}, not {_describe(self)}"]
        return [
            _about(name, fault)
            for name, each in self.items()
            for fault in each.misfits(states[name])
        ]

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns a warning for each optimizer whose saved settings override the recipe's."""
        warnings = {
            name: self[name].load_state_dict(own) for name, own in states_by_name(state).items()
        }
        return [_about(name, warning) for name, warning in warnings.items() if warning]


def states_by_name(state: dict[str, Any]) -> dict[Name, Any]:
    return state.get("optimizers") or {None: state}


def _describe(names: Mapping[Name, object]) -> str:
    return "one optimizer without a name" if None in names else f"the optimizers {list(names)}"


def _about(name: Name, text: str) -> str:
    return text if name is None else f"for {name!r}, {text}"
