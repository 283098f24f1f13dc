"""Rounds, and the context's ways for replicas to meet."""

import asyncio
import threading

import pytest
import torch
from helpers import Boom, at_the_end, notes, scalar_recipe, server, values

from asynctrain import (
    GradientsReady,
    Orchestrator,
    PostUpdate,
    PreUpdate,
    StateError,
    StepEnded,
    Trainer,
    hook,
)
from asynctrain.testing import Fail, Gate


def replicated(*plugins, replicas=2, **options):
    return Orchestrator(scalar_recipe(), replicas=replicas, plugins=[server(**options), *plugins])


@pytest.mark.parametrize("control", ["pause", "stop"])
async def test_pause_and_stop_bring_all_replicas_to_the_highest_step_begun(control):
    slow, fast, ends = Gate(PreUpdate, replica=0, step=1), Gate(PreUpdate, replica=1, step=4), {}
    orchestrator = replicated(slow, fast, at_the_end(ends), every=5)
    async with orchestrator.open_run(values(*[1, 3] * 50)) as run:
        await asyncio.gather(slow.reached(), fast.reached())
        asked = asyncio.create_task(run.pause() if control == "pause" else asyncio.sleep(0))
        if control == "stop":
            run.stop()
        await asyncio.sleep(0)
        slow.open()
        fast.open()
        await asked
    assert ends[0] == ends[1] == (4, {"w": -8})


async def test_step_ended_finds_every_replica_parked_at_that_step():
    steps, seen = {}, []
    note = hook(PostUpdate)(lambda event, ctx: steps.update({event.replica: event.step}))
    look = hook(StepEnded, every=3)(lambda event, ctx: seen.append(dict(steps)))
    await replicated(note, look, every=100).fit(values(*[1] * 14))
    assert seen == [{0: 3, 1: 3}, {0: 6, 1: 6}]


async def test_a_failure_in_one_replica_wakes_those_in_all_gather():
    meet = hook(GradientsReady)(lambda event, ctx: ctx.all_gather(0))
    with pytest.raises(Boom) as caught:
        await replicated(Fail(PreUpdate, Boom(), replica=1, step=3), meet).fit(values(*[1] * 99))
    assert "replica 1, step 3" in notes(caught)


@pytest.mark.parametrize("size", [0, 2, 100])
async def test_all_reduce_leaves_every_replica_the_sum(size):
    sums = {}

    @hook(PostUpdate)
    def add(event, ctx):
        sums[ctx.replica] = torch.arange(size) * 10**ctx.replica
        ctx.all_reduce(sums[ctx.replica])

    await replicated(add, replicas=3).fit(values(1))
    assert [torch.equal(each, torch.arange(size) * 111) for each in sums.values()] == [True] * 3


@pytest.mark.parametrize(
    ("call", "staleness", "fault"),
    [
        (lambda ctx: ctx.all_reduce(torch.ones(ctx.replica + 1)), 0, "tensors of one form"),
        (lambda ctx: ctx.all_reduce(torch.ones(2, 2).T), 0, "contiguous"),
        (lambda ctx: ctx.skip_together(), 0, "in a hook on GradientsReady"),
        (lambda ctx: ctx.all_gather(0), 1, "these are independent"),
    ],
)
async def test_a_meeting_that_cannot_work_says_why(call, staleness, fault):
    with pytest.raises((ValueError, StateError), match=fault):
        meet = hook(PostUpdate)(lambda event, ctx: call(ctx))
        await replicated(meet, staleness=staleness).fit(values(1, 1))


async def test_offloaded_work_overlaps_updates_until_the_replica_parks_for_it():
    gate, jobs = Gate(), []

    @hook(PostUpdate)
    def work(event, ctx):
        if event.step == 1:
            jobs.append(ctx.offload(lambda: gate.hold() or threading.current_thread()))
        elif event.step == 3:
            ctx.park_until(jobs[0])
        elif event.step == 4:
            assert ctx.wait_for(jobs[0]) is not threading.current_thread()

    async with Trainer(scalar_recipe(), plugins=[work]) as trainer:
        with gate:
            feeds = [asyncio.create_task(trainer.feed(batch)) for batch in values(1, 1, 1, 1)]
            await asyncio.wait(feeds[:3])
            await gate.reached()
            assert trainer.step == 3
        assert (await feeds[3]).step == 4
