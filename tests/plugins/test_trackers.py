"""MLflow, W&B and Prometheus, each through its real client."""

import asyncio
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile

import psutil
import pytest
from children import free_port, wait_until_it_listens
from helpers import Boom, messages, scalar_recipe, values
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from stores import Proxy

from asynctrain import Orchestrator, PostUpdate, PreUpdate, StateError, Validation, hook
from asynctrain.testing import Fail, Gate
from asynctrain_plugins import Checkpointer, MLflow, Prometheus, WandB
from asynctrain_plugins.trackers import base
from asynctrain_plugins.trackers.mlflow import legal_name

OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "NO_PROXY": "127.0.0.1",
}
ODD = 'pass@1 "x"\n\\../{y}'


def fit(tracker, *plugins, slope=1, steps=4, **options):
    record = hook(PreUpdate)(lambda event, ctx: ctx.record(**{ODD: slope}))
    orchestrator = Orchestrator(scalar_recipe(clip_norm=99), plugins=[tracker, record, *plugins])
    return orchestrator.fit(
        values(slope), Validation(values(1), every=2), max_steps=steps, **options
    )


async def two_at_once_and_a_resume(make, folder):
    """The first has the slope 1 and is resumed for more steps, and the second has the slope 2."""
    first, second, again = make(), make(), make()
    await asyncio.gather(fit(first, Checkpointer(folder), steps=2), fit(second, slope=2))
    await fit(again, resume_from=folder)
    return first, second, again


def in_a_child(children, work, **environment):
    async def live(parent):
        parent.send(await work(parent))
        await asyncio.Event().wait()  # These clients keep threads and processes for good.

    return children.start(live, **OFFLINE, **environment).recv(110)


