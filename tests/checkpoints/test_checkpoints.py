"""The format, the Checkpointer, and what goes wrong on disk."""

import asyncio
import errno
import json
import math
import os
import shutil
from collections import OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    assert_same,
    messages,
    names_in,
    notes,
    scalar_recipe,
    server,
    stop_at,
    values,
    weights,
)
from safetensors.torch import load_file
from torch import nn
from torch.optim.lr_scheduler import StepLR

from asynctrain import (
    CheckpointError,
    CheckpointSaved,
    Orchestrator,
    Plugin,
    StateError,
    Trainer,
    Validation,
    ValidationEnded,
    list_checkpoints,
)
from asynctrain.checkpoints import files
from asynctrain.cli import main
from asynctrain.testing import Gate, Recorder, failing, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer

FIXTURES = ROOT / "tests/fixtures"
FULL = OSError(errno.ENOSPC, "No space left on device")


def fit(*plugins, steps=3, recipe=None, **options):
    orchestrator = Orchestrator(recipe or scalar_recipe(), plugins=plugins)
    return orchestrator.fit(values(1, 1, 1), max_steps=steps, **options)


def step(number):
    return f"step-{number:08d}"


async def test_a_checkpoint_opens_without_asynctrain(orchestrate, tmp_path):
    model = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    model[2].weight = model[1].weight = nn.Parameter(torch.randn(2, 2).T)
    model.register_buffer("edges", torch.eye(2).to_sparse(), persistent=False)
    recipe = scalar_recipe(
        model=model, optimizer=lambda model: torch.optim.Adam(model.parameters(), np.float64(0.1))
    )
    recorder = Recorder(CheckpointSaved)
    async with orchestrate(recipe, plugins=[recorder]).open_run(values(1), paused=True) as run:
        path, again = await run.save(tmp_path), await run.save(str(tmp_path))
    assert (path.name, again.name) == (step(0), step(0) + ".1")
    assert recorder.events == [CheckpointSaved(step=0, path=each) for each in (path, again)]
    assert names_in(path) == ["manifest.json", "model.safetensors", "state.pt"]
    assert len({file.stat().st_mode for file in path.iterdir()}) == 1
    assert_same(load_file(path / "model.safetensors"), model)
    state = torch.load(path / "state.pt", weights_only=True)
    assert state["replicas"][0]["optimizer"]["param_groups"][0]["lr"] == 0.1
    assert (await fit(recipe=recipe, resume_from=path)).steps == 3


def fixture_run(folder, *plugins):
    """The run that made fixtures/v1, when it was stopped at step 4."""
    recipe = scalar_recipe(
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 1.0, momentum=0.5),
        scheduler=lambda optimizer: StepLR(optimizer, 2, 0.5),
    )
    orchestrator = Orchestrator(recipe, replicas=2, seed=0, plugins=[server(3), *plugins])
    validation = Validation(values(1), every=2, background=False)
    return orchestrator.fit(values(1, 2, 3, 4, 5, 6), validation, epochs=3, resume_from=folder)


async def test_the_version_1_fixture_resumes_as_an_unbroken_run():
    recorder = Recorder()
    whole, resumed = await fixture_run(None), await fixture_run(FIXTURES / "v1", recorder)
    assert recorder.events[0].step == 4
    assert_same(resumed.model, whole.model)
    assert (resumed.history, resumed.samples) == (whole.history, 18)


@pytest.mark.parametrize(
    ("options", "stop", "saved"),
    [
        ({}, None, [3, 6, 7]),
        ({"every": 2}, None, [2, 4, 6, 7]),
        ({"every": 7}, None, [7]),
        ({}, 5, [3, 5]),
    ],
)
async def test_when_it_saves_and_what_it_keeps(options, stop, saved, tmp_path):
    recorder = Recorder(CheckpointSaved)
    await fit(Checkpointer(tmp_path, **options), recorder, stop_at(stop), steps=7)
    assert [event.step for event in recorder.events] == saved
    assert names_in(tmp_path) == [step(number) for number in saved[-2:]]


