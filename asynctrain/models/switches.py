"""The `requires_grad` flags and module modes that have changed since a model was built."""

from typing import Any

from torch import nn

from .borrowing import set_modes
from .members import plain_name


class Switches:
    """Only changes are saved, so a recipe that is edited before a resume decides the rest."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._built = read_switches(model)

    def state_dict(self, stand_in: nn.Module | None = None) -> dict[str, dict[str, bool]]:
        """Those of the model, or of a copy that was made before the model was borrowed."""
        return {
            kind: {name: on for name, on in now.items() if self._built[kind].get(name) != on}
            for kind, now in read_switches(self._model if stand_in is None else stand_in).items()
        }

    def load_state_dict(self, changes: dict[str, dict[str, bool]]) -> None:
        """Call before the weights are loaded, since a change of mode may rewrite them."""
        set_switches(self._model, changes)
        for kind, changed in changes.items():  # They are changes in the next checkpoint too.
            self._built[kind] |= {name: not on for name, on in changed.items()}


def read_switches(model: nn.Module) -> dict[str, dict[str, bool]]:
    return {
        "requires_grad": {plain_name(n): p.requires_grad for n, p in model.named_parameters()},
        "training": {plain_name(name): module.training for name, module in model.named_modules()},
    }


def set_switches(model: nn.Module, switches: dict[str, Any]) -> None:
    """What `switches` does not name stays as it is."""
    modes, flags = switches.get("training", {}), switches.get("requires_grad", {})
    flags = read_switches(model)["requires_grad"] | flags
    set_modes({m: modes.get(plain_name(name), m.training) for name, m in model.named_modules()})
    for name, parameter in model.named_parameters():
        parameter.requires_grad = flags[plain_name(name)]
