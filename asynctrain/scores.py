"""What a model's scores mean: where their classes are, and which of them predict a label."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .batch import describe


class Layouts:
    """Where each output has its classes. A batch that fits both ways goes by the earlier ones."""

    def __init__(self, given: int | None, fix: str) -> None:
        if given not in (None, 1, -1):
            raise ValueError(f"class_dim must be 1, -1 or None; got {given!r}")
        self.given, self._fix = given, fix
        self._seen: dict[int, int] = {}

    def __call__(self, index: int, output: Tensor, labels: Tensor, usual: int | None) -> int:
        """The dimension of the classes, for class indices. `usual` holds if nothing else tells."""
        shapes = {1: output.shape[:1] + output.shape[2:], -1: output.shape[:-1]}
        fitting = [d for d, shape in shapes.items() if shape == labels.shape and self.given != -d]
        if len(fitting) == 1 and output.ndim > 2:
            self._seen[index] = fitting[0]
        if fitting and (len(fitting) == 1 or output.ndim == 2):
            return fitting[0]
        shown = f"an output of {describe(output)} and labels of {describe(labels)}"
        if not fitting:
            raise ValueError(f"{shown} do not match; scores of [N, classes] take labels of [N]")
        if (known := self._seen.get(index, usual)) is None:
            raise ValueError(
                f"with {shown}, the classes may be second or last. Say which, with class_dim=1 or "
                f"class_dim=-1, as in {self._fix}"
            )
        return known

    def state_dict(self) -> dict[str, Any]:
        """It is part of the loss's state, and is empty until a batch has shown a layout."""
        state: dict[str, list[int]] = {}
        for index, dim in sorted(self._seen.items()):
            state.setdefault("classes_second" if dim == 1 else "classes_last", []).append(index)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen = {i: 1 if k == "classes_second" else -1 for k in state for i in state[k]}


class Accuracy:
    """`accuracy` for one model. `cuts` are the thresholds that its outputs' criteria imply."""

    def __init__(
        self,
        class_dim: int | None,
        threshold: float | None = None,
        cuts: list[float | None] | None = None,
        usual_dim: int | None = None,
    ) -> None:
        self._layouts = Layouts(class_dim, "partial(accuracy, class_dim=-1)")
        self._threshold, self._cuts, self._usual_dim = threshold, cuts, usual_dim
        self._logits: set[int] = set()

    def __call__(self, output: Any, labels: Any) -> Tensor:
        if isinstance(output, Tensor) and isinstance(labels, Tensor):
            hits, counted = self._hits(0, output, labels)
            return torch.div(hits.sum(), counted)
        pairs = enumerate(zip(output, labels, strict=True))
        each = [
            self._hits(index, *pair) for index, pair in pairs if not pair[1].is_floating_point()
        ]
        if not each:
            raise ValueError(
                "accuracy needs an output whose labels are integers, and there is none"
            )
        total = torch.stack([hits.sum() for hits, _ in each]).sum()
        return torch.div(total, sum(counted for _, counted in each))

    def _hits(self, index: int, output: Tensor, labels: Tensor) -> tuple[Tensor, Any]:
        """Which labels it predicts, and how many labels count."""
        dim = self._layouts.given or self._usual_dim or (1 if output.ndim == 2 else None)
        has_classes = output.ndim > 1 and dim is not None and output.shape[dim] > 1
        if output.shape == labels.shape and dim and has_classes and self._threshold is None:
            hits = labels.gather(dim, output.argmax(dim, keepdim=True)) == labels.amax(dim, True)
        elif output.numel() == labels.numel():
            hits = (output.reshape(labels.shape) > self._cut(index, output)) == (labels > 0.5)
        else:
            dim = self._layouts(index, output, labels, self._usual_dim)
            return output.argmax(dim) == labels, (labels >= 0).sum().clamp(min=1)
        return hits, hits.numel()

    def _cut(self, index: int, output: Tensor) -> float:
        if self._threshold is not None:
            return self._threshold
        if self._cuts is not None:
            if (cut := self._cuts[index % len(self._cuts)]) is not None:
                return cut
        elif index in self._logits or ((output < 0) | (output > 1)).any():
            self._logits.add(index)
            return 0.0
        elif not ((output > 0) & (output <= 0.5)).any():  # Both readings agree.
            return 0.0
        raise ValueError(
            "accuracy cannot tell whether this output holds logits or probabilities. Write "
            "partial(accuracy, threshold=0) for logits, or threshold=0.5 for probabilities"
        )


_of_callers: WeakKeyDictionary[object, dict[object, Accuracy]] = WeakKeyDictionary()


def accuracy(
    output: Tensor | tuple[Tensor, ...],
    labels: Tensor | tuple[Tensor, ...],
    *,
    threshold: float | None = None,
    class_dim: int | None = None,
) -> Tensor:
    """The fraction of labels that `output` predicts.

    Takes class scores against class indices or one-hot rows, or one score per label against 0 and
    1. Negative class indices are padding. Against rows with several ones, the top score must be on
    one of them. Given several outputs, it pools those with integer labels.

    What is not given is taken from the criterion of `supervised`. In a function of your own, it is
    taken from what that function's outputs have shown so far, such as a logit below 0.

    Args:
        output: The model's scores.
        labels: What they are to predict.
        threshold: Compare each score with its own label, as a 1 if it is above this. That is 0 for
            logits, and 0.5 for probabilities.
        class_dim: 1 for scores of [N, classes, ...], and -1 for [N, ..., classes].

    Raises:
        ValueError: If the shapes fit none of these cases, or the scores could be read in two ways.
    """
    caller = sys._getframe(1)
    known = _of_callers.setdefault(caller.f_code, {})
    key = (caller.f_lineno, threshold, class_dim)
    if key not in known:
        known[key] = Accuracy(class_dim, threshold)
    return known[key](output, labels)
