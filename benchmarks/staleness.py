"""Beside a slow replica: throughput without a bound, and the server's memory. Linux only."""

import asyncio
import resource
import sys
import threading
import time

import torch
from common import cnn_batches, cnn_recipe, report, resident_mb
from torch import nn

from asynctrain import GradientsReady, Orchestrator, PostUpdate, PreUpdate, Recipe, hook
from asynctrain_plugins import ParameterServer, ParameterServerHook, TopK


def fit(recipe, batches, *plugins, **limits):
    orchestrator = Orchestrator(recipe, replicas=2, device="cpu", threads=1, plugins=plugins)
    return asyncio.run(orchestrator.fit(batches, **limits))


def throughput(staleness):
    @hook(PreUpdate, GradientsReady, replica=1)
    def dawdle(event, ctx):
        if isinstance(event, GradientsReady) and ctx.batches:
            time.sleep(3 * (time.perf_counter() - ctx.state["began"]))
        ctx.state["began"] = time.perf_counter()

    batches, started = cnn_batches(80), time.perf_counter()
    result = fit(cnn_recipe(), batches, ParameterServerHook(ParameterServer(staleness)), dawdle)
    return result.samples / (time.perf_counter() - started)


def growth(compression):
    """Replica 1 makes 20 syncs, and then stands still while replica 0 goes on to 2,000."""
    resident, ended = {}, threading.Event()

    @hook(PostUpdate)
    def watch(event, ctx):
        if event.replica == 1 and event.step == 20:
            ended.wait()
        elif event.replica == 0 and event.step in (200, 2000):
            resident[event.step] = resident_mb()
            if event.step == 2000:
                ended.set()

    recipe = Recipe(
        model=lambda: nn.Linear(512, 512),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01),
        loss=lambda model, x: (model(x) - x).square().mean(),
    )
    sync = ParameterServerHook(ParameterServer(staleness=None), compression=compression)
    fit(recipe, [torch.randn(4, 512)] * 4000, sync, watch, max_steps=2000)
    early, late = resident[200], resident[2000]
    print(
        f"resident with {type(compression).__name__ if compression else 'no compression'}: "
        f"{early:.1f} MB at sync 200, {late:.1f} MB at 2,000, with a lag of "
        f"{sync.server.stats.max_staleness}; within 20: {'met' if late - early <= 20 else 'MISSED'}"
    )
    return late - early <= 20


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))
    met = [growth(None), growth(TopK(0.01))]
    ratios = [throughput(None) / throughput(0) for _ in range(8)][1:]
    sys.exit(not all([*met, report("unbounded against lock-step", ratios, at_least=2)]))
