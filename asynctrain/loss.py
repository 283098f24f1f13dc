"""What a loss function returns, and how its scores are combined over batches.

A metric that is not a mean, such as a torchmetrics object's AUROC, is gathered in a copy of the
user's object. torchmetrics is told by its methods, so that it need not be imported.
"""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from .batch import agreed_rows, count_rows, describe, map_tensors, tensors_in

MetricState = list[dict[str, Any]]
"""What a metric has gathered: an entry for itself, and one for each metric inside it."""


def is_metric_object(metric: object) -> bool:
    return isinstance(metric, nn.Module) and hasattr(type(metric), "update_count")


class Observation(NamedTuple):
    """One batch's output and labels, for a metric object."""

    metric: Any
    inputs: tuple[Any, ...]


class BatchMetrics(Mapping[str, float | Tensor]):
    """The `metrics` of a `Loss`, where a metric object scores its batch alone only if asked to.

    They are means over `count` labels, where the loss is weighed by the labels' classes.
    """

    def __init__(self, entries: dict[str, float | Tensor | Observation], count: int | None) -> None:
        self.entries, self.count = entries, count

    def __getitem__(self, name: str) -> float | Tensor:
        entry = self.entries[name]
        if not isinstance(entry, Observation):
            return entry
        alone = Totals()
        alone.add({name: entry})
        score = torch.tensor(alone.scores([name])[name], device="cpu")
        vars(score)["observation"] = entry  # A loss may pass it on, in a dict of its own.
        return score

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def entries_of(metrics: Mapping[str, Any]) -> Mapping[str, Any]:
    """A loss's metrics, with an Observation for each that comes from a metric object."""
    if isinstance(metrics, BatchMetrics):
        return metrics.entries
    return {name: _as_an_entry(name, value) for name, value in metrics.items()}


def _as_an_entry(name: str, value: Any) -> Any:
    if type(value) is tuple and value and is_metric_object(value[0]):
        return Observation(value[0], map_tensors(value[1:], Tensor.detach))
    if is_metric_object(value):
        raise TypeError(
            f"give the metric object {name!r} its inputs, as in "
            f"metrics={{{name!r}: (metric, output, labels)}}, and do not call it yourself"
        )
    return getattr(value, "observation", value)


class Totals:
    """Gathers observations by name, and scores each name's as one set."""

    def __init__(self) -> None:
        self.metrics: dict[str, Any] = {}
        self._restored: dict[str, MetricState] = {}

    def add(self, observations: Mapping[str, Observation]) -> None:
        for name, (pattern, inputs) in observations.items():
            if name not in self.metrics:
                self.metrics[name] = _empty_copy(pattern, next(tensors_in(inputs), None))
                _load(self.metrics[name], self._restored.pop(name, []))
            metric = self.metrics[name]
            # Its `forward` also scores the batch, which is of no use unless a user changed it.
            is_plain = type(metric).forward.__module__.startswith("torchmetrics")
            with torch.no_grad():
                (metric.update if is_plain else metric)(*inputs)

    def keeps_every_batch(self, name: str) -> bool:
        states = (
            state for part in _parts(self.metrics[name]) for state in part.metric_state.values()
        )
        return any(isinstance(state, list) for state in states)

    def scores(self, names: Collection[str]) -> dict[str, float]:
        return {name: _score(name, each) for name, each in self.metrics.items() if name in names}

    def reset(self) -> None:
        for metric in self.metrics.values():
            metric.reset()

    def state_dict(self) -> dict[str, MetricState]:
        return self._restored | {
            name: [{"updates": p.update_count, "state": p.metric_state} for p in _parts(metric)]
            for name, metric in self.metrics.items()
        }

    def load_state_dict(self, state: dict[str, MetricState]) -> None:
        self._restored = dict(state)


def score_together(
    patterns: Mapping[str, Any], shares: list[dict[str, MetricState]]
) -> dict[str, float]:
    """The scores of all that several `Totals` have gathered, from their `state_dict()`s."""
    scores = {}
    for name, pattern in patterns.items():
        if states := [share[name] for share in shares if name in share]:
            metric = _empty_copy(pattern, None)
            _load(metric, states[0])
            for index, part in enumerate(_parts(metric) if states[1:] else ()):
                _merge(part, [state[index]["state"] for state in states[1:]])
            scores[name] = _score(name, metric)
    return scores


def _empty_copy(pattern: Any, beside: Tensor | None) -> Any:
    metric = copy.deepcopy(pattern)
    metric.reset()
    for part in _parts(metric):
        part.distributed_available_fn = bool  # Or it would wait for torch's default group.
    return metric if beside is None else metric.to(beside.device)


def _parts(metric: nn.Module) -> list[Any]:
    return list(filter(is_metric_object, metric.modules()))


def _score(name: str, metric: Any) -> float:
    with torch.no_grad():
        score = metric.compute()
    if not (isinstance(score, int | float) or (isinstance(score, Tensor) and score.numel() == 1)):
        raise TypeError(f"metric {name!r} must compute one number; got {describe(score)}")
    return float(score)


def _load(metric: Any, saved: MetricState) -> None:
    for part, entry in zip(_parts(metric), saved, strict=False):
        part._update_count = entry["updates"]
        for name, value in entry["state"].items():
            setattr(part, name, _copy_for(part, value))


