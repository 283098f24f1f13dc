"""The results of a measurement."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..engine.result import Timings
from .settings import Settings

WARM_UP = 2


@dataclass(frozen=True, kw_only=True)
class Speed:
    """The throughput and peak memory of one training loop."""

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
    """The results of a `Measurement`.

    Print it for a report. `dataclasses.asdict` gives what `asynctrain perf --json` prints.

    Attributes:
        iterations: The number of iterations that finished.
        warm_up: How many of the first iterations are left out of the throughput.
        records_per_second: The median throughput, or None if no iteration finished.
        spread: The lower and upper quartiles of the throughput, or None.
        peak_memory_bytes: The peak of a GPU's tensors, or on the CPU that of the whole process.
        settings: What was measured.
        parameters: The number of weights in the network.
        dtype: The dtype of the weights, such as "float32".
        device: The device that was used.
        tuning: The optimizations that were kept, or None unless tuning ran to its end.
        baseline: The plain loop's throughput and memory, if it was measured.
        ratio: The throughput divided by the plain loop's. Above 1, asynctrain was faster.
        timings: Where the run's time went, or None if training did not finish.
        interrupted: Whether the measurement has not run to its end.
    """

    settings: Settings
    parameters: int
    dtype: str
    device: str
    tuning: list[str] | None
    baseline: Speed | None
    ratio: float | None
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
