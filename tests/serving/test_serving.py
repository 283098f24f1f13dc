"""Predictions, snapshots and the learning rate, in both isolations."""

import asyncio
import weakref

import pytest
import torch
from helpers import assert_same, forever, plain_loop, scalar_recipe, server, stream, values
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

from asynctrain import (
    EpochEnded,
    Latch,
    Orchestrator,
    PostUpdate,
    PreUpdate,
    RunEnded,
    StateError,
    hook,
    observer,
)
from asynctrain.runtime.executor import Executor
from asynctrain.testing import Gate, Recorder, tiny_data, tiny_recipe

X = tiny_data(1, seed=9)[0][0]


@pytest.mark.sampled(2)
async def test_none_of_1000_predictions_is_torn_and_training_is_unchanged(orchestrate):
    async def predict():
        return [await run.predict(X) for _ in range(250)]

    recipe, data = tiny_recipe(), tiny_data(50)
    async with orchestrate(recipe, seed=0).open_run(data, max_steps=10**9) as run:
        answers = [
            one for some in await asyncio.gather(*(predict() for _ in "abcd")) for one in some
        ]
    result = await run.wait()

    torch.manual_seed(0)
    model = recipe.model()
    optimizer, expected = recipe.optimizer(model), [model.eval()(X)]
    for step in range(result.steps):
        optimizer.zero_grad()
        recipe.loss(model.train(), data[step % 50]).value.backward()
        optimizer.step()
        expected.append(model.eval()(X))
    assert all(torch.equal(answer.output, expected[answer.step]) for answer in answers)
    assert len({answer.step for answer in answers}) > 20
    assert_same(result.model, model)


async def test_serving_works_at_step_0_paused_starved_and_after_the_end(orchestrate):
    async def check(step):
        answer, snapshot = await run.predict(torch.ones(1)), await run.snapshot()
        assert (answer.output.item(), answer.step) == (-step, step)
        assert (snapshot.model.w.item(), snapshot.step) == (-step, step)
        assert not (snapshot.model.training or answer.output.requires_grad)

    async with orchestrate().open_run(stream(values(1, 1), forever), paused=True) as run:
        await check(0)
        await run.resume()
        await run.wait_for_step(2)
        await check(2)
        with pytest.raises(TypeError, match="forward"):
            await run.predict((1, 2, 3))
        assert (await run.predict({"x": torch.ones(1).numpy()})).output.item() == -2
        assert (await run.predict((torch.ones(1),))).output.item() == -2
    await check(2)
    for call in (run.set_learning_rate(1), run.save("unused")):
        with pytest.raises(StateError, match="too late"):
            await call


async def test_max_lag_answers_from_an_older_copy_without_waiting(orchestrate):
    gate = Gate(PreUpdate, step=3)
    async with orchestrate(plugins=[gate]).open_run(values(1, 1, 1), paused=True) as run:
        await run.snapshot()
        await run.resume()
        await gate.reached()
        assert (await run.predict(torch.ones(1), max_lag=2)).step == 0
        fresh, cancelled = (asyncio.create_task(run.snapshot(max_lag=1)) for _ in "ab")
        assert not (await asyncio.wait([fresh, cancelled], timeout=0.1))[0]
        cancelled.cancel()
        gate.open()
        assert (await fresh).step == 3


async def test_predictions_that_arrive_together_share_one_snapshot():
    class Telling(nn.Linear):
        def forward(self, x):
            return super().forward(x) if self.training else self

    orchestrator = Orchestrator(scalar_recipe(model=lambda: Telling(1, 1)))
    async with orchestrator.open_run(values(0.001), max_steps=10**9) as run:
        await run.wait_for_step(1)
        answers = await asyncio.gather(*(run.predict(None) for _ in range(50)))
    assert len({id(answer.output) for answer in answers}) == 1


async def test_a_model_that_draws_in_eval_mode_disturbs_nothing():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.randn_like(x))

    recipe, before = tiny_recipe(model=lambda: Noisy(4, 3)), torch.get_rng_state()
    async with Orchestrator(recipe, seed=0).open_run(tiny_data(), epochs=20) as run:
        while run.state == "running":
            await run.predict(X, max_lag=5)
    assert torch.equal(torch.get_rng_state(), before)
    assert_same((await run.wait()).model, plain_loop(recipe, tiny_data(), epochs=20))


async def test_an_observer_of_the_end_can_predict():
    answers = []

    @observer(RunEnded)
    async def last(event, ctx):
        answers.append(await run.predict(torch.ones(1)))

    async with Orchestrator(scalar_recipe(), plugins=[last]).open_run(values(1, 1)) as run:
        await run.wait()
    assert [answer.output.item() for answer in answers] == [-2]


