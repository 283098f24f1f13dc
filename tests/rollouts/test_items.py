"""Rollouts that have items, and so epochs."""

import asyncio
import random
from collections import Counter

import pandas as pd
import pytest
import torch
from helpers import assert_same, forever, messages, stop_at, tallies, tally_recipe

from asynctrain import CheckpointError, EpochEnded, Orchestrator, PostUpdate, Rollouts
from asynctrain.testing import Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, GradientAveraging


def counting_recipe(trained):
    def loss(model, batch):
        trained.append(batch.item())
        return tally_recipe().loss(model, batch)

    return tally_recipe(loss=loss)


async def play(policy, item):
    for _ in range(item * 7 % 5):
        await policy.call(id)
    return None if item % 4 == 3 else tallies(item)[0]


KEPT = [item for item in range(21) if item % 4 != 3]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(2)
async def test_each_item_is_trained_once_in_each_epoch_across_stops_and_kills(seed, tmp_path):
    draw, trained = random.Random(seed), []
    options = {"workers": draw.choice([1, 3]), "max_staleness": draw.choice([0, 2])}
    rollouts = Rollouts(play, items=range(21), shuffle=seed % 2 == 0, **options)
    size, replicas, step = draw.choice([1, 3]), draw.choice([1, 2]), 0
    while True:
        step += draw.randint(1, 7)
        plugins = [Checkpointer(tmp_path, every=1, keep=9), stop_at(step), GradientAveraging()]
        orchestrator = Orchestrator(counting_recipe(trained), replicas=replicas, plugins=plugins)
        result = await orchestrator.fit(rollouts, epochs=3, accumulate=size, resume_from=tmp_path)
        if result.reason == "finished":
            break
    epochs = [trained[start : start + len(KEPT)] for start in range(0, len(trained), len(KEPT))]
    assert list(map(sorted, epochs)) == [KEPT] * 3
    assert not rollouts.shuffle or epochs[0] != epochs[1]


async def test_a_checkpoint_from_mid_run_has_played_items_played_again(orchestrate, tmp_path):
    rollouts = Rollouts(play, items=range(21), workers=4, max_staleness=3)
    plugins = [Checkpointer(tmp_path, every=3, keep=99), seen := Recorder(PostUpdate, EpochEnded)]
    await orchestrate(tally_recipe(), plugins=plugins).fit(rollouts, epochs=2)
    assert [each.step for each in seen.of(EpochEnded)] == [16, 32]
    assert sum(each.metrics["dropped"] for each in seen.of(PostUpdate)) in (9, 10)
    for step in (6, 21):
        start = tmp_path / f"step-{step:08d}"
        result = await orchestrate(tally_recipe()).fit(rollouts, epochs=2, resume_from=start)
        assert result.model.weight[0].tolist() == [-2 * (item in KEPT) for item in range(64)]


async def test_a_seeded_run_resumes_exactly(tmp_path):
    async def noisy(policy, item):
        scores = (await policy.predict(x := item[0] + torch.randn(8, 4))).output
        return None if torch.rand(()) < 0.3 else (x + scores.mean(), item[1])

    def fit(*plugins, **options):
        rollouts = Rollouts(noisy, items=tiny_data(6), shuffle=True)
        return Orchestrator(tiny_recipe(), plugins=plugins, seed=0).fit(
            rollouts, epochs=3, **options
        )

    whole = await fit(Checkpointer(tmp_path, every=1, keep=99))
    for step in range(1, whole.steps, 2):
        assert_same((await fit(resume_from=tmp_path / f"step-{step:08d}")).model, whole.model)


async def in_a_job(parent, folder, stop):
    plugins = [GradientAveraging(), Checkpointer(folder), stop_at(stop)]
    orchestrator = Orchestrator(counting_recipe(trained := []), distributed=True, plugins=plugins)
    rollouts = Rollouts(play, items=range(21), shuffle=True, workers=2, max_staleness=1)
    await orchestrator.fit(rollouts, epochs=2, resume_from=folder)
    assert not messages(parent.logs)[1:]  # The one is about the global batch.
    return trained


@pytest.mark.parametrize("sizes", [(2, 3, 2), pytest.param((2, 2, 1), marks=pytest.mark.slow)])
def test_a_job_divides_the_items_however_its_size_changes(sizes, children, tmp_path):
    trained = Counter()
    for size, stop in zip(sizes, (2, 4, 99), strict=True):
        for own in children.job(in_a_job, tmp_path, stop, size=size):
            trained.update(own)
    assert trained == Counter(KEPT * 2)


async def test_a_play_that_outlasts_its_timeout_is_cancelled_and_dropped(orchestrate):
    async def slow(policy, item):
        try:
            await (forever() if item < 2 else asyncio.sleep(0))
        except asyncio.CancelledError:
            cancelled.append(item)
            if item:
                raise
        return tallies(item)[0]

    cancelled, rollouts = [], Rollouts(slow, items=range(3), timeout=0.3)
    result = await orchestrate(tally_recipe(), plugins=[seen := Recorder(PostUpdate)]).fit(rollouts)
    assert result.model.weight[0, :3].tolist() == [0, 0, -1] and cancelled == [0, 1]
    assert [each.metrics["dropped"] for each in seen.events] == [2]


async def test_an_epoch_may_drop_everything(logs):
    async def late(policy, item):
        played.append(item)
        return tallies(item)[0] if len(played) > 2 else None

    played = []
    result = await Orchestrator(tally_recipe()).fit(Rollouts(late, items=[0, 1]), epochs=2)
    assert (played, result.steps) == ([0, 1, 0, 1], 2)
    assert messages(logs) == ["every play of an epoch has given nothing"]


async def test_a_resume_with_other_items_is_refused_in_mid_epoch(tmp_path):
    orchestrator = Orchestrator(tally_recipe(), plugins=[Checkpointer(tmp_path)])
    await orchestrator.fit(Rollouts(play, items=range(9)), max_steps=2)
    with pytest.raises(CheckpointError, match="epoch of 9 items, and Rollouts has 5"):
        await orchestrator.fit(Rollouts(play, items=range(5)), resume_from=tmp_path)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"items": iter([1])}, "must be a sequence"),
        ({"items": "text"}, "must be a sequence"),
        ({"items": pd.DataFrame({"a": [1]})}, "must be a sequence"),
        ({"items": []}, "empty"),
        ({"items": [1], "timeout": 0}, "timeout"),
        ({}, r"async def play\(policy\)"),
    ],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        Rollouts(play, **options)