async def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    gate, write = Gate(), files.write
    monkeypatch.setattr(files, "write", lambda *job: gate.hold() or write(*job))
    orchestrator = Orchestrator(scalar_recipe(), plugins=[Checkpointer(tmp_path, every=5)])
    async with orchestrator.open_run(values(1), max_steps=10) as run:
        await run.wait_for_step(10)
        assert names_in(tmp_path) == []
        gate.open()
        await run.wait()
    assert load_file(tmp_path / step(5) / "model.safetensors")["w"] == -5


def scripted(*scores):
    return Validation(values(1), every=1, score=lambda m, b: {"score": scores[-int(m.w) - 1]})


async def test_the_best_has_the_weights_that_scored_it_and_outlives_a_resume(tmp_path):
    validation = scripted(math.nan, 0.9, 0.5, math.nan, 0.7, 0.6)
    for steps in (5, 6):
        saver = Checkpointer(tmp_path, keep=1, best="score", mode="min")
        await fit(saver, steps=steps, validation=validation, resume_from=tmp_path)
        best, last = await asyncio.to_thread(list_checkpoints, tmp_path)
        assert (best.path.name, best.metrics, last.step) == ("best-00000003", {"score": 0.5}, steps)
    assert load_file(best.path / "model.safetensors")["w"] == -3
    with pytest.raises(CheckpointError, match="weights alone"):
        await fit(resume_from=best.path)


async def test_pruning_goes_by_step_and_spares_what_is_not_ours(tmp_path, monkeypatch):
    validation = scripted(0.1, *[1] * 11)
    await fit(
        Checkpointer(tmp_path, every=1, keep=4, best="score", mode="min"),
        steps=11,
        validation=validation,
    )
    (tmp_path / step(8) / "notes.txt").write_text("mine")
    (tmp_path / step(2)).mkdir()
    (tmp_path / "plot.png").touch()
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))

    def again():
        saver = Checkpointer(tmp_path, every=1, best="score", mode="min")
        return fit(saver, steps=11, validation=validation, resume_from=tmp_path)

    await again()
    kept = ["best-00000001", "plot.png", step(2), step(8), step(10), step(11) + ".1"]
    assert names_in(tmp_path) == kept
    monkeypatch.setattr(files, "save_file", failing(print, FULL, call=1))
    with pytest.raises(OSError, match="No space"):
        await again()
    assert names_in(tmp_path) == kept


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (files, "save_file", 1),
        (torch, "save", 1),
        (Path, "write_text", 1),
        *[(os, "fsync", call) for call in (1, 2, 3, 4)],
        (os, "rename", 1),
    ],
)
async def test_the_disk_fills_at_each_write_in_turn(owner, name, call, tmp_path, monkeypatch):
    await fit(Checkpointer(tmp_path, keep=1))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space") as caught:
        patch.setattr(owner, name, failing(getattr(owner, name), OSError(*FULL.args), call=call))
        await fit(Checkpointer(tmp_path, keep=1), steps=10**9, resume_from=tmp_path)
    assert "the checkpoint writer (step 6" in notes(caught)
    assert names_in(tmp_path) == [step(3)]
    assert (await fit(resume_from=tmp_path, steps=4)).model.w == -4


async def test_a_failed_save_from_outside_is_the_callers_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "rename", failing(os.rename, FULL, call=1))
    async with Orchestrator(scalar_recipe()).open_run(values(1), paused=True) as run:
        with pytest.raises(OSError, match="No space"):
            await run.save(tmp_path)
        assert (await run.save(tmp_path)).is_dir() and run.state == "paused"


async def test_state_that_could_not_be_loaded_is_refused_by_name_when_it_is_saved(tmp_path):
    class Hoarder(Plugin):
        def state_dict(self):
            return {"thing": [object()]}

    with pytest.raises(CheckpointError, match=r"\['Hoarder'\]\['thing'\]\[0\] is a object"):
        await fit(Checkpointer(tmp_path), Hoarder())


