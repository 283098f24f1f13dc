"""The loss of ordinary supervised learning: features through the model, then a criterion."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .batch import Batch, count_rows, describe, map_tensors, on_host
from .callables import accepts, signature
from .loss import Loss
from .metrics import BatchMetrics, Observation, is_metric_object
from .torch_compat import uncompiled

Criterion: TypeAlias = Callable[[Any, Any], Tensor]
Metric: TypeAlias = Callable[[Any, Any], Tensor | float]

_WHOLE, _SEVERAL = (Tensor, PackedSequence), (tuple, list)


def supervised(
    criterion: Criterion | Sequence[Criterion], *, metrics: Mapping[str, Metric] | None = None
) -> Callable[[Any, Any], Loss]:
    """Make a loss from `criterion(output, labels)`, or from one criterion per output.

    It takes `Batch` and `(features, labels)`. The losses of several outputs are added up, and
    each metric is then called with tuples. A metric is a function that gives a batch's mean, or
    a torchmetrics object, which gives the score of a whole validation set, update or epoch.

    Args:
        criterion: A function or module that gives a mean, such as `F.cross_entropy`.
        metrics: Functions `(output, labels)` or torchmetrics objects, by name.

    Returns:
        A function for `Recipe(loss=)`. Its weight is the number of labels that count.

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
    if any(getattr(one, "reduction", "mean") in ("sum", "none") for one in criteria):
        raise ValueError('supervised weighs each batch itself: give the criterion reduction="mean"')
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise TypeError(f'metrics must look like {{"accuracy": accuracy}}; got {metrics!r}')
    return Supervised(criteria, dict(metrics))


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


class Layouts:
    """The outputs seen to be [N, classes, ...], for the batch in which both layouts would fit."""

    def __init__(self) -> None:
        self._classes_second: set[int] = set()

    def __call__(self, index: int, output: Tensor, mask: Tensor) -> Tensor:
        """That output, with its classes last."""
        if output.shape[: mask.ndim] != mask.shape:
            self._classes_second.add(index)
        return output.movedim(1, -1) if index in self._classes_second else output

    def state_dict(self) -> dict[str, Any]:
        return {"classes_second": sorted(self._classes_second)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._classes_second = set(state["classes_second"])


class Supervised:
    """The loss that `supervised` makes."""

    def __init__(self, criteria: tuple[Criterion, ...], metrics: dict[str, Metric]) -> None:
        self._criteria = criteria
        self._ignored = [_ignored_label(criterion) for criterion in criteria]
        self._metrics = metrics
        self.metric_objects = {k: f for k, f in metrics.items() if is_metric_object(f)}
        self._layouts = Layouts()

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
        if not (weight and self._metrics):
            return Loss(value, weight)
        with torch.no_grad():
            return Loss(value, weight, self._measure(output, labels))

    def _measure(self, output: Any, labels: Any) -> Mapping[str, Tensor | float]:
        if not self.metric_objects:
            return {name: metric(output, labels) for name, metric in self._metrics.items()}
        inputs = map_tensors((output, labels), Tensor.detach)
        return BatchMetrics(
            {
                name: Observation(metric, inputs)
                if name in self.metric_objects
                else metric(*inputs)
                for name, metric in self._metrics.items()
            }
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
        if mask is not None:
            _check_covers(mask, labels, "labels")
            mask = on_host(mask) != 0
        if ignored is not None and _units(labels, ignored) < _units(labels):
            counted = on_host(labels) != ignored
            mask = counted if mask is None else counted & _widened(mask, counted)
        if mask is None:
            return output, labels, _units(labels)
        if output.ndim == labels.ndim + 1 > 2:
            output = self._layouts(index, output, mask)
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
    if getattr(criterion, "func", criterion) in (F.cross_entropy, F.nll_loss):
        return int(getattr(criterion, "keywords", {}).get("ignore_index", -100))
    return getattr(criterion, "ignore_index", None)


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
