"""The small jobs that the benchmarks share, and how their ratios are reported."""

import gc
import re
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from asynctrain import Recipe, supervised

MISSED = "**missed**"


def small_recipe():
    return Recipe(
        model=lambda: nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
        loss=supervised(F.cross_entropy),
    )


def small_batches(count):
    distinct = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(100)]
    return [distinct[index % 100] for index in range(count)]


def cnn_recipe():
    def model():
        first = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        second = [nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
        return nn.Sequential(*first, *second, *head)

    return replace(small_recipe(), model=model)


def cnn_batches(count):
    distinct = [(torch.randn(64, 1, 28, 28), torch.randint(10, (64,))) for _ in range(10)]
    return [distinct[index % 10] for index in range(count)]


def plain(batches, recipe=None, after_a_step=lambda: None):
    recipe = recipe or small_recipe()
    model = recipe.model()
    optimizer = recipe.optimizer(model)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        after_a_step()


def resident_mb(field="VmRSS"):
    kilobytes = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return int(kilobytes) * 1024 / 1e6


def peak_mb():
    """Unlike the peak of `getrusage`, this one is not inherited from the parent process."""
    return resident_mb("VmHWM")


def interleave(contenders, rounds):
    """Each one's seconds in each round. Who goes first rotates, and a warm-up round is dropped."""
    names, times = list(contenders), {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            gc.collect()
            started = time.perf_counter()
            contenders[name]()
            times[name].append(time.perf_counter() - started)
    return {name: np.array(seconds[1:]) for name, seconds in times.items()}


def report(name, figures, *, at_most=None, at_least=None, form="{:.2f}"):
    """Print a row of the manual's table: the median, its quartiles, and how the target fared."""
    low, median, high = np.percentile(figures, [25, 50, 75])
    spread = f"{form.format(low)} to {form.format(high)}" if len(figures) > 1 else ""
    target = ""
    if at_most is not None:
        target = f"At most {at_most}: {_verdict(median <= at_most, low <= at_most)}"
    if at_least is not None:
        target = f"At least {at_least}: {_verdict(median >= at_least, high >= at_least)}"
    print(f"| {name} | {form.format(median)} | {spread} | {len(figures)} | {target} |", flush=True)


def not_run(name, *, at_least):
    print(f"| {name} | Not run | | 0 | At least {at_least} |")


def _verdict(by_the_median, by_a_quartile):
    return "met" if by_the_median else "within the spread" if by_a_quartile else MISSED
