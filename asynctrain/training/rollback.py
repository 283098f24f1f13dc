"""Taking a live replica back to a checkpoint's weights and optimizer state, and checking edits."""

import copy
from typing import Any

from torch import Tensor, nn

from ..batch import leaves_of, tensors_in
from ..checkpoints.weights import load_weights
from ..models.members import fingerprint_of
from ..models.memory import hash_tensor, is_dense
from ..models.switches import read_switches
from .optimizers import states_by_name
from .replica import Replica


def why_no_rollback(replica: Replica, state: dict[str, Any] | None) -> list[str]:
    """Groups and schedulers may differ, since only each parameter's own state goes back."""
    if state is None:
        return []
    saved, optimizers = states_by_name(state), replica.optimizers
    if saved.keys() != optimizers.keys():
        return optimizers.misfits(state)
    return [
        fault for name, each in optimizers.items() for fault in each.why_no_rollback(saved[name])
    ]


def roll_back(replica: Replica, weights: dict[str, Any], state: dict[str, Any] | None) -> None:
    """Without a `state`, the optimizers start afresh. The schedules go on in either case."""
    for name, optimization in replica.optimizers.items():
        optimization.roll_back(state and copy.deepcopy(states_by_name(state)[name]))
    load_weights(replica.model, weights)


def describe_all(replica: Replica) -> object:
    """Differs if anything that an edit is likely to change has been changed."""
    model, states = replica.model, [each.state_dict() for each in replica.optimizers.bare.values()]
    tensors = [*model.parameters(), *model.buffers(), *tensors_in(states)]
    settings = [
        (name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | None)
    ]
    return (
        [id(member) for member in (*model.modules(), *model.parameters(), *model.buffers())],
        fingerprint_of(tensors),
        read_switches(model),
        repr([settings, [leaf for leaf in leaves_of(states) if not isinstance(leaf, Tensor)]]),
    )


def describe_tensors(model: nn.Module) -> set[tuple[str, str]]:
    """Each parameter's and buffer's name, with something that differs if its values do."""
    return {
        (name, hash_tensor(tensor) if is_dense(tensor) else fingerprint_of([tensor]))
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
    }


def untrained_parameters(replica: Replica, known: set[Any]) -> list[str]:
    """The trainable ones that are not `known`, and that no optimizer holds."""
    groups = [group for each in replica.optimizers.bare.values() for group in each.param_groups]
    held = known.union(*(group["params"] for group in groups))
    return [n for n, p in replica.model.named_parameters() if p.requires_grad and p not in held]
