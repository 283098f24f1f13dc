"""Two processes on a slow link.

Sixteen 1,024-wide layers under SGD at batch 256, with one torch thread in each process. The
loopback interface of a new network namespace is slowed with `tc` until summing the gradients takes
as long as the backward pass. A round is 4 steps, after 2 of warm-up. A hook ahead of the plugin
turns its overlap off.
"""

import asyncio
import subprocess
import time

import numpy as np
import torch
import torch.distributed as dist
from common import report
from jobs import enter_a_namespace, job
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from asynctrain import GradientsReady, Orchestrator, PostUpdate, Recipe, hook
from asynctrain_plugins import GradientAveraging

WIDTH, LAYERS, STEPS, WARM_UP, ROUNDS = 1024, 16, 4, 2, 7
FLOATS = LAYERS * WIDTH * (WIDTH + 1)
BATCHES = [torch.randn(256, WIDTH)] * (WARM_UP + STEPS)
RECIPE = Recipe(
    model=lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))),
    optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01),
    loss=lambda model, batch: model(batch).square().mean(),
)


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def backward():
    model = RECIPE.model()
    return np.median([timed(RECIPE.loss(model, batch).backward) for batch in BATCHES])


def exchange():
    flat = torch.zeros(FLOATS)
    return np.median([timed(lambda: dist.all_reduce(flat)) for _ in range(3)])


def ddp():
    model, marks = DistributedDataParallel(RECIPE.model()), []
    optimizer = RECIPE.optimizer(model)
    for batch in BATCHES:
        optimizer.zero_grad()
        RECIPE.loss(model, batch).backward()
        optimizer.step()
        marks.append(time.perf_counter())
    return marks[-1] - marks[-1 - STEPS]


def ours(overlaps):
    marks = []
    plugins = [] if overlaps else [hook(GradientsReady)(lambda event, ctx: None)]
    plugins += [
        GradientAveraging(),
        hook(PostUpdate)(lambda e, c: marks.append(time.perf_counter())),
    ]
    asyncio.run(Orchestrator(RECIPE, device="cpu", distributed=True, plugins=plugins).fit(BATCHES))
    return marks[-1] - marks[-1 - STEPS]


if __name__ == "__main__":
    enter_a_namespace()
    with job(2) as everywhere:
        computing = max(everywhere(backward))
        rate = f"{int(2 * 32 * FLOATS / computing)}bit"  # Both directions share the interface.
        limit = ["tbf", "rate", rate, "burst", "1mb", "latency", "100ms"]
        subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *limit], check=True)
        report("The backward pass, in seconds", [computing])
        report("The exchange against its time", [max(everywhere(exchange)) / computing])
        contenders = [(ddp,), (ours, True), (ours, False)]
        rounds = [[max(everywhere(*each)) for each in contenders] for _ in range(ROUNDS)]
    theirs, overlapped, in_turn = np.array(rounds).T
    report("`GradientAveraging` against DDP's throughput", theirs / overlapped, at_least=0.95)
    report("The same without the overlap", theirs / in_turn)
