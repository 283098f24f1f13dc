"""Two replicas.

The CNN, unseeded, under `GradientAveraging` or DDP over gloo, with one torch thread a replica.
Rounds of 120 steps, start-up included. All ratios are of throughput. Dropout is after each
pooling, and that row is against a plain loop that has it too. The bare threads use none of
asynctrain: each runs a plain loop, and they meet after each step but exchange nothing.
"""

import asyncio
import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import cnn_batches, cnn_recipe, report
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from asynctrain import Orchestrator
from asynctrain_plugins import GradientAveraging

ROUNDS, STEPS = 11, 120


def with_dropout():
    layers = list(cnn_recipe().model())
    return nn.Sequential(*layers[:3], nn.Dropout(0.1), *layers[3:6], nn.Dropout(0.1), *layers[6:])


DROPPING = replace(cnn_recipe(), model=with_dropout)


def plain(wrap=lambda model: model, recipe=None, after_a_step=lambda: None):
    """Batches per second in this process, start-up included."""
    recipe, batches, started = recipe or cnn_recipe(), cnn_batches(STEPS), time.perf_counter()
    model = wrap(recipe.model())
    optimizer = recipe.optimizer(model)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        after_a_step()
    return STEPS / (time.perf_counter() - started)


def bare_threads():
    meet = threading.Barrier(2).wait
    with ThreadPoolExecutor(2) as pool:
        return 2 * min(pool.map(lambda _: plain(after_a_step=meet), range(2)))


def ours(recipe=None, **options):
    plugins, batches = [GradientAveraging()], cnn_batches(STEPS * options.get("replicas", 1))
    orchestrator = Orchestrator(
        recipe or cnn_recipe(), device="cpu", threads=1, plugins=plugins, **options
    )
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

    def one_round():
        here = plain(), ours(replicas=2), ours(replicas=2, seed=0), bare_threads()
        dropping = ours(DROPPING, replicas=2, seed=0) / plain(recipe=DROPPING)
        return *here, dropping, *map(in_processes, ("ddp", "ours", "apart"))

    try:
        rounds = [one_round() for _ in range(ROUNDS + 1)][1:]
    finally:
        in_processes(None)
    one, threads, seeded, bare, dropping, ddp, job, apart = np.array(rounds).T
    report("A plain step, in ms", 1000 / one, form="{:.1f}")
    report("Two threads against one core", threads / one, at_least=1.8)
    report("The same with `seed=`", seeded / one, at_least=1.7)
    report("The same with `seed=` and dropout", dropping, at_least=1.4)
    report("Two bare threads in lock-step, against one core", bare / one)
    report("Two processes that never sync, against one core", apart / one)
    report("DDP against one core", ddp / one)
    report("Two threads against DDP", threads / ddp, at_least=1)
    report("Two processes with `distributed=True`, against DDP", job / ddp, at_least=0.95)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
