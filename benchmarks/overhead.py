"""A whole `fit` with an async observer against a plain loop, in interleaved pairs."""

import asyncio
import sys
import time

import torch
import torch.nn.functional as F
from common import report, small_batches, small_recipe

from asynctrain import Orchestrator, PostUpdate, observer

STEPS, PAIRS = 2500, 21


def plain(batches, seed):
    started = time.perf_counter()
    recipe = small_recipe()
    model = recipe.model()
    optimizer = recipe.optimizer(model)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return time.perf_counter() - started


def ours(batches, seed):
    steps = []

    @observer(PostUpdate)
    async def watch(event, ctx):
        steps.append(event.step)

    started = time.perf_counter()
    orchestrator = Orchestrator(small_recipe(), device="cpu", threads=1, plugins=[watch], seed=seed)
    asyncio.run(orchestrator.fit(batches))
    took = time.perf_counter() - started
    assert steps == list(range(1, len(batches) + 1)), "the observer lost events"
    return took


def ratios(batches, seed):
    for pair in range(PAIRS):
        order = (plain, ours) if pair % 2 else (ours, plain)
        times = {contender: contender(batches, seed) for contender in order}
        yield times[ours] / times[plain]


if __name__ == "__main__":
    torch.set_num_threads(1)
    batches = small_batches(STEPS)
    ours(batches, None)
    print(f"a plain step takes {plain(batches, None) / STEPS * 1e3:.2f} ms")
    met = report("time against a plain loop", list(ratios(batches, None)), at_most=1.15)
    report("the same with seed=", list(ratios(batches, 0)))
    sys.exit(not met)
