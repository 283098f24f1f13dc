"""A run that is awaited, and so has no block around it."""

import asyncio
import gc

import pytest
from helpers import Boom, forever, messages, scalar_recipe, stream, turns, values

from asynctrain import (
    Inbox,
    Orchestrator,
    PostUpdate,
    Rollouts,
    RunEnded,
    RunEnding,
    StateError,
    Validation,
    ValidationEnded,
    hook,
    list_checkpoints,
    observer,
)
from asynctrain.testing import Fail, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, GradientAveraging


async def test_it_outlives_the_task_that_opened_it_and_closes_more_than_once(orchestrate):
    async def cell():
        return await orchestrate().open_run(stream(values(1, 2), forever))

    run = await asyncio.create_task(cell())
    (interrupted := asyncio.create_task(run.wait())).cancel()
    await asyncio.gather(interrupted, run.wait_for_step(2), return_exceptions=True)
    assert run.state == "running"
    await asyncio.gather(run.aclose(), run.aclose())
    await run.aclose()
    assert (run.state, (await run.wait()).model.w.item()) == ("stopped", -3)


async def test_a_failure_is_logged_and_then_raised_once(logs):
    orchestrator = Orchestrator(scalar_recipe(), plugins=[Fail(PostUpdate, Boom())])
    run = await orchestrator.open_run(values(1))
    with pytest.raises(Boom):
        await run.wait_for_step(2)
    with pytest.raises(Boom):
        await run.aclose()
    await run.aclose()
    assert messages(logs, "error") == ["the run failed"] and "failed" in repr(run)


async def test_it_opens_only_once():
    run = await (opening := Orchestrator(scalar_recipe()).open_run(values(1)))
    with pytest.raises(StateError, match="opened already"):
        await opening
    await run.aclose()


async def test_an_idle_run_whose_handle_is_dropped_lives_on():
    await Orchestrator(scalar_recipe(), plugins=[ended := observed()]).open_run(inbox := Inbox())
    await turns()
    gc.collect()
    assert await inbox.put_nowait(1.0).trained() == 1
    inbox.close()
    await asyncio.wait([task for task in asyncio.all_tasks() if "asynctrain" in task.get_name()])
    assert ended.reasons == ["finished"]


def observed():
    ended = observer(RunEnded)(lambda event, ctx: ended.reasons.append(event.reason))
    ended.reasons = []
    return ended


async def test_metrics_has_the_newest_numbers(orchestrate):
    validation = Validation(tiny_data(), every=2, background=False)
    batches = stream(tiny_data(2), forever)
    run = await orchestrate(tiny_recipe()).open_run(batches, validation, paused=True)
    assert run.metrics == {} and repr(run) == "<Run paused at step 0>"
    events = run.events(PostUpdate, ValidationEnded)
    await run.resume()
    _, update, score = [await anext(events) for _ in range(3)]
    expected = {"train/loss": update.loss, "train/accuracy": update.metrics["accuracy"]}
    expected |= {f"validation/{name}": value for name, value in score.metrics.items()}
    assert run.metrics == expected
    assert repr(run).startswith(f"<Run running at step 2, train/loss={update.loss:.4g}, ")
    await run.aclose()
    assert run.metrics == expected


async def play(policy):
    await (forever() if policy.step >= 3 else policy.predict(values(1)[0]))
    return values(1)[0]


SOURCES = {
    "busy": lambda: values(*[1] * 9),
    "idle": lambda: stream(values(*[1] * 6), forever),
    "rollouts": lambda: Rollouts(play, workers=2),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_run_that_is_never_closed_stops_and_saves_with_its_loop(
    source, orchestrate, tmp_path, logs
):
    async def main():
        plugins = [Checkpointer(tmp_path, every=10**6), GradientAveraging(), ended]
        run = await orchestrate(replicas=2, plugins=plugins).open_run(
            SOURCES[source](), max_steps=10**9
        )
        await run.wait_for_step(3)
        return run

    ended = observed()
    run = asyncio.run(main())
    assert ended.reasons == ["stopped"] and run.state == "stopped"
    assert [each.step for each in list_checkpoints(tmp_path)] == [run.step]
    assert not messages(logs) + messages(logs, "error")


def test_a_hook_that_never_returns_does_not_outlast_the_loop():
    @hook(RunEnding)
    async def stuck(event, ctx):
        await forever()

    async def main():
        return await Orchestrator(scalar_recipe(), plugins=[stuck], grace=0.05).open_run(Inbox())

    assert asyncio.run(main()).state == "stopped"
