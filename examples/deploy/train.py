"""Learns digits slowly and for ever, and saves. Started again, it goes on where it was."""

import asyncio
import sys
from collections.abc import AsyncIterator

import torch
from digits_model import build
from sklearn.datasets import load_digits
from torch import Tensor, nn

from asynctrain import Orchestrator, Recipe, supervised
from asynctrain_plugins import Checkpointer, StopOnSignal


async def arrivals(pixels: Tensor, labels: Tensor) -> AsyncIterator[tuple[Tensor, Tensor]]:
    while True:
        await asyncio.sleep(0.02)  # A queue or a database would go here.
        rows = torch.randint(len(labels), (32,))
        yield pixels[rows] / 16, labels[rows]


async def main(folder: str) -> None:
    pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    recipe = Recipe(
        model=build,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), 1e-3),
        loss=supervised(nn.CrossEntropyLoss()),
    )
    orchestrator = Orchestrator(recipe, plugins=[Checkpointer(folder, every=10), StopOnSignal()])
    await orchestrator.fit(arrivals(pixels.float(), labels), resume_from=folder)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