async def test_state_and_module_versions_come_back_as_they_were(tmp_path):
    loaded = []
    state = {"n": defaultdict(int, a=1), "o": OrderedDict(b=b""), "d": deque([(1, {2})], 3)}

    class Keeper(Plugin):
        def state_dict(self):
            return state

        def load_state_dict(self, state):
            loaded.append(repr(state))

    class Versioned(nn.Linear):
        _version = 7

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            loaded.append(metadata["version"])
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    recipe = scalar_recipe(model=lambda: Versioned(1, 1))
    for _ in range(2):
        await fit(Checkpointer(tmp_path), Keeper(), recipe=recipe, resume_from=tmp_path)
    assert loaded == [repr(state), 7]


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-2] ^= 1
    file.write_bytes(data)


def edit_manifest(**changes):
    def edit(path):
        file = path / "manifest.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return edit


DAMAGE = {
    "model.safetensors has been altered": lambda path: flip_a_bit(path / "model.safetensors"),
    "state.pt has 9 bytes": lambda path: os.truncate(path / "state.pt", 9),
    "state.pt is missing": lambda path: (path / "state.pt").unlink(),
    "manifest.json is missing": lambda path: (path / "manifest.json").unlink(),
    "manifest.json is not JSON": lambda path: os.truncate(path / "manifest.json", 40),
    "manifest.json is larger": lambda path: os.truncate(path / "manifest.json", 2**21),
    "manifest.json is not asynctrain's": lambda path: (path / "manifest.json").write_text("[]"),
    "manifest.json has been altered": edit_manifest(step=99),
}


@pytest.mark.parametrize("fault", DAMAGE)
async def test_damage_is_refused_by_name_or_passed_over_with_a_warning(fault, tmp_path, logs):
    await fit(Checkpointer(tmp_path), steps=6)
    DAMAGE[fault](tmp_path / step(6))
    model = scalar_recipe().model()
    with pytest.raises(CheckpointError, match=f"{step(6)} is damaged: {fault}"):
        await fit(recipe=scalar_recipe(model=model), resume_from=tmp_path / step(6))
    assert model.w == 0
    assert (await fit(resume_from=tmp_path, steps=2)).steps == 3
    assert fault in messages(logs)[0]
    shutil.rmtree(tmp_path / step(3))
    with pytest.raises(CheckpointError, match="only damaged"):
        await fit(resume_from=tmp_path)


async def test_a_damaged_checkpoint_does_not_count_among_those_kept(tmp_path):
    await fit(Checkpointer(tmp_path), steps=6)
    flip_a_bit(tmp_path / step(6) / "state.pt")
    await fit(Checkpointer(tmp_path, every=7), steps=7, resume_from=tmp_path)
    assert names_in(tmp_path) == [step(3), step(7)]


async def test_a_newer_format_is_refused_even_in_a_folder(tmp_path):
    await fit(Checkpointer(tmp_path), steps=6)
    edit_manifest(version=5)(tmp_path / step(6))
    with pytest.raises(CheckpointError, match=r"format version 5.*upgrade"):
        await fit(resume_from=tmp_path)


@pytest.mark.parametrize(
    ("change", "options", "fault"),
    [
        (lambda model: model.append(nn.Linear(3, 3)), {}, "5.weight is missing"),
        (lambda model: model.__setitem__(4, nn.Linear(8, 5)), {}, r"4.weight is \[3, 8\], not"),
        (lambda model: model.double(), {}, "is torch.float32, not torch.float64"),
        (id, {"optimizer": lambda m: torch.optim.SGD(m.parameters())}, "optimizer is Adam"),
        (id, {"scheduler": lambda o: StepLR(o, 1)}, "scheduler is absent, not StepLR"),
    ],
)
async def test_another_models_checkpoint_is_refused_before_any_weight_changes(
    change, options, fault, tmp_path
):
    await Orchestrator(tiny_recipe(), plugins=[Checkpointer(tmp_path)]).fit(tiny_data())
    change(model := tiny_recipe().model())
    before = weights(model)
    with pytest.raises(CheckpointError, match=f"another model.*{fault}"):
        await Orchestrator(tiny_recipe(model=model, **options)).fit(
            tiny_data(), resume_from=tmp_path
        )
    assert_same(model, before)


