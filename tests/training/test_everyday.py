"""Schedulers by epoch, recorded scalars, the gradients' norm, and a checkpoint's metadata."""

import asyncio
import json

import pytest
import torch
from helpers import messages, scalar_recipe, server, stop_at, values
from torch.optim.lr_scheduler import StepLR

from asynctrain import (
    CheckpointError,
    EpochEnded,
    GradientsReady,
    Orchestrator,
    Plugin,
    PostUpdate,
    PreUpdate,
    Recorded,
    RunStarted,
    Trainer,
    hook,
    list_checkpoints,
    observer,
)
from asynctrain.testing import Recorder, check_plugin
from asynctrain_plugins import Checkpointer, GradientAveraging, MetricsLog

HALVING = {"scheduler": lambda optimizer: StepLR(optimizer, 1, 0.5), "scheduler_interval": "epoch"}


@pytest.mark.parametrize("stop", [None, 2, 3, 4])
async def test_a_scheduler_by_epoch_steps_once_in_each_even_across_a_resume(tmp_path, stop):
    recorder = Recorder(PostUpdate)
    for plugins in ([stop_at(stop)], []):
        plugins += [Checkpointer(tmp_path), recorder]
        orchestrator = Orchestrator(scalar_recipe(**HALVING), plugins=plugins)
        await orchestrator.fit(values(1, 1, 1), epochs=3, resume_from=tmp_path)
    assert [event.lr for event in recorder.events] == [1] * 3 + [0.5] * 3 + [0.25] * 3
    with pytest.raises(CheckpointError, match="StepLR by epoch, not StepLR"):
        by_update = scalar_recipe(**HALVING | {"scheduler_interval": "update"})
        await Orchestrator(by_update).fit(values(1), resume_from=tmp_path)


@pytest.mark.parametrize("sync", [GradientAveraging, lambda: server(staleness=None)])
async def test_every_replica_has_the_epochs_rate(sync):
    recorder = Recorder(PostUpdate)
    orchestrator = Orchestrator(scalar_recipe(**HALVING), replicas=2, plugins=[sync(), recorder])
    await orchestrator.fit(values(1, 1, 1), epochs=3)
    assert {(event.epoch, event.lr) for event in recorder.events} == {(1, 1), (2, 0.5), (3, 0.25)}


async def test_where_there_are_no_epochs_that_is_said():
    with pytest.raises(ValueError, match="a Trainer has no epochs"):
        Trainer(scalar_recipe(**HALVING))
    with pytest.raises(ValueError, match='"update" or "epoch"; got \'step\''):
        scalar_recipe(scheduler_interval="step")
    with pytest.raises(ValueError, match="only one epoch"):
        await Orchestrator(scalar_recipe(**HALVING)).fit(iter(values(1)))


async def test_grad_norm_is_the_norm_before_clipping():
    for clip_norm, expected in ((0.5, [3, 0.25]), (None, [None, None])):
        async with Trainer(scalar_recipe(clip_norm=clip_norm)) as trainer:
            assert [(await trainer.feed(batch)).grad_norm for batch in values(-3, 0.25)] == expected


async def test_of_several_optimizers_grad_norm_is_the_first_that_clips():
    def update(update):
        for index in (2, 0, 1):
            update.minimize(lambda model, batch, n=index: model[n] * (n + 1), str(index))

    recipe = scalar_recipe(
        model=lambda: torch.nn.ParameterList([torch.zeros(()) for _ in range(3)]),
        optimizer={str(n): lambda model, n=n: torch.optim.SGD([model[n]]) for n in range(3)},
        update=update,
        clip_norm={"1": 0.1, "2": 0.1},
    )
    async with Trainer(recipe) as trainer:
        assert (await trainer.feed(*values(1))).grad_norm == 2


async def test_what_is_recorded_anywhere_reaches_the_log(orchestrate, tmp_path):
    def update(update):
        update.minimize(scalar_recipe().loss)
        update.record(weight=update.model.w)

    plugins = [
        hook(PreUpdate)(lambda event, ctx: ctx.record(before=event.step)),
        hook(PostUpdate, every=2)(lambda event, ctx: ctx.record(after=torch.tensor(7))),
        hook(EpochEnded)(lambda event, ctx: ctx.record(**{"at the end": 8})),
        observer(RunStarted)(lambda event, ctx: ctx.record(watched=9)),
        MetricsLog(tmp_path / "log"),
    ]
    await orchestrate(scalar_recipe(update=update), plugins=plugins).fit(values(1, 1))
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    found = {(line["step"], *item) for line in lines for item in line["metrics"].items()}
    ours = {(1, "weight", -1), (2, "weight", -2), (1, "before", 1), (2, "before", 2)}
    assert found >= ours | {(2, "after", 7), (2, "at the end", 8), (0, "watched", 9)}


@pytest.mark.parametrize(
    ("scalars", "fault"), [({"x": "text"}, "x= is str"), ({"loss": 1}, "'loss' is taken")]
)
async def test_record_takes_only_numbers_under_free_names(scalars, fault):
    plugins = [hook(GradientsReady)(lambda event, ctx: ctx.record(**scalars))]
    with pytest.raises((TypeError, ValueError), match=fault):
        await Orchestrator(scalar_recipe(), plugins=plugins).fit(values(1))


async def test_metadata_is_in_every_checkpoint(orchestrate, tmp_path):
    metadata = {"labels": ("cat", "chien é"), "sizes": {2: 1.5, 10: None}}
    saver = Checkpointer(tmp_path, best="loss", metadata=metadata)
    await orchestrate(plugins=[saver]).fit(values(1), values(1))
    expected = {"labels": ["cat", "chien é"], "sizes": {"2": 1.5, "10": None}}
    found = await asyncio.to_thread(list_checkpoints, tmp_path)
    assert [each.metadata for each in found] == [expected] * 2
    for bad, fault in (({"a": object()}, "JSON can hold"), ({"a": "x" * 10**5}, "is the most")):
        with pytest.raises((TypeError, ValueError), match=fault):
            Checkpointer(tmp_path, metadata=bad)


async def test_check_plugin_warns_of_a_hook_that_it_never_called(logs):
    class Rare(Plugin):
        @hook(PostUpdate, every=1000)
        def seldom(self, event, ctx):
            pass

        @hook(Recorded)
        @hook(EpochEnded)
        def often(self, event, ctx):
            pass

    await check_plugin(lambda folder: Rare())
    (warning,) = messages(logs)
    assert "never called the hook Rare.seldom" in warning
