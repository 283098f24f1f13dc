"""Several runs and one folder: who may write there, and what may be deleted."""

import asyncio
import os
import shutil
import threading

import pytest
import torch
from helpers import ROOT, checkpoints_in, messages, scalar_recipe, values
from test_checkpoints import fixture_run
from torch import nn

from asynctrain import (
    CheckpointError,
    CheckpointSaved,
    FolderLock,
    Inbox,
    Orchestrator,
    Plugin,
    PreUpdate,
    Trainer,
    Validation,
    hook,
    list_checkpoints,
    load_checkpoint,
    locate,
    storage,
)
from asynctrain.checkpoints import drafts, files, folders
from asynctrain.testing import Gate, Recorder
from asynctrain_plugins import Checkpointer


@pytest.fixture(params=["disk", "store"])
def folder(request, tmp_path):
    return f"{tmp_path if request.param == 'disk' else f'memory://{tmp_path.name}'}/run"


@pytest.fixture
def store(tmp_path):
    return f"memory://{tmp_path.name}/run"


async def fit(folder, steps, start=None, *plugins, value=1, validation=None, **options):
    plugins = [Checkpointer(folder, **{"every": 1} | options), *plugins]
    fitting = Orchestrator(scalar_recipe(), plugins=plugins).fit
    result = await fitting(values(value), validation, max_steps=steps, resume_from=start)
    return result.model.w.item()


async def save_by_hand(folder, *numbers, start=None):
    async with Trainer(scalar_recipe(), resume_from=start) as trainer:
        for batch in values(*numbers):
            await trainer.feed(batch)
        return await trainer.save(folder)


async def weight_in(folder):
    await asyncio.to_thread(load_checkpoint, folder, model := scalar_recipe().model())
    return model.w.item()


async def names(folder, aside=False):
    found = await checkpoints_in(folder)
    return [c.path.name.replace("000000", "") for c in found if c.is_set_aside == aside]


def serving(folder, inbox, recipe=None, **options):
    saving = Orchestrator(recipe or scalar_recipe(), plugins=[Checkpointer(folder)])
    return saving.open_run(inbox, **{"resume_from": folder} | options)


async def learn(inbox, number):
    return await (await inbox.put(torch.tensor(float(number)))).saved()


async def test_a_manifest_names_its_run_and_those_before_it(folder, monkeypatch):
    for steps in (2, 3, 5):
        await fit(folder, steps, folder, keep=9)
    first, _, second, _, third = await checkpoints_in(folder)
    assert (first.lineage, third.lineage) == ({}, {first.run: 2, second.run: 3})
    assert third.by_checkpointer and third.changes == 5 and third.run not in third.lineage
    monkeypatch.setattr(folders, "_LONGEST", 2)
    await save_by_hand(folder, 1, start=folder)
    last = (await checkpoints_in(folder))[-1]
    assert (last.lineage, last.by_checkpointer) == ({second.run: 3, third.run: 5}, False)


async def test_saves_by_hand_are_neither_pruned_nor_counted(folder):
    saving = Orchestrator(scalar_recipe(), plugins=[Checkpointer(folder, every=1)])
    async with saving.open_run(values(1), max_steps=4, paused=True) as run:
        await run.save(folder)
        await run.resume()
        await run.wait()
    await save_by_hand(folder, 1, start=folder)
    await fit(folder, 6, folder)
    assert await names(folder) == ["step-00", "step-04", "step-05", "step-06"]


@pytest.mark.parametrize("start", [None, "further on", "a fork"])
async def test_a_run_of_another_lineage_is_refused_and_changes_nothing(folder, start):
    await fit(folder, 1)
    await save_by_hand(folder + "-a fork", *[7] * 9, start=folder)
    await fit(folder, 2, folder)
    await fit(folder + "-further on", 9)
    with pytest.raises(CheckpointError, match="step-00000002 of an earlier run"):
        await fit(folder, 20, start and f"{folder}-{start}", updates := Recorder(PreUpdate))
    assert not updates.events and await names(folder) == ["step-01", "step-02"]


async def test_a_run_may_come_back_to_its_folder_by_way_of_another(folder):
    await fit(folder, 2)
    await fit(folder + "-detour", 4, folder)
    assert await fit(folder, 6, folder + "-detour") == -6
    assert await names(folder) == ["step-05", "step-06"]


async def test_another_runs_older_checkpoints_stay(folder):
    await save_by_hand(folder, 5)
    await fit(folder + "-other", 3)
    mine = await save_by_hand(folder, 1, start=folder + "-other")
    await fit(folder, 7, mine)
    assert await names(folder) == ["step-01", "step-04", "step-06", "step-07"]


