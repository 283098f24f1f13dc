"""Checkpoints under fsspec URLs: on fsspec's store in memory, and on a real S3 server."""

import asyncio
import errno
import os
import signal
import socket
import threading
import time
import traceback
from dataclasses import asdict

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from helpers import assert_same, messages, scalar_recipe, stop_at, values
from stores import Proxy, environment
from torch import nn

from asynctrain import (
    CheckpointError,
    CheckpointSaved,
    Inbox,
    Orchestrator,
    Plugin,
    RunStarted,
    StoreError,
    Trainer,
    hook,
    list_checkpoints,
    load_checkpoint,
    locate,
    storage,
)
from asynctrain.checkpoints import drafts
from asynctrain.cli import main
from asynctrain.testing import Gate, Recorder, failing, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer

off_the_loop = asyncio.to_thread
OWNER = ".asynctrain-owner"


def fit(*plugins, steps=3, **options):
    return Orchestrator(scalar_recipe(), plugins=plugins).fit(
        values(1, 1, 1), max_steps=steps, **options
    )


async def names(folder):
    return [each.path.name for each in await off_the_loop(list_checkpoints, folder)]


async def files(folder):
    def find():
        fs, path = fsspec.url_to_fs(folder)
        fs.invalidate_cache()
        return sorted(name.partition("/run/")[2] for name in fs.find(path))

    return await off_the_loop(find)


async def put(url, data):
    await off_the_loop(storage.Url(url).write_bytes, data)


async def a_resume_is_exact_and_the_old_are_pruned(folder):
    def run(*plugins, **options):
        orchestrator = Orchestrator(tiny_recipe(), seed=0, plugins=plugins)
        return orchestrator.fit(tiny_data(4), tiny_data(1, seed=1), epochs=3, **options)

    recorder = Recorder(RunStarted, CheckpointSaved)
    for plugins in ([stop_at(5)], [recorder]):
        resumed = await run(Checkpointer(folder, best="loss"), *plugins, resume_from=folder)
    assert_same(resumed.model, (await run()).model)
    assert str(recorder.events[0].resumed_from) == f"{folder}/step-00000005"
    best, *kept = sorted(await names(folder))
    assert best.startswith("best-") and kept == ["step-00000008", "step-00000012"]
    assert {name.partition("/")[0] for name in await files(folder)} == {best, *kept, OWNER}
    model = tiny_recipe().model()
    await off_the_loop(load_checkpoint, (await off_the_loop(list_checkpoints, folder))[-1], model)
    assert_same(model, resumed.model)
    assert await off_the_loop(main, ["inspect", folder + "/"]) == 0


async def saves_restores_tickets_and_trainers_take_a_url(folder):
    inbox = Inbox(batch_size=1)
    async with Orchestrator(scalar_recipe(), plugins=[Checkpointer(folder)]).open_run(inbox) as run:
        first = await (await inbox.put(torch.tensor(1.0))).saved()
        await (await inbox.put(torch.tensor(2.0))).trained()
        await run.restore(first)
        copy = await run.save(folder + "-copies")
    assert (first.name, str(copy)) == ("step-00000001", f"{folder}-copies/step-00000002")
    async with Trainer(scalar_recipe(), resume_from=copy) as trainer:
        assert (await trainer.get_model()).w == -1
        assert (await trainer.save(folder + "-copies")).name == "step-00000002.1"


async def damage_is_passed_over_and_an_upload_without_a_manifest_is_not_there(folder):
    await fit(Checkpointer(folder), steps=6)
    await put(f"{folder}/step-00000006/state.pt", b"short")
    await put(f"{folder}/step-00000009/model.safetensors", b"half")
    await put(f"{folder}/step-00000009/notes.txt", b"mine")
    with pytest.raises(CheckpointError, match=r"state\.pt has 5 bytes"):
        await fit(resume_from=f"{folder}/step-00000006")
    assert await off_the_loop(main, ["inspect", folder]) == 1
    assert (await fit(Checkpointer(folder), resume_from=folder, steps=9)).model.w == -9
    assert await names(folder) == ["step-00000006.1", "step-00000009.1"]
    assert [n for n in await files(folder) if "09/" in n] == ["step-00000009/notes.txt"]


