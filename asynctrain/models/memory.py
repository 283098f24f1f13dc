"""Copying the memory of a model's tensors: overlapping ones together, and large ones lazily."""

import hashlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..batch import tensors_in
from ..runtime.claims import live_models
from ..torch_compat import address_of, base_of, copy_on_write, count_tensors_on

LARGE = 2**18  # Bytes. Less than this is simply copied.
_CHUNK = 2**20  # How many elements are hashed at a time.
_ALIGNMENT = 16  # The size of the widest element.

_mutex = threading.Lock()  # Two runs may have one frozen base.
_former_memory: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]
_former_memory = weakref.WeakKeyDictionary()


def is_strided(tensor: Tensor) -> bool:
    """Whether a plain tensor of its shape and dtype could hold its values."""
    is_a_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_odd = is_a_wrapper or tensor.is_quantized or tensor.is_nested
    return tensor.layout is torch.strided and not is_odd


def is_dense(tensor: Any) -> bool:
    """Whether it is a tensor whose values are plainly what its memory holds."""
    if not isinstance(tensor, Tensor) or is_lazy(tensor) or type(tensor.detach()) is not Tensor:
        return False
    is_implied = tensor.is_meta or tensor.is_conj() or tensor.is_neg()
    return is_strided(tensor) and not is_implied and tensor.numel() > 0


def hash_tensor(tensor: Tensor) -> str:
    """The SHA-256 of a strided tensor's dtype, shape and bytes. Checkpoints store this."""
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    for chunk in tensor.detach().reshape(-1).split(_CHUNK) if tensor.numel() else ():
        # A copy, since NumPy's view of the tensor itself would count as a write to it.
        own = torch.empty(len(chunk), dtype=chunk.dtype, device="cpu").copy_(chunk)
        digest.update(own.view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Block:
    """A stretch of memory, and the tensors that lie in it."""

    def __init__(self, tensor: Tensor, neighbours: list[Tensor]) -> None:
        self.tensors = [tensor]
        self.start, self.end = _extent(tensor)
        self._storage = tensor.untyped_storage()
        self._neighbours = neighbours
        """All of the model's tensors that have this storage, in this block or not."""

    def copy(self, lazily: bool) -> Tensor:
        """Its bytes. If `lazily`, a large block is copied only once either side is written to."""
        if lazily and self.is_large and self.is_torchs_own:
            with _mutex:
                if (shared := copy_on_write(self._bytes())) is not None:
                    return shared
        return self._bytes().clone()

    def place(self, tensor: Tensor, copy: Tensor) -> Tensor:
        """A tensor that lies in `copy` as `tensor` lies in this block."""
        start = int(copy.storage_offset()) + _extent(tensor)[0] - self._aligned_start
        offset, room = start // tensor.element_size(), copy.untyped_storage()
        return tensor.detach().new_empty(0).set_(room, offset, tensor.shape, tensor.stride())

    def put_back(self, copy: Tensor) -> None:
        """Undo whatever was written since `copy` was made."""
        now = self._bytes()
        if not has_the_same_bits(now, copy):
            now.copy_(copy)

    @property
    def is_frozen(self) -> bool:
        return not any(tensor.requires_grad for tensor in self.tensors)

    @property
    def is_large(self) -> bool:
        return self.end - self.start >= LARGE

    @property
    def _aligned_start(self) -> int:
        return self.start - self.start % _ALIGNMENT

    def _bytes(self) -> Tensor:
        whole = torch.empty(0, dtype=torch.uint8, device=self._storage.device).set_(self._storage)
        return whole[self._aligned_start : self.end]

    @property
    def is_torchs_own(self) -> bool:
        """Whether torch sees every write to it. NumPy, a file or another process may not tell."""
        storage = self._storage
        return storage.resizable() and not (storage.device.type == "cpu" and storage.is_shared())

    def move_to_own_memory(self) -> None:
        """Do so unless anything but the model's own tensors could be using the old memory."""
        storage, known = self._storage, self._neighbours
        here = [tensor for tensor in known if tensor.untyped_storage() is storage]
        bases = {id(base) for tensor in here if (base := base_of(tensor)) is not None}
        has_no_other_user = count_tensors_on(storage) == len(bases | set(map(id, here)))
        if storage.is_shared() or not has_no_other_user:
            return
        copy = self._bytes().clone()
        if sum(self.tensors[0] in {*m.parameters(), *m.buffers()} for m in live_models()) > 1:
            _former_memory[copy.untyped_storage()] = storage  # The other run may be reading it.
        for tensor in self.tensors:
            tensor.data = self.place(tensor, copy)
        moved = self._aligned_start
        self._storage, self.start, self.end = copy.untyped_storage(), self.start - moved, len(copy)


def find_blocks(tensors: Iterable[Tensor]) -> list[Block]:
    """Tensors that overlap, such as weights that are tied through `.data`, share a block.

    This also readies the frozen ones to be copied lazily.
    """
    by_storage: defaultdict[torch.UntypedStorage, list[Tensor]] = defaultdict(list)
    for tensor in filter(is_dense, tensors):
        by_storage[tensor.untyped_storage()].append(tensor)
    blocks: list[Block] = []
    for neighbours in by_storage.values():
        block = None
        for tensor in sorted(neighbours, key=_extent) if neighbours[1:] else neighbours:
            start, end = _extent(tensor)
            if block is not None and start < block.end:
                block.tensors.append(tensor)
                block.end = max(block.end, end)
            else:
                blocks.append(block := Block(tensor, neighbours))
    _adopt([block for block in blocks if block.is_frozen and not block.is_torchs_own])
    return blocks


def keep(state: Any) -> Any:
    """A state dict as it is now. Its tensors are copied only if they come to be written to."""
    own = [
        each for each in tensors_in(state) if is_dense(each) and each.untyped_storage().resizable()
    ]
    shared = {id(tensor): copy_on_write(tensor) for tensor in own}
    return deepcopy(state, {key: each for key, each in shared.items() if each is not None})


def is_same_memory(one: Tensor, other: Tensor) -> bool:
    """Whether they are sure to be equal, since neither has been written to after a lazy copy."""
    first, second = (
        (address_of(t), t.storage_offset(), t.shape, t.stride(), t.dtype, t.device)
        for t in (one, other)
    )
    return first == second


def has_the_same_bits(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return is_same_memory(one, other) or torch.equal(
        *(each.to(one.device).contiguous().view(-1).view(torch.uint8) for each in (one, other))
    )


def _adopt(foreign: list[Block]) -> None:
    """Move a frozen base that is mapped from a file, as by `from_pretrained`, into torch's memory.

    That costs one copy, where each snapshot would otherwise cost one. The small tensors go along,
    since any one of them would keep the whole file mapped.
    """
    if any(block.is_large for block in foreign):
        with _mutex:
            for block in foreign:
                block.move_to_own_memory()


def _extent(tensor: Tensor) -> tuple[int, int]:
    """Its first byte in its storage, and the one after its last."""
    first, size = int(tensor.storage_offset()), tensor.element_size()
    if tensor.is_contiguous():
        return first * size, first * size + tensor.nbytes
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * size, (first + reach + 1) * size
