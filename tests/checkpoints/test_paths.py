"""Paths as people type them, at each place that takes one."""

import asyncio
import os
from pathlib import Path

import pytest
from helpers import scalar_recipe, values
from torch import nn

from asynctrain import FolderLock, Orchestrator, Trainer, list_checkpoints, load_checkpoint, locate
from asynctrain.cli import main
from asynctrain_plugins import (
    Checkpointer,
    MetricsLog,
    ParameterServer,
    Sharding,
    TensorBoard,
    Timeline,
)


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path / "my home"))
    yield tmp_path / "my home"
    assert not os.listdir(tmp_path / "work")


@pytest.mark.parametrize(
    "typed",
    [
        lambda home, name: f"~/{name}",
        lambda home, name: Path("~", name),
        lambda home, name: f"$HOME/{name}/",
        lambda home, name: "${HOME}/" + name,
        lambda home, name: (home / name).as_uri(),
    ],
)
async def test_each_place_reads_a_path_as_a_shell_would(home, typed):
    def at(name):
        return typed(home, name)

    logs = [MetricsLog(at("log")), Timeline(at("timeline")), TensorBoard(at("board"))]
    orchestrator = Orchestrator(scalar_recipe(), plugins=[Checkpointer(at("run")), *logs])
    await orchestrator.fit(values(1), resume_from=at("run"))
    async with orchestrator.open_run(
        values(1), epochs=2, resume_from=at("run"), paused=True
    ) as run:
        await run.restore(at("run"))
        await run.save(at("copy"))
    async with Trainer(scalar_recipe(), resume_from=at("copy")) as trainer:
        assert (await trainer.save(at("copy"))).name == "step-00000001.1"
    await asyncio.to_thread(load_checkpoint, at("copy"), model := scalar_recipe().model())
    assert model.w == -1 and len(await asyncio.to_thread(list_checkpoints, at("copy"))) == 2
    assert await asyncio.to_thread(main, ["inspect", str(at("copy"))]) == 0
    await asyncio.to_thread(lambda: FolderLock(at("locked")).release())
    assert Sharding(blocks=nn.Linear, initialize=at("copy")).shard_plan.initialize.exists()
    assert sorted(os.listdir(home)) == ["board", "copy", "locked", "log", "run", "timeline"]


async def test_a_path_that_was_made_from_a_url_is_that_url(home):
    folder = Path(f"memory://{home.parent.name}") / "run"
    for epochs in (1, 2):
        saving = Orchestrator(scalar_recipe(), plugins=[Checkpointer(folder)])
        await saving.fit(values(1), epochs=epochs, resume_from=folder)
    found = await asyncio.to_thread(list_checkpoints, f"memory://{home.parent.name}/run/")
    assert [each.step for each in found] == [1, 2]


@pytest.mark.parametrize(
    ("use", "why"),
    [
        (lambda: locate("$NO_SUCH_VARIABLE/run"), "NO_SUCH_VARIABLE is not set"),
        (lambda: locate(Path("s3://me:sword@bucket/run").absolute()), "s3:// in its middle"),
        (lambda: locate("https://host/run?token=sword"), "https://host/run has a query"),
        (lambda: MetricsLog("s3://me:sword@bucket/log"), "must be on a disk"),
        (lambda: Timeline(Path("s3://bucket/timeline")), "must be on a disk"),
        (lambda: ParameterServer().serve(checkpoint="gs://bucket/run"), "must be on a disk"),
    ],
)
def test_what_would_land_in_the_wrong_place_is_refused(use, why):
    with pytest.raises(ValueError, match=why) as caught:
        use()
    assert "sword" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://sword@host/run", "https://***@host/run"),
        ("dir::sftp://me:sword@host:22/a@b", "dir::sftp://me:***@host:22/a@b"),
        ("abfs://container@account/run", None),
        ("hdfs://host:8020/user/me@realm/run", None),
    ],
)
def test_a_url_shows_all_but_its_secret(url, shown):
    assert str(locate(url)) == os.fspath(locate(url)) == (shown or url)
