"""A served parameter server.

One worker and a lock-step server, in two processes on loopback with one torch thread each. Bare
gloo sends the floats there and back. A push and pull, without TLS, includes the server's update.
A whole sync is a step with it less a step without. The script also checks the formula under
[several machines](machines.md).
"""

import asyncio
import logging
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import structlog
import torch
import torch.distributed as dist
from common import report
from torch import nn

from asynctrain import Loss, Recipe, Trainer
from asynctrain_plugins import ParameterServer, ParameterServerHook, Quantize, RemoteServer, TopK
from asynctrain_plugins.remote.client import RemoteSession

ROUNDS, SMALL, MIDDLE, LARGE = 15, 10**4, 10**7, 25 * 10**6
BYTES_EACH_WAY = {"dense": (None, 4), "`Quantize(8)`": (Quantize(8), 1 + 1 / 64)}
BYTES_EACH_WAY["`TopK(0.01)`"] = (TopK(0.01), 0.06)


def start(rank, folder):
    torch.set_num_threads(1)
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)


def other_end(folder, line):
    """Opens one server after another, and meanwhile echoes over bare gloo when it is told to."""

    async def serve(size):
        flat = torch.zeros(size)
        async with ParameterServer().serve() as address:
            line.send(address)
            while await asyncio.to_thread(line.recv):
                dist.barrier()
                dist.recv(flat, 0)
                dist.send(flat, 0)

    start(1, folder)
    while size := line.recv():
        asyncio.run(serve(size))
    dist.destroy_process_group()


def on_loopback():
    return int(Path("/proc/net/dev").read_text().partition(" lo:")[2].split()[0])


def clock_the_exchanges():
    """From the first byte of a push to the last of its pull, the server's update included."""
    marks, push, pull = [], RemoteSession.push, RemoteSession.pull
    RemoteSession.push = lambda *args: (marks.append(time.perf_counter()), push(*args))[1]
    RemoteSession.pull = lambda *args: (pull(*args), marks.append(time.perf_counter()))[0]
    return marks


async def measure(line, marks, size, compression=None):
    """Each round's seconds for bare gloo, the exchange and the whole sync, and bytes."""
    line.send(size)
    sync = ParameterServerHook(RemoteServer(line.recv()), compression=compression)
    recipe = Recipe(
        model=lambda: nn.ParameterList([torch.zeros(size)]),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
        loss=lambda model, x: Loss(model[0] @ x, 1),
    )
    flat, rounds = torch.randn(size), []
    async with Trainer(recipe, plugins=[sync]) as synced, Trainer(recipe) as alone:
        for _ in range(ROUNDS + 1):
            line.send(True)
            dist.barrier()
            times = [time.perf_counter()]
            dist.send(flat, 1)
            dist.recv(flat, 1)
            before = on_loopback()
            marks.clear()
            for trainer in (alone, synced):
                times.append(time.perf_counter())
                await trainer.feed(flat)
            whole = (time.perf_counter() - times[2]) - (times[2] - times[1])
            rounds.append(
                (times[1] - times[0], marks[-1] - marks[0], whole, on_loopback() - before)
            )
    line.send(False)
    return rounds[1:]


async def main(line):
    marks = clock_the_exchanges()
    rounds = {size: await measure(line, marks, size) for size in (SMALL, MIDDLE, LARGE)}
    bare, exchange, whole, _ = np.array(rounds[LARGE]).T
    report("Bare gloo with 25M floats, in ms", 1000 * bare, form="{:.0f}")
    report("A push and pull against its time", exchange / bare)
    report("The whole sync, with the worker's subtraction and copies", whole / bare)
    for name, column in (("exchange", 1), ("whole sync", 2)):
        small, middle, large = (median(r[column] for r in each) for each in rounds.values())
        slope = (large - small) / (LARGE - SMALL)
        print(
            f"{name}: {1000 * small:.1f} ms + {slope * 1e9:.2f} ns a parameter, which for 10M "
            f"gives {1000 * (small + slope * MIDDLE):.0f} ms; measured {1000 * middle:.0f} ms"
        )
    for name, (compression, each) in BYTES_EACH_WAY.items():
        _, _, whole, sent = np.array(await measure(line, marks, MIDDLE, compression)).T
        title = f"With 10M parameters, a sync's ns for each: {name}"
        report(title, whole / MIDDLE * 1e9, at_most=compression and 20, form="{:.1f}")
        print(f"{name}: {median(sent) / (2 * each * MIDDLE):.3f} times the formula's bytes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        spawn = multiprocessing.get_context("spawn")
        ours, theirs = spawn.Pipe()
        (other := spawn.Process(target=other_end, args=(folder, theirs), daemon=True)).start()
        start(0, folder)
        asyncio.run(main(ours))
        ours.send(None)
        other.join()
        dist.destroy_process_group()
