"""From an update's tensors to its PostUpdate, with as few reads of the device as can be."""

import time
from typing import NamedTuple, cast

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


def _mean_of(parts: list[Part]) -> dict[str, float]:
    means = Means()
    for part in parts:
        means.add(cast(dict[str, float], part.scalars), part.weight)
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
        if len(parts) == 1:
            weight, metrics = cast("tuple[float, dict[str, float]]", parts[0])
        else:
            weight, metrics = sum([part.weight for part in parts], 0.0), _mean_of(parts)
        if not skipped:
            self.means.add(metrics, weight)
        # A frozen dataclass's own __init__ takes three times as long.
        self.last = object.__new__(PostUpdate)
        self.last.__dict__.update(
            replica=self._replica,
            step=step,
            epoch=epoch,
            loss=metrics.pop("loss", 0.0),
            weight=weight,
            metrics=metrics,
            lr=lr,
            skipped=skipped,
        )
        if PostUpdate in self._bus.mail.wanted:
            self._bus.mail.post(self.last)