async def later_ones_are_set_aside_and_a_forgotten_resume_harms_nobody(folder):
    orchestrator = Orchestrator(scalar_recipe(), plugins=[Checkpointer(folder, keep=9)])
    async with orchestrator.open_run(values(1), paused=True) as run:
        await run.resume()
        await run.wait()
    await fit(Checkpointer(folder, keep=9), steps=6, resume_from=folder)
    writer = await off_the_loop(storage.Url(f"{folder}/{OWNER}").entries)
    with pytest.raises(CheckpointError, match="an earlier run"):
        await fit(Checkpointer(folder))
    assert await off_the_loop(storage.Url(f"{folder}/{OWNER}").entries) == writer
    await fit(Checkpointer(folder), steps=2, resume_from=f"{folder}/step-00000001")
    aside = [
        each.step for each in await off_the_loop(list_checkpoints, folder) if each.is_set_aside
    ]
    assert aside == [4, 6]


async def the_later_of_two_writers_keeps_the_folder(folder):
    gate, add = Gate(), drafts.StoreDraft.add

    def start(value):
        return Orchestrator(scalar_recipe()).open_run(values(value), max_steps=1, paused=True)

    async with start(1) as old, start(2) as new:
        await old.edit(lambda ctx: ctx.model.w.data.fill_(7))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(drafts.StoreDraft, "add", lambda *job: gate.hold() or add(*job))
            uploading = asyncio.create_task(old.save(folder))
            await gate.reached()
        path = await new.save(folder)
        gate.open()
        for late in (uploading, old.save(folder)):
            with pytest.raises(CheckpointError, match="another run has taken over"):
                await late
    (only,) = await off_the_loop(list_checkpoints, folder)
    await off_the_loop(load_checkpoint, only, model := scalar_recipe().model())
    assert (only.path, model.w) == (path, 0)


async def no_file_is_ever_replaced(folder):
    def upload_twice():
        with storage.scratch("file") as file:
            file.write_bytes(b"first")
            (url := locate(folder) / "file").upload(file)
            file.write_bytes(b"second")
            with pytest.raises(StoreError, match="Another run has written that file"):
                url.upload(file)
        return url.read_bytes()

    assert await off_the_loop(upload_twice) == b"first"


async def no_cache_hides_a_takeover(folder):
    cached = f"simplecache::{folder}"
    saving = Orchestrator(scalar_recipe(), plugins=[Checkpointer(cached)])
    async with saving.open_run(inbox := Inbox(batch_size=1)) as run:
        await (await inbox.put(torch.tensor(1.0))).saved()
        await fit(Checkpointer(cached), resume_from=cached)
        for late in ((await inbox.put(torch.tensor(1.0))).saved(), run.wait()):
            with pytest.raises(CheckpointError, match="another run has taken over"):
                await late


SUITE = [
    no_file_is_ever_replaced,
    no_cache_hides_a_takeover,
    a_resume_is_exact_and_the_old_are_pruned,
    saves_restores_tickets_and_trainers_take_a_url,
    damage_is_passed_over_and_an_upload_without_a_manifest_is_not_there,
    later_ones_are_set_aside_and_a_forgotten_resume_harms_nobody,
    the_later_of_two_writers_keeps_the_folder,
]


@pytest.mark.parametrize("case", SUITE)
async def test_in_memory(case):
    await case(f"memory://{os.urandom(4).hex()}/run")


async def test_pruning_leaves_no_empty_folders_on_a_store_that_has_folders(tmp_path):
    url = f"memory://{tmp_path.name}"
    await Orchestrator(tiny_recipe(), plugins=[Checkpointer(url, every=1)]).fit(tiny_data(5))
    left = fsspec.filesystem("memory").glob(f"{url}/step-*")
    assert [name[-1] for name in left] == ["4", "5"]


