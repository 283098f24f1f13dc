"""Copying a model, loading one, and undoing what a forward pass did to it."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..batch import tensors_in
from ..errors import blame
from ..runtime.claims import Claims


def copy_model(model: nn.Module, *, share_frozen: bool = False) -> nn.Module:
    """A deep copy that keeps tied weights tied, and leaves gradients and graphs behind."""
    shared = {id(p): p for p in model.parameters() if share_frozen and not p.requires_grad}
    memo: dict[int, Any] = dict(shared)
    for module in model.modules():
        # deepcopy refuses tensors with a history, such as the weight that weight_norm caches.
        for value in tensors_in(vars(module)):
            if not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    try:
        clone = copy.deepcopy(model, memo)
    except Exception as error:
        why = (
            "copy.deepcopy(model), which replicas and snapshots need. Keep what cannot be copied "
            "out of the model, or use one replica and Validation(source, background=False)"
        )
        raise blame(error, why)  # noqa: B904
    for module in clone.modules():
        if isinstance(module, nn.RNNBase) and all(id(p) not in shared for p in module.parameters()):
            module.flatten_parameters()  # cuDNN wants one block, which a copy is not.
    return clone


def claim_model(claims: Claims, model: nn.Module) -> None:
    """Take `model` for one run, and put a root that is in eval mode into train mode."""
    claims.take(
        [model, *(parameter for parameter in model.parameters() if parameter.requires_grad)],
        "this model, or a trainable part of it, is in a live run. End that run first, or give "
        "model= a function that makes a new one",
    )
    if not model.training:
        model.train()


def fingerprint(model: nn.Module) -> str:
    """Differs if the weights have been written to since it was last taken. It makes no copy."""
    tensors = [t for t in (*model.parameters(), *model.buffers()) if not is_lazy(t)]
    # The version misses writes through .data, which the sum does not. As text, NaN equals NaN.
    return repr([(tensor._version, tensor.detach().sum().item()) for tensor in tensors])


def check_fits(
    own: Mapping[str, Any], weights: Mapping[str, Any], dtypes: bool = False
) -> list[str]:
    """Say how `weights` differ from a model's own. load_state_dict would fail half-way."""
    faults = [f"{name} is missing" for name in own if name not in weights]
    faults += [f"{name} is not in the model" for name in weights if name not in own]
    for name, mine in own.items():
        if name in weights and isinstance(mine, Tensor) and not is_lazy(mine):
            theirs = weights[name]
            if not isinstance(theirs, Tensor):
                faults.append(f"{name} is a {type(theirs).__name__}, not a tensor")
            elif theirs.shape != mine.shape:
                faults.append(f"{name} is {list(theirs.shape)}, not {list(mine.shape)}")
            elif dtypes and theirs.dtype != mine.dtype:
                faults.append(f"{name} is {theirs.dtype}, not {mine.dtype}")
    return faults if len(faults) <= 5 else [*faults[:5], f"and {len(faults) - 5} more"]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while, after which each submodule has its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


class BufferBackup:
    """The buffers as they were before an update, for when it is skipped or fails.

    Without it, one NaN batch would stay in batch norm's running statistics for good.
    """

    def __init__(self, model: nn.Module) -> None:
        self._slots = [
            (module._buffers, name)
            for module in model.modules()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        ]
        self._owners: list[tuple[dict[str, Tensor | None], str]] = []
        self._live: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._forms: list[tuple[int, torch.Size]] = []

    def save(self) -> None:
        if not self._slots:
            return
        found = [(owner, name, owner.get(name)) for owner, name in self._slots]
        filled = [(o, n, b) for o, n, b in found if b is not None and not is_lazy(b)]
        self._owners = [(owner, name) for owner, name, _ in filled]
        forms = [(id(buffer), buffer.shape) for _, _, buffer in filled]
        with torch.no_grad():
            if forms != self._forms:
                self._forms, self._live = forms, [buffer for _, _, buffer in filled]
                self._copies = [buffer.clone() for buffer in self._live]
            elif forms:
                torch._foreach_copy_(self._copies, self._live)

    @torch.no_grad()
    def restore(self) -> None:
        for (owner, name), live, saved in zip(self._owners, self._live, self._copies, strict=True):
            owner[name] = live.copy_(saved) if live.shape == saved.shape else saved.clone()
