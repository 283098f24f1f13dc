import asyncio
import math
import weakref

import pytest
import torch
from helpers import (
    Boom,
    Scalar,
    assert_same,
    mean_loss,
    notes,
    scalar_recipe,
    server,
    stream,
    values,
    weights,
)

from asynctrain import (
    Arrays,
    Loss,
    Orchestrator,
    StateError,
    TrainerEnded,
    Validation,
    ValidationEnded,
    hook,
)
from asynctrain.testing import Gate, Recorder, failing, tiny_data, tiny_recipe


def scores(result):
    return [(event.step, event.metrics["loss"]) for event in result.history]


def held(gate):
    def loss(model, batch):
        gate.hold()
        return mean_loss(model, batch)

    return scalar_recipe(validation_loss=loss)


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize(("every", "steps"), [(None, [3, 6]), (2, [2, 4, 6]), (4, [4, 6])])
async def test_each_score_is_of_its_steps_weights_and_the_last_comes_once(every, steps, background):
    validation = Validation(values(1), every=every, background=background)
    result = await Orchestrator(scalar_recipe()).fit(values(1, 1, 1), validation, epochs=2)
    assert scores(result) == [(step, -step) for step in steps]
    assert result.metrics == {"loss": -6}


async def test_weights_that_change_at_the_end_are_scored_again():
    swap = hook(TrainerEnded)(lambda event, ctx: ctx.model.w.data.fill_(42))
    orchestrator = Orchestrator(scalar_recipe(), plugins=[swap])
    result = await orchestrator.fit(values(1, 1), Validation(values(1), every=2))
    assert scores(result) == [(2, -2), (2, 42)]


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("batch_size", [1, 4, 5])
async def test_the_mean_does_not_depend_on_the_batch_size(batch_size, replicas):
    recipe = scalar_recipe(validation_loss=lambda model, batch: batch.mean())
    held_out = Arrays(torch.tensor([0.0, 0, 0, 0, 10]), batch_size=batch_size)
    orchestrator = Orchestrator(recipe, replicas=replicas, plugins=[server()])
    assert (await orchestrator.fit(values(1), held_out)).metrics == {"loss": 2.0}


async def test_batches_of_weight_zero_count_for_nothing():
    recipe = scalar_recipe(validation_loss=lambda model, x: Loss(x.sum(), x.isfinite().sum()))
    result = await Orchestrator(recipe).fit(values(1), values(math.nan, 3))
    assert result.metrics == {"loss": 3}


async def test_training_goes_on_beside_validation_until_the_backlog_is_full():
    gate = Gate()
    async with Orchestrator(held(gate)).open_run(
        values(*[1] * 10), Validation(values(1), every=2)
    ) as run:
        await run.wait_for_step(6)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run.wait_for_step(7), 0.2)
        await run.pause()
        await run.resume()
        gate.open()
        assert scores(await run.wait()) == [(step, -step) for step in (2, 4, 6, 8, 10)]


@pytest.mark.parametrize("background", [True, False])
async def test_a_stop_takes_effect_in_validation(background):
    gate, recorder = Gate(), Recorder(ValidationEnded)
    validation = Validation(values(1, 1, 1), every=1, background=background)
    async with Orchestrator(held(gate), plugins=[recorder]).open_run(values(1), validation) as run:
        await gate.reached()
        run.stop()
        gate.open()
        result = await run.wait()
    assert (result.reason, result.metrics, recorder.events) == ("stopped", {}, [])
    assert result.model.training


@pytest.mark.parametrize("background", [True, False])
async def test_a_copy_or_the_parked_model_is_scored_in_eval_mode(background):
    model, seen = tiny_recipe().model(), []
    live = set(map(id, model.parameters()))
    model[0].requires_grad_(False)

    def look(scored, batch):
        seen.append({id(parameter) in live for parameter in scored.parameters()})
        assert not scored.training and not torch.is_grad_enabled()
        return torch.zeros(())

    await Orchestrator(tiny_recipe(model=model, validation_loss=look)).fit(
        tiny_data(2), Validation(tiny_data(1), every=1, background=background)
    )
    assert seen == [{not background}] * 2


async def test_a_hook_gets_the_scored_model_and_old_snapshots_are_freed():
    snapshots = []

    @hook(ValidationEnded)
    def look(event, ctx):
        assert ctx.model.w.item() == -event.step
        assert not any(earlier() for earlier in snapshots[:-1])
        snapshots.append(weakref.ref(ctx.model))

    orchestrator = Orchestrator(scalar_recipe(), plugins=[look])
    await orchestrator.fit(values(*[1] * 20), Validation(values(1), every=1))
    assert len(snapshots) == 20


async def test_a_score_takes_the_place_of_the_means():
    def spread(model, batches):
        outputs = torch.cat([model(batch) for batch in batches])
        return {"spread": outputs.max() - outputs.min()}

    result = await Orchestrator(scalar_recipe()).fit(
        values(1), Validation(values(1, 5), score=spread)
    )
    assert result.metrics == {"spread": 4.0} and type(result.metrics["spread"]) is float
    with pytest.raises(TypeError, match="dict of numbers"):
        await Orchestrator(scalar_recipe()).fit(
            values(1), Validation(values(1), score=lambda m, b: 1)
        )


async def test_evaluate_scores_without_training_or_touching_the_model():
    orchestrator, data = Orchestrator(tiny_recipe(), seed=0), tiny_data()
    result = await orchestrator.fit(data, data, epochs=5)
    before = weights(result.model)
    scores = await asyncio.gather(*(orchestrator.evaluate(data, model=result.model) for _ in "ab"))
    assert scores == [result.metrics] * 2 and result.model.training
    assert_same(result.model, before)
    orchestrator = Orchestrator(tiny_recipe(), seed=0)
    assert (await orchestrator.evaluate(stream(data)))["loss"] > result.metrics["loss"]
    counted = Validation(data, score=lambda model, batches: {"n": len(list(batches))})
    assert await orchestrator.evaluate(counted) == {"n": 8}
    with pytest.raises(ValueError, match="empty"):
        await orchestrator.evaluate(stream([]))
    async with Orchestrator(tiny_recipe(model=result.model)).open_run(data, paused=True):
        with pytest.raises(StateError, match="snapshot"):
            await orchestrator.evaluate(data, model=result.model)


async def test_history_is_capped(monkeypatch):
    monkeypatch.setattr("asynctrain.validation.validator._HISTORY", 3)
    result = await Orchestrator(scalar_recipe()).fit(values(1), values(1), epochs=5)
    assert [event.step for event in result.history] == [3, 4, 5]


async def test_a_failure_in_validation_ends_the_run():
    recipe = scalar_recipe(model=Scalar, validation_loss=failing(mean_loss, Boom(), call=3))
    with pytest.raises(Boom) as caught:
        await Orchestrator(recipe).fit(values(1), values(1), max_steps=10**9)
    assert "validation (replica 0's weights of step 3)" in notes(caught)
