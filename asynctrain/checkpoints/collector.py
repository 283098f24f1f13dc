"""Collecting the states of a run's parts into a checkpoint, and handing them back."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from torch import nn

from ..models.members import match_names
from ..models.sharded import is_sharded, sharded_like
from .encoding import check_savable
from .files import Contents


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class HasWeights(Protocol):
    """A part that keeps state dicts of the model, each in a file of its own."""

    def weights(self) -> dict[str, dict[str, Any]]: ...

    def load_weights(self, files: dict[str, dict[str, Any]], /) -> None: ...


class Collector:
    """For a worker thread, while every replica is parked. It looks into no part's state.

    `parts` are restored in their order, by their keys in the checkpoint. `describe` gives the
    step, epoch, metrics, revision and changes for the manifest.
    """

    def __init__(
        self,
        parts: Mapping[str, Stateful],
        models: list[HasWeights],
        describe: Callable[[], tuple[int, int, Mapping[str, float], int, int]],
    ) -> None:
        self._parts, self._models, self._describe = parts, models, describe

    def collect(self, elsewhere: Mapping[str, Any] | None = None) -> Contents:
        """`elsewhere` has, by the same keys, entries from the parts' twins in another process."""
        weights = {name: each for part in self._models for name, each in part.weights().items()}
        state = {key: part.state_dict() for key, part in self._parts.items()}
        for key, entries in (elsewhere or {}).items():
            state[key] |= entries
        state["module_versions"] = getattr(weights["model"], "_metadata", None)
        step, epoch, metrics, revision, changes = self._describe()
        return Contents(step, epoch, metrics, weights, state, revision, changes)

    def check_savable(self) -> None:
        """Raise now what the first save would."""
        contents = self.collect()
        check_savable(contents.weights, "weights")
        check_savable(contents.state, "state")

    def restore(self, state: dict[str, Any], weights: dict[str, Any]) -> None:
        """The weights go last, so that whatever is refused leaves them as they were."""
        for key, part in self._parts.items():
            if key in state:  # A Trainer's checkpoint has no data and no validation.
                part.load_state_dict(state[key])
        for owner in self._models:
            owner.load_weights(weights)


def fit_the_plugins(state: dict[str, Any], saved_names: Iterable[str], model: nn.Module) -> None:
    """Plugins keep tensors by the model's names and in its shards, and those may have changed."""
    names = match_names(saved_names, model.state_dict())
    if names := {old: new for old, new in names.items() if old != new}:
        for owner in (state, *state["replicas"]):
            owner["plugins"] = _rename(owner["plugins"], names)
    if sharded := {name: p for name, p in model.named_parameters() if is_sharded(p)}:
        for replica in state["replicas"]:
            replica["plugins"] = _shard(replica["plugins"], sharded)


def _rename(state: Any, names: dict[str, str]) -> Any:
    if type(state) is dict:
        return {_rename(key, names): _rename(value, names) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(_rename(each, names) for each in state)
    return names.get(state, state) if isinstance(state, str) else state


def _shard(state: Any, parameters: dict[str, Any]) -> Any:
    """A plugin's whole tensor that has a parameter's name and shape is sharded as that is."""
    if type(state) is not dict:
        return state
    return {
        key: sharded_like(parameters[key], part)
        if key in parameters and getattr(part, "shape", None) == parameters[key].shape
        else _shard(part, parameters)
        for key, part in state.items()
    }
