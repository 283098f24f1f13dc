"""What a measurement found."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..runs.result import Timings
from .settings import Settings

WARM_UP = 2


@dataclass(frozen=True, kw_only=True)
class Speed:
    iterations: int
    warm_up: int
    """How many of the first iterations are left out: two, unless that would leave none."""
    records_per_second: float | None
    """The median over the iterations, or None before the first has ended."""
    spread: tuple[float, float] | None
    """The lower and the upper quartile."""
    peak_memory_bytes: int

    def __str__(self) -> str:
        if self.spread is None:
            return "no iteration was finished"
        timed, (low, high) = self.iterations - self.warm_up, self.spread
        spread = f"quartiles {low:.1f} to {high:.1f}" if timed > 2 else "too few to trust"
        return (
            f"{self.records_per_second:.1f} records/second ({spread}) over {timed} iteration(s), "
            f"after {self.warm_up} of warm-up. "
            f"Peak memory is {self.peak_memory_bytes / 1e6:,.0f} MB"
        )


def speed_of(seconds: Sequence[float], batch_size: int, peak: int) -> Speed:
    warm_up = max(0, min(WARM_UP, len(seconds) - 1))
    rates = [batch_size / each for each in seconds[warm_up:]]
    low, median, high = map(float, np.percentile(rates or [0], [25, 50, 75]))
    return Speed(
        iterations=len(seconds),
        warm_up=warm_up,
        records_per_second=median if rates else None,
        spread=(low, high) if rates else None,
        peak_memory_bytes=peak,
    )


@dataclass(frozen=True, kw_only=True)
class Summary(Speed):
    """`dataclasses.asdict` gives what `--json` prints."""

    settings: Settings
    parameters: int
    dtype: str
    device: str
    tuning: list[str] | None
    """Once tuning has ended, the changes that measured faster and were kept."""
    baseline: Speed | None
    ratio: float | None
    """The throughput against the plain loop's: above 1, asynctrain was faster."""
    timings: Timings | None
    interrupted: bool

    def __str__(self) -> str:
        lines = [
            f"{self.settings.model}: {self.parameters:,} parameters in {self.dtype}, on "
            f"{self.device}, with {self.settings.replicas} replica(s)"
            + (", interrupted" if self.interrupted else ""),
            f"Throughput: {super().__str__()}.",
        ]
        if self.tuning is not None:
            lines.append(f"Tuned with: {', '.join(self.tuning) or 'nothing, as none was faster'}.")
        if self.baseline is not None:
            lines.append(f"Plain loop baseline: {self.baseline}.")
        if self.ratio is not None:
            lines.append(f"Ratio: {self.ratio:.3f} times the plain loop's throughput.")
        if self.timings is not None:
            lines += ["Where the time went:", str(self.timings)]
        return "\n".join(lines)
