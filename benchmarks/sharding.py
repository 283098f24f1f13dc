"""A sharded model of 200M parameters.

Sixteen blocks of two 2,500-wide layers under Adam, at batch 8 and one torch thread in each process.
A peak is the most that any process's resident memory rose above what its imports took. Ours builds
the model on the meta device, and saves after each of 3 steps. The unsharded one is a plain loop in
one process that never saves. Traffic is counted on the loopback interface. Speed is taken over 2
steps, after one of warm-up. The formula is the one under [several machines](machines.md).
"""

import asyncio
import tempfile
import time

import numpy as np
import torch
import torch._dynamo
from common import peak_mb, report, resident_mb
from jobs import bytes_sent, enter_a_namespace, job
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from asynctrain import Orchestrator, PostUpdate, Recipe, hook
from asynctrain_plugins import Checkpointer, Sharding

WIDTH, BLOCKS, STEPS, ROUNDS = 2500, 16, 3, 2
BLOCK = 2 * WIDTH * (WIDTH + 1)
PARAMETERS = BLOCKS * BLOCK


def memory(processes):
    return 28 * PARAMETERS / processes + 16 * BLOCK


def traffic(processes):
    return 12 * PARAMETERS * (processes - 1) / processes


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def build(device="meta"):
    with torch.device(device):
        return nn.Sequential(*(Block() for _ in range(BLOCKS)))


def initialize(model):
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.reset_parameters()


def loss(model, batch):
    return model(batch).square().mean()


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-5)


def batches():
    return [torch.randn(8, WIDTH) for _ in range(STEPS)]


def ours(folder=None):
    marks = []
    mark = hook(PostUpdate)(lambda event, ctx: marks.append((time.perf_counter(), bytes_sent())))
    plugins = [Sharding(blocks=Block, initialize=initialize), mark]
    plugins += [Checkpointer(folder, every=1, keep=1)] if folder else []
    recipe = Recipe(model=build, optimizer=adam, loss=loss)
    asyncio.run(
        Orchestrator(recipe, device="cpu", distributed=True, plugins=plugins).fit(batches())
    )
    return (np.array(marks[-1]) - marks[0]) / (STEPS - 1)


def loop(model):
    optimizer, marks = adam(model), []
    for batch in batches():
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
        marks.append((time.perf_counter(), bytes_sent()))
    return (np.array(marks[-1]) - marks[0]) / (STEPS - 1)


def by_hand():
    model, mesh = build(), init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().to_local().uniform_(-0.02, 0.02)
    return loop(model)


def unsharded():
    return loop(build("cpu"))


def peak(function, *args):
    idle, result = resident_mb() * 1e6, function(*args)
    return peak_mb() * 1e6 - idle, *result


def in_new_processes(size, function, *args):
    with job(size) as everywhere:
        return np.max(everywhere(peak, function, *args), axis=0)


if __name__ == "__main__":
    enter_a_namespace()
    whole, *_ = in_new_processes(1, unsharded)
    report("The unsharded peak, in MB", [whole / 1e6], form="{:,.0f}")
    for size in (4, 2):
        with tempfile.TemporaryDirectory() as folder:
            held, _, sent = in_new_processes(size, ours, folder)
        target = 0.55 if size == 4 else None
        report(
            f"Against that: the peak of each of {size} processes", [held / whole], at_most=target
        )
        report("That peak against the formula", [held / memory(size)])
        report("What each sends in a step, against the formula", [sent / size / traffic(size)])
    seconds = []
    for _ in range(ROUNDS):
        order = (ours, by_hand) if len(seconds) % 2 else (by_hand, ours)
        times = {each: in_new_processes(4, each)[1] for each in order}
        seconds.append((times[by_hand], times[ours]))
    theirs, own = np.array(seconds).T
    report("A step of a hand-written `fully_shard` loop on 4 processes, in seconds", theirs)
    report("Throughput against it", theirs / own, at_least=0.95)
