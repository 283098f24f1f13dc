"""One checkpoint for a whole job. Rank 0 alone touches the disk, so none need be shared.

Another rank's part leaves out each tensor that equals rank 0's, as most do.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import CheckpointError
from ...runtime.team import Team
from .encoding import Freezer, thaw
from .files import Contents, read_newest

_SAME = "__asynctrain_as_on_rank_0__"


def digests(nest: Any) -> Any:
    """The nest, with a digest in place of each tensor."""
    return _pair(nest, None, lambda own, _: _digest(own) if isinstance(own, Tensor) else None)


def pool(team: Team, frozen: Contents) -> Contents:
    """On rank 0, add the other ranks' parts."""
    part = {"weights": frozen.weights, "state": frozen.state}
    own = digests(part)
    first = team.control.from_the_first(own)
    is_same = _pair(own, first, lambda ours, theirs: ours is not None and ours == theirs)
    thinned = _pair(part, is_same, lambda value, same: _SAME if same else value)
    parts = team.control.gather(thinned if team.rank else None, only_at_first=True)
    return frozen._replace(state={**(frozen.state or {}), "ranks": parts[1:]})


def read_own(team: Team, path: Path, warn: Callable[[str], object]) -> tuple[Path, Contents] | None:
    """This process's part of the checkpoint `path`, or of the newest whole one in it."""
    found = None if team.rank else read_newest(path, warn)
    others: list[Any] = []
    if found is not None and found[1].state is not None:
        others = found[1].state.pop("ranks", [])
        if len(others) + 1 != team.size:
            raise CheckpointError(
                f"the checkpoint {found[0]} is of a job of {len(others) + 1} process(es), not "
                f"{team.size}. Start as many, or load its model.safetensors and start a new run"
            )
    if team.size == 1:
        return found
    first = found and Freezer().freeze({"path": str(found[0]), **found[1]._asdict()})
    if (first := team.control.from_the_first(first)) is None:
        return None
    for rank in range(1, team.size):
        part = team.control.from_the_first(None if team.rank else Freezer().freeze(others.pop(0)))
        if rank == team.rank:
            whole = _pair(part, first, lambda own, base: base if _is_same(own) else own)
            fields = thaw(first | whole)
            found = Path(fields.pop("path")), Contents(**fields)
    return found


def _is_same(value: object) -> bool:
    return isinstance(value, str) and value == _SAME


def _pair(nest: Any, other: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine each leaf with what `other` has in the same place, or with None."""
    if type(nest) in (dict, OrderedDict):
        theirs = other if isinstance(other, dict) else {}
        return type(nest)((k, _pair(v, theirs.get(k), combine)) for k, v in nest.items())
    if type(nest) in (list, tuple):
        theirs = dict(enumerate(other)) if isinstance(other, list | tuple) else {}
        return type(nest)(_pair(v, theirs.get(i), combine) for i, v in enumerate(nest))
    return combine(nest, other)


def _digest(tensor: Tensor) -> str | None:
    if tensor.layout is not torch.strided or tensor.is_quantized:
        return None
    flat = tensor.detach().cpu().resolve_conj().reshape(-1)
    flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    content = hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()
    return f"{tensor.dtype} {list(tensor.shape)} {content}"
