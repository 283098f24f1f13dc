import asyncio
import math

import pytest
import torch
from helpers import (
    Boom,
    Scalar,
    assert_same,
    mean_loss,
    messages,
    notes,
    plain_loop,
    scalar_recipe,
    server,
    values,
    weights,
)
from torch import nn
from torch.optim.lr_scheduler import StepLR

from asynctrain import (
    GradientsReady,
    Orchestrator,
    PostUpdate,
    PreUpdate,
    StateError,
    StepEnded,
    TrainerEnded,
    Validation,
    hook,
)
from asynctrain.testing import Fail, Gate, Recorder, tiny_data, tiny_recipe


def replicated(recipe, *plugins, replicas=2, every=1, **options):
    return Orchestrator(recipe, replicas=replicas, plugins=[server(every), *plugins], **options)


def at_the_end(into):
    return hook(TrainerEnded)(lambda e, ctx: into.update({e.replica: (e.step, weights(ctx.model))}))


async def test_replicas_are_weighed_by_their_tokens():
    result = await replicated(scalar_recipe()).fit([torch.tensor([10.0]), torch.zeros(9)])
    assert result.model.w.item() == pytest.approx(-1)


@pytest.mark.parametrize("every", [1, 3])
async def test_one_worker_equals_plain_training(every):
    result = await replicated(tiny_recipe(), replicas=1, every=every, seed=0).fit(tiny_data())
    assert_same(result.model, plain_loop(tiny_recipe(), tiny_data()), 1e-6)


