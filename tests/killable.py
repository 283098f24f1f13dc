"""A seeded run that saves at every step: `python killable.py FOLDER STEPS [linger]`."""

import asyncio
import sys

import torch
from torch.utils.data import DataLoader, Dataset

from asynctrain import Orchestrator, PostUpdate, hook
from asynctrain.testing import tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer

X, Y = tiny_data(1, batch_size=32)[0]


class Augmented(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + 0.1 * torch.randn(4), Y[index]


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
