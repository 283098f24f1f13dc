"""Joining several callers' inputs into one batch, and giving each its own rows of the output."""

import math
import time
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..batch import (
    count_rows,
    describe,
    leaves_of,
    map_leaves,
    map_tensors,
    parts_of,
    tensors_in,
    with_parts,
)
from ..errors import accepts, is_plain
from ..runtime.logs import get_logger
from .forward import Caller, Prediction, predict, with_its_own_memory

_SETTINGS = (type(None), bool, int, float, str)
_FIRST_CHECKS, _BETWEEN_CHECKS, _MOST_FORMS = 8, 0.25, 1024


class Form(NamedTuple):
    rows: int
    key: object
    """Inputs with equal keys can be joined. One whose key is None is served as it is, alone."""


@dataclass
class _Checks:
    version: tuple[int, int] | None = None
    """The step and revision of the last one."""
    made_at: float = 0.0
    count: int = 0

    def is_due(self, version: tuple[int, int]) -> bool:
        """Weights that start at zero hide what a model will do with other rows, so they go on."""
        is_new = version != self.version and self.count < _FIRST_CHECKS
        return is_new or time.monotonic() > self.made_at + _BETWEEN_CHECKS

    def note(self, version: tuple[int, int]) -> None:
        self.count += self.version != version
        self.version, self.made_at = version, time.monotonic()


class _Trust:
    """What is known of the model's answers to joined inputs of one form."""

    def __init__(self) -> None:
        self.faults, self.was_right = 0, True
        # Rows that are alike would hide a mean over them, so their checks count for them alone.
        self.of_alike, self.of_unlike = _Checks(), _Checks()


class Joiner:
    """`form_of` is for the loop, and `serve` for one thread at a time."""

    def __init__(
        self, collate: Callable[..., Any] | None, split: Callable[..., Any] | None
    ) -> None:
        if collate is not None and not is_plain(collate, 1):
            raise TypeError(f"collate must be a plain function (inputs) -> batch; got {collate!r}")
        if split is not None and not (is_plain(split, 2) or is_plain(split, 1)):
            raise TypeError(
                f"split must be a plain function (output, inputs) -> list; got {split!r}"
            )
        self._collate, self._split = collate, split
        self._split_wants_inputs = split is not None and accepts(split, None, None)
        self._trust = lru_cache(_MOST_FORMS)(lambda key: _Trust())
        self._has_warned = False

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
        size = len(inputs) // 2
        try:
            if forms[0].key is None:
                return [call(predict, inputs[0])]
            if len(inputs) == 1:
                return [*self._answer(inputs, forms, call)]
            if (trust := self._trust(forms[0].key)).faults < 2:
                answers = self._answer(inputs, forms, call)
                if self._are_right(answers, inputs, forms, call, trust):
                    return [*answers]
            size = 1
        except Exception as error:
            if len(inputs) == 1:
                return [error]
        parts = (slice(start, start + size) for start in range(0, len(inputs), size))
        return [each for part in parts for each in self.serve(inputs[part], forms[part], call)]

    def _answer(self, inputs: list[Any], forms: list[Form], call: Caller) -> list[Prediction]:
        answer = call(predict, self._join(inputs))
        outputs = self._divide(answer.output, inputs, forms)
        return [
            Prediction(output=each, step=answer.step, revision=answer.revision) for each in outputs
        ]

    def _are_right(
        self,
        answers: list[Prediction],
        inputs: list[Any],
        forms: list[Form],
        call: Caller,
        trust: _Trust,
    ) -> bool:
        """Whether two callers get the same answers alone, and the first also after the other.

        The latter had callers on both sides, but huge values of its own could hide what they added.
        """
        first, version = answers[0], (answers[0].step, answers[0].revision)
        is_unlike = any(differ(first.output, each.output) for each in (answers[-1], answers[1]))
        checks = trust.of_unlike if is_unlike else trust.of_alike
        if trust.was_right and not checks.is_due(version):
            return True
        places = [place for place, form in enumerate(forms) if form.rows]
        finite = [place for place in places if _has_finite_values(answers[place].output)]
        trust.was_right = False
        if len(finite) < 2:  # Nothing can be learned from this pass.
            return len(places) < 2
        one, other = finite[0], finite[len(finite) // 2]
        for trial in ([one], [other], [other, one]):
            again = self._answer([inputs[p] for p in trial], [forms[p] for p in trial], call)[-1]
            if (again.step, again.revision) != version:  # As after an edit in an isolated run.
                return False
            gap = gap_between(again.output, answers[trial[-1]].output)
            if gap > tolerance(torch.float32) and gap > call(models_tolerance).output:
                self._note_a_fault(trust)
                return False
        trust.was_right = True
        checks.note(version)
        return True

    def _note_a_fault(self, trust: _Trust) -> None:
        """One may be chance, as when rounding breaks a tie in an argmax."""
        trust.faults += 1
        if trust.faults > 1 and not self._has_warned:
            self._has_warned = True
            get_logger().warning(
                "the model answers a row differently beside other rows, so each call gets a pass "
                "of its own. To share passes, have it treat the first dimension as the batch, as "
                "with batch_first=True, mask any padding, and sample outside the model"
            )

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

    def _divide(self, output: Any, inputs: list[Any], forms: list[Form]) -> list[Any]:
        if self._split is not None:
            outputs = list(self._split(output, *[inputs] * self._split_wants_inputs))
            if len(outputs) != len(inputs):
                raise ValueError(
                    f"split= must return a list with one output for each of the {len(inputs)} "
                    f"input(s) that were joined; got {len(outputs)}"
                )
            return list(map(with_its_own_memory, outputs))
        rows = [form.rows for form in forms]
        _check_rows(output, sum(rows), "the output")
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
            "input. Give a single sample a first dimension of 1. Otherwise have the model leave "
            "that field out, as use_cache=False does for a cache, or use call, or give a "
            "predictor split=, a function (output, inputs) -> list of outputs"
        )


