"""Models and runs for the tests of sharded and elastic jobs."""

import torch
import torch.nn.functional as F
from torch import nn

from asynctrain import Orchestrator, Recipe, TrainerEnded, hook, supervised
from asynctrain.models.sharded import whole
from asynctrain_plugins import GradientAveraging, Sharding


class Block(nn.Module):
    def __init__(self, width=7, dropout=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(width, 5), nn.Linear(5, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(self.up(x).tanh()))


class Net(nn.Module):
    """Its sizes do not divide by 2 or 3, and its head has fewer rows than there are processes."""

    def __init__(self, dropout=0.0, block=Block):
        super().__init__()
        self.stem = nn.Linear(4, 7)
        self.blocks = nn.Sequential(*(block(dropout=dropout) for _ in range(3)))
        self.head = nn.Linear(7, 2)
        self.double()

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def recipe(**changes):
    fields = {
        "model": Net,
        "optimizer": lambda model: torch.optim.AdamW(model.parameters(), 0.01),
        "loss": supervised(F.cross_entropy),
    }
    return Recipe(**fields | changes)


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, dtype=torch.float64, generator=generator)
    return x, (x[:, 0] > x[:, 1]).long()


def joined(batches):
    return tuple(map(torch.cat, zip(*batches, strict=True)))


def sharding(**options):
    return Sharding(**{"blocks": Block} | options)


SYNCS = {"sharded": sharding, "whole": GradientAveraging}


def job(given=None, *plugins, sync=sharding, **options):
    options = {"distributed": True, "seed": 0} | options
    return Orchestrator(given or recipe(), plugins=[sync(), *plugins], **options)


def gathered(model):
    return {name: whole(value).clone() for name, value in model.state_dict().items()}


def final(into):
    """A hook that puts the whole weights and optimizer state in a dict."""

    def gather(event, ctx):
        into["weights"] = gathered(ctx.model)
        into["state"] = {
            f"{name}.{key}": whole(value).clone()
            for name, parameter in ctx.model.named_parameters()
            for optimizer in ctx.optimizers.values()
            for key, value in optimizer.state.get(parameter, {}).items()
        }

    return hook(TrainerEnded)(gather)


async def trained(given, train, *plugins, sync=sharding, distributed=True, seed=0, **options):
    """What a run leaves, in a form that can be sent to the test."""
    kept = {}
    orchestrator = job(given, *plugins, final(kept), sync=sync, distributed=distributed, seed=seed)
    result = await orchestrator.fit(train, **options)
    fields = ("steps", "samples", "metrics", "history", "reason")
    return kept | {name: getattr(result, name) for name in fields}
