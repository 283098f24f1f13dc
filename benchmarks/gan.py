"""A GAN's step.

A generator and a critic of two hidden layers of 128 each, under Adam at batch 64 on one torch
thread, in rounds of 500 updates with start-up included. An update steps the critic and then the
generator. The plain loop detaches the fakes for the critic. Lightning uses manual optimization with
`toggle_optimizer` and `barebones=True`.
"""

import asyncio
from collections import UserList
from functools import partial

import lightning
import peers  # noqa: F401 (It quietens Lightning.)
import torch
import torch.nn.functional as F
from common import interleave, report
from torch import nn

from asynctrain import Orchestrator, Recipe

STEPS, ROUNDS = 500, 15


def mlp(inputs, outputs):
    hidden = [nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


def make_model():
    return nn.ModuleDict({"critic": mlp(64, 1), "generator": mlp(16, 64)})


def critic_loss(model, real):
    fake = model.generator(torch.randn(len(real), 16)).detach()
    return F.softplus(-model.critic(real)).mean() + F.softplus(model.critic(fake)).mean()


def generator_loss(model, real):
    return F.softplus(-model.critic(model.generator(torch.randn(len(real), 16)))).mean()


LOSSES = {"critic": critic_loss, "generator": generator_loss}


def make_optimizer(name, model):
    return torch.optim.Adam(model[name].parameters(), 1e-4)


def plain(batches):
    model = make_model()
    optimizers = {name: make_optimizer(name, model) for name in LOSSES}
    for real in batches:
        for name, loss in LOSSES.items():
            optimizers[name].zero_grad()
            loss(model, real).backward()
            optimizers[name].step()


def ours(batches, seed=None):
    def update(update):
        for name, loss in LOSSES.items():
            update.minimize(loss, name)

    optimizers = {name: partial(make_optimizer, name) for name in LOSSES}
    recipe = Recipe(model=make_model, optimizer=optimizers, update=update)
    result = asyncio.run(Orchestrator(recipe, device="cpu", threads=1, seed=seed).fit(batches))
    assert result.steps == STEPS


class Manual(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.automatic_optimization = make_model(), False

    def training_step(self, real):
        for optimizer, loss in zip(self.optimizers(), LOSSES.values(), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss(self.model, real))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [make_optimizer(name, self.model) for name in LOSSES]


def with_lightning(batches):
    lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(
        Manual(), UserList(batches)
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    batches = [torch.randn(64, 64) for _ in range(STEPS)]
    fits = {
        "plain": plain,
        "asynctrain": ours,
        "the same with `seed=`": partial(ours, seed=0),
        "Lightning": with_lightning,
    }
    times = interleave({name: partial(fit, batches) for name, fit in fits.items()}, ROUNDS)
    theirs = times.pop("plain")
    report("A plain update, in ms", theirs / STEPS * 1e3)
    for name, seconds in times.items():
        report(
            f"Against its time: {name}",
            seconds / theirs,
            at_most=None if name == "Lightning" else 1.1,
        )
