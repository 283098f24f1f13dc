"""run.call, how snapshots are taken, what is served after a failure, and a Trainer's serving."""

import asyncio
import itertools
import threading

import pytest
import torch
from helpers import Boom, assert_same, forever, plain_loop, scalar_recipe, server, stream, values
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from asynctrain import (
    Orchestrator,
    PostUpdate,
    PreUpdate,
    StateError,
    Trainer,
    Validation,
    ValidationEnded,
    hook,
    observer,
)
from asynctrain.testing import Gate, failing, tiny_data, tiny_recipe

ONE = torch.ones(1)


async def test_a_call_runs_off_the_loop_in_eval_mode_without_gradients(orchestrate):
    def look(model, factor):
        mode = model.training, torch.is_grad_enabled(), threading.current_thread().name
        model.train()
        return model.w.item() * factor, *mode

    async with orchestrate().open_run(stream(values(1, 2), forever)) as run:
        await run.wait_for_step(2)
        for _ in "ab":
            answer = await run.call(look, 10)
            assert (answer.step, *answer.output[:3]) == (2, -30, False, False)
        assert answer.output[3] != threading.current_thread().name
        with pytest.raises(ZeroDivisionError):
            await run.call(lambda model: 1 / 0)
        with pytest.raises(TypeError, match="plain function of the model"):
            await run.call(look)
    assert (await run.call(look, 1)).output[0] == -3


async def test_sampling_beside_a_seeded_run_leaves_its_bits_and_the_generator_alone():
    config = GPT2Config(
        vocab_size=32,
        n_positions=16,
        n_embd=8,
        n_layer=1,
        n_head=1,
        bos_token_id=0,
        eos_token_id=None,
        pad_token_id=0,
    )
    recipe = tiny_recipe(
        model=lambda: GPT2LMHeadModel(config), loss=lambda model, ids: model(ids, labels=ids).loss
    )
    data, before = [torch.arange(1, 17).view(2, 8)] * 30, torch.get_rng_state()

    def sample(model):
        return tuple(model.generate(data[0][:1, :2], do_sample=True, max_new_tokens=6)[0].tolist())

    async with Orchestrator(recipe, seed=0).open_run(data) as run:
        samples = {(await run.call(sample, max_lag=4)).output for _ in range(6)}
        result = await run.wait()
    assert len(samples) > 1 and torch.equal(torch.get_rng_state(), before)
    assert_same(result.model, plain_loop(recipe, data))


async def test_a_slow_call_holds_up_neither_a_predictor_nor_training_and_shares_no_module():
    users = []
    with Gate() as gate:

        def slow(model):
            users.append(model)
            gate.hold()
            users.remove(model)

        async with Orchestrator(scalar_recipe(), seed=0).open_run(
            values(1), max_steps=10**9
        ) as run:
            calls = [asyncio.create_task(run.call(slow, max_lag=10**9)) for _ in "ab"]
            await gate.reached()
            await run.wait_for_step(step := run.step + 20)
            assert (await run.predictor(max_lag=0)(ONE)).step >= step
            assert len(users) == 1
            gate.open()
            await asyncio.gather(*calls)


async def test_a_snapshot_does_not_wait_for_the_other_replicas():
    gate = Gate(PreUpdate, replica=1)
    orchestrator = Orchestrator(scalar_recipe(), replicas=2, plugins=[server(staleness=None), gate])
    async with orchestrator.open_run(itertools.cycle(values(1))) as run:
        with gate:
            await gate.reached()
            await run.wait_for_step(step := run.step + 3)
            assert (await run.snapshot()).step >= step


async def test_an_output_that_is_a_view_of_a_weight_keeps_its_values():
    class Showing(nn.Linear):
        def forward(self, x):
            return super().forward(x) if self.training else self.weight.view(1)[: len(x)]

    held, snapshots = [], []
    recipe = scalar_recipe(model=lambda: Showing(1, 1))
    async with Trainer(recipe) as trainer:
        for step in range(12):
            await trainer.feed(ONE)
            output = (await trainer.predict(ONE)).output
            assert output == (await trainer.get_model()).weight
            if 6 <= step < 9:
                held.append((output, output.clone()))
            elif step >= 9:
                snapshots.append(((await trainer.snapshot()).model.weight, output.clone()))
            del output

    assert all(kept == copy for kept, copy in held + snapshots)


