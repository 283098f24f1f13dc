"""A slow replica.

The CNN with a sync at each step, in rounds of 80 batches, where one of two replicas takes four
times as long. Memory is taken with one 512-wide layer, while one replica falls 1,980 syncs behind.
"""

import asyncio
import resource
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
    assert sync.server.stats.max_staleness > 1900
    return [resident[2000] - resident[200]]


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))
    report("Resident MB gained from sync 200 to 2,000", growth(None), at_most=20, form="{:.1f}")
    report("The same with `TopK(0.01)`", growth(TopK(0.01)), at_most=20, form="{:.1f}")
    ratios = [throughput(None) / throughput(0) for _ in range(8)][1:]
    report("Throughput with unbounded staleness, against lock-step", ratios, at_least=2)
