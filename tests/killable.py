"""A seeded run that saves at every step: `python killable.py FOLDER STEPS [linger]`."""

import asyncio
import sys

from helpers import Augmented
from torch.utils.data import DataLoader

from asynctrain import Orchestrator, PostUpdate, hook
from asynctrain.testing import tiny_recipe
from asynctrain_plugins import Checkpointer


def train(folder, steps, *plugins):
    plugins = [Checkpointer(folder, every=1), *plugins]
    return Orchestrator(tiny_recipe(), device="cpu", seed=0, plugins=plugins).fit(
        DataLoader(Augmented(), 5, shuffle=True), max_steps=steps, resume_from=folder
    )


if __name__ == "__main__":
    say = hook(PostUpdate)(lambda event, ctx: print(event.step, flush=True))
    asyncio.run(train(sys.argv[1], int(sys.argv[2]), say))
    if sys.argv[3:]:
        asyncio.run(asyncio.Event().wait())
