"""The state of a loss or its criteria, which all the replicas of a process share."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..models.losses import stateful_parts
from ..models.members import fingerprint_of
from .encoding import check_savable


class LossState:
    """A state that cannot be saved or loaded costs a warning, and the run goes on without it."""

    def __init__(
        self, loss: Callable[..., Any], model: nn.Module, warn: Callable[[str], object]
    ) -> None:
        self.kept: dict[str, Any] | None = None
        """The state from before the loss was lent to validation, for as long as it is."""
        self._warn = warn
        self._parts = stateful_parts([loss], model)
        given = set(map(id, stateful_parts([loss], model, variables=False).values()))
        # A module that the loss merely refers to may be a large teacher, which never changes.
        self._unless_unchanged = {
            name: _fingerprint(part)
            for name, part in self._parts.items()
            if isinstance(part, nn.Module) and id(part) not in given
        }

    def state_dict(self) -> dict[str, Any]:
        if self.kept is not None:
            return self.kept
        states = {}
        for name, part in self._parts.items():
            if name in self._unless_unchanged and self._unless_unchanged[name] == _fingerprint(
                part
            ):
                continue
            try:
                check_savable(state := part.state_dict(), f"{name}.state_dict()")
            except Exception as error:
                self._warn(f"the loss will not resume exactly, as its state is not saved: {error}")
            else:
                states[name] = state
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name, state in states.items():
            self._unless_unchanged.pop(name, None)
            try:
                if name in self._parts:
                    self._parts[name].load_state_dict(state)
                elif state and name != "Layouts":
                    raise LookupError("the recipe's loss has no such part")
            except Exception as error:
                self._warn(f"the loss does not take up the saved state of {name}: {error}")


def _fingerprint(module: nn.Module) -> str:
    return fingerprint_of([*module.parameters(), *module.buffers()])
