"""A step of the Adam chain against torch's foreach Adam, in interleaved pairs."""

import sys
import time

import torch
from common import report

from asynctrain import DeltaOptimizer
from asynctrain_plugins.stages import L2, Adam, LearningRate

PAIRS = 21
# Layers, their width, and steps in a turn: Python's overhead rules the first, memory the last.
MODELS = [(4, 32, 100), (16, 256, 10), (4, 2500, 1)]


def layers(count, width):
    weights = [torch.randn(shape) for shape in [(width, width), (width,)] * count]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return weights


def seconds(optimizer, steps):
    started = time.perf_counter()
    for _ in range(steps):
        optimizer.step()
    return time.perf_counter() - started


def ratios(ours, theirs, steps):
    for optimizer in (ours, theirs):
        seconds(optimizer, 2)
    for pair in range(PAIRS):
        order = (ours, theirs) if pair % 2 else (theirs, ours)
        times = {optimizer: seconds(optimizer, steps) for optimizer in order}
        yield times[ours] / times[theirs]


def compare(count, width, steps, reference, *stages, at_most=None):
    ours = DeltaOptimizer(layers(count, width), *stages)
    theirs = reference(layers(count, width), foreach=True)
    name = f"time against {reference.__name__}, {count * width * (width + 1):,} parameters"
    return report(name, list(ratios(ours, theirs, steps)), at_most=at_most)


if __name__ == "__main__":
    torch.set_num_threads(1)
    met = [
        compare(*model, torch.optim.Adam, Adam(), LearningRate(), at_most=1.15) for model in MODELS
    ]
    for model in MODELS:
        compare(*model, torch.optim.AdamW, Adam(), L2(), LearningRate())
    sys.exit(not all(met))
