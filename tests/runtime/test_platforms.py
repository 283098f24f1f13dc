"""What other systems and settings ask of the code, as far as Linux can show it."""

import signal
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from helpers import python, scalar_recipe, values
from torch import nn

from asynctrain import Orchestrator, PostUpdate, WorkerError, hook
from asynctrain.distributed.channel import JobChannel
from asynctrain.testing import tiny_data, tiny_recipe
from asynctrain_plugins import GradientAveraging


def test_without_what_only_posix_has(tmp_path):
    done = python(
        source="""
        import asyncio, os, signal, sys, warnings
        import pytest, torch, torch._dynamo

        for name in [name for name in sys.modules if name.startswith("filelock")]:
            del sys.modules[name]
        sys.modules["fcntl"] = sys.modules["resource"] = None
        del os.pread, os.killpg, os.sched_getaffinity, signal.SIGKILL

        def refuse(*args):
            raise NotImplementedError

        asyncio.SelectorEventLoop.add_signal_handler = refuse
        warnings.filterwarnings("ignore", "only soft file lock")

        from asynctrain import CheckpointError, FolderLock, Orchestrator, Partitions
        from asynctrain.cli import main
        from asynctrain.perf import memory
        from asynctrain.testing import tiny_data, tiny_recipe
        from asynctrain_plugins import Checkpointer, MetricsLog, StopOnSignal
        from asynctrain_plugins.remote import command

        async def fit(epochs):
            plugins = [Checkpointer("saved", best="loss"), MetricsLog("log"), StopOnSignal()]
            orchestrator = Orchestrator(tiny_recipe(), plugins=plugins)
            options = {"epochs": epochs, "resume_from": "saved", "paused": True}
            async with orchestrator.open_run(tiny_data(), tiny_data(1), **options) as run:
                with pytest.raises(CheckpointError, match="another run is writing"):
                    FolderLock("saved")
                await run.predict(tiny_data(1)[0][0])
                await run.resume()
                return (await run.wait()).steps

        assert [asyncio.run(fit(epochs)) for epochs in (1, 2)] == [8, 16]
        assert main(["inspect", "saved"]) == 0
        command.print = lambda *text, **options: signal.raise_signal(signal.SIGTERM)
        assert main(["serve", "--checkpoint", "served"]) == 0
        with pytest.raises(ValueError, match='isolation="process" needs POSIX'):
            Orchestrator(tiny_recipe(), isolation="process")
        with pytest.raises(ValueError, match="processes=True needs POSIX"):
            Partitions([0], load=print, batch_size=1, processes=True)
        sys.platform = "win32"
        assert memory.peak(torch.device("cpu")) == 0
        sys.platform = "linux"
        """,
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
async def test_annotations_may_use_names_that_exist_only_for_type_checkers():
    def loss(model: Absent, batch: Absent) -> Absent:  # noqa: F821
        return model(batch).mean()

    def look(event: Absent, ctx: Absent) -> None:  # noqa: F821
        pass

    result = await Orchestrator(scalar_recipe(loss=loss), plugins=[hook(PostUpdate)(look)]).fit(
        values(1)
    )
    assert result.model.w == -1


async def with_back_end_settings(parent):
    import fsspec

    cudnn = torch.backends.cudnn
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    cudnn.benchmark, cudnn.conv.fp32_precision = True, "ieee"
    torch.backends.cuda.enable_flash_sdp(False)
    fsspec.config.conf["s3"] = {"key": "mine"}

    def model():
        model = nn.Linear(4, 3)
        model.seen = (
            torch.backends.cuda.matmul.fp32_precision,
            cudnn.benchmark,
            cudnn.conv.fp32_precision,
            torch.backends.cuda.flash_sdp_enabled(),
            fsspec.config.conf["s3"],
        )
        return model

    result = await Orchestrator(tiny_recipe(model=model), isolation="process").fit(tiny_data(1))
    return result.model.seen


def test_a_child_has_its_hosts_back_end_settings(children):
    assert children.start(with_back_end_settings).recv() == (
        "tf32",
        True,
        "ieee",
        False,
        {"key": "mine"},
    )


def test_a_rank_that_dies_under_nccl_is_noticed_at_once(children):
    """NCCL's part is played by something that, like it, never finishes without its peer."""

    async def rank(parent):
        aborted = threading.Event()
        work = SimpleNamespace(wait=lambda: parent.send("waiting"), is_completed=lambda: False)
        nccl = SimpleNamespace(allreduce=lambda tensors: work, abort=aborted.set)

        def goes_by_nccl(channel, tensor):
            channel._nccl = nccl if tensor.is_floating_point() else channel._nccl
            return tensor.is_floating_point()

        JobChannel._goes_by_nccl = goes_by_nccl
        with pytest.raises(WorkerError, match="lost the job"):
            await Orchestrator(
                scalar_recipe(), distributed=True, plugins=[GradientAveraging()]
            ).fit(values(1))
        return aborted.is_set()

    first, second = children.start_job(rank)
    assert first.recv() == second.recv() == "waiting"
    second.signal(signal.SIGKILL)
    assert first.recv()
