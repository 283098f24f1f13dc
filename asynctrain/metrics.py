"""Metrics that are not means, such as a torchmetrics object's AUROC, over many batches.

The user's object is only a pattern: each score is gathered in a copy of it. torchmetrics is told
by its methods, so that it need not be imported.
"""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .batch import describe, map_tensors, tensors_in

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
