"""Sharded checkpoints, and resuming on another number of processes."""

import asyncio
import json
import os
import random
import shutil
import signal
from itertools import chain

import pytest
import torch
from helpers import ROOT, assert_same, messages, names_in, stop_at, tally_recipe
from nets import SYNCS, Net, final, job, recipe, rows, sharding, trained
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import SumMetric

from asynctrain import (
    Arrays,
    CheckpointError,
    EpochEnded,
    Loss,
    Partitions,
    PostUpdate,
    PreUpdate,
    TrainerStarted,
    WorkerError,
    hook,
    list_checkpoints,
    load_checkpoint,
    supervised,
)
from asynctrain.checkpoints import drafts
from asynctrain.cli import main
from asynctrain.testing import Gate, Recorder
from asynctrain_plugins import Checkpointer, GradientAveraging, ParameterAveraging, WeightAverage

FIXTURES = ROOT / "tests/fixtures"
X, Y = rows(47)


def noting(seen):
    """A hook that lists the numbers of the rows that are trained on."""

    def note(event, ctx):
        for x, *_ in ctx.batches:
            seen.extend((x[:, None, 0] == X[:, 0]).nonzero()[:, 1].tolist())

    return hook(PreUpdate)(note)


def in_parts(window=None, groups=False):
    def load(part):
        own = slice(6 * part, 6 * part + 6)
        return (X[own], Y[own], torch.arange(47)[own] // 2) if groups else (X[own], Y[own])

    return Partitions(range(8), load=load, batch_size=2, shuffle=True, window=window, workers=1)


SOURCES = {
    "arrays": lambda: Arrays(X, Y, batch_size=2, shuffle=True),
    "parts": in_parts,
    "windows of groups": lambda: in_parts(window=2, groups=True),
}
PAIRS = recipe(loss=lambda model, batch: recipe().loss(model, batch[:2]))


def leg(children, size, sync, source, folder, stop, given=PAIRS, plugins=list):
    """One job. Returns the state that it began and ended with, its rows, and its warnings."""

    async def rank(parent):
        seen, start = [], {}
        extra = [Checkpointer(folder), noting(seen), stop_at(stop), *plugins()]
        extra.append(hook(TrainerStarted)(final(start).function))
        options = {"sync": SYNCS[sync], "distributed": size > 1, "resume_from": folder}
        end = await trained(given, source(), *extra, **options)
        return start, end, seen, messages(parent.logs)

    ranks = children.job(rank, size=size)
    return *ranks[0][:2], [row for each in ranks for row in each[2]], [each[3] for each in ranks]


@pytest.mark.parametrize(
    ("source", "legs"),
    [
        ("arrays", [(2, "sharded"), (3, "sharded"), (1, "sharded")]),
        ("parts", [(1, "whole"), (2, "sharded"), (3, "whole")]),
        ("windows of groups", [(3, "whole"), (2, "whole"), (2, "sharded"), (1, "whole")]),
    ],
)
@pytest.mark.sampled(2)
def test_each_resume_has_the_same_bits_and_each_row_is_trained_once(
    children, tmp_path, source, legs
):
    seen, before, processes = [], None, None
    for number, (size, sync) in enumerate(legs, 1):
        stop = 2 * number if number < len(legs) else None
        start, end, own, warned = leg(children, size, sync, SOURCES[source], tmp_path, stop)
        seen += own
        if before is not None:
            assert_same(start["weights"], before["weights"])
            assert_same(start["state"], before["state"])
        said = f"has {size} batches in place of {processes} ({2 * size} rows in place of "
        assert [said in text for text in chain(*warned)] == [True] * (processes not in (None, size))
        before, processes = end, size
    assert sorted(seen) == list(range(47)) and (end["samples"], end["reason"]) == (47, "finished")


def test_an_epochs_scores_include_those_of_processes_that_are_gone(children, tmp_path):
    class Count(SumMetric):
        def update(self, output, labels):
            super().update(len(labels))

    def loss(model, batch):
        counted = counting(model, batch)
        return Loss(counted.value * 0 + batch[0][:, 0].mean(), counted.weight, counted.metrics)

    counting = supervised(nn.functional.cross_entropy, metrics={"rows": Count()})

    async def rank(parent, stop):
        recorder, options = Recorder(EpochEnded), {"sync": GradientAveraging}
        plugins = [Checkpointer(tmp_path), stop_at(stop), recorder]
        await trained(
            recipe(loss=loss), SOURCES["arrays"](), *plugins, **options, resume_from=tmp_path
        )
        return recorder.events

    children.job(rank, 3, size=2)
    (ended,) = children.job(rank, None, size=1)[0]
    assert ended.metrics == pytest.approx({"loss": X[:, 0].mean().item(), "rows": 47})


@pytest.mark.parametrize("kind", ["sampler", "list"])
def test_other_sources_lose_no_row(children, tmp_path, kind):
    def source():
        rank, size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
        data = list(zip(X[:36], Y[:36], strict=True))
        if kind == "list":
            return list(DataLoader(data[rank::size], 2))
        return DataLoader(data, 2, sampler=DistributedSampler(data, size, rank))

    *_, first, _ = leg(children, 2, "whole", source, tmp_path, 3)
    *_, second, warned = leg(children, 3, "whole", source, tmp_path, None)
    assert sorted(first * (kind == "sampler") + second) == list(range(36))
    assert any("begins epoch 1 again" in text for text in warned[0]) == (kind == "list")


def loader(batch_size, is_dealt=True):
    rank, size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
    data = list(zip(X[:40], Y[:40], strict=True))
    sampler = DistributedSampler(data, size, rank) if is_dealt else None
    return DataLoader(data, batch_size, sampler=sampler, shuffle=not is_dealt)


def arrays(batch_size):
    return Arrays(X[:40], Y[:40], batch_size=batch_size, shuffle=True)


@pytest.mark.parametrize(
    ("first", "then", "repeated", "said"),
    [
        (lambda: loader(2), lambda: loader(4), 0, "stays as it was"),
        (lambda: arrays(2), lambda: arrays(4), 0, "stays as it was"),
        (lambda: arrays(2), lambda: arrays(5), 0, "5 rows in place of 4"),
        (lambda: loader(2), lambda: loader(5, is_dealt=False), 0, "5 rows in place of 4"),
        (lambda: loader(2, is_dealt=False), lambda: loader(4), 12, "same kind of sampler"),
    ],
)
@pytest.mark.sampled(3)
def test_another_batch_size_or_sampler_loses_no_row(
    children, tmp_path, first, then, repeated, said
):
    *_, before, _ = leg(children, 2, "whole", first, tmp_path, 3)
    *_, after, warned = leg(children, 1, "whole", then, tmp_path, None)
    assert set(before + after) == set(range(40)) and len(before + after) == 40 + repeated
    assert any(said in text for text in warned[0])


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_loader_trains_each_row_once_through_several_numbers_of_processes(
    children, tmp_path, workers
):
    def source():
        rank, size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
        data = TensorDataset(X[:42], Y[:42])
        sampler = DistributedSampler(data, size, rank) if size > 1 else None
        options = {"num_workers": workers, "persistent_workers": bool(workers)}
        options["multiprocessing_context"] = "fork" if workers else None  # Or a server is left.
        return DataLoader(data, 1 + size, sampler=sampler, shuffle=size == 1, **options)

    seen = []
    for size, stop in [(1, 3), (2, 4), (2, 5), (3, None)]:  # One resume keeps the number.
        seen += leg(children, size, "whole", source, tmp_path, stop)[2]
    assert sorted(seen) == list(range(42))


def test_a_sources_state_is_not_dropped_in_silence_between_epochs(children, tmp_path):
    class Counting:
        def __iter__(self):
            return iter(arrays(20))

        def state_dict(self):
            return {"place": 4}

        def load_state_dict(self, state):
            pass

    leg(children, 2, "whole", Counting, tmp_path, None)
    *_, warned = leg(children, 1, "whole", Counting, tmp_path, None)
    assert any("not given its saved state" in text for text in warned[0])


def test_what_each_process_had_learned_since_the_last_average_is_kept(children, tmp_path):
    async def rank(parent, stop):
        plugins = [Checkpointer(tmp_path), stop_at(stop)]
        given = {"sync": lambda: ParameterAveraging(every=99), "resume_from": tmp_path}
        data = Arrays(torch.arange(6), batch_size=1)
        return (await trained(tally_recipe(6), data, *plugins, **given))["weights"]["weight"]

    children.job(rank, 2, size=2)
    assert children.job(rank, None, size=1)[0].tolist() == [[-0.5] * 4 + [-1] * 2]


def muon(model):
    return torch.optim.Muon([p for p in model.parameters() if p.ndim == 2])


async def test_an_optimizer_that_needs_whole_matrices_and_a_plugins_shards(children, tmp_path):
    given, data = recipe(model=lambda: Net(0.3), optimizer=muon), Arrays(X, Y, batch_size=8)

    async def rank(parent):
        whole = await trained(given, data, WeightAverage(0.5))
        for plugins in ([stop_at(2)], []):
            plugins += [Checkpointer(tmp_path), WeightAverage(0.5)]
            resumed = await trained(given, data, *plugins, resume_from=tmp_path)
        assert_same(resumed["weights"], whole["weights"])
        unsharded = await trained(given, data, WeightAverage(0.5), sync=GradientAveraging)
        assert_same(whole["weights"], unsharded["weights"], 5e-4)  # It computes in bfloat16.

    await asyncio.to_thread(children.job, rank)


def frozen_blocks():
    model = Net()
    model.blocks.requires_grad_(False)
    return model


def test_a_frozen_base_is_left_out_of_the_shards(children, tmp_path):
    def saver():
        return [Checkpointer(tmp_path / "small", weights="trainable")]

    given = recipe(model=frozen_blocks)
    _, end, *_ = leg(children, 2, "sharded", SOURCES["arrays"], tmp_path / "all", 2, given, saver)
    index = json.loads((tmp_path / "small/step-00000002/shards.json").read_text())
    assert not any("blocks" in key for key in index["tensors"])
    start, *_ = leg(children, 3, "sharded", SOURCES["arrays"], tmp_path / "small", 3, given)
    assert_same(start["weights"], end["weights"])
    with pytest.raises(CheckpointError, match="another frozen base"):
        load_checkpoint(tmp_path / "small/step-00000002", frozen_blocks())


def fixture_run(folder, *plugins, **options):
    """The run that made fixtures/v3-sharded, when its two processes were stopped at step 2."""

    def model():
        layers = nn.Sequential(nn.Linear(1, 3, bias=False), nn.Linear(3, 1, bias=False))
        for layer in layers:
            layer.weight.data = torch.arange(3.0).view_as(layer.weight) / 4
        return layers

    given = recipe(
        model=model,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 1 / 16, momentum=0.5),
        loss=lambda model, batch: model(batch).mean(),
    )
    options |= {"sync": lambda: sharding(blocks=nn.Linear), "resume_from": folder}
    return trained(given, Arrays(torch.ones(4, 1), batch_size=1), *plugins, max_steps=4, **options)


