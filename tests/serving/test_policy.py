"""`run.policy()`, and the async scores that get a policy."""

import asyncio
import threading

import pytest
import torch
from helpers import Boom, Scalar, forever, idle_until_cancelled, notes, scalar_recipe, values

from asynctrain import Inbox, Latch, Orchestrator, PostUpdate, StateError, Trainer, Validation
from asynctrain.testing import Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, WeightAverage

ONE = torch.ones(1)


async def test_a_policy_keeps_its_version_while_training_goes_on(orchestrate):
    async with orchestrate().open_run(inbox := Inbox(max_wait=0)) as run:
        await inbox.put_nowait(1.0).trained()
        async with run.policy() as held, run.policy() as twin:
            await inbox.put_nowait(2.0).trained()
            async with run.policy() as newer:
                assert held.version == twin.version != newer.version
                answers = await asyncio.gather(*(p.predict(ONE) for p in (held, twin, newer)))
            await held.call(lambda model: model.w.data.zero_())
            assert (await held.call(lambda model: model.w.item())).output == -1
        assert [(a.step, a.output.item()) for a in answers] == [(1, -1), (1, -1), (2, -3)]
        with pytest.raises(StateError, match="has ended"):
            await held.predict(ONE)
        await run.edit(lambda ctx: ctx.model.w.data.fill_(7))
        async with run.policy(max_lag=9) as edited:
            assert (await edited.predict(ONE)).output == 7


async def test_a_trainer_has_one_too():
    async with Trainer(scalar_recipe()) as trainer:
        await trainer.feed(ONE)
        async with trainer.policy() as policy:
            assert (await policy.predict(ONE)).output == -1


async def judge(policy, items):
    answers = await asyncio.gather(*(policy.predict(item * ONE) for item in items))
    return {"sum": sum(each.output for each in answers), "step": policy.step}


@pytest.mark.parametrize("background", [True, False])
async def test_an_async_score_gets_its_steps_weights_and_the_source(
    background, orchestrate, tmp_path
):
    validation = Validation([1, 2], every=1, score=judge, background=background)
    saver = Checkpointer(tmp_path, best="sum", mode="min")
    result = await orchestrate(plugins=[saver]).fit(values(1, 1, 1), validation)
    assert [each.metrics for each in result.history] == [
        {"sum": -3.0 * step, "step": step} for step in (1, 2, 3)
    ]
    assert await orchestrate().evaluate(validation, model=result.model) == {"sum": -9, "step": 0}


async def test_it_sees_the_shown_weights_in_eval_mode_and_its_own_variables():
    async def score(policy, batches):
        seen.append((await policy.call(lambda m: (m.training, m[0].weight.clone()))).output)
        return {"draw": torch.rand(())}

    seen, runs = [], []
    for _ in "ab":
        orchestrator = Orchestrator(tiny_recipe(), plugins=[WeightAverage(decay=0.9)], seed=0)
        sets = {"own": Validation([0], every=4, score=score), "plain": tiny_data()}
        runs.append(result := await orchestrator.fit(tiny_data(), sets))
    assert runs[0].metrics == runs[1].metrics and "plain/loss" in result.metrics
    assert not any(mode for mode, _ in seen) and seen[-1][1].equal(result.model[0].weight)


async def test_its_error_fails_the_run_or_evaluate():
    async def score(policy, source):
        raise Boom

    orchestrator, validation = Orchestrator(scalar_recipe()), Validation([0], score=score)
    for call in (orchestrator.evaluate, lambda given: orchestrator.fit(values(1), given)):
        with pytest.raises(Boom) as caught:
            await call(validation)
        assert "the score" in notes(caught)


async def test_a_stop_cancels_it():
    async def score(policy, source):
        await idle_until_cancelled(waiting, cleaned)

    waiting, cleaned = Latch(), Latch()
    async with Orchestrator(scalar_recipe()).open_run(
        values(1), Validation([0], score=score)
    ) as run:
        await waiting.wait()
    assert cleaned.is_open and run.state == "stopped" and not (await run.wait()).history


async def test_what_it_cannot_work_with_is_refused_before_the_first_update():
    async def score(policy, source):
        await forever()

    (model := Scalar()).lock = threading.Lock()
    orchestrator = Orchestrator(scalar_recipe(model=model), plugins=[seen := Recorder(PostUpdate)])
    with pytest.raises(TypeError, match="an async score gets a copy"):
        await orchestrator.fit(values(1), Validation([0], score=score))
    with pytest.raises(ValueError, match="check="):
        Validation([0], score=score, check=1)
    assert not seen.events
