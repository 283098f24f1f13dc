"""Ordinary supervised learning: features through the model, then a criterion and `accuracy`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias, cast
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .batch import Batch, count_rows, describe, map_tensors, on_host
from .errors import accepts, signature
from .loss import BatchMetrics, Loss, Observation, is_metric_object
from .torch_compat import uncompiled

Criterion: TypeAlias = Callable[[Any, Any], Tensor]
Metric: TypeAlias = Callable[[Any, Any], Tensor | float]

_WHOLE, _SEVERAL = (Tensor, PackedSequence), (tuple, list)
_OF_CLASSES = (F.cross_entropy, F.nll_loss, nn.CrossEntropyLoss, nn.NLLLoss)
_OF_LOGITS = (F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss, nn.SoftMarginLoss)
_BINARY = ((0.0, _OF_LOGITS), (0.5, (F.binary_cross_entropy, nn.BCELoss)))
"""The criteria of one score for each label, with the score from which that predicts a 1."""


def supervised(
    criterion: Criterion | Sequence[Criterion],
    *,
    metrics: Mapping[str, Metric] | None = None,
    class_dim: int | None = None,
) -> Callable[[Any, Any], Loss]:
    """Make a loss from `criterion(output, labels)`, or from one criterion per output.

    It takes `Batch` and `(features, labels)`. The losses of several outputs are added up, and
    each metric is then called with tuples. A metric is a function that gives a batch's mean, or
    a torchmetrics object, which gives the score of a whole validation set, update or epoch.

    Args:
        criterion: A function or module that gives a mean, such as `F.cross_entropy`.
        metrics: Functions `(output, labels)` or torchmetrics objects, by name.
        class_dim: For masked labels, 1 if the scores are [N, classes, T], and -1 if they are
            [N, T, classes]. It is needed only where the shapes do not tell.

    Returns:
        A function for `Recipe(loss=)`. Its weight is the number of labels that count or, with class
        weights, the sum of theirs.

    Raises:
        TypeError: If a criterion or a metric cannot be called.
        ValueError: If a criterion's `reduction` is not "mean".
    """
    criteria = tuple(criterion) if isinstance(criterion, Sequence) else (criterion,)
    if not criteria or not all(callable(one) and not isinstance(one, type) for one in criteria):
        raise TypeError(
            "supervised takes a function or module (output, labels) -> mean, as in "
            f"supervised(F.cross_entropy) or supervised(nn.MSELoss()); got {criterion!r}"
        )
    if any(_option(one, "reduction") in ("sum", "none") for one in criteria):
        raise ValueError('supervised weighs each batch itself: give the criterion reduction="mean"')
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise TypeError(f'metrics must look like {{"accuracy": accuracy}}; got {metrics!r}')
    return Supervised(criteria, dict(metrics), class_dim)


def call_model(model: Any, inputs: Any, **extra: Any) -> Any:
    """Pass a tuple or list of inputs by position, a mapping by keyword, and anything else whole."""
    if isinstance(inputs, _WHOLE):
        return model(inputs, **extra)
    if isinstance(inputs, _SEVERAL):
        return model(*inputs, **extra)
    return model(**inputs, **extra) if isinstance(inputs, Mapping) else model(inputs, **extra)


def call_on_features(model: Any, batch: Any, has_labels: bool) -> Any:
    """Call the model on a batch that may have labels in it, as a pair does if it `has_labels`."""
    if isinstance(batch, Batch):
        return _forward(model, batch)
    if isinstance(batch, _SEVERAL) and len(batch) == 2:
        takes_one = not isinstance(batch[0], Tensor) or accepts(model.forward, batch[0])
        if takes_one and (has_labels or not accepts(model.forward, *batch)):
            return call_model(model, batch[0])
    return call_model(model, batch)


class Supervised:
    """The loss that `supervised` makes."""

    def __init__(
        self, criteria: tuple[Criterion, ...], metrics: dict[str, Metric], class_dim: int | None
    ) -> None:
        self._criteria = criteria
        self._ignored = [_ignored_label(criterion) for criterion in criteria]
        self._weighs_classes = len(criteria) == 1 and _is_one_of(criteria[0], _OF_CLASSES)
        self._usual_dim = 1 if all(_is_one_of(each, _OF_CLASSES) for each in criteria) else None
        self._metrics = {name: self._fitted(each, class_dim) for name, each in metrics.items()}
        self.metric_objects = {k: f for k, f in metrics.items() if is_metric_object(f)}
        self._layouts = Layouts(class_dim, "supervised(criterion, class_dim=-1)")

    def __call__(self, model: nn.Module, batch: Any) -> Loss:
        if isinstance(batch, _SEVERAL) and len(batch) == 2:
            output, labels, mask = call_model(model, batch[0]), batch[1], None
        elif isinstance(batch, Batch):
            output, labels, mask = _forward(model, batch), batch.labels, batch.labels_mask
        else:
            raise TypeError(
                "supervised takes batches of the form (features, labels) or Batch(features, "
                f"labels); got {describe(batch)}. To cut whole arrays into batches, use "
                "Arrays(x, y, batch_size=32); for another form, write loss=lambda model, batch: ..."
            )
        if mask is None and len(self._criteria) == 1 and not isinstance(labels, _SEVERAL):
            value, weight = self._criteria[0](output, labels), _units(labels, self._ignored[0])
            if self._metrics and 0 < weight < _units(labels):
                output, labels, _ = self._keep(0, output, labels, None)
        else:
            value, weight, output, labels = self._score_each(output, labels, mask)
        count, of_classes = None, self._weighs_classes and _option(self._criteria[0], "weight")
        if isinstance(of_classes, Tensor) and _are_indices(labels):
            count, weight = weight, _total_weight(of_classes, labels, self._ignored[0])
        if not (weight and self._metrics):
            return Loss(value, weight)
        with torch.no_grad():
            return Loss(value, weight, self._measure(output, labels, count))

    def _fitted(self, metric: Metric, class_dim: int | None) -> Metric:
        """`accuracy` is told what the criteria say about the outputs."""
        if getattr(metric, "func", metric) is not accuracy:
            return metric
        cuts = [
            next((t for t, kinds in _BINARY if _is_one_of(c, kinds)), None) for c in self._criteria
        ]
        class_dim = _option(metric, "class_dim") or class_dim
        return Accuracy(class_dim, _option(metric, "threshold"), cuts, self._usual_dim)

    def _measure(self, output: Any, labels: Any, count: int | None) -> Mapping[str, Tensor | float]:
        if not (self.metric_objects or count):
            return {name: metric(output, labels) for name, metric in self._metrics.items()}
        inputs = map_tensors((output, labels), Tensor.detach)
        return BatchMetrics(
            {
                name: Observation(metric, inputs)
                if name in self.metric_objects
                else metric(*inputs)
                for name, metric in self._metrics.items()
            },
            count,
        )

    def _score_each(self, output: Any, labels: Any, mask: Any) -> tuple[Tensor, int, Any, Any]:
        outputs, wanted = _as_tuple(output), _as_tuple(labels)
        criteria = self._criteria * len(outputs) if len(self._criteria) == 1 else self._criteria
        if not len(outputs) == len(wanted) == len(criteria):
            raise ValueError(
                f"the model gave {len(outputs)} output(s), the batch has {len(wanted)} label "
                f"tensor(s) and supervised has {len(self._criteria)} criteria; give one label "
                "tensor per output, and one criterion or one per output"
            )
        masks = _per_tensor(mask, len(outputs), "labels_mask")
        kept = [
            self._keep(i, *each) for i, each in enumerate(zip(outputs, wanted, masks, strict=True))
        ]
        values = [f(one, label) for f, (one, label, n) in zip(criteria, kept, strict=True) if n]
        value = sum(values[1:], values[0]) if values else outputs[0].new_zeros(())
        outputs, wanted, counts = zip(*kept, strict=True)
        if len(kept) == 1:
            return value, counts[0], outputs[0], wanted[0]
        return value, max(counts), outputs, wanted

    def _keep(
        self, index: int, output: Tensor, labels: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, int]:
        """Select, not multiply: padding may hold NaN, or labels that the criterion rejects."""
        ignored = self._ignored[index % len(self._ignored)]
        usual = self._usual_dim if mask is None else None  # As when the criterion gets all of it.
        if mask is not None:
            _check_covers(mask, labels, "labels")
            mask = on_host(mask) != 0
        if ignored is not None and _units(labels, ignored) < _units(labels):
            counted = on_host(labels) != ignored
            mask = counted if mask is None else counted & _widened(mask, counted)
        if mask is None:
            return output, labels, _units(labels)
        if output.ndim == labels.ndim + 1 and mask.ndim > 1:
            output = output.movedim(self._layouts(index, output, labels, usual), -1)
            mask = _widened(mask, labels).expand(labels.shape)
        _check_covers(mask, output, "labels", against="an output")
        where = tuple(i.to(labels.device, non_blocking=True) for i in mask.nonzero(as_tuple=True))
        labels = labels[where]
        return output[where], labels, _units(labels)


def _forward(model: Any, batch: Batch) -> Any:
    if batch.features_mask is None:
        return call_model(model, batch.features)
    features = _as_tuple(batch.features)
    masks = _per_tensor(batch.features_mask, len(features), "features_mask")
    blanked = tuple(map(_blank, features, masks))
    kind: Any = type(uncompiled(model))
    if _takes_mask(kind):
        return call_model(model, blanked, features_mask=batch.features_mask)
    return call_model(model, blanked)


def _blank(features: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return features
    _check_covers(mask, features, "features")
    return features.masked_fill(_widened(mask == 0, features), 0)


def _widened(mask: Tensor, tensor: Tensor) -> Tensor:
    return mask[(..., *[None] * (tensor.ndim - mask.ndim))]


def _ignored_label(criterion: Any) -> int | None:
    """The label that the criterion leaves out of its mean, as cross-entropy does padding."""
    usual = -100 if _is_one_of(criterion, _OF_CLASSES) else None
    return cast(int | None, _option(criterion, "ignore_index", usual))


def _option(function: Any, name: str, default: Any = None) -> Any:
    """A module's attribute, or a keyword of a `partial`."""
    if isinstance(function, partial):
        return function.keywords.get(name, default)
    return getattr(function, name, default)


