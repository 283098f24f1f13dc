"""Ten times the size.

Each feature runs with the small MLP at a usual size and at ten times that, each time in new
processes whose data is capped at 4 GB. A row is the larger run's time, or the rise of its peak
memory, against the smaller one's. A rise of under 1 MB counts as 1 MB. Work that grows linearly
gives at most 10. The two sizes take turns.
"""

import asyncio
import resource
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import peak_mb, report, resident_mb, small_batches, small_recipe
from jobs import enter_a_namespace, job
from prometheus_client import CollectorRegistry, generate_latest
from torch import nn

from asynctrain import Inbox, Orchestrator, PreUpdate, Rollouts, hook
from asynctrain_plugins import Checkpointer, Prometheus, Sharding

CAP, ROUNDS = 4 * 2**30, 5
RECIPE, ROW = small_recipe(), torch.ones(1, 64)


def orchestrator(*plugins, recipe=RECIPE, **options):
    return Orchestrator(recipe, device="cpu", threads=1, plugins=plugins, **options)


async def optimizers(count):
    def update(update):
        for name in update.optimizers:
            update.minimize(lambda model, batch, n=name: model[n](batch[0]).square().mean(), name)

    names = [f"part {number}" for number in range(count)]
    recipe = replace(
        RECIPE,
        model=lambda: nn.ModuleDict({name: nn.Linear(64, 10) for name in names}),
        optimizer={n: lambda m, n=n: torch.optim.SGD(m[n].parameters(), 0.01) for n in names},
        update=update,
    )
    await orchestrator(recipe=recipe).fit(small_batches(200))


async def callers(count):
    async def call(predictor):
        for _ in range(10):
            await predictor(ROW)

    async with orchestrator().open_run(small_batches(100), max_steps=10**9) as run:
        predictor = run.predictor(max_queue=count)
        await asyncio.gather(*(call(predictor) for _ in range(count)))


async def tickets(count):
    inbox = Inbox(capacity=count)
    with tempfile.TemporaryDirectory() as folder:
        async with orchestrator(Checkpointer(folder)).open_run(inbox):
            held = [await inbox.put((ROW[0], 1)) for _ in range(count)]
            await asyncio.gather(*(ticket.saved() for ticket in held))


async def putters(count):
    async def put():
        for _ in range(4):
            await inbox.put((ROW[0], 1))

    async with orchestrator().open_run(inbox := Inbox(capacity=32)):
        await asyncio.gather(*(put() for _ in range(count)))


async def failures(count):
    def loss(model, batch):
        raise ValueError("the run is meant to fail")

    with suppress(ValueError):
        async with orchestrator(recipe=replace(RECIPE, loss=loss)).open_run(
            small_batches(1)
        ) as run:
            for _ in range(count):
                try:
                    await run.wait()
                except ValueError:
                    traceback.format_exc()  # As a web server's log would.


async def snapshots(count):
    held = []
    async with orchestrator().open_run(inbox := Inbox(max_wait=0)) as run:
        for _ in range(count):
            await inbox.put_nowait((ROW[0], 1)).trained()
            held.append(await run.snapshot())


async def players(count):
    async def play(policy):
        await policy.predict(ROW)
        await asyncio.sleep(0.001)
        return batch

    (batch,) = small_batches(1)
    source = Rollouts(play, workers=count, max_staleness=1)
    await orchestrator().fit(source, accumulate=count, max_steps=30)


async def revisions(count):
    with tempfile.TemporaryDirectory() as folder:
        async with orchestrator().open_run(small_batches(100), max_steps=10**9) as run:
            saved = await run.save(folder)
            for _ in range(count):
                await run.edit(lambda ctx: ctx.model[0].weight.data.mul_(0.9))
                await run.predict(ROW)
                await run.restore(saved)


async def validation_sets(count):
    sets = {f"set {number}": small_batches(10) for number in range(count)}
    await orchestrator().fit(small_batches(10), sets, epochs=10)


async def predicted_batches(count):
    async for _ in orchestrator().predict(small_batches(count)):
        pass


async def stored_checkpoints(count):
    saver = Checkpointer(f"memory://scale-{count}", every=1)
    await orchestrator(saver).fit(small_batches(count))


async def scalars(count):
    numbers, registry = dict.fromkeys(map(str, range(count)), 1.0), CollectorRegistry()
    record = hook(PreUpdate)(lambda event, ctx: ctx.record(**numbers))
    await orchestrator(record, tracker := Prometheus(registry=registry)).fit(small_batches(300))
    assert generate_latest(registry).count(tracker.run.encode()) > count


async def blocks(count):
    def model():
        return nn.Sequential(*(nn.Linear(64, 64) for _ in range(count)))

    with tempfile.TemporaryDirectory() as own:
        torch.distributed.broadcast_object_list(folder := [own])
        plugins = Sharding(blocks=nn.Linear), Checkpointer(*folder)
        recipe = replace(RECIPE, model=model)
        await orchestrator(*plugins, recipe=recipe, distributed=True).fit(small_batches(10))


FEATURES = {
    "optimizers in an update function": (optimizers, 3, 1),
    "callers of a predictor": (callers, 256, 1),
    "tickets waiting to be saved": (tickets, 4096, 1),
    "putters waiting for room": (putters, 500, 1),
    "callers who are told of a failure": (failures, 200, 1),
    "snapshots that are kept": (snapshots, 50, 1),
    "rollout workers": (players, 8, 1),
    "edits and restores": (revisions, 20, 1),
    "validation sets": (validation_sets, 3, 1),
    "batches through `predict`": (predicted_batches, 500, 1),
    "checkpoints saved to a URL": (stored_checkpoints, 30, 1),
    "scalars in each update, for a tracker": (scalars, 50, 1),
    "sharded blocks": (blocks, 8, 2),
}


def measure(feature, count):
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    asyncio.run(feature(1))  # Its imports are no part of the work.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    idle, started = resident_mb(), time.perf_counter()
    asyncio.run(feature(count))
    return time.perf_counter() - started, max(peak_mb() - idle, 1)


if __name__ == "__main__":
    enter_a_namespace()
    for name, (feature, count, processes) in FEATURES.items():
        figures = np.zeros((ROUNDS, 2, 2))
        for turn, is_large in np.ndindex(ROUNDS, 2):
            with job(processes) as everywhere:
                size = count * 10**is_large
                figures[turn, is_large] = np.max(everywhere(measure, feature, size), axis=0)
        seconds, memory = (figures[:, 1] / figures[:, 0]).T
        report(f"{10 * count:,} {name}: time", seconds, at_most=10, form="{:.1f}")
        report("The same: memory", memory, at_most=10, form="{:.1f}")