async def test_under_sgd_a_round_equals_one_large_batch():
    recipe = tiny_recipe(
        model=lambda: nn.Linear(4, 3).double(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
    )
    data = [(x.double(), y) for x, y in tiny_data(12)]
    result = await replicated(recipe, replicas=3, seed=0).fit(data)
    assert_same(result.model, plain_loop(recipe, data, accumulate=3), 1e-12)


async def test_replicas_without_data_take_the_step_and_count_for_nothing():
    recorder, ends = Recorder(PostUpdate), {}
    recipe = scalar_recipe(scheduler=lambda optimizer: StepLR(optimizer, 1, 0.5))
    result = await replicated(recipe, recorder, at_the_end(ends), replicas=3).fit(
        values(1, 2, 3, 8), epochs=2
    )
    assert result.model.w.item() == -(2 + 8 / 2 + 2 / 4 + 8 / 8)
    assert [(e.weight, e.lr) for e in recorder.of(PostUpdate, replica=2)] == [
        (1, 1),
        (0, 1 / 2),
        (1, 1 / 4),
        (0, 1 / 8),
    ]
    assert ends[0] == ends[1] == ends[2]


async def test_trailing_updates_of_every_replica_are_in_the_result_and_its_score():
    result = await replicated(scalar_recipe(), every=2).fit(values(1, 1, 1, 1, 10, 30), values(1))
    assert result.model.w.item() == result.metrics["loss"] == -22


async def test_a_snapshot_of_a_sync_step_holds_the_merged_weights():
    result = await replicated(scalar_recipe()).fit(
        values(1, 3, 1, 3), Validation(values(1), every=1)
    )
    assert [event.metrics["loss"] for event in result.history] == [-2, -4]


@pytest.mark.parametrize("skip_nonfinite", [True, False])
async def test_one_replicas_nan_is_left_out_of_the_round(skip_nonfinite, logs):
    recipe, ends = scalar_recipe(skip_nonfinite=skip_nonfinite), {}
    data = values(1, 1, 4, math.nan, math.nan, math.nan, 1, 1)
    result = await replicated(recipe, at_the_end(ends)).fit(data)
    assert result.model.w.item() == -6 and ends[0] == ends[1]
    assert "not finite" in messages(logs)[0]


async def test_buffers_are_averaged_and_counters_stay_integers():
    def make():
        model = nn.BatchNorm1d(1, momentum=1.0)
        model.register_buffer("mask", torch.tensor([-math.inf, 0.1]))
        return model

    data = [torch.tensor([[-1.0], [1.0]]), torch.tensor([[2.0], [6.0]])]
    model = (await replicated(scalar_recipe(model=make)).fit(data)).model
    assert (model.running_mean.item(), model.running_var.item()) == (2, 5)
    assert model.num_batches_tracked.dtype == torch.int64 and model.num_batches_tracked == 1
    assert torch.equal(model.mask, make().mask)


async def test_a_sparse_embedding_equals_its_dense_twin():
    data = [torch.tensor(rows) for rows in ([0, 0, 1], [1, 2], [3], [0, 3, 3], [2, 2])]

    async def train(sparse):
        recipe = scalar_recipe(
            model=lambda: nn.Embedding(5, 2, sparse=sparse).double(),
            loss=lambda model, batch: model(batch).square().mean(),
            clip_norm=0.1,
        )
        return (await replicated(recipe, seed=0).fit(data, accumulate=2, epochs=3)).model

    assert_same(await train(True), await train(False), 1e-12)


async def test_a_layer_that_is_unfrozen_on_the_way_is_synced_from_then_on():
    ends, model = {}, nn.Sequential(Scalar().requires_grad_(False), Scalar())
    unfreeze = hook(PreUpdate, every=2)(lambda event, ctx: ctx.model.requires_grad_(True))
    recipe = scalar_recipe(model=model, loss=lambda m, x: (m[0](x) + m[1](x)).mean())
    await replicated(recipe, unfreeze, at_the_end(ends)).fit(values(1, 3) * 3)
    assert (model[0].w.item(), model[1].w.item()) == (-4, -6) and ends[0] == ends[1]


@pytest.mark.parametrize("control", ["pause", "stop"])
async def test_pause_and_stop_bring_all_replicas_to_the_highest_step_begun(control):
    slow, fast, ends = Gate(PreUpdate, replica=0, step=1), Gate(PreUpdate, replica=1, step=4), {}
    orchestrator = replicated(scalar_recipe(), slow, fast, at_the_end(ends), every=5)
    async with orchestrator.open_run(values(*[1, 3] * 50)) as run:
        await asyncio.gather(slow.reached(), fast.reached())
        asked = asyncio.create_task(run.pause() if control == "pause" else asyncio.sleep(0))
        if control == "stop":
            run.stop()
        await asyncio.sleep(0)
        slow.open()
        fast.open()
        await asked
    assert ends[0] == ends[1] == (4, {"w": -8})


async def test_one_replica_alone_can_stop_them_all():
    ends, stop = {}, hook(PreUpdate, replica=1, every=3)(lambda event, ctx: ctx.stop())
    result = await replicated(scalar_recipe(), stop, at_the_end(ends)).fit(values(*[1] * 99))
    assert result.steps == 3 and ends[0] == ends[1]


async def test_step_ended_finds_every_replica_parked_at_that_step():
    steps, seen = {}, []
    note = hook(PostUpdate)(lambda event, ctx: steps.update({event.replica: event.step}))
    look = hook(StepEnded, every=3)(lambda event, ctx: seen.append(dict(steps)))
    await replicated(scalar_recipe(), note, look, every=100).fit(values(*[1] * 14))
    assert seen == [{0: 3, 1: 3}, {0: 6, 1: 6}]


@pytest.mark.parametrize("meet", [[], [hook(GradientsReady)(lambda e, ctx: ctx.all_gather(0))]])
async def test_a_failure_in_one_replica_wakes_those_that_wait_for_it(meet):
    orchestrator = replicated(scalar_recipe(), Fail(PreUpdate, Boom(), replica=1, step=3), *meet)
    with pytest.raises(Boom) as caught:
        await orchestrator.fit(values(1, 1), max_steps=99)
    assert "replica 1, step 3" in notes(caught)


async def test_a_second_live_run_on_a_server_is_refused_and_the_first_goes_on():
    first = server()
    second = Orchestrator(scalar_recipe(), plugins=[type(first)(first.server)])
    orchestrator = Orchestrator(scalar_recipe(), plugins=[first])
    async with orchestrator.open_run(values(1, 1), paused=True) as run:
        await run.pause()
        with pytest.raises(StateError, match="another live run"):
            await second.fit(values(5))
        await run.resume()
        assert (await run.wait()).model.w.item() == -2


async def test_a_server_keeps_its_weights_for_a_later_run_and_refuses_another_model():
    plugins = [server()]
    for expected in (-1, -2):
        result = await Orchestrator(scalar_recipe(), plugins=plugins).fit(values(1))
        assert result.model.w.item() == expected
    other = scalar_recipe(model=lambda: nn.Linear(1, 1), loss=mean_loss)
    with pytest.raises(ValueError, match="another model: w is only on the server"):
        await Orchestrator(other, plugins=plugins).fit(values(1))
