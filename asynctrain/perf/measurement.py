"""Measuring a workload, and summarizing its iterations."""

import asyncio
import gc
import json
import sys
import threading
import time
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import entry_points
from typing import Any

import numpy as np
import torch

from ..errors import WorkerError
from ..events.context import Context
from ..events.plugin import Plugin, hook
from ..events.plugin_set import GROUP, load_plugin
from ..events.types import PostUpdate, RunStarted
from ..orchestrator import Orchestrator
from ..runtime.clock import Timings
from ..runtime.devices import open_device
from ..runtime.executor import run_once
from . import memory
from .networks import make_network
from .workload import CHANNELS_LAST, COMPILED, FUSED, GRAPHS, Settings, make_batch, make_recipe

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


_TRIAL = WARM_UP + 3
_GAIN = 1.02  # A smaller speed-up than this is treated as noise.


class Stopwatch(Plugin):
    """Times the iterations, each of which is one update for each replica."""

    def __init__(self, settings: Settings, say: Callable[[str], object] = lambda line: None):
        self.seconds: list[float] = []
        self._settings, self._say = settings, say
        self._losses: list[float] = []
        self._mutex = threading.Lock()
        self._began = self._last = 0.0

    @hook(RunStarted)
    def start(self, event: RunStarted, ctx: Context) -> None:
        self._began = self._last = time.perf_counter()

    @hook(PostUpdate)
    def lap(self, event: PostUpdate, ctx: Context) -> None:
        with self._mutex:
            self._losses.append(event.loss)
            if len(self._losses) == ctx.replicas:
                now = time.perf_counter()
                self.seconds.append(now - self._last)
                self._say(self._line(now - self._began, sum(self._losses) / ctx.replicas))
                self._losses, self._last = [], time.perf_counter()

    def _line(self, clock: float, loss: float) -> str:
        size, number, seconds = self._settings.batch_size, len(self.seconds), self.seconds[-1]
        epoch, done = divmod(number - 1, self._settings.iterations_per_epoch)
        return (
            f"[Epoch {epoch + 1} {(done + 1) * size}/{self._settings.records}]"
            f"[Iteration {number}][Wall Clock {clock:.1f}s] Trained {size} records in "
            f"{seconds:.{1 if seconds >= 1 else 3}f} seconds. Throughput is {size / seconds:.1f} "
            f"records/second. Loss is {loss:.2f}."
        )


