"""The plain loop. It has a process to itself, so its threads and peak memory are its own."""

import json
import sys
import time

import torch
import torch.nn.functional as F

from .memory import peak
from .settings import Settings
from .workload import make_batch, make_recipe


def main(fields: str, device: str) -> None:
    """Print each iteration's seconds, and the peak so far."""
    settings, where = Settings(**json.loads(fields)), torch.device(device)
    recipe = make_recipe(settings)
    model = recipe.model().to(where)
    optimizer = recipe.optimizer(model)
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
