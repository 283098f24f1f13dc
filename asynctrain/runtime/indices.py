"""Checking indices before an accelerator's kernel gets them.

On CUDA, one that is out of range trips an assertion, after which every call in the process fails.
Each check waits for the device, so only the passes of live samples and calls have them.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

Bounds = Iterator[tuple[Any, float, float]]
"""A tensor, and the least and the most that it may hold."""


def _of_an_embedding(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Bounds:
    yield input, 0, len(weight) - 1


def _of_classes(
    input: Tensor, target: Tensor, *args: Any, ignore_index: int = -100, **kwargs: Any
) -> Bounds:
    if not target.is_floating_point():
        yield target.masked_fill(target == ignore_index, 0), 0, input.shape[input.ndim > 1] - 1


def _of_chances(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Bounds:
    yield from ((input, 0, 1), (target, 0, 1))


def _of_one_hot(input: Tensor, num_classes: int = -1) -> Bounds:
    yield input, 0, num_classes - 1 if num_classes > 0 else torch.inf


def _along_a_dimension(input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Bounds:
    yield index, 0, (input.shape[dim] if input.ndim else 1) - 1


def _of_a_subscript(input: Tensor, key: Any, *value: Any) -> Bounds:
    def dimensions(part: Any) -> int:
        if isinstance(part, Tensor):
            return part.ndim if part.dtype in (torch.bool, torch.uint8) else 1
        return int(not (part is None or part is ... or isinstance(part, bool)))

    parts, dim = key if isinstance(key, tuple) else (key,), 0
    for part in parts:
        if isinstance(part, Tensor) and part.dtype in (torch.int32, torch.int64):
            yield part, -input.shape[dim], input.shape[dim] - 1
        dim += input.ndim - sum(map(dimensions, parts)) if part is ... else dimensions(part)


_ALONG = "gather scatter scatter_add scatter_reduce index_select index_add index_copy"
_RULES: dict[Any, Callable[..., Bounds]] = {
    **dict.fromkeys([F.embedding, F.embedding_bag], _of_an_embedding),
    **dict.fromkeys([F.cross_entropy, F.nll_loss, F.multi_margin_loss], _of_classes),
    F.binary_cross_entropy: _of_chances,
    F.one_hot: _of_one_hot,
    **dict.fromkeys([Tensor.__getitem__, Tensor.__setitem__], _of_a_subscript),
    **{
        getattr(owner, name + ending, None): _along_a_dimension
        for name in _ALONG.split()
        for owner, ending in ((torch, ""), (Tensor, ""), (Tensor, "_"))
    },
}


def _check(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    for values, least, most in _RULES[function](*args, **kwargs):
        if values.numel():
            low, high = torch.stack(values.detach().aminmax()).tolist()
            if not least <= low <= high <= most:
                kind = ValueError if values.is_floating_point() else IndexError
                raise kind(
                    f"{function.__name__} was given {high if low >= least else low}, which is out "
                    f"of bounds: it takes {least} to {most} here"
                )


class _Checking(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RULES:
            _check(func, args, kwargs or {})
        return func(*args, **kwargs or {})


def checking_indices(device: torch.device) -> AbstractContextManager[object]:
    """The CPU checks them by itself."""
    return nullcontext() if device.type == "cpu" else _Checking()