def in_a_child(children, work, *args):
    async def live(parent):
        parent.send(await work(parent, *args))
        await asyncio.Event().wait()  # fsspec keeps a thread and its sockets for good.

    return children.start(live)


def test_on_s3(children, bucket):
    async def suite(parent):
        for number, case in enumerate(SUITE):
            await case(bucket.replace("/run", f"/{number}/run"))
        with pytest.raises(CheckpointError, match="cannot write checkpoints to s3://absent/run"):
            await fit(Checkpointer("s3://absent/run"))

    in_a_child(children, suite).recv()


def test_a_store_that_is_down_for_a_while_costs_nothing(children, bucket, s3_port):
    async def work(parent):
        proxy, dropped = Proxy(s3_port), []
        os.environ.update(environment(proxy.port))
        fsspec.get_filesystem_class("s3").retries = 1

        def drop(data):
            is_ours = data.startswith(b"PUT") and b"step-" in data[:200]
            return is_ours and len(dropped) < 3 and not dropped.append(data)

        proxy.on_request = drop
        await fit(Checkpointer(bucket), steps=6)
        assert len(dropped) == 3 and await names(bucket) == ["step-00000003", "step-00000006"]
        assert "trying again" in messages(parent.logs)[0]
        proxy.on_request, storage._BRIEFLY = lambda data: True, 0
        with pytest.raises(CheckpointError, match=f"cannot use {bucket}"):
            await fit(resume_from=bucket)  # It must not start afresh.

    in_a_child(children, work).recv()


@pytest.mark.slow
@pytest.mark.parametrize("megabytes", [0.01, 20, 70, 121])
def test_a_kill_in_mid_upload_leaves_the_checkpoint_before(children, bucket, s3_port, megabytes):
    def large():
        return nn.ParameterList([torch.zeros(()), torch.zeros(30 * 2**20)])

    recipe = scalar_recipe(model=large, loss=lambda model, batch: model[0] * batch.mean())

    def run(steps):
        orchestrator = Orchestrator(recipe, plugins=[Checkpointer(bucket, keep=1)])
        return orchestrator.fit(values(1), max_steps=steps, resume_from=bucket)

    async def doomed(parent):
        proxy, sent = Proxy(s3_port), []
        os.environ.update(environment(proxy.port))
        await run(1)

        def count(data):
            sent.append(len(data))
            is_manifest = data.startswith(b"PUT") and b"manifest" in data[:200]
            if sum(sent) > megabytes * 2**20 or is_manifest:
                os.kill(os.getpid(), signal.SIGKILL)

        add = drafts.StoreDraft.add
        drafts.StoreDraft.add = lambda *job: setattr(proxy, "on_request", count) or add(*job)
        await run(2)

    async def successor(parent):
        before = await names(bucket)
        weight, s3 = (await run(3)).model[0].item(), fsspec.filesystem("s3")
        assert not await off_the_loop(s3.list_multipart_uploads, bucket.split("/")[2])
        return before, weight, await files(bucket)

    with pytest.raises(EOFError):
        in_a_child(children, doomed).recv()
    before, weight, left = in_a_child(children, successor).recv()
    assert (before, weight) == (["step-00000001"], -3)
    assert all(name.startswith(("step-00000003/", OWNER)) for name in left)


async def test_an_unknown_store_is_named():
    with pytest.raises(CheckpointError, match=r"nowhere://me:\*\*\*@host/run.*install"):
        await fit(Checkpointer("nowhere://me:secret@host/run"))


async def test_a_store_that_fails_is_not_taken_for_damage(monkeypatch, tmp_path):
    def fit(batches):
        plugins = [Checkpointer(f"memory://{tmp_path.name}"), Remembering()]
        return Orchestrator(tiny_recipe(), plugins=plugins).fit(tiny_data(batches), epochs=2)

    def refuse(*args, **options):
        raise PermissionError("the credentials have expired")

    await fit(1)
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.get_file", refuse)
    with pytest.raises(StoreError, match="expired"):
        await fit(3)
    assert [each.step for each in list_checkpoints(f"memory://{tmp_path.name}")] == [1, 2]