def _split_rows(value: Any, rows: list[int]) -> list[Any]:
    """Each part has memory of its own."""
    if isinstance(value, Tensor):
        return list(torch.ops.aten.split_with_sizes_copy(value, rows))
    if _is_a_column(value):
        ends = np.cumsum(rows).tolist()
        return [copy(value[end - count : end]) for end, count in zip(ends, rows, strict=True)]
    columns = {key: _split_rows(part, rows) for key, part in parts_of(value)}
    if not columns:
        return [value] * len(rows)
    return [
        with_parts(value, {k: c[index] for k, c in columns.items()}) for index in range(len(rows))
    ]


def _has_finite_values(output: Any) -> bool:
    """Some infinities are usual, as in masked logits."""
    floats = [each for each in tensors_in(output) if each.is_floating_point()]
    return not floats or any(each.to_dense().isfinite().any() for each in floats)


def differ(one: Any, other: Any) -> bool:
    if type(one) is type(other) is Tensor and one.layout is other.layout is torch.strided:
        return not torch.equal(one, other)
    return gap_between(one, other) > 0


def gap_between(one: Any, other: Any) -> float:
    """The largest difference between two outputs, as a share of the first one's largest value."""
    ours, theirs = list(leaves_of(one)), list(leaves_of(other))
    if len(ours) != len(theirs):
        return math.inf
    gap, floats = 0.0, list[tuple[float, float]]()
    for own, their in zip(map_tensors(ours), map_tensors(theirs), strict=True):
        if isinstance(own, Tensor) and isinstance(their, Tensor):
            gap = max(gap, _gap_of_tensors(own, their))
        elif isinstance(own, float) and isinstance(their, float):
            floats.append((own, their))
        elif isinstance(own, str | bytes | int | None) and own != their:
            return math.inf
    return max(gap, _gap_of_tensors(*torch.tensor(floats, device="cpu").T)) if floats else gap


def _gap_of_tensors(one: Tensor, other: Tensor) -> float:
    if one.ndim != other.ndim:
        return math.inf
    common = tuple(slice(min(sizes)) for sizes in zip(one.shape, other.shape, strict=True))
    one, other = (each.to_dense()[common].cpu() for each in (one, other))  # Less any padding.
    if torch.equal(one, other):
        return 0.0
    if not (one.is_floating_point() or one.is_complex()):
        return math.inf
    is_same = (one == other) | (one.isnan() & other.isnan())
    gaps = (one - other).abs().double().masked_fill(is_same, 0).nan_to_num(math.inf)
    # A mask's huge values would hide every other difference.
    sizes = one.abs().double().nan_to_num(0, 0)
    usual = sizes.masked_fill(sizes > 1e4 * sizes.median().clamp(min=1), 0).max()
    return (gaps / sizes.maximum(usual).clamp(min=1e-6)).max().item()


def tolerance(dtype: torch.dtype) -> float:
    return math.sqrt(torch.finfo(dtype).eps) / 3


def models_tolerance(model: nn.Module) -> float:
    """For the coarsest type that it computes in. An accelerator may round float32 as float16."""
    kind = next(model.parameters()).device.type
    dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()}
    dtypes.add(torch.float32 if kind == "cpu" else torch.float16)
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        dtypes.add(torch.get_autocast_dtype(kind))
    return max(map(tolerance, dtypes))
