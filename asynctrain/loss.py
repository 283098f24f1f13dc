"""What a loss function returns, and how such means are combined."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from .batch import agreed_rows, count_rows, describe
from .metrics import BatchMetrics, Observation, entries_of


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
