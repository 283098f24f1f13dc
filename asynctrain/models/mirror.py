"""Bringing a copy of a model up to date, in a tenth of the time that a new copy takes."""

import types
from collections import OrderedDict
from collections.abc import Collection
from itertools import chain
from operator import is_
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..torch_compat import count_tensors_on
from .graph import MANY
from .memory import LARGE, is_dense

_CONSTANTS = (
    type(None),
    bool,
    int,
    float,
    str,
    torch.dtype,
    torch.device,
    types.BuiltinFunctionType,
)


class _Outline:
    """All that a model consists of, if that is only modules, containers, constants and tensors."""

    def __init__(self, views: list[Collection[object]], tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._views, self._seen, self._forms = views, list(chain(*views)), _forms(tensors)

    @classmethod
    def of(cls, model: nn.Module) -> Self | None:
        views: list[Collection[object]] = []
        tensors, seen, waiting = [], set[int](), list[Any]([model])
        while waiting:
            node = waiting.pop()
            if type(node) in _CONSTANTS or id(node) in seen:
                continue
            seen.add(id(node))
            if isinstance(node, dict | list) and len(node) > MANY:
                return None  # Comparing it would take longer than copying it.
            if type(node) in (Tensor, nn.Parameter) and is_dense(node) and node.is_leaf:
                tensors.append(node)
                waiting.append(vars(node))
            elif type(node) in (dict, OrderedDict):
                views += (node.keys(), node.values())
                waiting += node.values()
            elif type(node) in (list, tuple) or (type(node) is set and _is_constant(node)):
                views.append(node)
                waiting += node
            elif isinstance(node, nn.Module) and _only_sets_its_mode(type(node)):
                waiting.append(vars(node))
            elif not (
                type(node) is types.FunctionType and node.__module__ == "torch.nn.functional"
            ):
                return None
        return cls(views, tensors)

    def is_unchanged(self) -> bool:
        """In all but the values of its tensors."""
        now = list(chain.from_iterable(self._views))
        is_same = len(now) == len(self._seen) and all(map(is_, now, self._seen))
        return is_same and _forms(self.tensors) == self._forms


class Mirror:
    """A model and its copy. Nobody but the copy's own `forward` may have seen that."""

    def __init__(self, model: nn.Module, original: _Outline, copy: _Outline) -> None:
        self._model, self._original, self._copy = model, original, copy
        self._users = self._count_users()

    @classmethod
    def of(cls, model: nn.Module, copied: nn.Module) -> Self | None:
        """None if only a new copy would be right, or if that shares a frozen base."""
        original, copy = _Outline.of(model), _Outline.of(copied)
        if original is None or copy is None or _forms(original.tensors) != _forms(copy.tensors):
            return None
        overlap = len({tensor.untyped_storage() for tensor in copy.tensors}) < len(copy.tensors)
        has_a_base = any(not each.requires_grad and each.nbytes >= LARGE for each in copy.tensors)
        mirror = None if overlap or has_a_base else cls(model, original, copy)
        return mirror if mirror and mirror._users and None not in mirror._users else None

    def refresh(self, model: nn.Module) -> bool:
        """Give the copy `model`'s present values, and return True, if that is all it takes."""
        original, copy = self._original, self._copy
        is_same = model is self._model and original.is_unchanged() and copy.is_unchanged()
        if not is_same or self._count_users() != self._users:  # An output may be a view of it.
            return False
        with torch.no_grad():
            for own, theirs in zip(copy.tensors, original.tensors, strict=True):
                own.copy_(theirs)
        return True

    def _count_users(self) -> list[int | None]:
        return [count_tensors_on(tensor.untyped_storage()) for tensor in self._copy.tensors]


def _forms(tensors: list[Tensor]) -> list[object]:
    return [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors]


def _is_constant(values: Collection[object]) -> bool:
    return all(type(value) in _CONSTANTS for value in values)


def _only_sets_its_mode(kind: type[nn.Module]) -> bool:
    return kind.train is nn.Module.train and kind.eval is nn.Module.eval