@pytest.fixture(scope="module")
def mlflow_port(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", f"sqlite:///{folder}/runs.db"]
    environment = os.environ | OFFLINE | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as server:
        try:
            wait_until_it_listens(server, port)
            yield port
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def history(client, tracker, name):
    return sorted({(m.step, m.value) for m in client.get_metric_history(tracker.run_id, name)})


def test_mlflow_with_a_database(children, tmp_path):
    two_runs_stay_apart_and_a_resume_goes_on(children, f"sqlite:///{tmp_path}/runs.db", tmp_path)


def test_mlflow_reads_its_variable_and_refuses_a_store_that_cannot_work(children, tmp_path):
    async def work(parent):
        import mlflow

        await fit(tracker := MLflow(uri := f"sqlite:///{tmp_path}/runs.db"))
        client = mlflow.MlflowClient(uri)
        experiment = client.get_experiment(client.get_run(tracker.run_id).info.experiment_id)
        sys.modules["mlflow.store.tracking.sqlalchemy_store"] = None  # As with mlflow-skinny alone.
        with pytest.raises(
            ValueError, match=r"cannot record to a sqlite store.*pip install mlflow"
        ):
            await fit(MLflow(uri))
        return experiment.name

    assert in_a_child(children, work, MLFLOW_EXPERIMENT_NAME="mine") == "mine"


@pytest.mark.slow
def test_mlflow_with_a_server(children, mlflow_port, tmp_path):
    two_runs_stay_apart_and_a_resume_goes_on(children, f"http://127.0.0.1:{mlflow_port}", tmp_path)


def two_runs_stay_apart_and_a_resume_goes_on(children, tracking_uri, tmp_path):
    async def work(parent):
        import mlflow

        os.chdir(tmp_path)
        client = await asyncio.to_thread(mlflow.MlflowClient, tracking_uri)

        def make():
            return MLflow(tracking_uri, experiment="it's new", settings={"data?": "<b>"})

        first, second, again = await two_at_once_and_a_resume(make, tmp_path / "saved")
        assert first.run_id == again.run_id != second.run_id and mlflow.active_run() is None
        assert history(client, again, "train/loss") == [(n, 1 - n) for n in (1, 2, 3, 4)]
        assert history(client, second, "validation/loss") == [(2, -4), (4, -8)]
        for name in ("train/grad_norm", legal_name(f"train/{ODD}")):
            assert history(client, second, name) == [(n, 2) for n in (1, 2, 3, 4)]
        run = client.get_run(again.run_id)
        params = {"optimizer": "SGD", "lr": "1.0", "max_steps": "2", legal_name("data?"): "<b>"}
        assert run.data.params.items() >= params.items() and run.info.status == "FINISHED"
        assert run.data.tags["resumed with max_steps"] == "4"
        with pytest.raises(Boom):
            await fit(failed := make(), Fail(PostUpdate, Boom(), step=2))
        assert client.get_run(failed.run_id).info.status == "FAILED"
        return [text for text in messages(parent.logs) if "tracker has failed" not in text]

    assert not in_a_child(children, work)


@pytest.mark.slow
def test_mlflow_catches_up_when_its_server_is_back(children, mlflow_port, tmp_path):
    async def work(parent):
        import mlflow

        proxy, gate = Proxy(mlflow_port), Gate(PostUpdate, step=4)
        proxy.on_request = lambda data: True
        tracker = MLflow(f"http://127.0.0.1:{proxy.port}")
        training = asyncio.create_task(fit(tracker, Checkpointer(tmp_path, every=1), gate))
        await gate.reached()
        while not messages(parent.logs):
            await asyncio.sleep(0.01)
        proxy.on_request = lambda data: False
        gate.open()
        await training
        client = mlflow.MlflowClient(tracker.tracking_uri)
        return len(history(client, tracker, "train/loss")), messages(parent.logs)

    assert in_a_child(children, work) == (4, ["the tracker has failed; training goes on"])


def test_a_tracker_that_never_answers_holds_up_neither_training_nor_a_save(children, tmp_path):
    async def work(parent):
        base.CAPACITY = 5
        with socket.create_server(("127.0.0.1", 0)) as silent:
            tracker = MLflow(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.1)
            result = await fit(tracker, Checkpointer(tmp_path, every=10), steps=50)
        await asyncio.to_thread(tracker._sender._thread.join)  # Its request fails only now.
        return result.steps, [log for log in parent.logs if log["log_level"] == "warning"]

    steps, (*others, log) = in_a_child(children, work)
    assert not others
    assert (steps, log["event"], log["points_lost"]) == (
        50,
        "the tracker did not get all of this run",
        125,
    )


def read_offline(file):
    """The records of a W&B run, which are framed as in a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pending = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := -place % 2**15) and left < 7:
            place += left
        _, size, kind = struct.unpack_from("<IHB", data, place)
        pending, place = pending + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_wandb_keeps_two_runs_apart_and_goes_on_after_a_resume(children, tmp_path):
    def logged(tracker, name):
        rows = [
            {
                item.key or item.nested_key[0]: json.loads(item.value_json)
                for item in record.history.item
            }
            for file in tmp_path.glob(f"*/wandb/offline-*/run-{tracker.run_id}.wandb")
            for record in read_offline(file)
        ]
        return sorted({(row["step"], row[name]) for row in rows if name in row})

    async def work(parent):
        import wandb

        def make():  # Within one second, some versions would give a resumed run the same file.
            return WandB("tests", dir=tempfile.mkdtemp(dir=tmp_path), settings={"data": "mine"})

        first, second, again = await two_at_once_and_a_resume(make, tmp_path / "saved")
        assert first.run_id == again.run_id != second.run_id and wandb.run is None
        assert logged(again, "train/loss") == [(n, 1 - n) for n in (1, 2, 3, 4)]
        assert logged(second, "validation/loss") == [(2, -4), (4, -8)]
        assert logged(second, f"train/{ODD}") == [(n, 2) for n in (1, 2, 3, 4)]
        (file,) = tmp_path.glob(f"*/wandb/offline-*/run-{second.run_id}.wandb")
        config = {i.key: i.value_json for r in read_offline(file) for i in r.config.update}
        assert config.items() >= {"data": '"mine"', "optimizer": '"SGD"'}.items()
        assert not psutil.Process().children()
        theirs = await asyncio.to_thread(wandb.init, dir=tmp_path)
        await fit(make())
        await asyncio.to_thread(theirs.log, {"still": 1})
        assert psutil.Process().children()
        await asyncio.to_thread(wandb.teardown)
        return messages(parent.logs)

    folders = {f"WANDB_{kind}_DIR": tmp_path for kind in ("CONFIG", "CACHE", "DATA")}
    assert not in_a_child(children, work, **folders)


def scrape(registry):
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = [sample for family in families for sample in family.samples]
    found = {(s.name, *(s.labels[key] for key in sorted(s.labels))): s.value for s in samples}
    assert len(found) == len(samples)
    return found


async def test_prometheus_shows_each_runs_latest_under_its_own_label(tmp_path):
    registry = CollectorRegistry()
    settings = {"file": 'a"} 1\nb\udc80'}
    first, second, again = await two_at_once_and_a_resume(
        lambda: Prometheus(registry=registry, settings=settings), tmp_path
    )
    found = scrape(registry)
    assert first.run == again.run != second.run
    for run, slope in ((again.run, 1), (second.run, 2)):
        assert found["asynctrain_scalar", "validation", "loss", run] == -4 * slope
        assert found["asynctrain_scalar", "train", ODD, run] == slope
        assert found["asynctrain_step", "train", run] == 4
        assert found["asynctrain_setting", "file", run, 'a"} 1\nb?'] == 1
    del first, second, again
    assert not scrape(registry)


async def test_two_live_runs_may_not_share_a_label(isolation):
    registry = CollectorRegistry()
    plugins = [kept := Prometheus(registry=registry, run="one")]
    orchestrator = Orchestrator(scalar_recipe(), plugins=plugins, isolation=isolation)
    async with orchestrator.open_run(values(3), paused=True) as run:
        with pytest.raises(StateError, match="run='one'"):
            await fit(Prometheus(registry=registry, run="one"))
        await run.resume()
        await run.wait()
    assert scrape(registry)["asynctrain_scalar", "train", "lr", kept.run] == 1


@pytest.mark.parametrize(
    ("make", "package", "extra"),
    [
        (MLflow, "mlflow", "mlflow"),
        (WandB, "wandb", "wandb"),
        (Prometheus, "prometheus_client", "prometheus"),
    ],
)
async def test_a_missing_package_names_its_extra(make, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        await fit(make())


async def test_runs_that_branch_from_one_checkpoint_are_tracked_apart(tmp_path, logs):
    first, second, third, renamed = (Prometheus(registry=CollectorRegistry()) for _ in range(4))
    await fit(first, Checkpointer(tmp_path), steps=2)
    with (gate := Gate(PreUpdate)):
        live = asyncio.create_task(fit(second, gate, resume_from=tmp_path))
        await gate.reached()
        await fit(third, resume_from=tmp_path)
    await live
    renamed.name = "a branch"
    await fit(renamed, resume_from=tmp_path)
    assert first.run == second.run and len({first.run, third.run, renamed.run}) == 3
    assert "begins a new tracked run" in messages(logs)[0]
