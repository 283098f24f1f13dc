"""From an update's tensors to its PostUpdate, with as few reads of the device as can be."""

import time
from typing import NamedTuple

from torch import Tensor

from ..events.bus import Bus
from ..events.types import PostUpdate
from ..loss import Means, Scalars
from ..runtime.devices import Device

_GROUP_SECONDS = 0.1


class Part(NamedTuple):
    """What one batch of an update scored."""

    weight: float
    scalars: Scalars


class Report(NamedTuple):
    step: int
    epoch: int
    parts: list[Part]
    lr: float
    skipped: bool


def read_parts(device: Device, parts: list[Part], *others: float | Tensor) -> list[float]:
    """Turn the tensors of `parts` into floats in place, in the same transfer as `others`."""
    numbers = iter(device.read([*(s for part in parts for s in part.scalars.values()), *others]))
    for part in parts:
        for name in part.scalars:
            part.scalars[name] = next(numbers)
    return list(numbers)


def mean_of(parts: list[Part]) -> dict[str, float]:
    """The weighted means of parts that have been read."""
    values: list[dict[str, float]] = [part.scalars for part in parts]  # type: ignore[misc]
    if len(parts) == 1:
        return values[0]
    means = Means()
    for part, value in zip(parts, values, strict=True):
        means.add(value, part.weight)
    return means.result()


class Reports:
    """Holds back the reports of a GPU's updates, to read them in groups."""

    def __init__(self, bus: Bus, device: Device, replica: int) -> None:
        self.means = Means()
        self.last: PostUpdate | None = None
        self._bus = bus
        self._device = device
        self._replica = replica
        self._held: list[Report] = []
        self._due = 0.0

    def add(self, report: Report, *, is_read: bool) -> None:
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
            read_parts(self._device, [part for report in held for part in report.parts])
            for report in held:
                self._send(report)
            self._due = time.monotonic() + _GROUP_SECONDS

    def _send(self, report: Report) -> None:
        step, epoch, parts, lr, skipped = report
        metrics = mean_of(parts)
        weight = sum([part.weight for part in parts], 0.0)
        if not skipped:
            self.means.add(metrics, weight)
        loss = metrics.pop("loss", 0.0)
        self.last = PostUpdate(
            replica=self._replica,
            step=step,
            epoch=epoch,
            loss=loss,
            weight=weight,
            metrics=metrics,
            lr=lr,
            skipped=skipped,
        )
        if PostUpdate in self._bus.wanted:
            self._bus.post(self.last)