async def test_a_save_by_hand_does_not_undo_another_runs_checkpointer(folder, logs):
    await fit(folder, 2)
    stranger = await save_by_hand(folder, *[7] * 5)
    assert (await weight_in(folder), await weight_in(stranger)) == (-2, -35)
    assert "is set aside" in messages(logs)[0]
    assert await fit(folder, 9, folder) == -9 and await names(folder, aside=True) == ["step-05"]


async def test_of_unrelated_saves_by_hand_a_resume_gets_the_last(folder):
    for numbers in ([1, 1, 1], [2, 2, 2], [5]):
        await save_by_hand(folder, *numbers)
        assert await weight_in(folder) == -sum(numbers)
    assert await names(folder, aside=True) == ["step-03", "step-03.1"]


async def test_a_save_by_hand_goes_back_only_where_it_was_told_to(folder):
    older = await save_by_hand(folder, 1)
    async with Trainer(scalar_recipe(), resume_from=folder) as overtaken:
        await save_by_hand(folder, 1, 1, start=folder)
        with pytest.raises(CheckpointError, match="does not descend from"):
            await overtaken.save(folder)
    await save_by_hand(folder, 9, start=older)
    assert await weight_in(folder) == -10 and await names(folder, aside=True) == ["step-03"]


async def test_best_weights_refuse_nobody_and_only_a_relatives_set_the_bar(folder):
    def scored(*scores):
        scores = iter(scores)
        return Validation(values(1), every=1, score=lambda model, source: {"loss": next(scores)})

    async def lose_the_resumable_after(step):
        for each in await checkpoints_in(folder):
            if each.resumable and each.step > step:
                await asyncio.to_thread(each.delete)

    await fit(folder, 2, validation=scored(0.2, 0.1), best="loss")
    await lose_the_resumable_after(-1)
    await fit(folder, 1, validation=scored(0.9), best="loss")
    assert await names(folder) == ["best-01", "step-01"]
    await fit(folder, 3, folder, validation=scored(0.8, 0.5, 0.5), best="loss", keep=9)
    await lose_the_resumable_after(1)  # As if it had been killed before it saved any.
    await fit(folder, 2, folder, validation=scored(0.7, 0.7), best="loss")
    bests = [each for each in await checkpoints_in(folder) if not each.resumable]
    assert sorted((c.metrics["loss"], c.is_set_aside) for c in bests) == [(0.1, True), (0.5, False)]


async def test_older_formats_are_pruned_up_to_the_step_resumed(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "run")
    with pytest.raises(CheckpointError, match="an earlier run"):
        await fixture_run(None, Checkpointer(folder))
    later = shutil.copytree(ROOT / "tests/fixtures/v2/step-00000005", folder / "step-00000005")
    (later / "state.pt").write_bytes(b"damaged")
    await fixture_run(folder, Checkpointer(folder, keep=1))
    assert await names(folder) == ["step-05", "step-09"]


async def test_reading_a_folder_takes_nothing_and_writes_nothing(folder):
    def listing():
        top = storage.entries(place := locate(folder))
        return {name: storage.entries(place / name) for name in top}

    async with serving(folder, inbox := Inbox(batch_size=1)):
        await learn(inbox, 1)
        before = await asyncio.to_thread(listing)
        await Orchestrator(scalar_recipe()).fit(values(1), resume_from=folder)
        assert await weight_in(folder) == -1 and await asyncio.to_thread(listing) == before
        await learn(inbox, 1)


async def test_a_newcomer_gets_what_was_saved_while_it_read(store, monkeypatch):
    gate, take = Gate(), folders.Folders.take_the_reserved
    async with serving(store, old := Inbox(batch_size=1)) as displaced:
        await learn(old, 1)
        monkeypatch.setattr(
            folders.Folders, "take_the_reserved", lambda *job: gate.hold() or take(*job)
        )
        coming = asyncio.create_task(fit(store, 3, store, value=100))
        await gate.reached()
        await learn(old, 10)
        gate.open()
        assert await coming == -111
        for late in (learn(old, 1000), displaced.wait()):
            with pytest.raises(CheckpointError, match="another run has taken over"):
                await late
    assert await weight_in(store) == -111


@pytest.mark.parametrize("why", ["earlier run", "another model", "a race"])
async def test_a_run_that_is_refused_displaces_nobody(store, why, monkeypatch):
    options = {"resume_from": None}
    if why == "another model":
        options = {"recipe": scalar_recipe(model=lambda: nn.Linear(1, 1))}
    async with serving(store, inbox := Inbox(batch_size=1)):
        await learn(inbox, 1)
        if why == "a race":  # The first save comes between its look and its claim.
            monkeypatch.setattr(folders._Folder, "check_before_taking", bool)
        with pytest.raises(CheckpointError, match=why.replace("a race", "earlier run")):
            async with serving(store, Inbox(), **options):
                pass
        await learn(inbox, 1)
    assert await weight_in(store) == -2


