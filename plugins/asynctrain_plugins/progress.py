"""Displaying a run's progress."""

import sys
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, TextIO

from asynctrain import (
    Context,
    DataReady,
    EpochEnded,
    PartLoaded,
    Plugin,
    PostUpdate,
    RunEnded,
    RunStarted,
    ValidationEnded,
    observer,
)

if TYPE_CHECKING:
    from .screen import Screen


class Progress(Plugin):
    """Shows a progress bar with the loss, the speed and the time left.

    When the output is not a terminal, it writes a plain line every 5 seconds, and one for each
    epoch and validation.

    Args:
        file: Where to write. Defaults to standard error.
    """

    first_rank_only = True

    def __init__(self, *, file: TextIO | None = None) -> None:
        self._file = file

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        self._screen = await ctx.run_sync(_open_screen, self._file or sys.stderr)
        self._meter = _Meter()
        self._windowed: set[str] = set()
        try:
            yield
        finally:
            await ctx.run_sync(self._screen.close)

    # Plain observers run on a worker thread, so a slow terminal delays neither the event loop nor
    # training.

    @observer(PartLoaded)
    def loading(self, event: PartLoaded, ctx: Context) -> None:
        # Later windows load while training runs, and must not replace the training bar.
        if (event.window is None or not self._meter.has_begun) and self._screen.is_due():
            text = f"loading {event.source} data  part {event.loaded}/{event.parts}"
            self._screen.show(text, event.loaded, event.parts)

    @observer(DataReady)
    def ready(self, event: DataReady, ctx: Context) -> None:
        if event.window is None or (event.window == 1 and event.source not in self._windowed):
            self._windowed.add(event.source)
            what = "data" if event.window is None else "window 1"
            self._screen.print_line(
                f"{event.source} {what} ready after {event.seconds:.1f} s  "
                f"parts {event.parts}  rows {event.rows}"
            )

    @observer(RunStarted)
    def start(self, event: RunStarted, ctx: Context) -> None:
        self._meter = _Meter(event.step, event.total_steps, event.epochs)

    @observer(PostUpdate)
    def update(self, event: PostUpdate, ctx: Context) -> None:
        self._meter.add(event)
        if event.replica == 0 and self._screen.is_due():
            self._show_training()

    @observer(EpochEnded)
    def epoch(self, event: EpochEnded, ctx: Context) -> None:
        if not self._screen.is_terminal:
            self._screen.print_line(self._meter.describe(event.metrics))

    @observer(ValidationEnded)
    def validation(self, event: ValidationEnded, ctx: Context) -> None:
        self._screen.print_line(f"validation at step {event.step}  {_format(event.metrics)}")

    @observer(RunEnded)
    def end(self, event: RunEnded, ctx: Context) -> None:
        if self._screen.is_terminal:
            self._show_training()
        self._screen.close()
        took = time.monotonic() - self._meter.started
        self._screen.print_line(
            f"{event.reason} at step {event.step} after {took:.1f} s: {event.message}"
        )

    def _show_training(self) -> None:
        self._screen.show(self._meter.describe(), self._meter.step, self._meter.total)


class _Meter:
    """Keeps the step, the recent loss and the recent speed, and formats them as one line."""

    def __init__(self, step: int = 0, total: int | None = None, epochs: int | None = None) -> None:
        self.started = time.monotonic()
        self.step = step
        self.total = total
        self.has_begun = False
        self._epoch = 1
        self._epochs = epochs
        # These sums decay exponentially, so that the loss and the speed are recent averages.
        self._losses: dict[str, tuple[float, float]] = {}
        self._steps = self._seconds = 0.0
        self._mark = (step, self.started)

    def add(self, event: PostUpdate) -> None:
        self.has_begun = True
        if event.replica == 0:
            self.step, self._epoch = event.step, event.epoch
        if event.skipped or not event.weight:
            return
        # With named optimizers, the event's own loss is only a repeat of one of theirs.
        named = {name: value for name, value in event.metrics.items() if name.endswith("/loss")}
        for name, loss in (named if event.loss in named.values() else {"loss": event.loss}).items():
            total, weight = self._losses.get(name, (0.0, 0.0))
            self._losses[name] = (0.98 * total + loss * event.weight, 0.98 * weight + event.weight)

    def describe(self, metrics: Mapping[str, float] | None = None) -> str:
        (step, then), self._mark = self._mark, (self.step, time.monotonic())
        fading = 0.5 ** ((self._mark[1] - then) / 5)
        self._steps = fading * self._steps + self.step - step
        self._seconds = fading * self._seconds + self._mark[1] - then
        rate = self._steps / max(self._seconds, 1e-9)
        fields = [
            f"epoch {self._epoch}" + (f"/{self._epochs}" if self._epochs else ""),
            f"step {self.step}" + (f"/{self.total}" if self.total else ""),
            _format(metrics or {name: total / n for name, (total, n) in self._losses.items()}),
            f"{rate:.{0 if rate >= 100 else 2}f} steps/s",
        ]
        if self.total and rate:
            fields.append(f"{timedelta(seconds=round(max(self.total - self.step, 0) / rate))} left")
        return "  ".join(filter(None, fields))


def _open_screen(file: TextIO) -> "Screen":
    from .screen import Screen  # rich is slow to import, and most programs never need it.

    return Screen(file)


def _format(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
