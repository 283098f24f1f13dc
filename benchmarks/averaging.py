"""Two replicas.

The CNN, unseeded, under `GradientAveraging` or DDP over gloo, with one torch thread a replica.
Rounds of 120 steps, start-up included. All ratios are of throughput.
"""

import asyncio
import multiprocessing
import os
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import cnn_batches, cnn_recipe, report
from torch.nn.parallel import DistributedDataParallel

from asynctrain import Orchestrator
from asynctrain_plugins import GradientAveraging

ROUNDS, STEPS = 15, 120


def plain(wrap=lambda model: model):
    """Batches per second in this process, start-up included."""
    recipe, batches, started = cnn_recipe(), cnn_batches(STEPS), time.perf_counter()
    model = wrap(recipe.model())
    optimizer = recipe.optimizer(model)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return STEPS / (time.perf_counter() - started)


def ours(**options):
    plugins, batches = [GradientAveraging()], cnn_batches(STEPS * options.get("replicas", 1))
    orchestrator = Orchestrator(cnn_recipe(), device="cpu", threads=1, plugins=plugins, **options)
    started = time.perf_counter()
    result = asyncio.run(orchestrator.fit(batches))
    assert result.steps == STEPS
    return 2 * STEPS / (time.perf_counter() - started)


def rank(number, store, line):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=number, world_size=2)
    contenders = {
        "ddp": lambda: 2 * plain(DistributedDataParallel),
        "ours": lambda: ours(distributed=True),
        "apart": lambda: 2 * plain(),
    }
    while contender := line.recv():
        dist.barrier()
        line.send(contenders[contender]())
    dist.destroy_process_group()


def main(folder):
    torch.set_num_threads(1)
    spawn = multiprocessing.get_context("spawn")
    lines, theirs = zip(spawn.Pipe(), spawn.Pipe(), strict=True)
    for number in range(2):
        spawn.Process(target=rank, args=(number, f"{folder}/store", theirs[number])).start()

    def in_processes(contender):
        for line in lines:
            line.send(contender)
        return contender and min([line.recv() for line in lines])

    try:
        rounds = [
            (plain(), ours(replicas=2), *map(in_processes, ("ddp", "ours", "apart")))
            for _ in range(ROUNDS + 1)
        ][1:]
    finally:
        in_processes(None)
    one, threads, ddp, job, apart = np.array(rounds).T
    report("A plain step, in ms", 1000 / one, form="{:.1f}")
    report("Two threads against one core", threads / one, at_least=1.7)
    report("Two processes that never sync, against one core", apart / one)
    report("DDP against one core", ddp / one)
    report("Two threads against DDP", threads / ddp, at_least=1)
    report("Two processes with `distributed=True`, against DDP", job / ddp, at_least=0.95)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
