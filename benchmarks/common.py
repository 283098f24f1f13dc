"""The small jobs that the benchmarks share, and how their ratios are reported."""

import resource
import statistics
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from asynctrain import Recipe, supervised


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


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def report(name, figures, *, at_most=None, at_least=None):
    """Print the median with its quartiles, and return whether it meets its target."""
    low, median, high = statistics.quantiles(figures, method="inclusive")
    met = (at_most is None or median <= at_most) and (at_least is None or median >= at_least)
    target = f"at most {at_most}" if at_least is None else f"at least {at_least}"
    verdict = "" if at_most is at_least is None else f"; {target}: {'met' if met else 'MISSED'}"
    print(f"{name}: {median:.3f} (quartiles {low:.3f} to {high:.3f}, n={len(figures)}){verdict}")
    return met
