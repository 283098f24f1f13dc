"""Everyone who looks at a step gets the same weights, and training does not notice."""

import asyncio
import shutil
import threading

import pytest
import safetensors.torch
import torch
from helpers import (
    ROOT,
    assert_same,
    checkpoints_in,
    scalar_recipe,
    server,
    values,
    weights,
)
from schedulefree import AdamWScheduleFree, SGDScheduleFree
from torch import nn

from asynctrain import (
    Latch,
    Orchestrator,
    Plugin,
    PreUpdate,
    Rollouts,
    Trainer,
    TrainerEnded,
    TrainerStarted,
    Validation,
    ValidationEnded,
    hook,
    load_checkpoint,
)
from asynctrain.testing import Gate, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, GradientAveraging, ParameterAveraging, WeightAverage

DATA, HELD_OUT = tiny_data(6), tiny_data(1, seed=1)
X = HELD_OUT[0][0]
FREE = {"optimizer": lambda model: AdamWScheduleFree(model.parameters(), lr=0.1)}
WAYS = {"schedule-free": (FREE, list), "average": ({}, lambda: [WeightAverage(0.5)])}
either_way = pytest.mark.parametrize("way", WAYS)


def by_hand(way, steps):
    """The model as it is to be shown after so many steps, and the weights that train."""
    recipe, averages = tiny_recipe(**WAYS[way][0]), {}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        optimizer = recipe.optimizer(model := recipe.model())
        getattr(optimizer, "train", bool)()
        for batch in DATA[:steps]:
            optimizer.zero_grad()
            recipe.loss(model, batch).value.backward()
            optimizer.step()
            for name, value in model.state_dict().items():
                if value.is_floating_point():
                    averages.setdefault(name, value.clone()).lerp_(value, 0.5)
    trained = weights(model)
    optimizer.eval() if way == "schedule-free" else model.load_state_dict(averages, strict=False)
    return model.eval(), trained


def orchestrator(way, *more, changes=None, **options):
    own, plugins = WAYS[way]
    recipe = tiny_recipe(**own | (changes or {}))
    return Orchestrator(recipe, seed=0, plugins=[*plugins(), *more], **options)


def loss_of(model):
    return tiny_recipe().loss(model, HELD_OUT[0]).value.item()


@either_way
async def test_every_way_of_looking_in_mid_run(way, isolation, tmp_path):
    looked, (shown, _) = Latch(), by_hand(way, 3)

    async def batches():
        for index, batch in enumerate(DATA):
            if index == 3:
                await looked.wait()
            yield batch

    async with orchestrator(way, isolation=isolation).open_run(batches()) as run:
        await run.wait_for_step(3)
        assert_same((await run.snapshot()).model, shown)
        assert_same((await run.call(weights)).output, shown)
        for predict in (run.predict, run.predictor(max_lag=0)):
            assert torch.equal((await predict(X)).output, shown(X))
        path = await run.save(tmp_path)
        looked.count_down()
        final, _ = by_hand(way, 6)
        assert_same((await run.wait()).model, final)
        assert torch.equal((await run.predict(X)).output, final(X))
    await asyncio.to_thread(load_checkpoint, path, loaded := tiny_recipe().model())
    assert_same(loaded, shown)
    assert_same(safetensors.torch.load_file(path / "model.safetensors"), shown)


def uncopyable():
    (model := tiny_recipe().model()).lock = threading.Lock()
    return model


@either_way
@pytest.mark.parametrize("how", ["background", "foreground", "on the model itself"])
async def test_validation_and_the_best_checkpoint(way, how, tmp_path):
    seen, changes = {}, {"model": uncopyable} if how == "on the model itself" else {}
    keep = hook(ValidationEnded)(lambda event, ctx: seen.update({event.step: weights(ctx.model)}))
    validation = Validation(HELD_OUT, every=2, background=how == "background", check=1)
    saver = Checkpointer(tmp_path, best="loss")
    result = await orchestrator(way, saver, keep, changes=changes).fit(DATA, validation)
    scores = {step: loss_of(by_hand(way, step)[0]) for step in (2, 4, 6)}
    assert [(each.step, each.metrics["loss"]) for each in result.history] == list(scores.items())
    assert_same(result.model, by_hand(way, 6)[0])
    (best,) = (each for each in await checkpoints_in(tmp_path) if not each.resumable)
    await asyncio.to_thread(load_checkpoint, best, loaded := tiny_recipe().model())
    assert_same(loaded, by_hand(way, best.step)[0])
    if not changes:
        assert_same(seen[2], by_hand(way, 2)[0])


@either_way
@pytest.mark.parametrize("kept", ["all", "trainable"])
async def test_a_resume_and_a_restore_take_the_weights_that_train(way, kept, tmp_path):
    await orchestrator(way, Checkpointer(tmp_path, weights=kept)).fit(DATA, max_steps=3)
    assert_same((await orchestrator(way).fit(DATA, resume_from=tmp_path)).model, by_hand(way, 6)[0])
    async with orchestrator(way).open_run(DATA, paused=True) as run:
        await run.restore(tmp_path)
        await run.edit(lambda ctx: assert_same(ctx.model, by_hand(way, 3)[1]))


@either_way
async def test_plays_get_the_weights_that_train(way):
    async def play(policy):
        assert_same((await policy.call(weights)).output, by_hand(way, policy.step)[1])
        return DATA[policy.step]

    assert_same(
        (await orchestrator(way).fit(Rollouts(play), max_steps=3)).model, by_hand(way, 3)[0]
    )