class Measurement:
    """Trains a benchmark network and measures its throughput, as `asynctrain perf` does.

    Args:
        settings: What to measure.
        say: A function that is called with each line of progress, from any thread.

    Raises:
        ValueError: The device is not on this machine, or `settings.sync` names no sync plugin.
    """

    def __init__(self, settings: Settings, say: Callable[[str], object] = lambda line: None):
        self._settings, self._say = settings, say
        self._where = open_device(settings.device).where
        self._sync = [] if settings.sync is None else [_find_sync(settings.sync)]
        self._stopwatch = Stopwatch(settings, say)
        self._tuning: list[str] = []
        self._timings: Timings | None = None
        self._peak = 0
        self._baseline: Speed | None = None
        self._is_tuned = self._finished = False

    async def run(self) -> Summary:
        """Run the measurement, with tuning and a baseline if the settings ask for them.

        If this is cancelled, `summary` still reports what was measured.

        Returns:
            The results.

        Raises:
            MemoryError: The batch is too large for the device's memory.
            WorkerError: The baseline's process failed.
        """
        settings = self._settings
        await run_once(memory.check_room, settings, self._where)
        try:
            if settings.tuned:
                await self._tune()
                self._is_tuned = True
            self._timings = await self._fit(self._stopwatch, set(self._tuning), None)
        except Exception as error:
            if memory.is_exhausted(error):
                why, half = "an allocation failed", settings.batch_size / 2
                raise memory.too_large(settings, why, half) from error
            raise
        finally:
            self._peak = await run_once(memory.peak, self._where)
        if settings.baseline:
            await self._run_the_baseline()
        self._finished = True
        return await run_once(self.summary)

    def summary(self) -> Summary:
        """Summarize what has been measured so far.

        Returns:
            The results, with `interrupted` set unless `run` has finished.
        """
        settings, theirs = self._settings, self._baseline and self._baseline.records_per_second
        speed = speed_of(self._stopwatch.seconds, settings.batch_size, self._peak)
        ours = speed.records_per_second
        with torch.device("meta"):
            parameters = sum(each.numel() for each in make_network(settings.model).parameters())
        return Summary(
            **vars(speed),
            settings=settings,
            parameters=parameters,
            dtype=str(settings.dtype).removeprefix("torch."),
            device=str(self._where),
            tuning=self._tuning if self._is_tuned else None,
            baseline=self._baseline,
            ratio=ours / theirs if ours and theirs else None,
            timings=self._timings,
            interrupted=not self._finished,
        )

    async def _fit(self, stopwatch: Stopwatch, tuning: Set[str], steps: int | None) -> Timings:
        settings, replicas = self._settings, self._settings.replicas
        await run_once(self._clear_the_bench)
        rows = settings.batch_size // replicas
        batch = await run_once(make_batch, settings, rows, self._where, tuning)
        orchestrator = Orchestrator(
            make_recipe(settings, tuning),
            replicas=replicas,
            device=settings.device,
            plugins=[*self._sync, stopwatch],
        )
        source = [batch] * (settings.iterations_per_epoch * replicas)
        epochs = None if steps else settings.max_epoch
        return (await orchestrator.fit(source, epochs=epochs, max_steps=steps)).timings

    async def _tune(self) -> None:
        """Try each optimization on top of those kept so far, and keep it if it is faster."""

        async def rate_with(*more: str) -> float:
            stopwatch = Stopwatch(self._settings)
            await self._fit(stopwatch, {*self._tuning, *more}, _TRIAL)
            return speed_of(stopwatch.seconds, self._settings.batch_size, 0).records_per_second or 0

        best = await rate_with()
        self._say(f"Tuning from {best:.1f} records/second.")
        for change in [CHANNELS_LAST, FUSED, COMPILED, *[GRAPHS] * (self._where.type == "cuda")]:
            try:
                rate = await rate_with(change)
            except Exception as error:  # For example, there may be no compiler.
                self._say(f"Tuning: {change} failed, and is left out: {error!r:.300}")
                continue
            verdict = "kept" if rate > best * _GAIN else "left out"
            self._say(f"Tuning: {change} gives {rate:.1f} records/second, and is {verdict}.")
            if rate > best * _GAIN:
                best, self._tuning = rate, [*self._tuning, change]

    async def _run_the_baseline(self) -> None:
        settings, seconds = self._settings, list[float]()
        await run_once(self._clear_the_bench)
        self._say("Measuring a plain loop on the same work.")
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", f"{__package__}.baseline"),
            *(json.dumps(asdict(settings)), str(self._where)),
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,  # Only this process gets Ctrl-C, and it kills the child.
        )
        assert child.stdout is not None
        try:
            async for line in child.stdout:
                took, peak = line.split()
                seconds.append(float(took))
                self._baseline = speed_of(seconds, settings.batch_size, int(peak))
            if status := await child.wait():
                raise WorkerError(f"the plain loop's process ended with status {status}")
        finally:
            with suppress(ProcessLookupError):
                child.kill()
            await child.wait()

    def _clear_the_bench(self) -> None:
        gc.collect()
        memory.reset_peak(self._where)


def _find_sync(name: str) -> Any:
    if _is_sync(name):
        return load_plugin(name)
    choices = filter(_is_sync, sorted(entry_points(group=GROUP).names))
    raise ValueError(f"sync must be one of {', '.join(choices)}; got {name!r}")


def _is_sync(name: str) -> bool:
    try:
        return bool(load_plugin(name)().sync)
    except Exception:  # One that is missing, is broken or needs arguments is not a choice.
        return False
