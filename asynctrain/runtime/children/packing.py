"""What crosses between a host and its own child, over a socket pair that only they hold."""

import io
import pickle
import sys
import traceback
from importlib import import_module
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle
import torch
from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer
from torch.nn.utils.parametrize import is_parametrized

from ...errors import WorkerError
from ...torch_compat import add_gradient_hooks, base_of, gradient_hooks

_theirs: WeakKeyDictionary[type, str] = WeakKeyDictionary()


def _own_class(identifier: str) -> Any:
    return _DYNAMIC_CLASS_TRACKER_BY_ID[identifier]


def unpack(packed: bytes) -> Any:
    known = set(_DYNAMIC_CLASS_TRACKER_BY_ID)
    value = pickle.loads(packed)
    _theirs.update(
        {c: name for name, c in _DYNAMIC_CLASS_TRACKER_BY_ID.items() if name not in known}
    )
    return value


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, error: object) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._error = error
        self._memories: dict[torch.UntypedStorage, _Memory] = {}

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), BaseException) and value is not self._error:
            return _unpack_error, _pack_error(value)
        # Sent back whole, a class would overwrite the methods of its original with copies, whose
        # globals are not the user's.
        if isinstance(value, type) and value in _theirs:
            return _own_class, (_theirs[value],)
        # Such as torch.backends.cudnn, which is a module of a class of its own.
        is_a_module = issubclass(type(value), ModuleType) and type(value) is not ModuleType
        if is_a_module and sys.modules.get(name := value.__name__) is value:
            return import_module, (name,)
        if type(value) in (Tensor, nn.Parameter) and _is_dense(value):
            return self._reduce_tensor(value)
        if type(value) is UninitializedBuffer:  # Unlike its parameter, it has no way of its own.
            return UninitializedBuffer, (False, value.device, value.dtype)
        if issubclass(type(value), nn.Module):
            # Ahead of any buffer that is a view of one of them.
            for parameter in value.parameters():
                if type(parameter) is nn.Parameter and _is_dense(parameter):
                    storage = parameter.untyped_storage()
                    self._memories.setdefault(storage, _Memory(storage))
            if is_parametrized(value):  # torch refuses, as pickle could not find the class it made.
                return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        """torch's own way would drop its hooks, and untie the tensors that share its memory."""
        if not tensor.is_leaf and isinstance(base := base_of(tensor), nn.Parameter):
            return torch.as_strided, (base, tensor.shape, tensor.stride(), tensor.storage_offset())
        data, storage = tensor.detach(), tensor.untyped_storage()
        # A view would take all of its storage along, though it be one batch of a large array.
        is_view = type(tensor) is Tensor and storage.nbytes() > tensor.nbytes
        if is_view and storage not in self._memories:
            data = data.clone()
            storage = data.untyped_storage()
        form = (data.dtype, data.storage_offset(), data.shape, data.stride())
        kind = (type(tensor), tensor.requires_grad and tensor.is_leaf)
        rest = (vars(tensor), gradient_hooks(tensor) if tensor.is_leaf else [])
        memory = self._memories.setdefault(storage, _Memory(storage))
        return _make_tensor, (memory, *form, *kind), rest, None, None, _finish_tensor


class _Memory:
    """Stands for a storage, so that pickle sends it once however many tensors lie in it."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def __reduce__(self) -> Any:
        whole = torch.empty(0, dtype=torch.uint8, device=self._storage.device).set_(self._storage)
        if whole.is_cpu and len(whole):  # torch's own way takes several times as long.
            torch.frombuffer(content := bytearray(len(whole)), dtype=torch.uint8).copy_(whole)
            return _make_memory, (content,)
        return whole.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _make_memory(content: bytearray) -> Tensor:
    return torch.frombuffer(content, dtype=torch.uint8).clone()  # Memory that torch owns.


def _is_dense(tensor: Tensor) -> bool:
    is_odd = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_conj()
    return tensor.layout is torch.strided and not (is_odd or tensor.is_neg())


def _make_tensor(
    memory: Tensor,
    dtype: torch.dtype,
    offset: int,
    shape: torch.Size,
    strides: tuple[int, ...],
    kind: type,
    requires_grad: bool,
) -> Tensor:
    data = memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), offset, shape, strides)
    is_parameter = kind is nn.Parameter
    return nn.Parameter(data, requires_grad) if is_parameter else data.requires_grad_(requires_grad)


def _finish_tensor(tensor: Tensor, rest: tuple[dict[str, Any], list[Any]]) -> None:
    vars(tensor).update(rest[0])
    add_gradient_hooks(tensor, rest[1])


def pack(value: object, is_a_bare_error: bool = False) -> bytes:
    """An error in it never fails to cross, and arrives with its traceback as its cause."""
    file = io.BytesIO()
    _Pickler(file, value if is_a_bare_error else None).dump(value)
    return file.getvalue()


def _pack_error(error: BaseException) -> tuple[str, bytes | None]:
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        return text, pack(error, is_a_bare_error=True)
    except Exception:
        return text, None


def _unpack_error(text: str, packed: bytes | None) -> BaseException:
    """The very error where it can cross, with the other process's traceback as its cause."""
    try:
        error = unpack(packed or b"")
    except Exception:
        error = None
    if not isinstance(error, BaseException):
        return WorkerError(f"the other process raised an error that cannot be copied:\n{text}")
    error.__cause__ = WorkerError(f"in the other process:\n{text}")
    return error
