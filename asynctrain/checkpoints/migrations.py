"""Bringing a checkpoint that has been read into the form that this run's parts expect."""

from typing import Any

from torch import nn

from ..models.members import match_names
from ..models.sharded import is_sharded, sharded_like
from .files import Contents
from .weights import fitted


def migrate(contents: Contents, model: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its state with every key of the newest version, and its weights by `model`'s own names."""
    assert contents.state is not None
    state: dict[str, Any] = {"loss": {}} | contents.state
    if "data" in state:  # A Trainer has none.
        state["data"] = (
            dict.fromkeys(["rows", "random_after", "last_batch", "accumulate", "cut"])
            | state["data"]
        )
        state["data"]["epoch"] = contents.epoch
    if (validation := state.get("validation")) and isinstance(validation["owed"], bool):
        unscored = [[*each, 0][:3] for each in validation["unscored"]]  # With a revision of 0.
        named = {
            "owed": [None] * validation["owed"],
            "unscored": [[*each, [None]] for each in unscored],
        }
        state["validation"] = validation | named
    state["replicas"] = [_defaults(each) | each for each in state["replicas"]]

    # The names differ if only one of the saved model and this one is under torch.compile.
    names = match_names(contents.weights["model"], model.state_dict())
    if names := {old: new for old, new in names.items() if old != new}:
        for owner in (state, *state["replicas"]):  # Plugins keep tensors by these names too.
            owner["plugins"] = _rename(owner["plugins"], names)
    if sharded := {name: p for name, p in model.named_parameters() if is_sharded(p)}:
        for replica in state["replicas"]:
            replica["plugins"] = _shard(replica["plugins"], sharded)
    versions = state["module_versions"]
    return state, {name: fitted(model, each, versions) for name, each in contents.weights.items()}


def _defaults(replica: dict[str, Any]) -> dict[str, Any]:
    """For what an older checkpoint does not hold."""
    empty: dict[str, Any] = {
        key: {} for key in ("groups", "settings", "switches", "totals", "held", "update")
    }
    counts = {"schedule": [replica["step"], 0], "applies": replica["step"], "revision": 0}
    return empty | counts | {"inherited": []}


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
