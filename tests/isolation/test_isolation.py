"""What only isolation="process" has to get right. The tests of Run also run in it."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap
import threading
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from helpers import (
    Boom,
    Scalar,
    assert_same,
    notes,
    plain_loop,
    python,
    scalar_recipe,
    server,
    stream,
    values,
)

from asynctrain import (
    Orchestrator,
    Plugin,
    PostUpdate,
    PreUpdate,
    RunEnded,
    RunStarted,
    WorkerError,
    hook,
    observer,
)
from asynctrain.testing import Fail, Gate, Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import EarlyStopping


@dataclass(frozen=True)
class Here:
    pid: int


say_where = hook(RunStarted)(lambda event, ctx: ctx.publish(Here(os.getpid())))


def isolated(recipe=None, **options):
    return Orchestrator(recipe or scalar_recipe(), device="cpu", isolation="process", **options)


@pytest.mark.fresh_child
async def test_it_gives_a_threads_bits_and_the_module_and_plugins_get_their_state_back(logs):
    async def train(isolation):
        torch.manual_seed(0)
        model, plugins = (
            tiny_recipe().model(),
            [server(3), EarlyStopping(), say_where, Recorder(Here)],
        )
        options = {"replicas": 2, "seed": 0, "device": "cpu", "isolation": isolation}
        result = await Orchestrator(tiny_recipe(model=model), plugins=plugins, **options).fit(
            tiny_data(), tiny_data(2), epochs=2
        )
        assert result.model is model
        return result, plugins

    (here, ours), (there, theirs) = await train("thread"), await train("process")
    assert_same(there.model, here.model)
    returned, kept = theirs[0].server.state_dict(), ours[0].server.state_dict()
    for texts in ("forms", "lineage"):
        assert returned.pop(texts) == kept.pop(texts)
    assert_same(returned, kept)
    assert there.history == here.history and theirs[1].best == ours[1].best is not None
    assert ours[3].events == [Here(os.getpid())] != theirs[3].events
    assert sum(entry["event"] == "run started" for entry in logs) == 2


async def test_a_plugin_in_the_host_can_steer_the_child():
    class Steer(Plugin):
        lock = threading.Lock()

        @observer(RunStarted)
        async def start(self, event, ctx):
            ctx.set_learning_rate(ctx.learning_rate / 4)
            ctx.publish(Here(os.getpid()))

        @observer(PostUpdate)
        async def stop(self, event, ctx):
            ctx.stop(f"at {event.lr}")

    recorder, echo = Recorder(Here, str), hook(Here)(lambda event, ctx: ctx.publish("heard"))
    async with isolated(plugins=[Steer(), echo, recorder]).open_run(
        values(1), max_steps=10**9, paused=True
    ) as run:
        await recorder.wait_for(str)
        await run.resume()
        assert (await run.wait()).message == "at 0.25"
    assert recorder.events == [Here(os.getpid()), "heard"]


async def test_no_batch_of_a_forwarded_stream_is_lost_at_a_stop():
    async def counting():
        for number in range(10**9):
            yield torch.tensor([float(number)])

    source = counting()
    async with isolated().open_run(source, prefetch=50) as run:
        await run.wait_for_step(20)
    result = await run.wait()
    following = [*result.unconsumed, await anext(source)]
    assert following == values(*range(result.steps, result.steps + len(following)))
    await source.aclose()


async def test_a_forwarded_streams_error_is_the_very_error():
    error = Boom()

    async def fail():
        raise error

    with pytest.raises(Boom) as caught:
        await isolated().fit(stream(values(1, 1), fail))
    assert caught.value is error and "training source, at its batch 3" in notes(caught)


class Locked(Plugin):
    def __init__(self):
        self.lock = threading.Lock()

    @hook(PostUpdate)
    def after(self, event, ctx): ...


@pytest.mark.parametrize(
    ("recipe", "plugins", "source", "name"),
    [
        (None, [Locked], values(1), "the plugin Locked"),
        (
            scalar_recipe(loss=partial(lambda lock, m, b: 0, Locked().lock)),
            [],
            values(1),
            "the recipe's loss",
        ),
        (None, [], [Locked().lock], "the training source"),
        (None, [], iter(values(1)), "the training source is a list_iterator"),
    ],
)
async def test_what_cannot_be_copied_is_refused_by_name(recipe, plugins, source, name):
    with pytest.raises(TypeError, match=f"^{name}.*cannot"):
        await isolated(recipe, plugins=plugins).fit(source)


async def test_an_error_in_building_arrives_with_the_childs_traceback():
    with pytest.raises(ZeroDivisionError) as caught:
        async with isolated(scalar_recipe(model=lambda: 1 / 0)).open_run(values(1)):
            pytest.fail("entered")
    assert "in <lambda>" in str(caught.value.__cause__)


async def test_an_error_that_cannot_cross_is_a_worker_error_and_the_weights_come_back():
    @hook(PostUpdate, every=2)
    def fail(event, ctx):
        raise Boom("holding", threading.Lock())

    with pytest.raises(WorkerError, match=r"Boom.*holding"):
        await isolated(scalar_recipe(model=(model := Scalar())), plugins=[fail]).fit(
            values(1, 1, 1)
        )
    assert model.w.item() == -2


async def test_a_model_that_cannot_be_pickled_still_comes_back():
    recipe = tiny_recipe(
        model=lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 3))
    )
    before = torch.get_rng_state()
    result = await isolated(recipe, seed=0).fit(tiny_data())
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(result.model, plain_loop(recipe, tiny_data()))


@pytest.mark.fresh_child
async def test_a_dead_child_wakes_every_waiter():
    recorder = Recorder(Here, RunEnded)
    with Gate(PreUpdate) as gate, pytest.raises(WorkerError, match="killed by signal 9") as caught:
        async with isolated(plugins=[say_where, recorder, gate]).open_run(values(1)) as run:
            await gate.reached()
            waiters = asyncio.gather(
                run.pause(), run.snapshot(), run.wait_for_step(1), return_exceptions=True
            )
            os.kill((await recorder.wait_for(Here)).pid, signal.SIGKILL)
            errors = await waiters
    assert errors == [caught.value] * 3 and recorder.events[-1].reason == "failed"


@pytest.mark.parametrize("cancels", [1, 2])
async def test_cancellation_waits_for_the_childs_step_and_keeps_it(cancels):
    gate, model = Gate(PostUpdate, step=2), Scalar()
    orchestrator = isolated(
        scalar_recipe(model=model), plugins=[gate, Fail(PreUpdate, Boom(), step=3)]
    )
    task = asyncio.create_task(orchestrator.fit(values(1, 1, 1)))
    await gate.reached()
    for _ in range(cancels):
        task.cancel()
        assert not (await asyncio.wait([task], timeout=0.3))[0]
    gate.open()
    await asyncio.wait([task])
    assert task.cancelled() and model.w.item() == -2


@pytest.mark.parametrize("after", [0, 0.001, 0.004, 0.3])
async def test_cancellation_during_the_start_leaves_no_process(after):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(isolated().fit(values(1), max_steps=10**9), after)


UNGUARDED = """
    import asyncio, os, torch
    from asynctrain import Orchestrator, PreUpdate, Recipe, hook

    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x)

    recipe = Recipe(
        model=lambda: Net(1, 1),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
        loss=lambda model, batch: model(batch).sum(),
    )
"""


def test_classes_from_a_main_without_a_file_or_a_guard_come_back_as_themselves():
    """This is how a notebook's cells are run."""
    done = python(
        source=UNGUARDED
        + """
    result = asyncio.run(Orchestrator(recipe, isolation="process").fit([torch.ones(1)]))
    print(type(result.model) is Net and Net.forward.__globals__ is globals(), result.steps)
    """
    )
    assert (done.stdout, done.stderr) == ("True 1\n", "")


def test_the_child_never_outlives_a_killed_host():
    source = (
        UNGUARDED
        + """
    @hook(PreUpdate)
    def stuck(event, ctx):
        print("stuck", flush=True)
        os.read(os.pipe()[0], 1)

    asyncio.run(Orchestrator(recipe, isolation="process", plugins=[stuck]).fit([torch.ones(1)]))
    """
    )
    command = [sys.executable, "-c", textwrap.dedent(source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as host:
        assert host.stdout.readline() == b"stuck\n"
        host.kill()
        assert host.stdout.read() == b""  # The pipe ends only when the child has let go of it.