@pytest.mark.parametrize("looked", [True, False])
async def test_after_a_failure_the_last_whole_snapshot_is_served(orchestrate, looked):
    recipe = scalar_recipe(loss=failing(scalar_recipe().loss, Boom(), call=3))
    async with orchestrate(recipe).open_run(values(1, 1, 1), paused=True) as run:
        predictor = run.predictor(max_lag=0)
        if looked:
            await run.predict(ONE)
        await run.resume()
        with pytest.raises(Boom):
            await run.wait()
    calls = [run.snapshot(), run.predict(ONE), run.call(id), predictor(ONE)]
    answers = await asyncio.gather(*calls, return_exceptions=True)
    assert [each.step if looked else type(each) for each in answers] == [0 if looked else Boom] * 4


@pytest.mark.parametrize("background", [True, False])
async def test_a_scored_version_can_be_pinned(orchestrate, background):
    scored = asyncio.Queue()
    send = hook(ValidationEnded)(lambda event, ctx: ctx.publish([ctx.snapshot]))

    @observer(list)
    async def take(event, ctx):
        scored.put_nowait(event[0])

    validation = Validation(values(1), every=2, background=background)
    data = stream(values(1, 1, 1), forever)
    async with orchestrate(plugins=[send, take]).open_run(data, validation) as run:
        predictor = run.predictor(max_lag=0)
        predictor.pin(await scored.get())
        await run.wait_for_step(3)
        await run.edit(lambda ctx: ctx.model.w.data.fill_(5))
        answer = await predictor(ONE)
        assert (answer.output.item(), answer.step, answer.revision) == (-2, 2, 0)
        predictor.unpin()
        answer = await predictor(ONE)
        assert (answer.output.item(), answer.step, answer.revision) == (5, 3, 1)
    with pytest.raises(TypeError, match="pin takes a Snapshot"):
        predictor.pin(nn.Linear(1, 1))


async def test_only_validation_has_a_snapshot_in_its_context():
    with pytest.raises(StateError, match="only for a @hook on ValidationEnded"):
        look = hook(PostUpdate)(lambda event, ctx: ctx.snapshot)
        await Orchestrator(scalar_recipe(), plugins=[look]).fit(values(1))


async def test_a_trainer_serves_too():
    trainer = Trainer(scalar_recipe())
    with pytest.raises(StateError, match="needs a running trainer"):
        await trainer.predict(ONE)
    async with trainer:
        predictor = trainer.predictor(max_lag=0)
        await trainer.feed(ONE)
        assert (await trainer.predict(ONE)).output == -1 == (await predictor(ONE)).output
        await trainer.update_model({"w": torch.tensor(7.0)})
        assert (await trainer.call(lambda model: model.w.item(), max_lag=9)).output == 7
        await trainer.feed(ONE)
    snapshot = await trainer.snapshot(max_lag=9)
    assert (snapshot.model.w, snapshot.step, snapshot.revision) == (6, 2, 1)


async def test_a_trainer_and_a_run_resume_from_each_other_exactly(tmp_path):
    recipe, data = tiny_recipe(), tiny_data(6)
    async with Trainer(recipe, seed=0, resume_from=tmp_path / "one") as trainer:
        feeds = asyncio.gather(*map(trainer.feed, data[:2]))
        await asyncio.sleep(0)
        assert (await trainer.save(tmp_path / "one")).name == "step-00000002"
        await feeds
    orchestrator = Orchestrator(recipe, seed=0)
    async with orchestrator.open_run(
        stream(data[2:4], forever), resume_from=tmp_path / "one"
    ) as run:
        await run.wait_for_step(4)
        await run.save(tmp_path / "two")
    async with Trainer(recipe, seed=0, resume_from=tmp_path / "two") as trainer:
        assert [(await trainer.feed(batch)).step for batch in data[4:]] == [5, 6]
        model = await trainer.get_model()
    assert_same(model, plain_loop(recipe, data))
