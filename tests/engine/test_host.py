"""The host is left alone, its loop is left free, and memory is bounded."""

import asyncio
import gc
import io
import os
import signal
import threading
import tracemalloc

import pytest
import torch
from helpers import python, scalar_recipe, server, stream, values
from torch.overrides import TorchFunctionMode

from asynctrain import Orchestrator, PostUpdate, StepEnded, Validation, hook, observer
from asynctrain.testing import no_leaks, tiny_data, tiny_recipe
from asynctrain_plugins import Progress


def threads_of_a_new_thread():
    counts = []
    thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    return counts[0]


async def test_a_run_on_a_second_threads_loop_leaves_signals_and_the_environment_alone():
    def handler(number, frame): ...

    previous, environment = signal.signal(signal.SIGTERM, handler), dict(os.environ)
    try:
        fit = Orchestrator(tiny_recipe(), replicas=2, plugins=[server()]).fit(tiny_data())
        assert (await asyncio.to_thread(asyncio.run, fit)).reason == "finished"
        assert signal.getsignal(signal.SIGTERM) is handler and os.environ == environment
    finally:
        signal.signal(signal.SIGTERM, previous)


@pytest.mark.parametrize("threads", [None, 3])
async def test_replicas_get_their_threads_and_the_host_keeps_its_own(threads):
    before, counts = (torch.get_num_threads(), threads_of_a_new_thread()), set()

    @hook(PostUpdate)
    def count(event, ctx):
        torch.ones(10**6).sum()
        counts.add(torch.get_num_threads())

    plugins = [server(), count]
    await Orchestrator(scalar_recipe(), replicas=2, threads=threads, plugins=plugins).fit(values(1))
    assert counts == {threads or max(1, before[1] // 2)}
    assert (torch.get_num_threads(), threads_of_a_new_thread()) == before


async def test_no_tensor_work_runs_on_the_loop_and_its_modes_do_not_leak_in():
    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **kwargs or {})

    calls, data, plugins = [], tiny_data(), [server(), Progress(file=io.StringIO())]
    orchestrator = Orchestrator(tiny_recipe(), replicas=2, seed=0, plugins=plugins)
    with torch.no_grad(), Watch():
        result = await orchestrator.fit(stream(data), Validation(data, every=1))
    assert calls == [] and result.steps == 4


def test_unconfigured_it_prints_only_warnings_and_writes_nothing(tmp_path):
    done = python(
        cwd=tmp_path,
        source="""
        import asyncio, logging, sys, structlog, torch
        import asynctrain
        from asynctrain.testing import tiny_data, tiny_recipe

        assert "asynctrain_plugins" not in sys.modules
        (x, y), good = tiny_data(2)
        fit = asynctrain.Orchestrator(tiny_recipe()).fit([good, (x * torch.nan, y)], [good])
        asyncio.run(fit)
        assert not structlog.is_configured() and not logging.getLogger().handlers
        """,
    )
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (0, "", [])
    (line,) = done.stderr.splitlines()
    assert all(part in line for part in ("warning", "not finite", "replica=0", "step=2", "run="))


async def test_a_hooks_log_has_the_run_replica_and_step_bound(logs):
    say = hook(PostUpdate, replica=1)(lambda event, ctx: ctx.log.info("hello"))
    await Orchestrator(scalar_recipe(), replicas=2, plugins=[server(), say]).fit(values(1, 1))
    (entry,) = (entry for entry in logs if entry["event"] == "hello")
    assert (entry["replica"], entry["step"]) == (1, 1)
    assert {other["run"] for other in logs} == {entry["run"]}


async def test_python_memory_does_not_grow_with_the_length_of_a_run():
    sizes = []

    @hook(StepEnded, every=500)
    def measure(event, ctx):
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])

    plugins = [server(5), measure, observer(object)(lambda event, ctx: None)]
    tracemalloc.start()
    try:
        async with Orchestrator(scalar_recipe(), plugins=plugins).open_run(
            values(*[1] * 50), max_steps=2000
        ) as run:
            run.events()  # Dropped at once, so nothing may pile up for it.
            await run.wait()
    finally:
        tracemalloc.stop()
    assert sizes[-1] - sizes[0] < 100_000


async def test_the_suite_notices_leaks_and_a_blocked_loop():
    from blockbuster import BlockingError

    with pytest.raises(AssertionError, match=r"descriptor .*task stray, thread stray"):
        async with no_leaks():
            gate = threading.Event()
            thread = threading.Thread(target=gate.wait, name="stray")
            thread.start()
            task, pipe = asyncio.create_task(asyncio.Event().wait(), name="stray"), os.pipe()
    gate.set()
    thread.join()
    task.cancel()
    await asyncio.wait([task])
    list(map(os.close, pipe))

    @hook(PostUpdate)
    async def blocking(event, ctx):
        os.listdir()

    with pytest.raises(BlockingError):
        await Orchestrator(scalar_recipe(), plugins=[blocking]).fit(values(1))
