"""A change in mid-run is whole or undone, belongs to one replica, and keeps its settings."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import Boom, assert_same, notes, scalar_recipe, values
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, StepLR

from asynctrain import (
    EpochEnded,
    Orchestrator,
    PostUpdate,
    PreUpdate,
    StateError,
    Validation,
    hook,
)
from asynctrain.testing import tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, GradientAveraging

DATA, SETTINGS = tiny_data(8), {"scale": 1.0}


def scaled(model, batch):
    return SETTINGS["scale"] * F.cross_entropy(model(batch[0]), batch[1])


def add_a_layer(ctx):
    ctx.model.append(layer := nn.Linear(3, 3))
    ctx.optimizer.add_param_group({"params": layer.parameters()})


HALVES = {
    "rows": lambda ctx: ctx.model[0].weight.data.copy_(ctx.model[0].weight.data.flip(0)),
    "dtype": lambda ctx: ctx.model.double(),
    "state": lambda ctx: ctx.optimizer.state[ctx.model[0].weight]["exp_avg"].data.neg_(),
    "group": lambda ctx: ctx.optimizer.param_groups[0].update(weight_decay=0.5),
    "scheduler": lambda ctx: setattr(ctx.scheduler, "gamma", 0.01),
    "rate": lambda ctx: ctx.set_learning_rate(1.0),
    "layer": add_a_layer,
    "mode": lambda ctx: ctx.model.eval().requires_grad_(False),
    "forward hook": lambda ctx: ctx.model.register_forward_hook(lambda m, x, y: 5 * y),
    "gradient hook": lambda ctx: ctx.model[0].weight.register_hook(torch.neg),
    "the loss's settings": lambda ctx: SETTINGS.update(scale=-1.0),
}


@pytest.mark.parametrize("half", HALVES)
async def test_an_edit_that_fails_in_the_last_replica_leaves_no_trace(half):
    def edit(ctx):
        HALVES[half](ctx)
        if ctx.replica:
            raise Boom

    async def batches():
        for index, batch in enumerate(DATA):
            if index == 4:
                await run.wait_for_step(2)
                with pytest.raises(Boom) as caught:
                    await run.edit(edit)
                assert "undone" in notes(caught) and run.revision == 0
            yield batch

    recipe = tiny_recipe(loss=scaled, scheduler=lambda optimizer: StepLR(optimizer, 1, 0.9))
    orchestrator = Orchestrator(recipe, seed=0, replicas=2, plugins=[GradientAveraging])
    untouched = await orchestrator.fit(DATA)
    async with orchestrator.open_run(batches(), paused=True) as run:
        await run.resume()
        assert_same((await run.wait()).model, untouched.model)


@pytest.mark.parametrize("layer", [nn.Linear(3, 3), nn.BatchNorm1d(3, affine=False)])
async def test_one_layer_for_two_replicas_is_refused(layer):
    def add(ctx):
        if len(ctx.model) == 5:
            ctx.model.append(layer)
            ctx.optimizer.add_param_group({"params": [*layer.parameters(), nn.Parameter()]})

    def orchestrator(*plugins):
        return Orchestrator(tiny_recipe(), replicas=2, plugins=[GradientAveraging, *plugins])

    async with orchestrator().open_run(DATA, paused=True) as run:
        with pytest.raises(StateError, match=r"another replica has too.*deepcopy"):
            await run.edit(add)
        await run.resume()
        assert len((await run.wait()).model) == 5
    layer = copy.deepcopy(layer)
    with pytest.raises(StateError, match="another replica has too"):
        await orchestrator(hook(PreUpdate)(lambda event, ctx: add(ctx))).fit(DATA)


def with_a_second_weight():
    (model := scalar_recipe().model()).v = nn.Parameter(torch.zeros(()))
    return model


TWO_WEIGHTS = {
    "model": with_a_second_weight,
    "optimizer": lambda model: torch.optim.SGD([model.w], lr=1.0),
    "loss": lambda model, batch: model.w + model.v,
}


@pytest.mark.parametrize("is_resumed", [False, True])
async def test_a_new_group_has_its_own_rate_until_the_next_change(is_resumed, tmp_path):
    @hook(EpochEnded)
    def steer(event, ctx):
        if event.step in (1, 3):
            ctx.set_learning_rate({1: 0.25, 3: 0.125}[event.step])

    @hook(PostUpdate)
    def add(event, ctx):
        if event.step == 2:
            ctx.optimizer.add_param_group({"params": [ctx.model.v], "lr": 8.0})

    plugins = [steer, add, Checkpointer(tmp_path)]
    orchestrator = Orchestrator(scalar_recipe(**TWO_WEIGHTS), plugins=plugins)
    for epochs in (2, 3, 4) if is_resumed else (4,):
        result = await orchestrator.fit(values(1), epochs=epochs, resume_from=tmp_path)
    assert (result.model.w, result.model.v) == (-1.625, -12)


async def test_a_new_group_keeps_the_cycle_that_it_was_given():
    @hook(PostUpdate)
    def add(event, ctx):
        if event.step == 1:
            ctx.optimizer.add_param_group({"params": [ctx.model.v], **own})
        groups[:] = ctx.optimizer.param_groups

    own, groups = {"max_lr": 7.0, "base_momentum": 0.1, "max_momentum": 0.2}, []
    recipe = scalar_recipe(**TWO_WEIGHTS, scheduler=lambda each: OneCycleLR(each, 1.0, 10))
    await Orchestrator(recipe, plugins=[add]).fit(values(1, 1, 1))
    assert groups[1].items() >= own.items()
    assert groups[1]["lr"] == pytest.approx(7 * groups[0]["lr"])


def by_an_attribute(network):
    held = SimpleNamespace(network=network)
    return lambda model, batch: F.cross_entropy(held.network(batch[0]), batch[1])


def by_a_list_of_parameters(network):
    kept = list(network.parameters())
    return lambda model, batch: scaled(model, batch) + sum(each.square().sum() for each in kept)


class Holding(nn.Module):
    """As the losses of sentence-transformers are."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, model, batch):
        return scaled(self.network, batch)


@pytest.mark.parametrize("make", [by_an_attribute, by_a_list_of_parameters, Holding])
async def test_a_loss_that_reaches_the_live_model_is_scored_on_that_or_refused(make):
    def orchestrator(**options):
        network = copy.deepcopy(start)
        return Orchestrator(tiny_recipe(model=network, loss=make(network)), seed=0, **options)

    start = tiny_recipe().model()
    background, foreground = [
        await orchestrator().fit(DATA, Validation(DATA[:1], every=2, background=each))
        for each in (True, False)
    ]
    assert background.history == foreground.history
    with pytest.raises(TypeError, match="the loss reaches the live model"):
        await orchestrator(replicas=2, plugins=[GradientAveraging]).fit(DATA)
    with pytest.raises(ValueError, match="would not be scored"):
        await orchestrator().evaluate(DATA, model=start)