async def test_an_absent_folder_starts_afresh_but_an_absent_checkpoint_or_a_file_does_not(tmp_path):
    assert (await fit(resume_from=tmp_path / "new")).steps == 3
    (tmp_path / "model.pt").touch()
    for name in (step(3), "model.pt"):
        with pytest.raises(CheckpointError, match="no checkpoint at"):
            await fit(resume_from=tmp_path / name)


async def test_a_second_run_that_writes_to_the_same_folder_is_refused(orchestrate, tmp_path):
    async with orchestrate(plugins=[Checkpointer(tmp_path)]).open_run(
        values(1), paused=True
    ) as run:
        with pytest.raises(CheckpointError, match="another run is writing"):
            await fit(Checkpointer(tmp_path))
        async with Orchestrator(scalar_recipe()).open_run(values(1), paused=True) as other:
            with pytest.raises(CheckpointError, match="another run is writing"):
                await other.save(tmp_path)
        await run.resume()
        await run.wait()
    with pytest.raises(CheckpointError, match=r"an earlier run.*resume_from="):
        await fit(Checkpointer(tmp_path))
    assert names_in(tmp_path) == [step(1)]


async def test_a_trainer_refuses_a_checkpointer(tmp_path):
    with pytest.raises(StateError, match="Orchestrator"):
        await Trainer(scalar_recipe(), plugins=[Checkpointer(tmp_path)]).start()


def test_inspect_verifies_and_describes(tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "v1", tmp_path / "v1")
    assert main(["inspect", str(folder)]) == main(["inspect", str(folder / step(4))]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for part in (
        "whole, resumable, format version 1",
        "step 4, in epoch 2",
        "replicas 2",
        "StepLR",
    ):
        assert shown.count(part) == 2
    flip_a_bit(folder / step(4) / "replica-1.safetensors")
    assert main(["inspect", str(folder)]) == main(["inspect", str(tmp_path / "typo")]) == 1
    errors = capsys.readouterr().err
    assert "replica-1.safetensors has been altered" in errors and "does not exist" in errors


async def test_a_listed_checkpoint_is_a_path_and_says_whose_scores_it_has(tmp_path, capsys):
    validation = Validation(values(1), every=2, background=False)
    saving = Orchestrator(scalar_recipe(), plugins=[Checkpointer(tmp_path)])
    await saving.fit(values(1, 1, 1), validation)
    (last,) = await asyncio.to_thread(list_checkpoints, tmp_path)
    resumed = await Orchestrator(scalar_recipe()).fit(values(5, 5, 5), epochs=2, resume_from=last)
    assert resumed.model.w == -18
    assert await asyncio.to_thread(main, ["inspect", str(last.path)]) == 0
    assert "loss -2, as scored at step 2" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["last", "epoch=3.ckpt"])
async def test_what_lightning_would_resume_from_has_to_be_there(tmp_path, name):
    with pytest.raises(CheckpointError, match=f"there is no .*{name}"):
        await fit(resume_from=tmp_path / name)
    assert (await fit(Checkpointer(tmp_path / name), resume_from=tmp_path / name)).steps


async def test_a_best_checkpoint_is_not_overwritten_in_memory_by_the_next(tmp_path, monkeypatch):
    gate, write, written = Gate(), files.write, []

    def slowly(draft, contents, *rest):
        gate.hold()
        if contents.state is None:
            written.append((contents.step, contents.weights["model"]["w"].item()))
        write(draft, contents, *rest)

    monkeypatch.setattr(files, "write", slowly)
    recorder = Recorder(ValidationEnded)
    orchestrator = Orchestrator(
        scalar_recipe(), plugins=[Checkpointer(tmp_path, best="loss"), recorder]
    )
    async with orchestrator.open_run(values(1, 1, 1), Validation(values(1), every=1)) as run:
        await recorder.wait_for(ValidationEnded, step=2)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(recorder.wait_for(ValidationEnded, step=3), 0.2)
        gate.open()
        await run.wait()
    assert written == [(1, -1), (2, -2), (3, -3)]
