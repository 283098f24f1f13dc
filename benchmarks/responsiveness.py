"""A model of 25M parameters.

Four 2,500-wide layers under Adam, on a thread with all cores, validated and saved every 12 steps.
Lag is how late a 1 ms sleep wakes, over a run of 48 steps. A hold is the gap between two updates
that has a save in it, against `torch.save` of the same weights and optimizer state, unflushed.
"""

import asyncio
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from common import report
from torch import nn

from asynctrain import (
    CheckpointSaved,
    Orchestrator,
    PostUpdate,
    PreUpdate,
    Recipe,
    Validation,
    hook,
    supervised,
)
from asynctrain_plugins import Checkpointer

EVERY, SAVES = 12, 8

RECIPE = Recipe(
    model=lambda: nn.Sequential(
        *(part for _ in range(4) for part in (nn.Linear(2500, 2500), nn.ReLU())),
        nn.Linear(2500, 10),
    ),
    optimizer=lambda model: torch.optim.Adam(model.parameters(), 1e-4),
    loss=supervised(F.cross_entropy),
)
BATCHES = [(torch.randn(32, 2500), torch.randint(10, (32,))) for _ in range(50)]


async def lags(folder):
    """How late a 1 ms sleep wakes, in ms, from the run's start to its end."""
    late = []
    orchestrator = Orchestrator(RECIPE, device="cpu", plugins=[Checkpointer(folder, every=EVERY)])
    validation = Validation(BATCHES[:10], every=EVERY)
    async with orchestrator.open_run(BATCHES, validation, max_steps=EVERY * 4) as run:
        saves = run.events(CheckpointSaved)
        while run.state == "running":
            started = time.perf_counter()
            await asyncio.sleep(0.001)
            late.append((time.perf_counter() - started) * 1e3 - 1)
        assert len([save async for save in saves]) == len((await run.wait()).history) == 4
    return late


async def holds(folder):
    """The gap between two updates with a save in it, against torch.save of the same state."""
    ended, ours, theirs = [0.0], [], []

    @hook(PreUpdate, PostUpdate)
    def clock(event, ctx):
        if isinstance(event, PreUpdate) and event.step % EVERY == 1 and event.step > 1:
            ours.append(time.perf_counter() - ended[0])
        if isinstance(event, PostUpdate) and event.step % EVERY == EVERY - 1:
            state = {"model": ctx.model.state_dict(), "optimizer": ctx.optimizer.state_dict()}
            started = time.perf_counter()
            torch.save(state, folder / "plain.pt")
            theirs.append(time.perf_counter() - started)
            (folder / "plain.pt").unlink()
        ended[0] = time.perf_counter()

    plugins = [Checkpointer(folder, every=EVERY), clock]
    await Orchestrator(RECIPE, device="cpu", plugins=plugins).fit(
        BATCHES, max_steps=EVERY * SAVES + 1
    )
    return [one / other for one, other in zip(ours, theirs, strict=True)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        runs = [asyncio.run(lags(Path(folder, f"lag-{number}"))) for number in range(3)]
        ratios = asyncio.run(holds(Path(folder, "hold")))
    tails = [np.percentile(late, 99) for late in runs]
    report("The loop's lag at the 99th percentile, in ms", tails, at_most=5, form="{:.1f}")
    report("Its worst lag, in ms", list(map(max, runs)), form="{:.0f}")
    report("How long a save holds training up, against `torch.save`", ratios, at_most=0.33)