@pytest.mark.parametrize("steps", [2, 9])
async def test_a_manifest_that_lands_after_a_takeover_does_not_count(store, steps, monkeypatch):
    gate, upload, saves = Gate(), storage.Url.upload, Recorder(CheckpointSaved)

    def stalled(url, file):
        if str(url).endswith("step-00000005/manifest.json"):
            gate.hold()
        upload(url, file)

    await fit(store, 1)
    with monkeypatch.context() as patch:
        patch.setattr(storage.Url, "upload", stalled)
        old = asyncio.create_task(fit(store, 5, store, saves, every=5))
        await gate.reached()
    expected = await fit(store, steps, store, value=10)
    gate.open()
    with pytest.raises(CheckpointError, match="another run has taken over"):
        await old
    assert not saves.events and await weight_in(store) == expected
    assert 5 not in [each.step for each in await asyncio.to_thread(list_checkpoints, store)]
    assert await fit(store, 10, store, value=0) == expected


async def test_a_stalled_newcomer_does_not_abandon_its_successors_upload(store, monkeypatch):
    listing, uploading = Gate(), Gate()
    listed, add = folders.checkpoint_names, drafts.StoreDraft.add
    with monkeypatch.context() as patch:
        patch.setattr(folders, "checkpoint_names", lambda path: listing.hold() or listed(path))
        stalled = asyncio.create_task(fit(store, 1, store))
        await listing.reached()
    monkeypatch.setattr(drafts.StoreDraft, "add", lambda *job: uploading.hold() or add(*job))
    successor = asyncio.create_task(fit(store, 1, store, value=5))
    await uploading.reached()
    listing.open()
    with pytest.raises(CheckpointError, match="another run has taken over"):
        await stalled
    uploading.open()
    assert await successor == await weight_in(store) == -5


@pytest.mark.parametrize("moment", ["checkpoint_names", "read_manifest", "load_file"])
async def test_a_reader_whose_checkpoint_is_pruned_takes_the_next(
    folder, moment, monkeypatch, logs
):
    gate, original, first = Gate(), getattr(files, moment), threading.Lock()

    def held(*args):
        found = original(*args)
        if first.acquire(blocking=False):
            gate.hold()
        return found

    await fit(folder, 1)
    monkeypatch.setattr(files, moment, held)
    reading = asyncio.create_task(weight_in(folder))
    await gate.reached()
    await fit(folder, 2, folder, keep=1)
    gate.open()
    assert await reading == -2 and not messages(logs)


async def test_the_lock_is_on_a_file_and_a_folder_that_is_emptied_is_taken_again(tmp_path):
    async with serving(tmp_path / "run", inbox := Inbox(batch_size=1)) as run:
        await learn(inbox, 1)
        await asyncio.to_thread(shutil.rmtree, tmp_path / "run")
        await learn(inbox, 1)
        assert (tmp_path / "run/.asynctrain.lock").is_file()
        with pytest.raises(CheckpointError, match="another run is writing"):
            await asyncio.to_thread(FolderLock, tmp_path / "run")
        await asyncio.to_thread(shutil.rmtree, tmp_path / "run")
        await fit(tmp_path / "run", 1, value=7)
        for late in (learn(inbox, 1), run.wait()):
            with pytest.raises(CheckpointError, match="does not descend from"):
                await late
    assert os.listdir(tmp_path / "run") == ["step-00000001"]


async def test_saves_to_many_folders_keep_few_locks_and_the_checkpointers_among_them(tmp_path):
    async with serving(tmp_path / "kept", Inbox()) as run:
        for number in [*range(30), 0]:
            await run.save(tmp_path / str(number))
        locked = {path.parent.name for path in tmp_path.glob("*/.asynctrain.lock")}
    assert len(locked) <= 18 and {"kept", "29", "0"} <= locked


async def test_a_newcomer_that_ends_without_a_change_gives_the_store_back(store):
    class Unsavable(Plugin):
        ignore = hook(PreUpdate)(lambda self, event, ctx: None)

        def state_dict(self):
            return {"handle": object()}

    async with serving(store, inbox := Inbox(batch_size=1)):
        await learn(inbox, 1)
        with pytest.raises(CheckpointError, match="handle"):
            await fit(store, 5, store, Unsavable())
        await learn(inbox, 1)
    assert await weight_in(store) == -2


async def test_a_save_by_hand_does_not_undo_a_run_in_an_older_format(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/v3", tmp_path / "run")
    await save_by_hand(folder, 1)
    assert await names(folder, aside=True) == ["step-01"]


async def test_going_back_names_what_it_sets_aside(folder, logs):
    await fit(folder, 2)
    await fit(folder, 1, (await checkpoints_in(folder))[0])
    assert any("step-00000002 is set aside" in each for each in messages(logs))
