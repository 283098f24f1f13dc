"""Saving for tickets.

The small MLP learns on one torch thread from an `Inbox` that is kept full, in turns of 4 s. Every
sample has a task that awaits its ticket. In one run that is `saved()`, with `Checkpointer(folder)`
on a disk. In the other it is `trained()`, and nothing is saved. A busy run's wait is counted from
the `put`, so it includes the time in the queue. An idle run is given one sample at a time.
"""

import asyncio
import tempfile
import time

import numpy as np
import torch
from common import report, small_recipe

from asynctrain import Inbox, Orchestrator
from asynctrain_plugins import Checkpointer

SECONDS, ROUNDS, SAMPLE = 4.0, 9, (torch.randn(64), 3)


async def busy(folder):
    """Returns the updates made in a second, and the longest wait of a ticket."""
    inbox, tasks, longest = Inbox(capacity=256), set(), 0.0

    async def acknowledge(ticket, began):
        nonlocal longest
        await (ticket.saved() if folder else ticket.trained())
        longest = max(longest, time.perf_counter() - began)

    plugins = [Checkpointer(folder)] if folder else []
    orchestrator = Orchestrator(small_recipe(), device="cpu", threads=1, plugins=plugins)
    async with orchestrator.open_run(inbox) as run:
        await (await inbox.put(SAMPLE)).trained()
        step, start = run.step, time.perf_counter()
        while (now := time.perf_counter()) < start + SECONDS:
            tasks.add(task := asyncio.create_task(acknowledge(await inbox.put(SAMPLE), now)))
            task.add_done_callback(tasks.discard)
        speed = (run.step - step) / (now - start)
        await asyncio.gather(*tasks)
    return speed, longest


async def idle(folder):
    inbox, waits = Inbox(), []
    async with Orchestrator(small_recipe(), plugins=[Checkpointer(folder)]).open_run(inbox):
        for _ in range(20):
            began = time.perf_counter()
            await (await inbox.put(SAMPLE)).saved()
            waits.append(time.perf_counter() - began)
    return max(waits)


def in_a_folder(work):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        return asyncio.run(work(folder))


if __name__ == "__main__":
    plain, saving = [], []
    turns = [
        lambda: plain.append(asyncio.run(busy(None))),
        lambda: saving.append(in_a_folder(busy)),
    ]
    for number in range(ROUNDS + 1):
        for turn in turns[:: 1 if number % 2 else -1]:
            turn()
    (speeds, _), (kept, waits) = np.array(plain[1:]).T, np.array(saving[1:]).T
    report("Samples a second, with no saves", 32 * speeds, form="{:,.0f}")
    report("The speed that training keeps while every ticket waits", kept / speeds, at_least=0.9)
    report("The longest wait for `saved()` in a busy run, in seconds", waits, at_most=5)
    report("The same in an idle run", [in_a_folder(idle) for _ in range(5)], at_most=5)
