"""On a GPU.

The networks are measured as inception_v1 is above, with 30 iterations at batch 128. The
launch-bound model has 64 layers of width 64 at batch 32, and a fused SGD: rounds of 300 steps with
`compile="reduce-overhead"` alternate with an eager plain loop. Without a GPU nothing is measured.
"""

import asyncio
import itertools
import time
from dataclasses import replace

import torch
import torch.nn.functional as F
from common import not_run, report, small_batches, small_recipe
from networks import against_plain
from torch import nn

from asynctrain import Orchestrator, PostUpdate, hook

ROUNDS, STEPS = 5, 300


def deep_recipe(**changes):
    def model():
        layers = [part for _ in range(64) for part in (nn.Linear(64, 64), nn.ReLU())]
        return nn.Sequential(*layers, nn.Linear(64, 10))

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), 0.01, fused=True)

    return replace(small_recipe(), model=model, optimizer=optimizer, **changes)


def graph_gains(device):
    """The plain loop takes its turns inside a hook, so that graphs are captured only once."""
    batches, recipe = small_batches(STEPS), deep_recipe()
    model = recipe.model().to(device)
    optimizer, laps = recipe.optimizer(model), []

    def plain():
        for x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
        loss.item()

    @hook(PostUpdate, every=STEPS)
    def take_turns(event, ctx):
        began = time.perf_counter()
        plain()
        laps.append((began, time.perf_counter()))

    orchestrator = Orchestrator(
        deep_recipe(compile="reduce-overhead"), device=device, plugins=[take_turns]
    )
    asyncio.run(orchestrator.fit(batches, epochs=ROUNDS + 1))
    return [(end - start) / (start - last) for (_, last), (start, end) in itertools.pairwise(laps)]


if __name__ == "__main__":
    graphs = "A launch-bound model with CUDA graphs, against a plain loop's throughput"
    if not torch.cuda.is_available():
        not_run("The four networks, against a plain loop's throughput", at_least=0.99)
        not_run(graphs, at_least=2)
    else:
        for name in ("inception_v1", "inception_v2", "vgg16", "vgg19"):
            ratios = against_plain(name, "cuda", 128, 30, ROUNDS)[1]
            report(f"{name}, against a plain loop's throughput", ratios, at_least=0.99)
        report(graphs, graph_gains("cuda"), at_least=2)
