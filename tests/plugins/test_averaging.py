import math

import pytest
import torch
from helpers import assert_same, at_the_end, plain_loop, scalar_recipe, values
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.lr_scheduler import StepLR

from asynctrain import GradientsReady, NonFiniteError, Orchestrator, PostUpdate, TrainerEnded, hook
from asynctrain.testing import Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import GradientAveraging, ParameterAveraging


def averaged(recipe, *plugins, replicas=2, **options):
    plugins = [GradientAveraging(), *plugins]
    return Orchestrator(recipe, replicas=replicas, plugins=plugins, **options)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=14), st.integers(2, 4), st.integers(1, 2))
async def test_uneven_batches_equal_one_large_batch(sizes, replicas, accumulate):
    recipe = tiny_recipe(
        model=lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double(),
        scheduler=lambda optimizer: StepLR(optimizer, 2, 0.5),
        clip_norm=0.5,
    )
    ((x, y),) = tiny_data(1, batch_size=sum(sizes))
    data = list(zip(x.double().split(sizes), y.split(sizes), strict=True))
    size = replicas * accumulate
    rounds = [zip(*data[start : start + size], strict=True) for start in range(0, len(data), size)]
    large = [tuple(map(torch.cat, each)) for each in rounds]
    result = await averaged(recipe, replicas=replicas, seed=0).fit(
        data, epochs=3, accumulate=accumulate
    )
    assert_same(result.model, plain_loop(recipe, large, epochs=3), 1e-12)


@pytest.mark.parametrize("cause", ["nan", "hook", "no weight"])
async def test_an_update_that_one_replica_skips_is_skipped_by_all(cause):
    updates, ends, data = Recorder(PostUpdate), {}, values(1, 3, 4, 4, 1, 3)
    veto = hook(GradientsReady, replica=1, every=2)(lambda event, ctx: ctx.skip_update())
    data[2:4] = {"nan": values(4, math.nan), "no weight": [torch.zeros(0)] * 2}.get(
        cause, data[2:4]
    )
    recipe = scalar_recipe(scheduler=lambda optimizer: StepLR(optimizer, 1, 0.5))
    await averaged(recipe, *[veto] * (cause == "hook"), updates, at_the_end(ends)).fit(data)
    assert [event.step for event in updates.events if event.skipped] == [2, 2]
    assert ends[0] == ends[1] == (3, {"w": -3})


async def test_gradients_stay_sparse_for_an_optimizer_that_needs_them_so():
    recipe = scalar_recipe(
        model=lambda: nn.Embedding(5, 2, sparse=True).double(),
        optimizer=lambda model: torch.optim.SparseAdam(model.parameters(), 0.1),
        loss=lambda model, batch: model(batch).square().mean(),
    )
    data = [torch.tensor(rows) for rows in ([0, 0, 1], [1, 2], [3])]
    result = await averaged(recipe, seed=0).fit(data, epochs=2)
    assert_same(result.model, plain_loop(recipe, [torch.cat(data[:2]), data[2]], epochs=2), 1e-12)


async def test_a_parameter_that_nobody_used_gets_no_gradient_and_so_no_decay():
    recipe = scalar_recipe(
        model=lambda: nn.ParameterList([torch.ones(()) for _ in range(3)]),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 1.0, weight_decay=0.5),
        loss=lambda model, batch: model[int(batch)] * 1,
    )
    result = await averaged(recipe).fit(values(0, 1, 1, 1))
    assert [p.item() for p in result.model] == [0, -1, 1]


async def test_in_float16_an_overflow_in_one_replica_lowers_every_loss_scale():
    ends, data = {}, tiny_data(12)
    data[1] = (data[1][0] * 1e3, data[1][1])
    recipe, updates = tiny_recipe(model=lambda: nn.Linear(4, 3), autocast=torch.float16), Recorder()
    await averaged(recipe, at_the_end(ends), updates).fit(data)
    assert 0 < sum(event.skipped for event in updates.of(PostUpdate)) < 12
    assert_same(ends[0][1], ends[1][1])


async def test_an_embedding_that_rewrites_its_rows_is_refused_by_name():
    recipe = scalar_recipe(model=lambda: nn.ModuleDict({"words": nn.Embedding(3, 2, max_norm=1)}))
    with pytest.raises(ValueError, match=r"cannot keep words equal.*ParameterAveraging"):
        await averaged(recipe).fit(values(1, 1))


async def test_a_buffer_of_another_shape_in_each_replica_is_named():
    def loss(model, batch):
        model.register_buffer("seen", batch)
        return model(batch).mean()

    model = nn.PReLU()
    model.register_buffer("seen", None)
    with pytest.raises(ValueError, match=r"seen cannot be averaged: it is \[1\] .* \[2\]"):
        await averaged(scalar_recipe(model=model, loss=loss)).fit([torch.ones(1), torch.ones(2)])


@pytest.mark.parametrize(("shared", "momenta"), [(False, [1, 3, None]), (True, [2, 2, 2])])
async def test_the_optimizers_state_is_averaged_on_request(shared, momenta):
    seen = {}
    recipe = scalar_recipe(optimizer=lambda m: torch.optim.SGD(m.parameters(), 1.0, momentum=0.9))

    @hook(TrainerEnded)
    def look(event, ctx):
        seen[ctx.replica] = ctx.optimizer.state[ctx.model.w].get("momentum_buffer")

    plugins = [ParameterAveraging(every=5, optimizer_state=shared), look]
    result = await Orchestrator(recipe, replicas=3, plugins=plugins).fit(values(1, 3))
    assert result.model.w.item() == -2 and [seen[replica] for replica in range(3)] == momenta


async def test_adams_step_count_is_shared_and_not_averaged():
    states = {}
    look = hook(TrainerEnded)(lambda e, ctx: states.update({e.replica: ctx.optimizer.state_dict()}))
    plugins = [ParameterAveraging(every=2, optimizer_state=True), look]
    await Orchestrator(tiny_recipe(), replicas=2, plugins=plugins).fit(tiny_data(7))
    assert_same(states[0]["state"], states[1]["state"])
    assert {state["step"].item() for state in states[1]["state"].values()} == {4}


async def test_when_no_replica_is_finite_the_run_fails():
    plugins = [ParameterAveraging(every=1)]
    orchestrator = Orchestrator(scalar_recipe(skip_nonfinite=False), replicas=2, plugins=plugins)
    with pytest.raises(NonFiniteError, match="no replica that had data"):
        await orchestrator.fit(values(math.nan, math.nan))


@pytest.mark.parametrize("options", [{"every": 0}, {"every": 1.5}, {"optimizer_state": "yes"}])
def test_settings_that_make_no_sense(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))} must be"):
        ParameterAveraging(**options)