@pytest.mark.parametrize("name", ["v3", "v3-sharded"])
async def test_the_version_3_fixtures_resume_as_an_unbroken_run(name):
    recorder, whole = Recorder(PostUpdate), await fixture_run(None, distributed=False)
    resumed = await fixture_run(FIXTURES / name, recorder, distributed=False)
    assert recorder.events[0].step == 3
    assert_same(resumed["weights"], whole["weights"])
    assert_same(resumed["state"], whole["state"])


def test_the_shards_open_without_asynctrain_and_inspect_describes_them(capsys):
    path = FIXTURES / "v3-sharded/step-00000002"
    parts = [load_file(path / f"shard-0000{rank}.safetensors") for rank in range(2)]
    model = nn.Sequential(nn.Linear(1, 3, bias=False), nn.Linear(3, 1, bias=False))
    load_checkpoint(path, model)
    assert_same(
        torch.cat([part["weights['model']['0.weight']"] for part in parts]), model[0].weight
    )
    assert main(["inspect", str(path)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "6 values in 2 tensors" in shown and "shards 2" in shown


def test_a_missing_or_damaged_shard_is_refused_by_name_on_every_rank(children, tmp_path):
    for name in ("missing", "altered"):
        shutil.copytree(FIXTURES / "v3-sharded/step-00000002", tmp_path / name / "step-00000002")
    (tmp_path / "missing/step-00000002/shard-00001.safetensors").unlink()
    with (tmp_path / "altered/step-00000002/shard-00001.safetensors").open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"?")
    shutil.copytree(tmp_path / "altered/step-00000002", tmp_path / "both/step-00000003")
    shutil.copytree(FIXTURES / "v3-sharded/step-00000002", tmp_path / "both/step-00000002")

    async def rank(parent):
        for name in ("missing", "altered"):
            with pytest.raises(CheckpointError, match=f"shard-00001.safetensors .* {name}"):
                await fixture_run(tmp_path / name)
        await fixture_run(tmp_path / "both")
        return messages(parent.logs)

    first, second = children.job(rank)
    assert "resuming from step-00000002" in first[0] and not second
    assert main(["inspect", str(tmp_path / "altered")]) == 1


def test_a_folder_that_one_machine_does_not_see_is_refused_at_the_start(children, tmp_path):
    async def rank(parent):
        from asynctrain.checkpoints import folders

        if parent.rank:
            folders.entries = lambda folder: {}
        with pytest.raises(CheckpointError, match="rank 1 does not see"):
            await trained(recipe(), [rows(2)], Checkpointer(tmp_path))

    children.job(rank)


def test_training_goes_on_while_a_shard_is_written_and_the_whole_waits_for_it(children, tmp_path):
    async def rank(parent):
        gate, add = Gate(), drafts.LocalDraft.add
        if parent.rank:
            drafts.LocalDraft.add = lambda *job: gate.hold() or add(*job)
        async with job(None, Checkpointer(tmp_path, every=3)).open_run(
            [rows(2)], max_steps=5
        ) as run:
            await run.wait_for_step(5)
            if parent.rank:
                assert not await asyncio.to_thread(list_checkpoints, tmp_path)
            gate.open()
            await run.wait()

    children.job(rank)
    assert names_in(tmp_path) == ["step-00000003", "step-00000005"]


def test_one_ranks_full_disk_fails_the_save_on_all(children, tmp_path):
    async def rank(parent):
        def add(*job):
            raise OSError("No space left")

        if parent.rank:
            drafts.LocalDraft.add = add
        with pytest.raises((OSError, CheckpointError, WorkerError), match="No space left"):
            await trained(recipe(), [rows(2)], Checkpointer(tmp_path))

    children.job(rank)
    assert not list_checkpoints(tmp_path)


async def killable(parent, folder, steps, doom):
    """`doom` is a rank, and at which of its updates or of its writes it is killed."""
    victim, what, count = doom
    counts = {"update": iter(range(10**9)), "write": iter(range(10**9))}

    def maybe_die(kind):
        if (parent.rank, kind) == (victim, what) and next(counts[kind]) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    for kind in (drafts.LocalDraft, drafts.StoreDraft):
        kind.add = lambda *job, add=kind.add: (add(*job), maybe_die("write"))[0]
    plugins = [Checkpointer(folder, every=1), hook(PostUpdate)(lambda e, c: maybe_die("update"))]
    data = Arrays(X, Y, batch_size=4, shuffle=True)
    given = recipe(model=lambda: Net(0.3))
    parent.send(await trained(given, data, *plugins, max_steps=steps, resume_from=folder))
    await asyncio.Event().wait()  # fsspec keeps a thread and its sockets for good.


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_after_any_kills_a_job_comes_to_the_bits_of_an_unbroken_one(children, tmp_path, kills):
    kill_and_compare(children, tmp_path / "killed", kills, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_same_holds_on_an_object_store(children, bucket, tmp_path):
    kill_and_compare(children, bucket, 20, tmp_path)


def kill_and_compare(children, folder, kills, tmp_path):
    chance, steps, nobody = random.Random(0), 4 * kills + 3, (None, None, None)
    for number in range(kills):
        victim, what = chance.randrange(2), ("update", "write")[number % 2]
        count = chance.randrange(1, 4) * (1 if victim or what == "update" else 3)
        ranks = children.start_job(killable, folder, steps, (victim, what, count))
        with pytest.raises(WorkerError, match="lost the job"):
            ranks[1 - victim].recv()
    resumed = children.start_job(killable, folder, steps, nobody)[0].recv()
    whole = children.start_job(killable, tmp_path / "whole", steps, nobody)[0].recv()
    assert_same(resumed["weights"], whole["weights"])
    assert_same(resumed["state"], whole["state"])
    assert resumed["samples"] == whole["samples"]
