"""Nothing guesses what an output, a weight, a mask, an array or a metric's name means."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, scalar_recipe, values
from torch import nn

from asynctrain import (
    Arrays,
    Batch,
    EpochEnded,
    Inbox,
    Orchestrator,
    Partitions,
    PostUpdate,
    Recipe,
    accuracy,
    supervised,
)
from asynctrain.testing import Recorder, tiny_data
from asynctrain_plugins import Checkpointer, EarlyStopping, GradientAveraging, ReduceOnPlateau
from asynctrain_plugins.monitor import infer_mode

LOGITS, LABELS = torch.tensor([[-3.0], [-2.0], [-1.0], [2.0]]), torch.tensor([[0.0], [0], [0], [1]])


def scored(criterion, output, labels, metric=accuracy):
    return supervised(criterion, metrics={"m": metric})(nn.Identity(), (output, labels)).metrics[
        "m"
    ]


@pytest.mark.parametrize(
    ("criterion", "output"),
    [
        (nn.BCEWithLogitsLoss(), LOGITS / 9),
        (partial(F.binary_cross_entropy_with_logits, pos_weight=torch.ones(1)), LOGITS),
        (nn.BCELoss(), LOGITS.sigmoid()),
        (F.binary_cross_entropy, LOGITS.sigmoid()),
    ],
)
def test_the_criterion_says_whether_an_output_is_a_logit(criterion, output):
    assert scored(criterion, output, LABELS) == 1


def test_accuracy_asks_where_nothing_says_so():
    with pytest.raises(ValueError, match=r"threshold=0.5"):
        scored(F.mse_loss, LOGITS, LABELS)
    with pytest.raises(ValueError, match=r"threshold=0.5"):
        accuracy(LOGITS.sigmoid(), LABELS)
    assert scored(F.mse_loss, LOGITS.sigmoid(), LABELS, partial(accuracy, threshold=0.5)) == 1
    assert accuracy(LOGITS.sigmoid(), LABELS, threshold=0.5) == 1


def test_a_function_that_has_shown_logits_is_not_asked_about_a_later_batch():
    batches = [(LOGITS, LABELS), (torch.tensor([[0.3]]), torch.ones(1, 1))]
    assert [accuracy(*batch) for batch in batches] == [1, 1]


def test_accuracy_leaves_out_padding_and_takes_one_hot_images():
    labels = torch.tensor([[0, 1, 2, -100]])
    scores = F.one_hot(labels.clamp(min=0), 3).float()
    assert accuracy(scores, labels) == 1
    images = scores.movedim(-1, 1)[..., None]
    assert scored(F.cross_entropy, images + 5, images) == 1


def test_accuracy_asks_where_the_classes_are_if_they_could_be_in_two_places():
    labels = torch.tensor([[1, 2, 0]])
    with pytest.raises(ValueError, match="class_dim=-1"):
        accuracy(last := F.one_hot(labels).float(), labels)
    assert accuracy(last, labels, class_dim=-1) == scored(F.cross_entropy, last.mT, labels) == 1


@pytest.mark.parametrize("class_dim", [1, -1])
def test_a_mask_over_a_square_output_needs_class_dim_or_an_earlier_batch(class_dim):
    def batch(length):
        scores, labels = torch.randn(3, 4, length), torch.randint(4, (3, length))
        mask = torch.arange(length) < torch.tensor([[2], [3], [4]])
        expected = F.cross_entropy(scores, labels, reduction="none")[mask].mean()
        return Batch(scores.movedim(1, class_dim), labels, labels_mask=mask), expected

    (square, expected), loss, model = batch(4), supervised(F.cross_entropy), nn.Identity()
    with pytest.raises(ValueError, match=r"supervised\(criterion, class_dim=-1\)"):
        loss(model, square)
    loss(model, batch(5)[0])
    for knowing in (loss, supervised(F.cross_entropy, class_dim=class_dim)):
        torch.testing.assert_close(knowing(model, square).value, expected)


WEIGHTS = torch.tensor([1.0, 2.0, 10.0])


@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1),
        nn.NLLLoss(WEIGHTS, ignore_index=1),
        partial(F.cross_entropy, weight=WEIGHTS),
    ],
)
@pytest.mark.parametrize("replicas", [1, 2])
async def test_class_weights_add_up_to_one_large_batch(criterion, replicas):
    async def fit(size, **options):
        recipe = Recipe(
            model=copy.deepcopy(start),
            optimizer=lambda model: torch.optim.SGD(model.parameters(), 1.0),
            loss=supervised(criterion, metrics={"accuracy": accuracy}),
        )
        data, epochs = Arrays(x, y, batch_size=size), Recorder(EpochEnded)
        orchestrator = Orchestrator(recipe, plugins=[epochs, GradientAveraging()], **options)
        result = await orchestrator.fit(data, data, accumulate=2)
        return result, epochs.events[0].metrics

    x, y = tiny_data(1)[0][0], torch.tensor([0, 0, 0, 1, 2, 2, 2, 1])
    start = nn.Linear(4, 3)
    (whole, of_the_whole), (cut, of_the_cut) = (
        await fit(8),
        await fit(4 // replicas, replicas=replicas),
    )
    assert_same(cut.model, whole.model, 1e-5)
    assert cut.metrics == pytest.approx(whole.metrics) and of_the_cut == pytest.approx(of_the_whole)
    assert cut.samples == 8


def test_a_partial_that_sums_is_refused():
    with pytest.raises(ValueError, match='reduction="mean"'):
        supervised(partial(F.mse_loss, reduction="sum"))


@pytest.mark.parametrize(
    ("name", "mode"),
    {
        "val/accuracy": "max",
        "error_cases/accuracy": None,
        "error_detection_f1": "max",
        "lossless_accuracy": "max",
        "logloss": "min",
        "error_cases/score": None,
        "neg_log_loss": None,
        "1-accuracy": None,
        "accuracy_drop": None,
        "reward_std": None,
    }.items(),
)
def test_a_name_decides_only_where_it_is_certain(name, mode):
    assert infer_mode(name) == mode


@pytest.mark.parametrize("kind", [EarlyStopping, ReduceOnPlateau, Checkpointer])
async def test_an_unknown_name_needs_a_mode(kind, tmp_path):
    plugin = kind(tmp_path, best="score") if kind is Checkpointer else kind("score")
    orchestrator = Orchestrator(scalar_recipe(), plugins=[plugin, updates := Recorder(PostUpdate)])
    with pytest.raises(ValueError, match='mode="max"'):
        await orchestrator.fit(values(1), values(1))
    assert not updates.events


MASKED = np.ma.masked_array(np.ones((2, 1), "float32"), [[True], [False]])


@pytest.mark.parametrize(
    "source",
    [
        lambda: [MASKED],
        lambda: Arrays(MASKED, batch_size=1),
        lambda: Partitions([0], load=lambda part: (MASKED, None), batch_size=1),
    ],
)
async def test_a_masked_array_is_refused(source):
    with pytest.raises(TypeError, match=r"losing its mask.*filled"):
        await Orchestrator(scalar_recipe()).fit(source())


async def test_a_masked_sample_fails_its_own_ticket():
    async with Orchestrator(scalar_recipe()).open_run(inbox := Inbox()):
        with pytest.raises(TypeError, match="losing its mask"):
            await (await inbox.put(MASKED)).trained()


async def test_an_array_of_the_other_byte_order_or_with_nothing_masked_keeps_its_values():
    data = [np.array([1.0], ">f4"), np.ma.masked_array(np.array([2.0], "float32"))]
    assert (await Orchestrator(scalar_recipe()).fit(data)).model.w == -3


async def test_a_frames_large_integers_are_not_rounded():
    frame = pd.DataFrame({"id": [2**53 + 1], "x": [0.5]})
    with pytest.raises(ValueError, match="the column 'id' has integers that float64 would round"):
        await Orchestrator(scalar_recipe()).fit(
            Partitions([0], load=lambda part: (frame, None), batch_size=1)
        )
