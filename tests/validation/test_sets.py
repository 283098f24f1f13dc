"""Several validation sets, the check before training, and outputs outside any run."""

import asyncio
from contextlib import aclosing
from datetime import timedelta

import pytest
import torch
import torch.nn.functional as F
from helpers import Boom, assert_same, scalar_recipe, stream, values, weights
from torch import nn
from torchmetrics.classification import MulticlassAUROC

from asynctrain import (
    Arrays,
    Batch,
    EpochEnded,
    Loss,
    Orchestrator,
    Partitions,
    PostUpdate,
    Validation,
    list_checkpoints,
)
from asynctrain.testing import Gate, Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, EarlyStopping, GradientAveraging


class Again:
    def __init__(self, batches):
        self.batches = batches

    def __aiter__(self):
        return stream(self.batches)


def scores(result):
    return [(event.step, dict(event.metrics)) for event in result.history]


async def test_sets_that_are_due_together_share_an_event(orchestrate):
    sets = {
        "news": Again(values(1)),
        "code": Validation(Again(values(10)), every=2),
        "own": Validation(values(1), every=4, score=lambda model, batches: {"w": model.w}),
    }
    result = await orchestrate().fit(values(1, 1, 1), sets, max_steps=7)
    assert scores(result) == [
        (2, {"code/loss": -20}),
        (3, {"news/loss": -3}),
        (4, {"code/loss": -40, "own/w": -4}),
        (6, {"code/loss": -60}),
        (6, {"news/loss": -6}),
        (7, {"news/loss": -7, "code/loss": -70, "own/w": -7}),
    ]
    assert await orchestrate().evaluate(sets, model=result.model) == result.metrics


@pytest.mark.parametrize("background", [True, False])
async def test_the_final_weights_are_scored_once_by_each_set(background):
    sets = {"a": values(1), "b": Validation(values(2), every=3, background=background)}
    result = await Orchestrator(scalar_recipe()).fit(values(1, 1, 1), sets)
    assert scores(result) == [(3, {"b/loss": -6}), (3, {"a/loss": -3})]


async def test_scores_that_were_waiting_at_a_checkpoint_arrive_after_the_resume(tmp_path):
    gate = Gate()

    def fit(*plugins, hold=bool):
        slow = Validation(values(1), every=1, score=lambda m, b: hold() or {"w": m.w})
        sets = {"slow": slow, "other": Validation(values(2), every=2)}
        orchestrator = Orchestrator(scalar_recipe(), plugins=plugins)
        return orchestrator.open_run(values(1, 1, 1), sets, resume_from=tmp_path)

    async with fit(hold=gate.hold) as run:
        await run.wait_for_step(3)
        await run.save(tmp_path)
        gate.open()
        whole = await run.wait()
    async with fit() as run:
        assert scores(await run.wait()) == scores(whole)


async def test_a_plugin_follows_one_sets_metric_and_is_refused_a_bare_name(tmp_path):
    sets = {
        "often": Validation(values(1), every=1),
        "errors": Validation(values(-1), every=3, background=False),
    }
    plugins = [EarlyStopping("errors/loss", patience=2), Checkpointer(tmp_path, best="errors/loss")]
    result = await Orchestrator(scalar_recipe(), plugins=plugins).fit(values(1), sets, max_steps=99)
    assert (result.steps, result.metrics) == (9, {"often/loss": -9, "errors/loss": 9})
    assert (await asyncio.to_thread(list_checkpoints, tmp_path))[0].path.name == "best-00000003"
    with pytest.raises(ValueError, match="'often/loss' or 'errors/loss'"):
        await Orchestrator(scalar_recipe(), plugins=[EarlyStopping("loss")]).fit(values(1), sets)
    for names in ({}, {"a/b": values(1)}, {1: values(1)}):
        with pytest.raises(ValueError, match="name each validation set"):
            await Orchestrator(scalar_recipe()).fit(values(1), names)


async def test_sets_may_be_partitions_or_go_by_the_clock():
    def parts(seed):
        return Partitions(range(2), load=lambda n: tiny_data(2, seed=seed)[n], batch_size=8)

    sets = {"a": parts(1), "b": parts(2), "c": Validation(parts(2), every=timedelta(hours=1))}
    orchestrator = Orchestrator(tiny_recipe())
    result = await orchestrator.fit(parts(0), sets)
    plain = await orchestrator.evaluate(tiny_data(2, seed=2), model=result.model)
    assert result.metrics["b/loss"] == result.metrics["c/loss"] == pytest.approx(plain["loss"])


async def test_a_check_tries_a_few_batches_and_leaves_no_trace():
    seen = []

    def loss(model, batch):
        seen.append(model.training)
        return tiny_recipe().loss(model, batch)

    def fit(check):
        orchestrator = Orchestrator(tiny_recipe(loss=loss), seed=0)
        return orchestrator.fit(tiny_data(2), Validation(tiny_data(5), check=check))

    checked, plain = await fit(2), await fit(0)
    assert seen[:9] == [False] * 2 + [True] * 2 + [False] * 5
    assert_same(checked.model, plain.model)
    assert checked.history == plain.history == (await fit(99)).history


