"""A model's frozen base: the tensors that are still as they were when it was built."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime.torch_compat import copy_on_write
from .members import fingerprint_of
from .memory import LARGE, find_blocks, is_dense, is_same_memory
from .sharded import is_sharded, whole

Weights: TypeAlias = Literal["all", "trainable"]
"""Whether a checkpoint holds the base."""

_ROW, _CHUNK = 2**12, 2**21  # Bytes.


def check_weights(weights: object) -> None:
    if weights not in ("all", "trainable"):
        raise ValueError(f'weights must be "all" or "trainable"; got {weights!r}')


class Base:
    """Make it before anything trains the model. It reads each frozen tensor then.

    It reads it once more when it is first asked, and keeps a copy on write. From then on, a tensor
    of the model or of any copy is known to be unchanged if it still lies in that memory.

    The processes of a sharded job have to make it, and to ask what is `unchanged`, together.
    """

    def __init__(self, model: nn.Module) -> None:
        members = _members(model)
        distinct = dict.fromkeys(members.values())
        frozen = {tensor: checksum(whole(tensor)) for tensor in distinct if _is_frozen(tensor)}
        if frozen:
            with suppress(Exception):  # That is for a save to report, if there ever is one.
                members |= model.state_dict(keep_vars=True)  # A wrapper may have other names there.
        self._checksums = {
            name: frozen[tensor]
            for name, tensor in members.items()
            # peft keeps a frozen original of each new head, which is random in every build.
            if isinstance(tensor, Tensor) and tensor in frozen and "original_module" not in name
        }
        self._known: dict[tuple[str, torch.device], Tensor] = {}

    def prepare(self, model: nn.Module) -> None:
        """Call before `state_dict()`. Memory that is mapped from a file cannot be watched."""
        if self._checksums and not self._known:
            find_blocks(set(_members(model).values()))

    def unchanged(self, weights: Mapping[str, Any]) -> dict[str, str]:
        """The checksums of those entries of a state dict that belong to the base, by name."""
        return {
            name: expected
            for name, expected in self._checksums.items()
            if self._is_unchanged(name, weights.get(name))
        }

    def fingerprint(self, model: nn.Module) -> str:
        """Differs if the weights have been written to since it was last taken."""
        self.prepare(model)
        members = _members(model)
        unchanged = self.unchanged({n: t for n, t in members.items() if not is_sharded(t)})
        return fingerprint_of(tensor for name, tensor in members.items() if name not in unchanged)

    def _is_unchanged(self, name: str, tensor: Any) -> bool:
        if is_sharded(tensor):
            return checksum(whole(tensor)) == self._checksums[name]
        if not (isinstance(tensor, Tensor) and is_dense(tensor)):
            return False
        key = (name, tensor.device)
        if (known := self._known.get(key)) is not None and is_same_memory(tensor, known):
            return True
        if checksum(tensor) != self._checksums[name]:
            self._known.pop(key, None)  # It may be all that keeps the old values in memory.
            return False
        storage = tensor.untyped_storage()
        may_watch = tensor.nbytes >= LARGE and storage.resizable() and not tensor.requires_grad
        if may_watch and (copy := copy_on_write(tensor.detach())) is not None:
            self._known[key] = copy
        return True


def checksum(tensor: Tensor) -> str:
    """A hash of row and column sums of its bits, which are quick to take on any device."""
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    for chunk in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_CHUNK):
        table = F.pad(chunk, (0, -len(chunk) % _ROW)).view(-1, _ROW).view(torch.int32).long()
        places = torch.arange(table.shape[1], device=table.device)
        sums = torch.cat([table.sum(1), table.sum(0), (table * places).sum(1)])
        digest.update(sums.cpu().numpy().astype("<i8").tobytes())
    return digest.hexdigest()[:32]


def _is_frozen(tensor: Tensor) -> bool:
    if tensor.requires_grad or not (is_dense(tensor) or is_sharded(tensor)):
        return False
    return isinstance(tensor, nn.Parameter) or tensor.nbytes >= LARGE


def _members(model: nn.Module) -> dict[str, Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])
