"""What a run asks of a model: its members, its names, and whether weights fit it."""

import math
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..runtime.claims import Claims
from ..torch_compat import count_writes, live_members, persistent_buffers, plain_name
from .memory import LARGE, is_dense
from .sharded import is_sharded_model, local

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Members:
    """A model's parameters and buffers. `refresh` lists them again if a hook has changed them.

    Listing them through `model.parameters()` in each update would slow a small one by a tenth.

    Args:
        model: The model to follow.

    Attributes:
        parameters: By name. It is a new dict whenever the model has gained or lost a member.
        buffers: By name, the module and attribute of each buffer that belongs in the state dict.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._views: list[Collection[object]] = []
        self._seen: list[object] = [model]
        self.refresh()

    def refresh(self) -> None:
        """List them again, if any has changed."""
        now = list(chain.from_iterable(self._views))
        if len(now) == len(self._seen) and all(map(is_, now, self._seen)):
            return
        modules = dict(self.model.named_modules())
        self.parameters: dict[str, Tensor] = dict(self.model.named_parameters())
        self.buffers = {
            f"{path}.{name}".lstrip("."): (module, name)
            for path, module in modules.items()
            for name in persistent_buffers(module)
        }
        every = [(m, name) for m in modules.values() for name, _ in m.named_buffers(recurse=False)]
        self._every_buffer = list(dict.fromkeys([*self.buffers.values(), *every]))
        self._views = [view for module in modules.values() for view in live_members(module)]
        self._seen = list(chain.from_iterable(self._views))


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, under each of their names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def match_names(saved: Iterable[str], own: Iterable[str]) -> dict[str, str]:
    """For each saved name, the model's own, which differs if only one of the two is compiled."""
    by_plain_name = {plain_name(name): name for name in own}
    return {name: by_plain_name.get(plain_name(name), name) for name in saved}


def check_is_whole(model: nn.Module) -> None:
    if is_sharded_model(model):
        raise ValueError(
            "this model has been sharded by an earlier run. Give model= a function that makes a "
            "new one, and go on from a checkpoint with resume_from= or Sharding(initialize=)"
        )


def check_has_values(model: nn.Module) -> None:
    check_is_whole(model)
    if name := next((name for name, p in model.named_parameters() if p.is_meta), None):
        raise ValueError(
            f"{name} is on the meta device, and so has no values. To train such a model, use "
            "Sharding(initialize=), and to score it, evaluate(model=result.model)"
        )


def claim_model(claims: Claims, model: nn.Module, parts: bool = True) -> None:
    """Take `model` for one run.

    Its trainable `parts` are taken too, unless they are about to be replaced by their shards.
    """
    claims.take(
        [model, *(p for p in model.parameters() if p.requires_grad and parts)],
        "this model, or a trainable part of it, is in a live run. End that run first, or give "
        "model= a function that makes a new one",
    )


def fingerprint_of(tensors: Iterable[Tensor]) -> str:
    """Differs if they have been written to since it was last taken. It makes no copy."""
    tensors = [local(tensor) for tensor in tensors if not is_lazy(tensor)]
    # The version misses writes through .data, which the sum does not. As text, NaN equals NaN.
    return repr([(count_writes(tensor), _bits(tensor.detach()).sum().item()) for tensor in tensors])


def _bits(tensor: Tensor) -> Tensor:
    """As integers where that can be, since a sum of floats would round a small change away."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
    return (
        tensor.view(_INTEGERS[tensor.element_size()])
        if is_plain and tensor.is_floating_point()
        else tensor
    )


def check_fits(
    own: Mapping[str, Any], weights: Mapping[str, Any], dtypes: bool = False
) -> list[str]:
    """Say how `weights` differ from a model's own. load_state_dict would fail half-way."""
    faults = [
        f"{name} is missing" for name in own if name not in weights and not is_lazy(own[name])
    ]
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


class BufferBackup:
    """The buffers as they were before an update, for when it is skipped or fails.

    Without it, one NaN batch would stay in batch norm's running statistics for good.
    """

    def __init__(self, members: Members) -> None:
        self._members = members
        self._owners: list[tuple[nn.Module, str]] = []
        self._empty: list[tuple[nn.Module, str]] = []
        self._live: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._forms: list[tuple[int, torch.Size]] = []

    def save(self) -> None:
        if not ((places := self._members._every_buffer) or self._owners):
            return
        found = [(owner, name, getattr(owner, name, None)) for owner, name in places]
        self._empty = [(owner, name) for owner, name, buffer in found if buffer is None]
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
            if live.shape == saved.shape and not (is_dense(live) and torch.equal(live, saved)):
                live.data.copy_(saved)  # An update function may hold a graph that refers to it.
            setattr(owner, name, live if live.shape == saved.shape else saved.clone())
        for owner, name in self._empty:
            if getattr(owner, name, None) is not None:
                setattr(owner, name, None)

    def can_restore_on(self, device: torch.device) -> bool:
        """Each has to be the tensor that was saved, and so small that nothing shares its memory."""
        pairs = zip(self._owners, self._live, self._copies, strict=True)
        return all(getattr(*place, None) is None for place in self._empty) and all(
            getattr(*place, None) is live
            and (live.device, live.shape, live.layout) == (device, saved.shape, torch.strided)
            and live.nbytes < LARGE
            for place, live, saved in pairs
        )

    @torch.no_grad()
    def restore_if(self, condition: Tensor) -> None:
        """The host does not wait to learn the condition."""
        for live, saved in zip(self._live, self._copies, strict=True):
            torch.where(condition, saved, live, out=live)

    def find_a_leap(self, factor: float) -> str | None:
        """The name of a buffer that is no longer finite, or has grown by more than `factor`."""
        places, tensors = [], []
        for (owner, name), saved in zip(self._owners, self._copies, strict=True):
            now = getattr(owner, name, None)
            if now is not None and now.is_floating_point() and is_dense(now) and is_dense(saved):
                places.append(f"{name} of a {type(owner).__name__}")
                tensors += [saved, now]
        if not tensors:
            return None
        largest = torch._foreach_norm(tensors, math.inf)
        sizes = torch.stack(
            [each.to(largest[0].device, torch.float32) for each in largest]
        ).tolist()
        for place, old, new in zip(places, sizes[::2], sizes[1::2], strict=True):
            if math.isfinite(old) and not new < (factor * max(old, 1) if old else math.inf):
                return place
        return None
