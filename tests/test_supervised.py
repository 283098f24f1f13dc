from collections import UserDict, namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import scalar_recipe
from torch import nn

from asynctrain import Batch, Orchestrator, Trainer, accuracy, supervised
from asynctrain.testing import tiny_recipe
from asynctrain_plugins import Checkpointer


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.value = nn.Linear(5, 3), nn.Linear(5, 1)

    def forward(self, a, b):
        both = torch.cat([a, b], -1)
        return self.classes(both), self.value(both)


def test_several_inputs_and_outputs_with_a_criterion_and_a_mask_each():
    model, a, b = TwoHeads(), torch.randn(4, 2), torch.randn(4, 3)
    labels, keep = (torch.tensor([0, 1, 2, 0]), torch.randn(4, 1)), torch.tensor([1, 0, 1, 0])
    loss = supervised([F.cross_entropy, F.mse_loss], metrics={"accuracy": accuracy})
    got = loss(model, Batch((a, b), labels, labels_mask=(None, keep)))
    scores, value = model(a, b)
    assert got.value == F.cross_entropy(scores, labels[0]) + F.mse_loss(value[::2], labels[1][::2])
    assert got.weight == 4
    assert got.metrics["accuracy"] == accuracy(scores, labels[0])


def test_a_mapping_of_features_goes_by_keyword():
    model, a, b = TwoHeads(), torch.randn(4, 2), torch.randn(4, 3)
    labels = (torch.randn(4, 3), torch.randn(4, 1))
    loss = supervised(F.mse_loss)
    assert loss(model, ({"b": b, "a": a}, labels)).value == loss(model, ((a, b), labels)).value


@pytest.mark.parametrize("classes_second", [False, True])
def test_masked_tokens_count_for_nothing_whatever_they_hold(classes_second):
    loss = supervised(F.cross_entropy, metrics={"accuracy": accuracy})
    # In the second batch there are as many tokens as classes, so both layouts would fit.
    for tokens in (5, 3):
        scores, labels = torch.randn(2, tokens, 3), torch.randint(3, (2, tokens))
        mask = torch.arange(tokens) < torch.tensor([[2], [1]])
        expected = F.cross_entropy(scores[mask], labels[mask])
        scores[~mask], labels[~mask] = torch.nan, 999
        output = scores.movedim(-1, 1) if classes_second else scores
        got = loss(nn.Identity(), Batch(output, labels, labels_mask=mask.float()))
        assert (got.value, got.weight) == (expected, 3)


@pytest.mark.parametrize(
    "criterion", [F.cross_entropy, nn.CrossEntropyLoss(), partial(F.nll_loss, ignore_index=-100)]
)
def test_labels_that_the_criterion_ignores_weigh_nothing(criterion):
    loss = supervised(criterion, metrics={"accuracy": accuracy})
    scores, labels = torch.eye(4), torch.tensor([0, -100, -100, 3])
    got = loss(nn.Identity(), (scores, labels))
    assert (got.value, got.weight, got.metrics) == (criterion(scores, labels), 2, {"accuracy": 1})
    assert loss(nn.Identity(), (scores[1:3], labels[1:3])).weight == 0
    assert loss(nn.Identity(), Batch(scores, labels, None, torch.tensor([0, 1, 1, 1]))).weight == 1


def test_masked_features_are_blanked_and_the_mask_is_passed_to_a_model_that_asks():
    class Pool(nn.Module):
        def forward(self, x, features_mask):
            return x.sum(1) / features_mask.sum(1, keepdim=True)

    x, mask = torch.tensor([[[2.0], [4.0], [torch.nan]]]), torch.tensor([[1, 1, 0]])
    loss = supervised(F.l1_loss)
    assert loss(Pool(), Batch(x, torch.zeros(1, 1), mask)).value == 3
    assert loss(nn.Flatten(), Batch(x, torch.zeros(1, 3), mask)).value == 2


@pytest.mark.parametrize(
    ("output", "labels", "expected"),
    [
        ([[2.0, 1.0], [0.0, 1.0]], [0, 0], 0.5),
        ([[2.0, 1.0], [0.0, 1.0]], [[1.0, 0.0], [0.0, 1.0]], 1.0),
        ([[-1.0, 1.0, 2.0]], [[0.0, 1.0, 1.0]], 1.0),
        ([[1.0], [-1.0], [3.0], [2.0]], [1.0, 0.0, 0.0, 1.0], 0.75),
        ([[[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]], [[0, 2]], 1.0),
        ([[[1.0, 0.0], [0.0, 0.0], [0.0, 1.0]]], [[0, 1]], 0.5),
    ],
)
def test_accuracy(output, labels, expected):
    assert accuracy(torch.tensor(output), torch.tensor(labels)) == expected


@pytest.mark.parametrize(
    ("batch", "advice"),
    [
        (torch.ones(2, 2), r"got float32\[2, 2\].*Arrays\(x, y"),
        ({"x": torch.ones(2)}, r"\(features, labels\).*got dict\(x=float32\[2\]\)"),
        ((torch.ones(2), (torch.ones(2), torch.ones(2))), "1 output.*2 label"),
        (Batch(torch.ones(2), torch.ones(2), None, torch.ones(3)), "labels_mask.*does not fit"),
    ],
)
def test_a_batch_of_the_wrong_form_is_described(batch, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        supervised(F.mse_loss)(nn.Identity(), batch)


async def test_any_nest_keeps_its_types_and_its_arrays_become_tensors():
    @dataclass(frozen=True)
    class Record:
        pair: tuple
        text: np.ndarray

    Pair = namedtuple("Pair", "backwards frozen")
    frozen = np.broadcast_to(np.float32(1), (3,))
    batch = UserDict(record=Record(Pair(np.arange(3.0)[::-1], frozen), np.array(["a"])), n=7)
    seen = []

    def loss(model, batch):
        seen.append(batch)
        return model(batch["record"].pair.frozen).mean()

    async with Trainer(scalar_recipe(loss=loss)) as trainer:
        assert (await trainer.feed(batch)).weight == 3
    (got,) = seen
    assert type(got) is UserDict and got["n"] == 7 and got["record"].text is batch["record"].text
    assert torch.equal(got["record"].pair.backwards, torch.tensor([2.0, 1.0, 0.0]).double())
    assert batch["record"].pair.frozen is frozen


async def test_a_resumed_run_remembers_where_an_earlier_batch_had_its_classes(tmp_path):
    def masked(length):
        mask = torch.ones(4, length)
        return Batch(torch.randn(4, length, 5), torch.randint(3, (4, length)), labels_mask=mask)

    def fit(**options):
        loss = supervised(lambda *given: F.cross_entropy(*given), metrics={"accuracy": accuracy})
        recipe = tiny_recipe(model=lambda: nn.Linear(5, 3), loss=loss)
        plugins = [Checkpointer(tmp_path)] if options else []
        return Orchestrator(recipe, seed=0, plugins=plugins).fit(data, **options)

    data = [masked(6), masked(3)]  # With three classes, the second fits either way.
    unbroken = await fit()
    await fit(max_steps=1)
    resumed = await fit(resume_from=tmp_path)
    assert resumed.steps == 2 and torch.equal(resumed.model.weight, unbroken.model.weight)