def two_groups(model):
    return torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.01}], 0.1)


@pytest.mark.parametrize(
    "scheduler",
    [lambda o: LambdaLR(o, lambda step: 0.9**step), lambda o: OneCycleLR(o, [0.1, 0.01], 10)],
    ids=["LambdaLR", "OneCycleLR"],
)
async def test_a_set_rate_holds_keeps_the_ratio_and_survives_a_resume(
    orchestrate, scheduler, tmp_path
):
    recipe = scalar_recipe(model=lambda: nn.Linear(1, 1), optimizer=two_groups, scheduler=scheduler)
    plain, first, second = Recorder(PostUpdate), Recorder(PostUpdate), Recorder(PostUpdate)
    await Orchestrator(recipe, plugins=[plain]).fit(values(1), max_steps=8)
    async with orchestrate(recipe, plugins=[first]).open_run(stream(values(1, 1), forever)) as run:
        await run.wait_for_step(2)
        start = (await run.snapshot()).model
        await run.set_learning_rate(0.5)
        await run.save(tmp_path)
    result = await Orchestrator(recipe, plugins=[second]).fit(
        stream(values(*[1] * 6)), resume_from=tmp_path
    )
    scheduled, rates = [e.lr for e in plain.events[2:]], [e.lr for e in second.events]
    assert rates[0] == 0.5 and rates == pytest.approx([0.5 * lr / scheduled[0] for lr in scheduled])
    moved = start.weight - result.model.weight, start.bias - result.model.bias
    assert (moved[0] / moved[1]).item() == pytest.approx(10, rel=1e-4)


async def test_the_rate_cannot_be_set_while_the_schedule_is_at_zero(orchestrate):
    recipe = scalar_recipe(scheduler=lambda optimizer: LambdaLR(optimizer, lambda step: step / 10))
    async with orchestrate(recipe).open_run(values(1), paused=True) as run:
        with pytest.raises(StateError, match="warm-up"):
            await run.set_learning_rate(0.1)
        with pytest.raises(ValueError, match="lr must be"):
            await run.set_learning_rate(-1)
        assert run.state == "paused"


@pytest.mark.parametrize("replica", [None, 0])
@pytest.mark.parametrize(("kind", "rates"), [(PreUpdate, [1, 0.5, 0.5]), (PostUpdate, [1, 1, 0.5])])
async def test_a_hook_sets_the_rate_of_every_replica_from_one_update(kind, rates, replica):
    halve = hook(kind, every=2, replica=replica)(lambda event, ctx: ctx.set_learning_rate(0.5))
    meet, recorder = hook(kind)(lambda event, ctx: ctx.all_gather(None)), Recorder(PostUpdate)
    orchestrator = Orchestrator(
        scalar_recipe(), replicas=2, plugins=[server(), halve, meet, recorder]
    )
    assert (await orchestrator.fit(values(*[1] * 6))).model.w.item() == -sum(rates)
    for each in (0, 1):
        assert [event.lr for event in recorder.of(PostUpdate, replica=each)] == rates


async def test_a_hook_that_changes_the_weights_within_a_step_ends_its_snapshot():
    looked, reopened = Latch(), Latch()

    class Batches:
        async def __aiter__(self):
            if looked.is_open:
                reopened.count_down()
                await asyncio.Event().wait()
            yield torch.ones(1)
            await looked.wait()

    change = hook(EpochEnded)(lambda event, ctx: ctx.model.w.data.add_(10))
    async with Orchestrator(scalar_recipe(), plugins=[change]).open_run(Batches(), epochs=2) as run:
        await run.wait_for_step(1)
        assert (await run.snapshot()).model.w.item() == -1
        looked.count_down()
        await reopened.wait()
        assert (await run.snapshot()).model.w.item() == 9


async def test_an_ended_run_does_not_copy_a_model_that_the_next_run_is_training():
    orchestrator = Orchestrator(scalar_recipe(model=scalar_recipe().model()))
    async with orchestrator.open_run(values(1)) as first:
        await first.wait()
    async with orchestrator.open_run(values(1), paused=True):
        with pytest.raises(StateError, match="in a live run"):
            await first.snapshot()


async def test_an_idle_thread_keeps_nothing_of_its_last_job():
    executor, model = Executor("test"), scalar_recipe().model()
    freed = Latch()
    weakref.finalize(model, freed.count_down)
    await executor.run(id, model)
    del model
    try:
        await freed.wait(5)
    finally:
        await executor.close()
    assert freed.is_open