async def test_a_check_finds_a_fault_before_the_first_update(orchestrate):
    recorder = Recorder(PostUpdate)
    with pytest.raises(AttributeError, match="numel|str"):  # noqa: RUF043
        await orchestrate(
            scalar_recipe(validation_loss=lambda m, b: b.numel()), plugins=[recorder]
        ).fit(values(1), Validation(["text"], check=1))
    assert not recorder.events
    with pytest.raises(ValueError, match="used up after one pass"):
        await orchestrate().fit(values(1), Validation(stream(values(1)), check=1))


def with_auroc(metric):
    def loss(model, batch):
        output, labels = model(batch[0]), batch[1]
        scores = {"auroc": (metric, output.softmax(1), labels)}
        return Loss(F.cross_entropy(output, labels), len(output), scores)

    return tiny_recipe(model=lambda: nn.Linear(4, 3), loss=loss)


@pytest.mark.filterwarnings("ignore:No (positive|negative) samples")
def test_a_custom_loss_feeds_a_metric_object_over_all_processes(children):
    x, y = tiny_data(1, batch_size=60)[0]
    x, y = x[y.argsort()], y.sort().values

    async def rank(parent):
        recorder, metric = Recorder(EpochEnded), MulticlassAUROC(3)
        own = [] if parent.rank == 2 else list(Arrays(x, y, batch_size=4))[parent.rank :: 2]
        plugins = [GradientAveraging(), recorder]
        result = await Orchestrator(
            with_auroc(metric), distributed=True, plugins=plugins, seed=0
        ).fit(own, own)
        assert "auroc" in recorder.events[0].metrics and not metric.update_count
        return result.metrics["auroc"], MulticlassAUROC(3)(result.model(x), y).item()

    for got, expected in children.job(rank, size=3):
        assert got == pytest.approx(expected)


async def test_a_metric_object_without_its_inputs_is_refused_by_name():
    recipe = scalar_recipe(loss=lambda m, b: Loss(m(b).mean(), 1, {"auroc": MulticlassAUROC(3)}))
    with pytest.raises(TypeError, match=r"'auroc': \(metric, output, labels\)"):
        await Orchestrator(recipe).fit(values(1))


class TwoInputs(nn.Linear):
    def forward(self, x, shift):
        return super().forward(x + shift)


@pytest.mark.parametrize("form", ["pairs", "a Batch", "inputs", "a stream", "a custom loss"])
async def test_predict_gives_each_batchs_output_in_eval_mode(form):
    model, data = tiny_recipe().model(), tiny_data(3)
    sources = {"a Batch": [Batch(*b) for b in data], "inputs": [x.numpy() for x, _ in data]}
    source = stream(data) if form == "a stream" else sources.get(form, data)
    recipe = scalar_recipe() if form == "a custom loss" else tiny_recipe()
    before = weights(model)
    outputs = [each async for each in Orchestrator(recipe).predict(source, model=model)]
    assert model.training and not outputs[0].requires_grad
    assert_same(model, before)
    assert_same(outputs, [model.eval()(x) for x, _ in data])


async def test_predict_passes_both_of_a_pair_to_a_model_that_needs_two():
    model, x = TwoInputs(4, 3), tiny_data(1)[0][0]
    (output,) = [each async for each in Orchestrator(tiny_recipe()).predict([(x, x)], model=model)]
    assert_same(output, model(x, x))


async def test_predict_can_be_left_early_and_raises_a_failure_in_its_place(logs):
    def batches():
        yield from tiny_data(2)
        raise Boom

    orchestrator, outputs = Orchestrator(tiny_recipe()), []
    async with aclosing(orchestrator.predict(tiny_data(99))) as early:
        await anext(early)
    with pytest.raises(Boom):
        async for output in orchestrator.predict(batches()):
            outputs.append(output)
    with pytest.raises(RuntimeError, match=r"predict, on batch 1: float32\[2, 9\]"):
        await anext(orchestrator.predict([torch.ones(2, 9)]))
    assert len(outputs) == 2 and not logs
    await orchestrator.fit(tiny_data(1))
    with pytest.raises(ValueError, match=r"model=result\.model"):
        orchestrator.predict(tiny_data(1))
    await (unused := Orchestrator(tiny_recipe()).predict(tiny_data(1))).aclose()
    assert await anext(unused, None) is None


async def test_only_the_name_of_a_set_is_ignored_in_choosing_the_mode():
    validation = Validation(values(1), score=lambda model, batches: {"dice": model.w.abs()})
    orchestrator = Orchestrator(scalar_recipe(), plugins=[stopper := EarlyStopping("loss/dice")])
    with pytest.raises(ValueError, match='mode="max"'):
        await orchestrator.fit(values(1), validation)
    await orchestrator.fit(values(1), {"loss": validation}, epochs=3)
    assert stopper.best == 3
