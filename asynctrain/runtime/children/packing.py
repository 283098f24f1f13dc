"""What crosses between a host and its own child, over a socket pair that only they hold."""

import io
import pickle
import traceback
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle
import torch
from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID
from torch import Tensor

from ...errors import WorkerError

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
    def reducer_override(self, value: Any) -> Any:
        # Sent back whole, a class would overwrite the methods of its original with copies, whose
        # globals are not the user's.
        if isinstance(value, type) and value in _theirs:
            return _own_class, (_theirs[value],)
        # A view would take all of its storage along: a list of slices, once for each slice.
        if type(value) is Tensor and value.layout is torch.strided:
            is_view = value.untyped_storage().nbytes() > value.nbytes
            if is_view or not value.is_leaf:
                return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def pack(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def pack_named(name: str, value: object) -> tuple[str, bytes]:
    try:
        return name, pack(value)
    except Exception as error:
        raise _refusal(name, error) from error


def unpack_named(name: str, packed: bytes) -> Any:
    try:
        return unpack(packed)
    except Exception as error:
        raise _refusal(name, error) from error


def pack_error(error: BaseException) -> tuple[str, bytes | None]:
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        return text, pack(error)
    except Exception:
        return text, None


def unpack_error(text: str, packed: bytes | None) -> BaseException:
    """The very error where it can cross, with the other process's traceback as its cause."""
    try:
        error = unpack(packed or b"")
    except Exception:
        error = None
    if not isinstance(error, BaseException):
        return WorkerError(f"the other process raised an error that cannot be copied:\n{text}")
    error.__cause__ = WorkerError(f"in the other process:\n{text}")
    return error


def _refusal(name: str, error: Exception) -> TypeError:
    return TypeError(
        f'{name} cannot be copied between processes, as isolation="process" needs: {error}. Make '
        "locks, files and connections where they are used, such as in a plugin's lifespan, or "
        'use isolation="thread"'
    )