@either_way
async def test_a_run_that_is_torn_down_leaves_them_in_the_module(way):
    """Otherwise a later snapshot would write them into it for a moment."""
    gate, models = Gate(PreUpdate, step=4, blocking=False), []
    keep = hook(TrainerStarted)(lambda event, ctx: models.append(ctx.model))
    task = asyncio.create_task(orchestrator(way, gate, keep).fit(DATA))
    with gate:
        await gate.reached()
        while task.cancel():
            await asyncio.sleep(0)
    assert_same(models[0], by_hand(way, 3)[0])


@either_way
async def test_a_trainers_copies_and_the_hooks_at_its_end(way):
    ended = []
    keep = hook(TrainerEnded)(lambda event, ctx: ended.append(weights(ctx.model)))
    changes, plugins = WAYS[way]
    async with Trainer(tiny_recipe(**changes), seed=0, plugins=[keep, *plugins()]) as trainer:
        for step, batch in enumerate(DATA[:3], 1):
            await trainer.feed(batch)
            assert_same(await trainer.get_model(), by_hand(way, step)[0])
    assert_same(await trainer.get_model(), by_hand(way, 3)[0])
    assert_same(ended[0], by_hand(way, 3)[0])


@either_way
def test_a_job_scores_and_saves_them_and_resumes(way, children, tmp_path):
    async def rank(parent):
        def fit(*more, **options):
            job = orchestrator(way, GradientAveraging(), *more, distributed=True)
            return job.fit(DATA[parent.rank :: 2], Validation(HELD_OUT, every=2), **options)

        whole, first = await fit(), await fit(Checkpointer(tmp_path), max_steps=2)
        assert_same((await fit(resume_from=tmp_path)).model, whole.model)
        assert whole.history[0].metrics == first.metrics
        if not parent.rank:
            await asyncio.to_thread(load_checkpoint, tmp_path, loaded := tiny_recipe().model())
            assert_same(loaded, first.model)

    children.job(rank)


async def test_a_state_dict_that_a_hook_rewrites_has_them_too(tmp_path):
    def model():
        def double(module, state, prefix, metadata):
            state["twice"] = 2 * state["w"]

        (scalar := scalar_recipe().model()).register_state_dict_post_hook(double)
        return scalar

    plugins = [WeightAverage(0.5), Checkpointer(tmp_path)]
    await Orchestrator(scalar_recipe(model=model), plugins=plugins).fit(values(1, 1))
    saved = safetensors.torch.load_file(tmp_path / "step-00000002" / "model.safetensors")
    assert (saved["w"], saved["twice"]) == (-1.5, -3)


@pytest.mark.parametrize("steps", [1, 2, 50])
async def test_the_default_average_is_the_plain_mean_at_first(steps):
    result = await Orchestrator(scalar_recipe(), plugins=[WeightAverage()]).fit(
        values(*[1] * steps)
    )
    assert result.model.w.item() == pytest.approx(-(steps + 1) / 2)


async def test_an_average_of_format_3_goes_on_to_the_bits_of_its_own_release(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "v3-average", tmp_path / "saved")
    orchestrator = Orchestrator(scalar_recipe(), plugins=[WeightAverage()])
    result = await orchestrator.fit(values(1, 2, 3, 4, 5, 6), resume_from=folder)
    assert result.model.w.item().hex() == "-0x1.0cc9320000000p+0"


async def test_a_parameter_that_a_hook_replaces_gets_a_new_average():
    @hook(PreUpdate)
    def replace(event, ctx):
        if event.step == 3:
            ctx.model.w = nn.Parameter(torch.tensor(100.0))
            ctx.optimizer.add_param_group({"params": [ctx.model.w]})

    plugins = [replace, WeightAverage()]
    result = await Orchestrator(scalar_recipe(), plugins=plugins).fit(values(1, 1, 1, 1))
    assert result.model.w.item() == 99


@pytest.mark.parametrize("way", ["schedule-free", "average", "server"])
async def test_update_model_is_not_undone(way):
    free = {"optimizer": lambda model: SGDScheduleFree(model.parameters(), lr=0.001)}
    plugins = {"average": [WeightAverage()], "server": [server(optimizer=torch.optim.SGD)]}
    recipe = scalar_recipe(**free if way == "schedule-free" else {})
    async with Trainer(recipe, plugins=plugins.get(way, [])) as trainer:
        await trainer.feed(*values(0.001))
        await trainer.update_model({"w": torch.tensor(5.0)})
        for batch in values(0.001, 0.001):
            await trainer.feed(batch)
        assert (await trainer.get_model()).w.item() == pytest.approx(5, abs=0.01)


@pytest.mark.parametrize("sync", [ParameterAveraging, server])
async def test_a_sync_that_would_leave_the_optimizers_weights_behind_is_refused(sync):
    with pytest.raises(ValueError, match=r"AdamWScheduleFree keeps weights.*GradientAveraging"):
        await orchestrator("schedule-free", sync(), replicas=2).fit(DATA)


async def test_averaging_the_optimizers_state_too_keeps_the_replicas_alike():
    sync, twice = ParameterAveraging(optimizer_state=True), values(1, 3, 1, 3)
    recipe = scalar_recipe(optimizer=lambda model: SGDScheduleFree(model.parameters(), lr=0.1))
    together = await Orchestrator(recipe, replicas=2, plugins=[sync]).fit(twice)
    assert_same(together.model, (await Orchestrator(recipe).fit(values(2, 2))).model, 1e-6)


@pytest.mark.parametrize("shown", [{"v": torch.ones(())}, {"w": torch.ones(2)}])
async def test_a_plugin_that_shows_another_models_weights_is_named(shown):
    class Wrong(Plugin):
        def shown_weights(self, ctx):
            return shown

    with pytest.raises(ValueError, match="for another model") as caught:
        await Orchestrator(scalar_recipe(), plugins=[Wrong()]).fit(values(1))
    assert "Wrong.shown_weights" in caught.value.__notes__[0]