class Remembering(Plugin):
    last = None

    @hook(CheckpointSaved)
    def note(self, event, ctx):
        self.last = event.path

    def state_dict(self):
        return {"last": self.last}

    def load_state_dict(self, state):
        self.last = state["last"]


async def test_a_plugin_may_keep_a_checkpoints_url(tmp_path):
    url, first, second = f"memory://{tmp_path.name}", Remembering(), Remembering()
    async with Orchestrator(tiny_recipe(), plugins=[first]).open_run(
        tiny_data(), paused=True
    ) as run:
        first.last = path = await run.save(url)
        await run.save(url)
    await Orchestrator(tiny_recipe(), plugins=[second]).fit(tiny_data(), resume_from=url)
    assert second.last == path


def test_the_pieces_of_an_unfinished_upload_are_dropped(children, bucket):
    async def work(parent):
        s3, name = fsspec.filesystem("s3"), bucket.split("/")[2]
        await put(f"{bucket}/step-00000002/.asynctrain-partial-upload", b"")
        for key in ("run/step-00000002/state.pt", "someone-elses/file"):
            await off_the_loop(s3.call_s3, "create_multipart_upload", Bucket=name, Key=key)
        await fit(Checkpointer(bucket))
        left = await off_the_loop(s3.list_multipart_uploads, name)
        return [each["Key"] for each in left], await files(bucket)

    uploads, left = in_a_child(children, work).recv()
    assert uploads == ["someone-elses/file"] and not any("00002" in name for name in left)


@pytest.mark.parametrize("what", ["a run", "a restore"])
def test_a_silent_store_does_not_hold_up_a_cancel(children, bucket, what):
    async def work(parent):
        storage._DEADLINE, storage._HURRIED_DEADLINE = (600, 1), (0.1, 1)
        silent = socket.create_server(("127.0.0.1", 0))
        silent.setblocking(False)
        os.environ.update(environment(silent.getsockname()[1]))
        quick = Orchestrator(scalar_recipe(), plugins=[Checkpointer(bucket)], grace=0.1)
        async with Orchestrator(scalar_recipe()).open_run(values(1), paused=True) as run:
            task = asyncio.create_task(
                quick.fit(values(1)) if what == "a run" else run.restore(bucket)
            )
            _kept = await asyncio.get_running_loop().sock_accept(silent)
            task.cancel()
            await asyncio.wait([task])
        return task.cancelled(), [t for t in threading.enumerate() if "asynctrain" in t.name]

    assert in_a_child(children, work).recv(12) == (True, [])  # Before s3fs's own time-out.


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_FIRST_PAUSE", 0.001)
    return f"memory://{tmp_path.name}/run"


async def test_a_request_that_gets_no_answer_is_made_again(url, monkeypatch, logs):
    gate, ls = Gate(), MemoryFileSystem.ls
    calls = iter([gate.hold])
    monkeypatch.setattr(storage, "_DEADLINE", (0.3, 1e5))
    monkeypatch.setattr(MemoryFileSystem, "ls", lambda *a, **k: next(calls, bool)() or ls(*a, **k))
    assert await names(url) == []
    assert "no answer in" in logs[0]["error"]
    gate.open()
    for thread in threading.enumerate():
        if thread.name == "asynctrain-store":
            await off_the_loop(thread.join)


async def test_the_time_for_retries_counts_from_the_first_failure(url, monkeypatch):
    put_file, calls = MemoryFileSystem.put_file, []

    def fail_late(*args, **options):
        if not calls:
            calls.append(time.sleep(0.1))
            raise ConnectionResetError
        put_file(*args, **options)

    monkeypatch.setattr(storage, "_PATIENTLY", 0.05)
    monkeypatch.setattr(MemoryFileSystem, "put_file", fail_late)
    await fit(Checkpointer(url))
    assert calls and await names(url) == ["step-00000003"]


