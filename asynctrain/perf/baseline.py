"""A plain PyTorch loop to compare against.

It runs in a process of its own, so that its threads and peak memory are measured separately.
"""

import json
import sys
import time

import torch
import torch.nn.functional as F

from ..training.recipe import make_optimizer
from .memory import peak
from .workload import Settings, make_batch, make_recipe


def main(fields: str, device: str) -> None:
    """Train with the JSON settings `fields`, and print each iteration's seconds and peak memory."""
    settings, where = Settings(**json.loads(fields)), torch.device(device)
    recipe = make_recipe(settings)
    model = recipe.model().to(where)
    optimizer = make_optimizer(recipe, None, model)
    images, labels = (each.to(where) for each in make_batch(settings, settings.batch_size, where))
    for _ in range(settings.max_epoch * settings.iterations_per_epoch):
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = F.nll_loss(model(images), labels)
        loss.backward()
        optimizer.step()
        loss.item()
        print(time.perf_counter() - began, peak(where), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
