"""A busy host.

The small MLP, beside a loop that is idle and saturated with Python work in turns of 1.5 s.
"""

import asyncio
import time
from dataclasses import dataclass

import numpy as np
from common import report, small_batches, small_recipe

from asynctrain import Orchestrator, PostUpdate, hook, observer

SECONDS = 1.5


@dataclass(frozen=True)
class Tick:
    step: int
    time: float


@hook(PostUpdate, every=20)
def tick(event, ctx):
    ctx.publish(Tick(event.step, time.monotonic()))  # Timed where the training is.


async def saturate():
    until = time.monotonic() + SECONDS
    while time.monotonic() < until:
        sum(range(500_000))
        await asyncio.sleep(0)


async def ratios(isolation, pairs):
    ticks, marks = [], []

    @observer(Tick, lossless=True)
    async def keep(event, ctx):
        ticks.append((event.time, event.step))

    orchestrator = Orchestrator(
        small_recipe(), device="cpu", threads=1, plugins=[tick, keep], isolation=isolation
    )
    async with orchestrator.open_run(small_batches(10_000), max_steps=10**9) as run:
        await run.wait_for_step(1000)
        for _ in range(pairs):
            marks.append(time.monotonic())
            await asyncio.sleep(SECONDS)
            marks.append(time.monotonic())
            await saturate()
        marks.append(time.monotonic())
        await asyncio.sleep(0.5)
    speeds = np.diff(np.interp(marks, *zip(*ticks, strict=True))) / np.diff(marks)
    return list(speeds[1::2] / speeds[::2])


if __name__ == "__main__":
    name = "Speed kept beside a saturated loop, in a process"
    report(name, asyncio.run(ratios("process", 11)), at_least=0.85)
    report("The same on a thread", asyncio.run(ratios("thread", 3)), form="{:.3f}")
