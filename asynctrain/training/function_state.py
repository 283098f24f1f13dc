"""Saving and loading `update.state`."""

from typing import Any

import torch
from torch import Tensor, nn

from ..batch import map_leaves, tensors_in
from ..errors import CheckpointError


def save_state(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """With where each tensor was and whether it had gradients, which a checkpoint would lose."""
    if not state:
        return {}
    tensors = list(tensors_in(state))
    held = set(tensors)
    for name, member in (*model.named_parameters(), *model.named_buffers()):
        if member in held:
            raise CheckpointError(
                f"update.state holds the model's {name}, which a resume would bring back as a "
                "copy. Look it up in update.model each time"
            )
    return {"state": state, "flags": [(each.is_cpu, each.requires_grad) for each in tensors]}


def load_state(saved: dict[str, Any], device: torch.device) -> dict[str, Any]:
    flags = iter(saved.get("flags", ()))

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        is_cpu, requires_grad = next(flags)
        return (leaf if is_cpu else leaf.to(device)).requires_grad_(requires_grad)

    state: dict[str, Any] = map_leaves(saved.get("state", {}), place)
    return state
