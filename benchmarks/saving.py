"""Saving for tickets.

A model learns on one torch thread from an `Inbox` that is kept full, in turns of 4 s, and every
sample's ticket is awaited. In one run that is by `saved()`, with `Checkpointer(folder)` on a disk.
In the other it is by `trained()`, and nothing is saved. Either each ticket has a task of its own,
or one task awaits them in turn. A wait is counted from the `put`. An idle run is given one sample
at a time.
"""

import asyncio
import gc
import tempfile
import time
from functools import partial

import numpy as np
import torch
from common import cnn_recipe, report, small_recipe

from asynctrain import Inbox, Orchestrator
from asynctrain_plugins import Checkpointer

SECONDS, ROUNDS = 4.0, 7
MLP, CNN = (small_recipe(), (torch.randn(64), 3)), (cnn_recipe(), (torch.randn(1, 28, 28), 3))


async def busy(model, has_tasks, folder):
    """Returns the samples trained in a second, and the longest wait of a ticket."""
    (recipe, sample), inbox, longest = model, Inbox(capacity=256), 0.0
    tickets, times = asyncio.Queue(), asyncio.Queue()

    async def acknowledge(ticket, began):
        nonlocal longest
        await (ticket.saved() if folder else ticket.trained())
        longest = max(longest, time.perf_counter() - began)

    async def acknowledge_in_turn():
        while ticket := await tickets.get():
            await acknowledge(ticket, times.get_nowait())

    plugins = [Checkpointer(folder)] if folder else []
    orchestrator = Orchestrator(recipe, device="cpu", threads=1, plugins=plugins)
    async with orchestrator.open_run(inbox) as run, asyncio.TaskGroup() as tasks:
        await (await inbox.put(sample)).trained()
        tasks.create_task(acknowledge_in_turn())
        step, start = run.step, time.perf_counter()
        while (now := time.perf_counter()) < start + SECONDS:
            ticket = await inbox.put(sample)
            if has_tasks:
                tasks.create_task(acknowledge(ticket, now))
            else:
                tickets.put_nowait(ticket), times.put_nowait(now)
        speed = 32 * (run.step - step) / (now - start)
        tickets.put_nowait(None)
    return speed, longest


async def idle(folder):
    (recipe, sample), inbox, waits = MLP, Inbox(), []
    async with Orchestrator(recipe, plugins=[Checkpointer(folder)]).open_run(inbox):
        for _ in range(20):
            began = time.perf_counter()
            await (await inbox.put(sample)).saved()
            waits.append(time.perf_counter() - began)
    return max(waits)


def turn(work, saves=True):
    gc.collect()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        return asyncio.run(work(folder if saves else None))


def compare(name, *options):
    figures = {False: [], True: []}
    for number in range(ROUNDS + 1):
        for saves in (False, True)[:: 1 if number % 2 else -1]:
            figures[saves].append(turn(partial(busy, *options), saves))
    (speeds, _), (kept, waits) = (np.array(each[1:]).T for each in figures.values())
    report(f"Samples a second with no saves: {name}", speeds, form="{:,.0f}")
    report("The speed that it keeps while every ticket waits", kept / speeds, at_least=0.9)
    report("The longest wait for `saved()`, in seconds", waits, at_most=5)


if __name__ == "__main__":
    report("An idle run's longest wait, in seconds", [turn(idle) for _ in range(5)], at_most=5)
    compare("the CNN, and a task for each ticket", CNN, True)
    compare("the small MLP, and one task for all", MLP, False)
    compare("the small MLP, and a task for each ticket", MLP, True)
    gc.freeze()
    compare("the same after `gc.freeze()`", MLP, True)
