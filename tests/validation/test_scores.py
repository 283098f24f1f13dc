"""No number is silently wrong: metric objects, the rows of a batch, and a metric's direction."""

import asyncio

import pytest
import torch
import torch.nn.functional as F
from helpers import messages, scalar_recipe, stop_at, values
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torchmetrics import PearsonCorrCoef
from torchmetrics.classification import (
    MulticlassAccuracy,
    MulticlassAUROC,
    MulticlassF1Score,
    MulticlassRecall,
)

from asynctrain import (
    Arrays,
    EpochEnded,
    GradientsReady,
    Loss,
    Orchestrator,
    PostUpdate,
    Validation,
    accuracy,
    hook,
    list_checkpoints,
    supervised,
)
from asynctrain.batch import agreed_rows
from asynctrain.testing import Recorder, tiny_data, tiny_recipe
from asynctrain.training import reports
from asynctrain_plugins import Checkpointer, GradientAveraging
from asynctrain_plugins.monitor import infer_mode

X, Y = tiny_data(1, batch_size=200)[0]
SORTED = X[Y.argsort()], Y.sort().values


class Pearson(PearsonCorrCoef):
    def update(self, output, labels):
        super().update(output[:, 0], labels.float())


class OfTheOpposite(MulticlassRecall):
    def forward(self, output, labels):
        return super().forward(-output, labels)


METRICS = {
    "auroc": lambda: MulticlassAUROC(3),
    "f1": lambda: MulticlassF1Score(3),
    "pearson": Pearson,
    "composed": lambda: MulticlassF1Score(3) * MulticlassAccuracy(3),
    "overridden": lambda: OfTheOpposite(3),
}


def still(loss):
    """A recipe whose model does not move, so that a whole epoch has one true score."""
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    return tiny_recipe(
        model=model, loss=loss, optimizer=lambda m: torch.optim.SGD(m.parameters(), 0)
    )


def measured(name, wrap=lambda loss: loss):
    metric = METRICS[name]()
    return still(wrap(supervised(F.cross_entropy, metrics={name: metric, "top": accuracy}))), metric


def truth(name, model, x, y):
    return pytest.approx(METRICS[name]()(model(x).detach(), y).item(), abs=1e-5)


@pytest.mark.parametrize("batch_size", [8, 200])
@pytest.mark.parametrize("name", METRICS)
async def test_a_metric_object_scores_the_whole_validation_set(name, batch_size):
    recipe, metric = measured(name)
    held_out = Arrays(*SORTED, batch_size=batch_size)
    result = await Orchestrator(recipe).fit([(X, Y)], held_out, epochs=2)
    scores = [await Orchestrator(recipe).evaluate(held_out), *(e.metrics for e in result.history)]
    assert [each[name] for each in scores] == [truth(name, recipe.model, X, Y)] * 3
    assert scores[0]["top"] == pytest.approx(accuracy(recipe.model(X), Y).item())
    assert not any(each.update_called for each in metric.modules())


async def test_a_loss_that_wraps_supervised_may_read_and_pass_on_its_metrics():
    def wrap(inner):
        def loss(model, batch):
            done = inner(model, batch)
            return Loss(done.value, done.weight, {**done.metrics, "half": done.metrics["f1"] / 2})

        return loss

    recipe, _ = measured("f1", wrap)
    scores = await Orchestrator(recipe).evaluate(Arrays(*SORTED, batch_size=8))
    assert scores["f1"] == truth("f1", recipe.model, X, Y) and 0 < scores["half"] < 0.5


@pytest.mark.parametrize("stop", [None, 1, 2])
@pytest.mark.parametrize("name", METRICS)
async def test_updates_and_epochs_are_scored_whole_over_replicas_and_a_resume(name, stop, tmp_path):
    recipe, _ = measured(name)
    events = []
    for more in [[stop_at(stop)], []] if stop else [[]]:
        recorder = Recorder(PostUpdate, EpochEnded)
        plugins = [GradientAveraging(), Checkpointer(tmp_path), recorder, *more]
        await Orchestrator(recipe, replicas=2, plugins=plugins).fit(
            Arrays(X, Y, batch_size=25), epochs=2, accumulate=2, resume_from=tmp_path
        )
        events += recorder.events
    first = next(e for e in events if isinstance(e, PostUpdate) and e.replica == 0)
    rows = [*range(25), *range(50, 75)]
    assert first.metrics[name] == truth(name, recipe.model, X[rows], Y[rows])
    epochs = [event.metrics[name] for event in events if isinstance(event, EpochEnded)]
    assert epochs == [truth(name, recipe.model, X, Y)] * 2


