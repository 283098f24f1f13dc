"""GradientAveraging begins its exchange during the backward pass, and gives the same bits."""

import threading

import pytest
import torch.distributed as dist
from helpers import assert_same
from nets import Block, Net, recipe, rows, trained
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchmetrics import SumMetric

from asynctrain import GradientsReady, Orchestrator, PostUpdate, PreUpdate, Validation, hook
from asynctrain.testing import tiny_data, tiny_recipe
from asynctrain_plugins import GradientAveraging
from asynctrain_plugins.averaging import reducer


class Awkward(Net):
    """It has a branch that some batches miss, buffers, and a weight that two segments share."""

    def __init__(self):
        super().__init__()
        self.norm, self.rare = nn.BatchNorm1d(7).double(), Block().double()

    def forward(self, x):
        x = checkpoint(self.norm, self.stem(x), use_reentrant=False)
        x = self.blocks(self.rare(x) if len(x) % 2 else x)
        for _ in range(2 * (len(x) == 4)):
            x = checkpoint(self.blocks[2], x, use_reentrant=True)
        return self.head(x)


@hook(PreUpdate)
def freeze_for_a_while(event, ctx):
    ctx.model.blocks[1].requires_grad_(event.step not in (2, 3))


def halve(parameter):
    parameter.grad.mul_(0.5)


@hook(PostUpdate)
def add_a_hook(event, ctx):
    if event.step == 2:
        ctx.model.head.weight.register_post_accumulate_grad_hook(halve)


def in_front():
    return hook(GradientsReady)(lambda event, ctx: None)


def test_the_bits_are_those_of_an_exchange_after_the_pass(children):
    async def rank(parent):
        reducer.BUCKET_BYTES = 200
        sizes = [[2, 3, 6, 2, 4, 5, 2, 2, 3], [3, 2, 2, 6, 2, 2], [2, 2, 2]][parent.rank]
        data = [rows(size, seed) for seed, size in enumerate(sizes)]
        outcomes = []
        for first in (GradientAveraging, in_front):
            plugins = [GradientAveraging()] * (first is in_front) + [freeze_for_a_while, add_a_hook]
            for model in (Net, Awkward):
                given = recipe(model=model)
                got = await trained(given, data, *plugins, sync=first, accumulate=2, epochs=2)
                outcomes.append(got["weights"])
        assert_same(outcomes[:2], outcomes[2:])
        return {name: value for name, value in outcomes[1].items() if "norm." not in name}

    first, *others = children.job(rank, size=3)
    assert_same(others, [first] * 2)


def test_it_overlaps_only_where_nothing_else_could_change_the_gradients(children):
    async def rank(parent):
        reducer.BUCKET_BYTES, send = 200, reducer.BucketReducer._send
        sent, early = threading.Event(), []
        reducer.BucketReducer._send = lambda *job: send(*job) or sent.set()

        def waiting():
            """Its backward pass cannot end before a bucket has been summed."""
            model, updates = Net(), iter(range(9))
            wait = lambda grad: early.append(sent.wait(30)) if next(updates) else None  # noqa: E731
            model.stem.weight.register_hook(wait)
            return model

        await trained(recipe(model=waiting), [rows(2)] * 2, sync=GradientAveraging)
        assert early == [True]
        sent.clear()
        custom = recipe(update=lambda update: update.minimize(recipe().loss))
        await trained(custom, [rows(2)] * 2, sync=GradientAveraging)
        await trained(recipe(), [rows(2)] * 2, GradientAveraging(), sync=in_front)
        assert not sent.is_set()

    children.job(rank)


def test_a_job_has_a_default_group_for_as_long_as_it_lasts(children):
    async def rank(parent):
        metric, totals = SumMetric(), []

        @hook(PostUpdate)
        def total(event, ctx):
            metric.update(1 + parent.rank)
            totals.append(metric.compute().item())

        for _ in range(2):
            await trained(recipe(), [rows(2)], total, sync=GradientAveraging)
            assert not dist.is_initialized()
        return totals

    assert children.job(rank) == [[3, 6]] * 2


def test_a_stream_that_asks_torch_for_its_rank_gets_the_true_one(children):
    class Share:
        def __iter__(self):
            return iter(tiny_data(4)[dist.get_rank() :: dist.get_world_size()])

    async def rank(parent):
        orchestrator = Orchestrator(tiny_recipe(), distributed=True, plugins=[GradientAveraging])
        result = await orchestrator.fit(Share())
        return result.steps, result.samples

    assert children.job(rank) == [(2, 32)] * 2


@pytest.mark.parametrize("is_in_the_model", [False, True])
def test_a_metric_that_a_score_computes_on_rank_0_waits_for_nobody(children, is_in_the_model):
    def count(batches):
        metric = SumMetric()
        metric.update(len(list(batches)))
        return metric.compute()

    def model():
        model = tiny_recipe().model()
        if is_in_the_model:
            model[0].metric = SumMetric()
        return model

    async def rank(parent):
        plugins = [GradientAveraging()]
        validation = Validation(tiny_data(2), score=lambda model, batches: {"n": count(batches)})
        orchestrator = Orchestrator(tiny_recipe(model=model), distributed=True, plugins=plugins)
        return (await orchestrator.fit(tiny_data(1), validation, epochs=2)).metrics

    assert children.job(rank) == [{"n": 2}] * 2
