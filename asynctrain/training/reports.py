"""From an update's tensors to its PostUpdate, with as few reads of the device as can be."""

import math
import time
from collections import Counter
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor

from ..batch import tensors_in
from ..events.bus import Bus
from ..events.types import PostUpdate
from ..loss import Means, Observation, Scalars, Scored, Totals, score_together
from ..runtime.devices import Device
from .recipe import Name

T = TypeVar("T")

_OBSERVATIONS = attrgetter("observations")
_GROUP_SECONDS = 0.1
_MAX_HELD = 2**26  # Bytes of outputs and labels, for one metric in one epoch.


class Applied(NamedTuple):
    """One step of one optimizer, and what the batches behind it scored."""

    optimizer: Name
    parts: list[Scored]
    skipped: bool
    everyones: list[dict[str, tuple[float, float]]] | None = None
    """The `Means.entries` of every replica, where they tell each other."""
    is_nonfinite: Tensor | None = None
    """If the device has decided on a skip by itself, and the host has yet to learn how."""

    def read(self, device: Device) -> list[dict[str, tuple[float, float]]]:
        if self.everyones is not None:
            return self.everyones
        read_parts(device, self.parts)
        return [means_of(self.parts).entries]


class Report(NamedTuple):
    step: int
    epoch: int
    applied: list[Applied]
    """In the order of the recipe's optimizers."""
    lr: float
    skipped: bool
    notes: Scalars | None = None
    """Further metrics, and the "grad_norm"."""


def read_parts(device: Device, parts: list[Scored], *others: float | Tensor) -> list[float]:
    """Turn the tensors of `parts` into floats in place, in the same transfer as `others`."""
    numbers = iter(device.read([*(s for part in parts for s in part.scalars.values()), *others]))
    for part in parts:
        for name in part.scalars:
            part.scalars[name] = next(numbers)
    return list(numbers)


def means_of(parts: list[Scored]) -> Means:
    """For parts that have been read."""
    means = Means()
    for part in parts:
        means.add(cast(dict[str, float], part.scalars), part.weight, part.labels)
    return means


def with_prefix(optimizer: Name, scores: dict[str, T]) -> dict[str, T]:
    """A named optimizer's scores go by such names as "critic/loss"."""
    if optimizer is None:
        return scores
    return {f"{optimizer}/{name}": score for name, score in scores.items()}


def _summarize(parts: list[Scored]) -> tuple[dict[str, float], float]:
    if len(parts) == 1:
        scalars: dict[str, Any] = parts[0].scalars
        return scalars, parts[0].weight
    return means_of(parts).result(), sum([part.weight for part in parts], 0.0)


def _summarize_by_name(applied: list[Applied]) -> tuple[float, float, dict[str, float]]:
    """The loss and weight of the first optimizer, and the metrics of all."""
    by_name: dict[Name, list[Scored]] = {}
    for name, parts, *_ in applied:
        by_name.setdefault(name, []).extend(parts)
    summaries = {name: _summarize(parts) for name, parts in by_name.items()}
    first, weight = next(iter(summaries.values()), (dict[str, float](), 0.0))
    metrics: dict[str, float] = {}
    for name, (own, _) in summaries.items():
        metrics |= with_prefix(name, own)
    metrics.pop("loss", None)
    return first.get("loss", 0.0), weight, metrics