async def test_a_skipped_update_is_not_in_the_epochs_score():
    (recipe, _), recorder = measured("f1"), Recorder(EpochEnded)
    skip = hook(GradientsReady)(lambda event, ctx: event.step == 2 and ctx.skip_update())
    await Orchestrator(recipe, plugins=[skip, recorder]).fit(Arrays(X, Y, batch_size=100))
    assert recorder.events[0].metrics["f1"] == truth("f1", recipe.model, X[:100], Y[:100])


async def test_a_metric_that_would_keep_too_long_an_epoch_is_left_out_of_it(monkeypatch, logs):
    monkeypatch.setattr(reports, "_MAX_HELD", 2000)
    (recipe, _), recorder = measured("auroc"), Recorder(PostUpdate, EpochEnded)
    await Orchestrator(recipe, plugins=[recorder]).fit(Arrays(X, Y, batch_size=50), epochs=2)
    for event in recorder.events:
        assert ("auroc" in event.metrics) == isinstance(event, PostUpdate)
    (warning,) = messages(logs)
    assert "'auroc' keeps every batch" in warning


def images(count):
    return [torch.zeros(3, 2 + index, 2) for index in range(count)]


async def test_a_list_of_images_is_as_many_samples_as_it_is_long(logs):
    recipe = scalar_recipe(loss=lambda model, batch: batch[1].mean() + 0 * model.w)
    batches = [(images(4), torch.zeros(4)), (images(1), torch.tensor([10.0]))]
    recorder = Recorder(EpochEnded)
    result = await Orchestrator(recipe, plugins=[recorder]).fit(batches, batches)
    assert (result.metrics, recorder.events[0].metrics) == ({"loss": 2.0}, {"loss": 2.0})
    assert result.samples == 5 and not messages(logs)


FIVE = torch.zeros(5, 2)


@pytest.mark.parametrize(
    ("batch", "rows"),
    [
        ((images(5), [{"boxes": torch.zeros(n, 4)} for n in range(5)]), 5),
        ((images(5), [torch.tensor(1)] * 5), 5),
        ({"pixels": images(5), "labels": FIVE, "names": list("abcde"), "scale": torch.ones(())}, 5),
        ((tuple(images(5)), (0, 1, 0, 1, 1)), 5),
        (([FIVE, FIVE], [FIVE, FIVE]), 5),
        ([(FIVE, FIVE), (FIVE, FIVE)], 5),
        (([torch.zeros(n) for n in range(5)], FIVE), 5),
        ([(image, torch.tensor(0)) for image in images(5)], 5),
        ((pack_sequence([torch.zeros(3)] * 5), FIVE), 5),
        ((torch.zeros(7, 5), FIVE), None),
    ],
)
def test_the_rows_that_a_batchs_fields_agree_on(batch, rows):
    assert agreed_rows(batch) == rows


async def test_fields_that_disagree_are_refused_unless_the_loss_says_its_weight():
    batches = [(torch.zeros(7, 5), FIVE)] * 3
    await Orchestrator(scalar_recipe(loss=lambda model, batch: Loss(1 * model.w, 5))).fit(batches)
    with pytest.raises(TypeError, match=r"disagree.*Loss\(value, weight="):
        await Orchestrator(scalar_recipe(loss=lambda model, batch: 1 * model.w)).fit(batches)


def scoring(name):
    scores = iter([0.1, 0.9, 0.5])
    return Validation(values(1), every=1, score=lambda model, batches: {name: next(scores)})


@pytest.mark.parametrize(
    ("name", "mode", "best"),
    [
        ("exact_match", None, 0.9),
        ("reward", None, 0.9),
        ("psnr", None, 0.9),
        ("perplexity", None, 0.1),
        ("fitness", "max", 0.9),
    ],
)
async def test_the_best_score_is_kept(name, mode, best, tmp_path):
    saver = Checkpointer(tmp_path, best=name, mode=mode)
    await Orchestrator(scalar_recipe(), plugins=[saver]).fit(values(1, 1, 1), scoring(name))
    found = await asyncio.to_thread(list_checkpoints, tmp_path)
    assert [each.metrics[name] for each in found if not each.resumable] == [best]


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("max", "val/ExactMatch rougeL ndcg@10 pass@1 mean_return mAP_50 top5_acc win-rate"),
        ("min", "reward_loss wer val_rmse top1_error kl PPL"),
        (None, "score reward_kl_ratio mapping"),
    ],
)
def test_the_direction_that_a_name_shows(mode, names):
    assert {name: infer_mode(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


async def test_evaluate_after_fit_refuses_to_score_a_new_model():
    orchestrator = Orchestrator(tiny_recipe())
    await orchestrator.evaluate(tiny_data())
    result = await orchestrator.fit(tiny_data())
    await orchestrator.evaluate(tiny_data(), model=result.model)
    with pytest.raises(ValueError, match=r"model=result\.model"):
        await orchestrator.evaluate(tiny_data())