async def test_a_lost_upload_begins_again(url, monkeypatch):
    lost = FileNotFoundError("The specified upload does not exist.")
    monkeypatch.setattr(
        MemoryFileSystem, "put_file", failing(MemoryFileSystem.put_file, lost, call=2)
    )
    await fit(Checkpointer(url))
    assert (await fit(resume_from=url, steps=4)).model.w == -4


@pytest.mark.parametrize("trouble", ["no conditional writes", "a lost answer"])
async def test_a_conditional_write_that_cannot_succeed_is_made_plainly(url, monkeypatch, trouble):
    put_file, seen = MemoryFileSystem.put_file, set()

    def troubled(fs, local, path, mode="overwrite"):
        if mode == "create" and trouble == "no conditional writes":
            raise OSError(errno.ENOSYS, "A header you provided implies functionality")
        put_file(fs, local, path, mode=mode)
        if trouble == "a lost answer" and path not in seen:
            seen.add(path)
            raise ConnectionResetError

    monkeypatch.setattr(MemoryFileSystem, "put_file", troubled)
    await fit(Checkpointer(url))
    assert (await fit(resume_from=url, steps=4)).model.w == -4


async def test_a_refusal_as_gcsfs_raises_it_is_not_tried_again(url, monkeypatch, logs):
    refusal = OSError("Forbidden: b/bucket/o\nThe caller does not have storage.objects.list")
    monkeypatch.setattr(MemoryFileSystem, "ls", failing(MemoryFileSystem.ls, refusal, call=1))
    with pytest.raises(StoreError, match="Forbidden"):
        await names(url)
    assert not messages(logs)


async def test_a_save_takes_as_many_requests_however_many_are_kept(url, monkeypatch):
    call, counts = storage.Url._call, []
    monkeypatch.setattr(storage.Url, "_call", lambda *job: counts.append(1) or call(*job))

    async def requests(keep, steps):
        counts.clear()
        await fit(Checkpointer(f"{url}-{steps}", every=1, keep=keep), steps=steps)
        return len(counts)

    few, more, most = [await requests(99, steps) for steps in (2, 12, 22)]
    assert most - more == more - few


@pytest.mark.parametrize("login", ["me:hunter", "me:hunter@fish", "me:hunter/fish", "me:hunter%21"])
async def test_a_password_is_nowhere_and_a_url_without_it_still_works(
    login, tmp_path, logs, monkeypatch
):
    url, first, second = f"memory://{login}@{tmp_path.name}/run", Remembering(), Remembering()
    await fit(Checkpointer(url), first, recorder := Recorder(), steps=6)
    await fit(Checkpointer(url), second, recorder, resume_from=os.fspath(first.last), steps=7)
    shown = [repr(logs), os.fspath(first.last), *(repr(asdict(e)) for e in recorder.events)]
    memory = fsspec.filesystem("memory")
    shown += [repr(memory.cat_file(name)) for name in memory.find("/") if tmp_path.name in name]
    with pytest.raises(CheckpointError, match="earlier run") as refused:
        await fit(Checkpointer(url))
    with pytest.raises(CheckpointError, match="no checkpoint") as absent:
        await fit(resume_from=f"{url}/step-00000099")
    monkeypatch.setattr(MemoryFileSystem, "ls", failing(print, ValueError(f"bad {url}"), call=1))
    with pytest.raises(StoreError, match="bad memory") as failed:
        await fit(resume_from=url)
    for caught in (refused, absent, failed):
        shown += [*traceback.format_exception_only(caught.value), repr(caught.value.__context__)]
        shown.append(repr(caught.value.__cause__))
    assert not [text for text in shown if "hunter" in text]


async def test_a_url_whose_password_is_not_known_is_not_taken_for_an_empty_folder():
    with pytest.raises(StoreError, match="has not been given that one"):
        await fit(resume_from="memory://stranger:***@host/run")
