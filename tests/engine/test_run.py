"""The controls of a run, and how it ends, in both isolations."""

import asyncio

import pytest
import torch
from helpers import Boom, assert_same, forever, notes, plain_loop, scalar_recipe, stream, values

from asynctrain import (
    Orchestrator,
    PostUpdate,
    PreUpdate,
    RunEnded,
    StateError,
    TrainerStarted,
    ValidationEnded,
    hook,
)
from asynctrain.testing import Fail, Gate, Recorder, tiny_data, tiny_recipe

ENDLESS = {"train": values(1), "max_steps": 10**9}


@pytest.fixture
async def paused_run(orchestrate):
    """pytest-asyncio leaves this block from another task than it entered by."""
    async with orchestrate().open_run(**ENDLESS, paused=True) as run:
        yield run


async def test_a_subscription_made_at_once_sees_the_whole_run(orchestrate):
    async with orchestrate().open_run(values(1, 1, 1), values(1)) as run:
        everything, some = run.events(), run.events(PostUpdate, ValidationEnded)
        assert [event.step async for event in some] == [1, 2, 3, 3]
        assert (run.state, run.step) == ("finished", 3)
        first, *_, last = [event async for event in everything]
        assert (type(first), type(last)) == (TrainerStarted, RunEnded)
        assert [event async for event in run.events()] == []
        result = await run.wait()
        with pytest.raises(StateError, match="ended at step 3, before step 4"):
            await run.wait_for_step(4)
        await run.pause()
    assert (result.reason, result.metrics) == ("finished", {"loss": -3})
    assert await run.wait() == result


async def test_pausing_changes_nothing_but_the_time(orchestrate):
    gate = Gate(PreUpdate, step=5)
    orchestrator = orchestrate(tiny_recipe(), seed=0, plugins=[gate])
    async with orchestrator.open_run(tiny_data(), epochs=2, paused=True) as run:
        assert (run.state, run.step) == ("paused", 0)
        await run.resume()
        await gate.reached()
        await run.wait_for_step(4)
        pausing = asyncio.create_task(run.pause())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(pausing), 0.2)
        assert run.state == "running"
        gate.open()
        await pausing
        assert (run.state, run.step) == ("paused", 5)
        await run.resume()
        result = await run.wait()
    assert_same(result.model, plain_loop(tiny_recipe(), tiny_data(), epochs=2))


async def test_a_stop_before_the_start_makes_no_update(orchestrate):
    async with orchestrate().open_run(**ENDLESS) as run:
        run.stop("never mind")
        assert run.state == "stopping"
        result = await run.wait()
    assert (result.steps, result.reason, result.message) == (0, "stopped", "never mind")
    assert run.state == "stopped"


async def test_cancelling_a_call_affects_that_caller_alone(paused_run):
    events = paused_run.events(PostUpdate)
    for call in (paused_run.wait(), anext(events), paused_run.wait_for_step(1)):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call, 0.01)
    await paused_run.resume()
    assert (await anext(events)).step == 1
    await asyncio.to_thread(paused_run.stop)
    assert (await paused_run.wait()).reason == "stopped"


async def test_an_idle_stream_holds_back_neither_updates_nor_events_nor_a_stop(orchestrate):
    async with orchestrate(grace=1000).open_run(stream(values(1, 1, 1, 1, 1), forever)) as run:
        events = run.events(PostUpdate)
        assert [(await anext(events)).step for _ in range(5)] == [1, 2, 3, 4, 5]
        await run.pause()
        await run.resume()
    result = await run.wait()
    assert (result.steps, result.reason, result.unconsumed) == (5, "stopped", [])


async def test_a_failure_wakes_every_waiter_and_never_cancels_the_body(orchestrate):
    recorder = Recorder(RunEnded)
    orchestrator = orchestrate(plugins=[Fail(PostUpdate, Boom("why"), step=3), recorder])
    with pytest.raises(Boom, match="why") as caught:
        async with orchestrator.open_run(**ENDLESS) as run:
            waiters = run.wait_for_step(9), anext(run.events(ValidationEnded))
            errors = await asyncio.gather(*waiters, return_exceptions=True)
            state = run.state
    assert errors == [caught.value] * 2 and state == "failed"
    assert "the hook Fail.at on PostUpdate (replica 0, step 3)" in notes(caught)
    assert [event.reason for event in recorder.events] == ["failed"]


async def test_a_failure_that_wait_raised_is_not_raised_again(orchestrate):
    async with orchestrate(plugins=[Fail(PostUpdate, Boom())]).open_run(**ENDLESS) as run:
        with pytest.raises(Boom):
            await run.wait()


async def test_the_bodys_own_error_comes_first_and_the_runs_is_logged(orchestrate, logs):
    with pytest.raises(KeyError):
        async with orchestrate(plugins=[Fail(PostUpdate, Boom())]).open_run(**ENDLESS) as run:
            await asyncio.gather(run.wait_for_step(9), return_exceptions=True)
            raise KeyError
    assert [entry["error"] for entry in logs if "error" in entry] == ["Boom()"]


async def test_a_module_is_in_one_live_run_at_a_time(orchestrate):
    model = torch.nn.Linear(1, 1)
    async with orchestrate(scalar_recipe(model=model)).open_run(**ENDLESS, paused=True):
        for other in (model, torch.nn.Sequential(model)):
            with pytest.raises(StateError, match="in a live run"):
                await Orchestrator(scalar_recipe(model=other)).fit(values(1))
    assert (await Orchestrator(scalar_recipe(model=model)).fit(values(1))).model is model


@pytest.mark.parametrize(
    "control",
    [
        lambda run: run.pause(),
        lambda run: run.wait(),
        lambda run: asyncio.gather(run.wait_for_step(9)),
        lambda run: anext(run.events()),
    ],
)
async def test_a_control_awaited_in_a_hook_raises(control):
    @hook(PostUpdate)
    async def greedy(event, ctx):
        await control(run)

    with pytest.raises(StateError, match="deadlock"):
        async with Orchestrator(scalar_recipe(), plugins=[greedy]).open_run(**ENDLESS) as run:
            await run.wait()


async def test_a_hook_may_leave_a_control_to_a_task():
    tasks = asyncio.Queue()

    @hook(PostUpdate, every=3)
    async def pause_later(event, ctx):
        tasks.put_nowait(asyncio.create_task(run.pause()))

    async with Orchestrator(scalar_recipe(), plugins=[pause_later]).open_run(**ENDLESS) as run:
        await (await tasks.get())
        assert run.state == "paused"
