"""Stopped means stopped. The suite's leak check is half of each of these tests."""

import asyncio
from contextlib import asynccontextmanager

import anyio
import pytest
import torch
from helpers import (
    Scalar,
    forever,
    idle_until_cancelled,
    mean_loss,
    scalar_recipe,
    server,
    turns,
    values,
)

from asynctrain import (
    GradientsReady,
    Latch,
    Orchestrator,
    Plugin,
    PostUpdate,
    PreUpdate,
    RunEnding,
    Trainer,
    hook,
    observer,
)
from asynctrain.testing import Gate, Recorder

pytestmark = pytest.mark.both_loops


def held_loss(gate):
    def loss(model, batch):
        gate.hold()
        return mean_loss(model, batch)

    return loss


def start(recipe, **options):
    return asyncio.create_task(Orchestrator(recipe, **options).fit(values(1, 1), max_steps=10**9))


async def cancelled(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def feed_for_ever(recipe):
    async with Trainer(recipe) as trainer:
        await asyncio.gather(*map(trainer.feed, values(1, 1, 1)))


@pytest.mark.parametrize("cancels", [1, 2, 5])
@pytest.mark.parametrize("owner", [start, lambda r: asyncio.create_task(feed_for_ever(r))])
async def test_cancellation_returns_only_after_the_running_step(owner, cancels):
    gate, model = Gate(), Scalar()
    task = owner(scalar_recipe(model=model, loss=held_loss(gate)))
    await gate.reached()
    for _ in range(cancels):
        task.cancel()
        await turns()
    assert not task.done() and model.w.item() == 0
    gate.open()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert model.w.item() == -1
    await Orchestrator(scalar_recipe(model=model)).fit(values(10))
    assert model.w.item() == -11


@pytest.mark.parametrize("library", ["asyncio", "anyio"])
async def test_a_timeout_is_a_stop_that_runs_the_last_hooks(library):
    recorder, model, loop = Recorder(RunEnding), Scalar(), asyncio.get_running_loop()

    @hook(PostUpdate, every=3)
    async def expire(event, ctx):
        if library == "anyio":
            limit.deadline = loop.time()
        elif not limit.expired():
            limit.reschedule(loop.time())

    orchestrator = Orchestrator(scalar_recipe(model=model), plugins=[expire, recorder])
    with pytest.raises(TimeoutError):
        if library == "anyio":
            with anyio.fail_after(None) as limit:
                await orchestrator.fit(values(1), max_steps=10**9)
        else:
            async with asyncio.timeout(None) as limit:
                await orchestrator.fit(values(1), max_steps=10**9)
    (ending,) = recorder.events
    assert ending.reason == "stopped" and model.w.item() == -ending.step


@pytest.mark.parametrize("kind", [PreUpdate, RunEnding])
async def test_an_async_hook_that_never_returns_is_cancelled_after_the_grace(kind):
    gate, recorder = Gate(kind, blocking=False), Recorder(PreUpdate)
    task = start(scalar_recipe(), plugins=[gate, recorder], grace=0.05)
    await recorder.wait_for(PreUpdate)
    await cancelled(task)
    await gate.reached()
    gate.open()


async def test_the_bodys_error_comes_out_past_a_hook_that_waits_for_the_body():
    waiting, cleaned = Latch(), Latch()

    @hook(PostUpdate)
    async def needs_the_body(event, ctx):
        await idle_until_cancelled(waiting, cleaned)

    orchestrator = Orchestrator(scalar_recipe(), plugins=[needs_the_body], grace=0.2)
    with pytest.raises(KeyError):
        async with orchestrator.open_run(values(1)):
            await waiting.wait()
            raise KeyError
    assert cleaned.is_open


async def test_a_second_cancellation_does_not_wait_for_the_grace():
    with Gate(PreUpdate, blocking=False, replica=1) as gate:
        meet = hook(GradientsReady)(lambda event, ctx: ctx.all_gather(None))
        task = start(scalar_recipe(), replicas=2, plugins=[server(), gate, meet], grace=1000)
        await gate.reached()
        task.cancel()
        await turns()
        await cancelled(task)


@pytest.mark.parametrize("stuck", ["entering", "exiting"])
async def test_a_lifespan_that_never_returns_does_not_defeat_cancellation(stuck):
    entering = Latch()

    class Stuck(Plugin):
        @asynccontextmanager
        async def lifespan(self, ctx):
            entering.count_down()
            if stuck == "exiting":
                yield
            await forever()

    task = start(scalar_recipe(), plugins=[Stuck()], grace=0.05)
    await entering.wait()
    await cancelled(task)


async def test_a_slow_observer_does_not_defeat_cancellation():
    @observer(PostUpdate)
    async def slow(event, ctx):
        await asyncio.sleep(0.1)

    recorder = Recorder(PostUpdate)
    task = start(scalar_recipe(), plugins=[slow, recorder], grace=0.3)
    await recorder.wait_for(PostUpdate, step=1000)
    await cancelled(task)


@pytest.mark.parametrize("after", range(0, 120, 7))
async def test_cancellation_at_any_point_of_the_start_leaves_nothing(after):
    task = start(scalar_recipe(), replicas=2, plugins=[server(), Recorder()])
    await turns(after)
    task.cancel()
    await turns(after % 3)
    await cancelled(task)


async def test_a_run_that_waits_for_a_stuck_neighbours_turn_can_be_cancelled():
    with Gate() as gate:
        neighbour = start(scalar_recipe(loss=held_loss(gate), autocast=torch.bfloat16), seed=0)
        await gate.reached()
        recorder = Recorder()
        task = start(scalar_recipe(autocast=torch.bfloat16), seed=1, grace=0.05, plugins=[recorder])
        await asyncio.wait([task], timeout=0.1)
        await cancelled(task)
        assert not recorder.of(PostUpdate)
    await cancelled(neighbour)


async def test_a_loop_that_shuts_down_under_a_run_still_waits_for_its_threads():
    model = Scalar()

    async def careless_host():
        task = start(scalar_recipe(model=model), replicas=2, plugins=[server(), Recorder(), gate])
        await gate.reached()
        return task

    with Gate(PreUpdate, blocking=False, replica=0, step=3) as gate:
        task = await asyncio.to_thread(asyncio.run, careless_host())
    assert task.cancelled() and model.w.item() == -2
