"""Update stages.

`Adam(), LearningRate()`, with `L2()` between them for AdamW, against torch's `foreach` optimizers.
`optimizer.step()` alone, on fixed float32 gradients and one torch thread: rounds of 100, 10 and 1
steps, on 4 layers of width 32, 16 of 256 and 4 of 2,500.
"""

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
    name = f"Time against {reference.__name__}, {count * width * (width + 1):,} parameters"
    report(name, list(ratios(ours, theirs, steps)), at_most=at_most)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for model in MODELS:
        compare(*model, torch.optim.Adam, Adam(), LearningRate(), at_most=1.15)
    for model in MODELS:
        compare(*model, torch.optim.AdamW, Adam(), L2(), LearningRate())