class EpochScores:
    """What one replica's updates have scored in an epoch so far."""

    def __init__(self, warn: Callable[[str], object]) -> None:
        self.means = Means()
        self.totals = Totals()
        self.held = Counter[str]()
        """How many bytes of batches each metric object keeps. Past a limit, it is dropped."""
        self.inherited: list[dict[str, Any]] = []
        """What replicas had scored whose processes are gone since a resume."""
        self._warn = warn

    def add(self, optimizer: Name, parts: list[Scored]) -> None:
        metrics, weight = _summarize(parts)
        if optimizer is not None:
            metrics = with_prefix(optimizer, metrics)
        for part in filter(_OBSERVATIONS, parts):
            for name, observation in with_prefix(optimizer, part.observations).items():
                self._observe(name, observation)
                metrics = {key: value for key, value in metrics.items() if key != name}
        count = None
        if parts and parts[0].labels is not None:
            count = sum(part.labels or part.weight for part in parts)
        self.means.add(metrics, weight, count)

    def state_dict(self) -> dict[str, Any]:
        own: dict[str, Any] = {"means": self.means.entries, "totals": self.totals.state_dict()}
        return own | {"held": dict(self.held), "inherited": self.inherited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.means.entries, self.held = state["means"], Counter(state["held"])
        self.totals.load_state_dict(state["totals"])
        self.inherited = state["inherited"]

    def _observe(self, name: str, observation: Observation) -> None:
        if self.held[name] > _MAX_HELD:
            return
        self.totals.add({name: observation})
        if self.totals.keeps_every_batch(name):
            self.held[name] += sum(tensor.nbytes for tensor in tensors_in(observation.inputs))
        if self.held[name] > _MAX_HELD:
            del self.totals.metrics[name]
            self._warn(
                f"the metric {name!r} keeps every batch, and has been given over {_MAX_HELD >> 20} "
                "MB in this epoch, so EpochEnded will not report it. Updates and validations still "
                "do. Many metrics keep a fixed amount if they are given thresholds="
            )


NO_SCORES: dict[str, Any] = {"means": {}, "totals": {}, "held": {}, "inherited": []}


def inherit(heir: dict[str, Any], gone: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The scores that one replica's state is to carry, if it takes over from others."""
    shares = with_the_inherited(gone)
    return [
        *heir["inherited"],
        *({k: each[k] for k in ("means", "totals", "held")} for each in shares),
    ]


def with_the_inherited(shares: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [each for share in shares for each in (share, *share["inherited"])]


def merge_means(shares: list[dict[str, Any]], optimizers: list[Name]) -> dict[str, float]:
    """An epoch's means, from the `state_dict()` of each replica's `EpochScores`.

    With named optimizers, its "loss" is that of the first one that was used.
    """
    result = Means.of(share["means"] for share in shares).result()
    losses = (result[key] for name in optimizers if (key := f"{name}/loss") in result)
    return result if "loss" in result else {"loss": next(losses, math.nan)} | result


def merge_totals(patterns: dict[str, Any], shares: list[dict[str, Any]]) -> dict[str, float]:
    """The scores of the metric objects that no replica has had to drop."""
    dropped = {name for share in shares for name, size in share["held"].items() if size > _MAX_HELD}
    whole = {name: pattern for name, pattern in patterns.items() if name not in dropped}
    return score_together(whole, [share["totals"] for share in shares])


class Reports:
    """Holds back the reports of a GPU's updates, to read them in groups."""

    def __init__(self, bus: Bus, device: Device, replica: int) -> None:
        self.epoch: EpochScores | None = None
        """None until an epoch begins, and so always for a Trainer."""
        self.last: PostUpdate | None = None
        self.last_trained: PostUpdate | None = None
        """The last one that had a loss, and was not skipped."""
        self._bus = bus
        self._device = device
        self._replica = replica
        self._held: list[Report] = []
        self._due = 0.0
        self.on_a_late_check: Callable[[int, bool], None] | None = None
        """It is given the step, and whether that was finite, for each check on the device."""

    def begin_an_epoch(self) -> None:
        self.epoch = EpochScores(self._bus.supervisor.warn_once)

    def state_dict(self) -> dict[str, Any]:
        """What the epoch has scored so far."""
        return (self.epoch or EpochScores(self._bus.supervisor.warn_once)).state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch = EpochScores(self._bus.supervisor.warn_once)
        self.epoch.load_state_dict(state)

    def add(self, report: Report, is_read: bool) -> None:
        if is_read and not self._held:
            self._send(report)
        else:
            self._held.append(report)
            if time.monotonic() > self._due:
                self.settle()

    def settle(self) -> None:
        """Read and send whatever is held."""
        if self._held:
            held, self._held = self._held, []
            parts = [part for report in held for each in report.applied for part in each.parts]
            parts += [Scored(0.0, report.notes, {}) for report in held if report.notes]
            flags = {r.step: a.is_nonfinite for r in held for a in r.applied}
            late = {step: flag for step, flag in flags.items() if flag is not None}
            skips = dict(zip(late, read_parts(self._device, parts, *late.values()), strict=True))
            for report in held:
                if report.step in skips and self.on_a_late_check is not None:
                    self.on_a_late_check(report.step, not skips[report.step])
                if skips.get(report.step):
                    applied = [each._replace(skipped=True) for each in report.applied]
                    report = report._replace(applied=applied, skipped=True)
                self._send(report)
            self._due = time.monotonic() + _GROUP_SECONDS

    def _send(self, report: Report) -> None:
        step, epoch, applied, lr, skipped, notes = report
        if len(applied) == 1 and applied[0].optimizer is None:  # As in every default update.
            own, weight = _summarize(applied[0].parts)
            metrics = own.copy()
            loss = metrics.pop("loss", 0.0)
        else:
            loss, weight, metrics = _summarize_by_name(applied)
        grad_norm = None
        if notes:
            grad_norm = notes.pop("grad_norm", None)
            metrics |= cast(dict[str, float], notes)
        for name, parts, is_skipped, _, _ in applied:
            if not is_skipped and self.epoch is not None:
                self.epoch.add(name, parts)
        # A frozen dataclass's own __init__ takes three times as long.
        self.last = object.__new__(PostUpdate)
        self.last.__dict__.update(
            replica=self._replica,
            step=step,
            epoch=epoch,
            loss=loss,
            weight=weight,
            metrics=metrics,
            lr=lr,
            skipped=skipped,
            grad_norm=grad_norm,
        )
        if weight and not skipped:
            self.last_trained = self.last
        if PostUpdate in self._bus.delivery.wanted:
            self._bus.delivery.post(self.last)