def _is_one_of(criterion: Any, kinds: tuple[Any, ...]) -> bool:
    """A subclass that has a `forward` of its own may compute anything."""
    function = getattr(type(criterion), "forward", None) or getattr(criterion, "func", criterion)
    return any(function is getattr(kind, "forward", kind) for kind in kinds)


def _are_indices(labels: Any) -> bool:
    return isinstance(labels, Tensor) and not labels.is_floating_point()


def _total_weight(of_classes: Tensor, labels: Tensor, ignored: int | None) -> Any:
    """What a criterion with class weights divides its sum by."""
    labels = on_host(labels).flatten().long()
    return of_classes.detach().cpu().double()[labels[labels != ignored]].sum().item()


@lru_cache(maxsize=64)
def _takes_mask(kind: Any) -> bool:
    return "features_mask" in signature(kind.forward).parameters


def _units(labels: Any, ignored: int | None = None) -> int:
    """What a criterion takes the mean over: every class index, or else every row."""
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        if ignored is None:
            return labels.numel()
        labels = labels if labels.is_cpu else on_host(labels)
        if len(shape := labels.shape) == 1 and shape[0] <= 256:  # Cheaper than any tensor op.
            return int(shape[0] - labels.tolist().count(ignored))
        return int(labels.ne(ignored).sum())
    rows = count_rows(labels)
    return 1 if rows is None else rows


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, _SEVERAL) else (value,)


def _per_tensor(mask: Any, count: int, name: str) -> tuple[Tensor | None, ...]:
    masks = tuple(mask) if isinstance(mask, _SEVERAL) else (mask,) * count
    if len(masks) != count:
        raise ValueError(
            f"{name} has {len(masks)} masks for {count} tensors; give one for all of them, or "
            "one each, with None where there is none"
        )
    return masks


def _check_covers(mask: Tensor, tensor: Any, field: str, against: str | None = None) -> None:
    if not isinstance(tensor, Tensor) or not mask.ndim or tensor.shape[: mask.ndim] != mask.shape:
        raise ValueError(
            f"{field}_mask of {describe(mask)} does not fit {against or field} of "
            f"{describe(tensor)}; a mask has the shape of its tensor's leading dimensions"
        )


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
        """A checkpoint finds this among the parts of a loss, since it can be called."""
        names = {"classes_second": 1, "classes_last": -1}
        seen = sorted(self._seen.items())
        return {name: [index for index, own in seen if own == dim] for name, dim in names.items()}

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
