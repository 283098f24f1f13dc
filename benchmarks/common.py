"""The small job that the benchmarks share, and how their ratios are reported."""

import statistics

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


def report(name, figures, *, at_most=None, at_least=None):
    """Print the median with its quartiles, and return whether it meets its target."""
    low, median, high = statistics.quantiles(figures, method="inclusive")
    met = (at_most is None or median <= at_most) and (at_least is None or median >= at_least)
    target = f"at most {at_most}" if at_least is None else f"at least {at_least}"
    verdict = "" if at_most is at_least is None else f"; {target}: {'met' if met else 'MISSED'}"
    print(f"{name}: {median:.3f} (quartiles {low:.3f} to {high:.3f}, n={len(figures)}){verdict}")
    return met
