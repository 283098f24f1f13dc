"""Joining several callers' inputs into one batch, and giving each its own rows of the output."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batch import count_rows, describe, leaves_of, map_leaves, map_tensors, parts_of, with_parts
from ..callables import accepts
from .forward import predict
from .server import Caller, Prediction

_SETTINGS = (type(None), bool, int, float, str)


class Form(NamedTuple):
    rows: int
    key: object
    """Inputs with equal keys can be joined. One whose key is None is served as it is, alone."""


class Joiner:
    """`form_of` is for the loop, and `serve` for one thread at a time."""

    def __init__(
        self, collate: Callable[..., Any] | None, split: Callable[..., Any] | None
    ) -> None:
        self._collate, self._split = collate, split
        self._split_wants_inputs = split is not None and accepts(split, None, None)
        self._sizes_seen: set[int] = set()

    def form_of(self, inputs: Any) -> Form:
        if self._collate is not None:
            # Vectors, such as the tokens of a prompt, are one sample that `collate` will stack.
            nest = map_tensors(inputs, only_read=True)
            has_rows = any(getattr(leaf, "ndim", 0) > 1 for leaf in leaves_of(nest))
            return Form((has_rows and count_rows(nest)) or 1, True)
        if type(inputs) is Tensor and inputs.ndim and inputs.layout is torch.strided:
            shape = inputs.shape  # The usual case, on every call's path.
            return Form(shape[0], (shape[1:], inputs.dtype, inputs.device))
        rows: set[int | None] = set()
        key = _key_of(inputs, rows)
        count = rows.pop() if len(rows) == 1 else None
        return Form(1, None) if count is None else Form(count, key)

    def serve(
        self, inputs: list[Any], forms: list[Form], call: Caller
    ) -> list[Prediction | Exception]:
        """If a pass fails, each half is tried by itself, until the bad inputs are alone."""
        try:
            if forms[0].key is None:
                return [call(predict, inputs[0])]
            answer = call(predict, self._join(inputs))
            outputs = self._divide(answer.output, inputs, forms, call)
        except Exception as error:
            if len(inputs) == 1:
                return [error]
        else:
            return [replace(answer, output=output) for output in outputs]
        half = len(inputs) // 2
        first = self.serve(inputs[:half], forms[:half], call)
        return first + self.serve(inputs[half:], forms[half:], call)

    def _join(self, inputs: list[Any]) -> Any:
        if self._collate is not None:
            return self._collate(inputs)
        if len(inputs) == 1:
            return inputs[0]
        if all(type(each) is Tensor for each in inputs):
            return torch.cat(inputs)
        nests = [map_tensors(each) for each in inputs]
        columns = zip(
            *([x for x in leaves_of(nest) if x is not None] for nest in nests), strict=True
        )
        joined = (torch.cat(c) if isinstance(c[0], Tensor) else c[0] for c in columns)
        return map_leaves(nests[0], lambda leaf: next(joined))

    def _divide(self, output: Any, inputs: list[Any], forms: list[Form], call: Caller) -> list[Any]:
        if self._split is not None:
            outputs = list(self._split(output, *[inputs] * self._split_wants_inputs))
            if len(outputs) != len(inputs):
                raise ValueError(
                    f"split= must return a list with one output for each of the {len(inputs)} "
                    f"input(s) that were joined; got {len(outputs)}"
                )
            return outputs
        rows = [form.rows for form in forms]
        _check_rows(output, sum(rows), "the output")
        if len(self._sizes_seen) < 2:
            # A first dimension may only happen to be as long as the batch, as an LSTM state's. A
            # pass of another size shows that.
            self._sizes_seen.add(sum(rows))
            other = next((i for i, count in enumerate(rows) if 0 < count < sum(rows)), None)
            if len(self._sizes_seen) < 2 and other is not None:
                alone = call(predict, self._join([inputs[other]])).output
                self._divide(alone, [inputs[other]], [forms[other]], call)
        return [output] if len(rows) == 1 else _split_rows(output, rows)


def _key_of(inputs: Any, rows: set[int | None]) -> object:
    """Adds to `rows` each tensor's, and None for whatever cannot be joined."""
    if isinstance(inputs, Tensor | np.ndarray):
        is_dense = not isinstance(inputs, Tensor) or (
            inputs.layout is torch.strided and not inputs.is_nested
        )
        is_numeric = not isinstance(inputs, np.ndarray) or inputs.dtype.kind in "biufc"
        if not (is_dense and is_numeric and inputs.ndim):
            rows.add(None)
            return None
        rows.add(len(inputs))
        return inputs.shape[1:], inputs.dtype, str(getattr(inputs, "device", "cpu"))
    if type(inputs) in _SETTINGS:
        return type(inputs), inputs
    parts = dict(parts_of(inputs))
    # A list of numbers or of texts is likely to have one for each row.
    if not parts or (isinstance(inputs, list) and any(type(p) in _SETTINGS[1:] for p in inputs)):
        rows.add(None)
    return type(inputs), tuple((name, _key_of(part, rows)) for name, part in parts.items())


def _is_a_column(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    # A sequence without tensors, such as of labels or of dicts of them, has an entry for each row.
    leaves = [x for x in leaves_of(value) if x is not None] if type(value) in (list, tuple) else []
    return bool(leaves) and not any(isinstance(leaf, Tensor | np.ndarray) for leaf in leaves)


def _check_rows(value: Any, rows: int, name: str) -> None:
    """A caller who is alone is refused too, so that this does not first show under load."""
    if _is_a_column(value):
        is_fine = len(value) == rows
    elif parts := list(parts_of(value)):
        for key, part in parts:
            _check_rows(part, rows, f"{name}[{key!r}]")
        is_fine = True
    else:
        is_fine = isinstance(value, str | tuple | list | dict | None)
    if not is_fine:
        raise ValueError(
            f"{name} is {describe(value)}, which cannot be divided among the {rows} row(s) of the "
            "input. Have the model leave that field out, as use_cache=False does for a cache, or "
            "use call, or give a predictor split=, a function (output, inputs) -> list of outputs"
        )


def _split_rows(value: Any, rows: list[int]) -> list[Any]:
    if isinstance(value, Tensor):
        return list(value.split(rows))
    if _is_a_column(value):
        ends = np.cumsum(rows).tolist()
        return [value[end - count : end] for end, count in zip(ends, rows, strict=True)]
    columns = {key: _split_rows(part, rows) for key, part in parts_of(value)}
    if not columns:
        return [value] * len(rows)
    return [
        with_parts(value, {k: c[index] for k, c in columns.items()}) for index in range(len(rows))
    ]