def _merge(part: Any, others: list[dict[str, Any]]) -> None:
    """By way of the metric's own distributed sync, since `merge_state` refuses some metrics."""
    gathered = {}
    for name, own in part.metric_state.items():
        theirs = [_copy_for(part, other[name]) for other in others]
        if isinstance(own, list):
            own.extend(entry for entries in theirs for entry in entries)
        else:
            gathered[id(own)] = [own, *theirs]

    def gather(own: Tensor, group: object = None) -> list[Tensor]:
        return gathered.get(id(own), [own])

    part.sync(gather, distributed_available=lambda: True)
    merged = part.metric_state
    part.unsync()
    for name, value in merged.items():
        setattr(part, name, value)


def _copy_for(part: Any, state: Any) -> Any:
    return map_tensors(copy.copy(state), lambda tensor: tensor.to(part.device, copy=True))


@dataclass(frozen=True, slots=True)
class Loss:
    """`value` and each metric are means over `weight` units, such as samples or tokens.

    Attributes:
        value: The loss, as a tensor of one number that gradients flow back from.
        weight: How many units the batch has. Batches and replicas are averaged by this, and a
            batch of weight 0 adds nothing.
        metrics: Further numbers to report, by name. In place of a number, `(metric, *inputs)` feeds
            a copy of a torchmetrics object, which scores a whole update, epoch or validation set.
    """

    value: Tensor
    weight: float | Tensor
    metrics: Mapping[str, float | Tensor | tuple[Any, ...]] = field(default_factory=dict)


LossFunction: TypeAlias = Callable[[Any, Any], Tensor | Loss]
Scalars: TypeAlias = dict[str, float | Tensor]


class Scored(NamedTuple):
    """What one batch scored."""

    weight: float
    scalars: Scalars
    """The numbers to report, under "loss" and the metrics' names."""
    observations: dict[str, Observation]
    """What is to be given to the metrics that are not means."""
    labels: float | None = None
    """What the metrics are means over, if that is not the loss's `weight`."""


def unpack(returned: object, batch: Any, *, read: bool) -> tuple[Tensor, Scored]:
    """Check what a loss function returned, and give its value and the batch's scores.

    The scalars are floats if `read`, and otherwise tensors cut from the graph, to be read later.
    """
    value: object
    if isinstance(returned, Loss):
        value, weight, metrics = returned.value, returned.weight, returned.metrics
    else:
        value, metrics = returned, {}
    if not isinstance(value, Tensor):
        fix = "Return the tensor itself, without .item(), with metrics in Loss(..., metrics={...})"
        if value is None:
            fix = "Check that it returns it, and that a model which computes it was given labels"
        raise TypeError(
            f"the loss must return a tensor or Loss(tensor, weight); got {describe(value)}. {fix}"
        )
    if value.numel() != 1:
        raise ValueError(f"the loss must be one number; got {describe(value)}. Take its .mean()")
    if not isinstance(returned, Loss):
        weight = _rows(batch)
    weight = float(weight.item() if isinstance(weight, Tensor) else weight)
    if not 0 <= weight < math.inf:
        raise ValueError(f"Loss.weight counts samples or tokens, so it cannot be {weight}")
    scalars: Scalars = {"loss": value.item() if read else value.detach()}
    observations = {}
    for name, metric in entries_of(metrics).items() if metrics else ():
        if name == "loss":
            raise ValueError('the metric name "loss" is taken by the loss itself; choose another')
        if isinstance(metric, Observation):
            observations[name] = metric
        elif isinstance(metric, Tensor) and metric.numel() == 1:
            scalars[name] = float(metric.item()) if read else metric.detach()
        elif isinstance(metric, Real):
            scalars[name] = float(metric)
        else:
            raise TypeError(f"metric {name!r} must be one number, a mean; got {describe(metric)}")
    count = metrics.count if type(metrics) is BatchMetrics else None
    return value, Scored(weight, scalars, observations, count)


def _rows(batch: Any) -> int:
    if (rows := agreed_rows(batch)) is not None:
        return rows
    fault = "has no tensor" if count_rows(batch) is None else "has fields that disagree on the rows"
    raise TypeError(
        f"the loss is weighed by its batch's number of samples, and {describe(batch)} {fault}. "
        "Have the loss return Loss(value, weight=number_of_samples)"
    )


def as_scalars(given: Mapping[str, object]) -> Scalars:
    """What `record` was given. A tensor on an accelerator stays there, to be read with others."""
    scalars: Scalars = {}
    for name, value in given.items():
        if isinstance(value, Tensor) and value.numel() == 1:
            scalars[name] = value.item() if value.is_cpu else value.detach().clone()
        elif isinstance(value, Real):
            scalars[name] = float(value)
        else:
            raise TypeError(f"record takes numbers, and {name}= is {describe(value)}")
    if taken := scalars.keys() & {"loss", "lr", "grad_norm"}:
        raise ValueError(f"the name {taken.pop()!r} is taken by the run itself; choose another")
    return scalars


class Means:
    """Weighted means by name. A name's mean covers only the batches that reported it."""

    def __init__(self) -> None:
        self.entries: dict[str, tuple[float, float]] = {}

    @classmethod
    def of(cls, shares: Iterable[Mapping[str, tuple[float, float]]]) -> "Means":
        """The means of several others' `entries` together."""
        means = cls()
        for name, (more, weight) in (entry for share in shares for entry in share.items()):
            total, count = means.entries.get(name, (0.0, 0.0))
            means.entries[name] = (total + more, count + weight)
        return means

    def add(self, values: Mapping[str, float], weight: float, count: float | None = None) -> None:
        """With a `count`, that weighs all the values but the losses."""
        for name, value in values.items():
            own = weight if count is None or name.rpartition("/")[2] == "loss" else count
            total, before = self.entries.get(name, (0.0, 0.0))
            self.entries[name] = (total + value * own, before + own)

    def result(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.entries.items()}
