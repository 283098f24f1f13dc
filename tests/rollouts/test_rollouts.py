"""Rollouts: the bound on staleness, what becomes of each rollout, and exactness."""

import asyncio
import gc
import itertools
import json
import random
import threading
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import (
    Boom,
    assert_same,
    forever,
    messages,
    notes,
    scalar_recipe,
    server,
    stop_at,
    turns,
    values,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from asynctrain import (
    Orchestrator,
    PostUpdate,
    PreUpdate,
    Rollouts,
    StateError,
    StepEnded,
    Validation,
    hook,
)
from asynctrain.rollouts.source import Schedule
from asynctrain.testing import Gate, Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, GradientAveraging, ParameterAveraging, Timeline

ONE, SIZES = torch.ones(1), []
# Each update lowers the weight by 1, so a prediction shows which version has made it.
COUNTING = scalar_recipe(loss=lambda model, batch: model(ONE).sum())


async def constant(policy):
    return ONE


@settings(max_examples=300)
@given(st.integers(1, 4), st.integers(0, 3), st.integers(1, 9), st.randoms(use_true_random=True))
def test_in_any_order_of_events_the_schedule_keeps_the_bound_and_ends(size, bound, workers, draw):
    schedule, version, playing = Schedule(size, bound, 0, 12), 0, []
    while version < 12:
        may_start = len(playing) < workers and schedule.may_start(version)
        possible = {"start": may_start, "end": playing, "take": schedule.next_round()}
        possible["train"] = version < schedule.step
        match draw.choice([name for name, can in possible.items() if can]):
            case "start":
                playing.append(schedule.start(version))
            case "end":  # The newest most often, which makes stragglers.
                rollout = playing.pop(draw.choice([-1, -1, draw.randrange(len(playing))]))
                rollout.batch = None if draw.random() < 0.2 else 1
                schedule.finish(rollout)
            case "take":
                assert 0 <= schedule.take(possible["take"]) <= bound
            case "train":
                version += 1
    assert not schedule.rollouts


@pytest.mark.parametrize(
    ("isolation", "seed"), [*(("thread", seed) for seed in range(24)), ("process", 1)]
)
@pytest.mark.sampled(2)
async def test_the_bound_holds_and_nothing_finished_is_dropped(isolation, seed):
    draw, numbers, finished, busy = random.Random(seed), itertools.count(), {}, set()
    workers, bound, accumulate = draw.choice([1, 3, 8]), draw.choice([0, 1, 3]), draw.randint(1, 3)
    replicas, stops = draw.choice([1, 1, 2, 3]), seed % 2
    sync = draw.choice([GradientAveraging, ParameterAveraging, server])

    async def play(policy):
        assert policy.worker in set(range(workers)) - busy
        busy.add(policy.worker)
        for _ in "ab":
            answer = await policy.predict(ONE)
            assert answer.output.item() == pytest.approx(-policy.step) == -answer.step
            await asyncio.sleep(draw.choice([0, 0, 0.001, 0.002, 0.02]) * draw.random())
        busy.remove(policy.worker)
        if draw.random() < 0.15:
            return None
        finished[number := next(numbers)] = policy.step
        return torch.tensor([number])

    tell = hook(PreUpdate)(lambda e, ctx: ctx.publish([(e.step, b.item()) for b in ctx.batches]))
    events = Recorder(list, PostUpdate)
    plugins = [sync(), tell, events, *[stop_at(9)] * stops]
    orchestrator = Orchestrator(COUNTING, replicas=replicas, plugins=plugins, isolation=isolation)
    rollouts = Rollouts(play, workers=workers, max_staleness=bound)
    result = await orchestrator.fit(rollouts, accumulate=accumulate, max_steps=14)
    trained = [pair for event in events.of(list) for pair in event]
    left = [batch.item() for batch in result.unconsumed]
    assert sorted([number for _, number in trained] + left) == sorted(finished)
    assert stops or (result.steps == 14 and not left)
    assert set(Counter(step for step, _ in trained).values()) == {accumulate * replicas}
    for event in events.of(PostUpdate):
        oldest = min(finished[number] for step, number in trained if step == event.step)
        assert event.metrics["staleness"] == event.step - 1 - oldest <= bound


async def test_a_straggler_is_passed_for_as_long_as_the_bound_allows():
    release, updates = asyncio.Event(), Recorder(PostUpdate)

    async def play(policy):
        if policy.worker == 0:
            await release.wait()
        return ONE

    rollouts = Rollouts(play, workers=2, max_staleness=3)
    async with Orchestrator(COUNTING, plugins=[updates]).open_run(rollouts, max_steps=6) as run:
        await run.wait_for_step(3)
        await run.pause()
        assert run.step == 3
        await run.resume()
        release.set()
        await run.wait()
    assert updates.events[3].metrics["staleness"] == 3


async def test_the_next_rollout_is_played_while_an_update_is_made():
    gate, begun = Gate(PreUpdate, step=2), asyncio.Queue()

    async def play(policy):
        begun.put_nowait(policy.step)
        return ONE

    async with Orchestrator(COUNTING, plugins=[gate]).open_run(Rollouts(play, max_staleness=1)):
        with gate:
            await gate.reached()
            assert [await begun.get() for _ in "abc"] == [0, 0, 1]
            await turns()
            assert begun.empty()


def experience(model, step):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
    return x, model(x).argmin(1)


@pytest.mark.parametrize("accumulate", [1, 2])
async def test_on_policy_a_seeded_run_equals_a_hand_written_loop(orchestrate, accumulate):
    async def play(policy):
        await policy.call(lambda model: torch.rand(3))
        return (await policy.call(experience, policy.step)).output

    recipe = tiny_recipe()
    fit = orchestrate(recipe, seed=0).fit(Rollouts(play), accumulate=accumulate, max_steps=8)
    result = await fit
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        optimizer = recipe.optimizer(model := recipe.model())
        for step in range(8):
            with torch.no_grad():
                batch = experience(model.eval(), step)
            optimizer.zero_grad()
            for _ in range(accumulate):
                (recipe.loss(model.train(), batch).value / accumulate).backward()
            optimizer.step()
    assert_same(result.model, model)


@pytest.mark.parametrize("step", [1, 4])
async def test_a_run_that_samples_resumes_exactly_whatever_looks_at_it(step, tmp_path):
    def sample(model):
        x = torch.randn(8, 4)
        return x, torch.multinomial(model(x).softmax(1), 1)[:, 0]

    async def play(policy):
        x, labels = (await policy.call(sample)).output
        drawn.extend([x.sum().item(), noise := torch.rand(()).item()])
        return x + noise, labels

    def fit(*plugins, **options):
        orchestrator = Orchestrator(tiny_recipe(), seed=0, plugins=plugins)
        return orchestrator.fit(Rollouts(play), accumulate=2, max_steps=6, **options)

    drawn = []
    whole = await fit()
    assert len(set(drawn)) == 24
    validation = Validation(tiny_data(1), every=1, background=step == 1)
    await fit(Checkpointer(tmp_path, every=1), stop_at(step), validation=validation)
    assert_same((await fit(resume_from=tmp_path)).model, whole.model)


async def test_workers_share_forward_passes_and_may_reuse_their_buffers():
    plays, buffers = itertools.count(1), np.zeros((4, 1), np.float32)

    def make():
        model = COUNTING.model()
        model.register_forward_hook(lambda m, x, y: None if m.training else SIZES.append(len(y)))
        return model

    async def play(policy):
        await policy.predict(buffers[policy.worker])
        buffers[policy.worker] = next(plays)
        return buffers[policy.worker]

    SIZES.clear()
    rollouts = Rollouts(play, workers=4, max_staleness=2)
    result = await Orchestrator(scalar_recipe(model=make)).fit(rollouts, accumulate=4, max_steps=3)
    assert result.model.w == -sum(range(1, 13)) / 4 and max(SIZES) > 1


async def test_an_error_fails_the_run_and_names_the_worker(orchestrate):
    error = Boom()

    async def play(policy):
        if policy.worker == 2:
            raise error
        await forever()

    with pytest.raises(Boom) as caught:
        await orchestrate().fit(Rollouts(play, workers=3), accumulate=3)
    assert caught.value is error and "rollout worker 2" in notes(caught)


@pytest.mark.parametrize("cancellations", [0, 1, 2])
async def test_a_stop_or_a_cancellation_cancels_the_plays(cancellations):
    waiting, cleaned, runs = asyncio.Queue(), [], []

    async def play(policy):
        if policy.worker == 0 and not waiting.qsize():
            return ONE
        try:
            waiting.put_nowait(None)
            await forever()
        finally:
            await asyncio.sleep(0)
            cleaned.append(policy.worker)

    async def own():
        async with Orchestrator(COUNTING).open_run(Rollouts(play, workers=3), accumulate=4) as run:
            runs.append(run)
            return await run.wait()

    task = asyncio.create_task(own())
    while waiting.qsize() < 3:
        await asyncio.sleep(0.001)
    runs[0].stop()
    for _ in range(cancellations):
        task.cancel()
        await asyncio.sleep(0)
    await asyncio.wait([task])
    assert sorted(cleaned) == [0, 1, 2] and (await runs[0].wait()).unconsumed == [ONE]


async def test_a_play_that_ignores_a_stop_is_abandoned(logs):
    begun = asyncio.Event()

    async def play(policy):
        try:
            begun.set()
            await forever()
        finally:
            await forever()

    async with Orchestrator(COUNTING, grace=0.05).open_run(Rollouts(play)):
        await begun.wait()
    assert "a play was cancelled" in messages(logs)[0]


async def test_plays_follow_a_hook_an_edit_and_a_restore(tmp_path):
    seen, proceed = asyncio.Queue(), asyncio.Queue()

    async def play(policy):
        seen.put_nowait((await policy.predict(ONE)).output.item())
        return await proceed.get()

    async def next_play(batch=None):
        proceed.put_nowait(batch)
        return await seen.get()

    shift = hook(StepEnded)(lambda event, ctx: ctx.model.w.data.add_(10))
    async with Orchestrator(COUNTING, plugins=[shift]).open_run(Rollouts(play)) as run:
        assert [await seen.get(), await next_play(ONE)] == [0, 9]
        await run.save(tmp_path)
        await run.edit(lambda ctx: ctx.model.w.data.fill_(5))
        assert await next_play() == 5
        await run.restore(tmp_path)
        assert await next_play() == 9


async def test_only_the_versions_in_use_are_held():
    models, policies, most = weakref.WeakSet(), [], []

    async def play(policy):
        policies.append(policy)
        await policy.call(models.add)
        most.append(len(models))
        return ONE

    gc.disable()
    try:
        await Orchestrator(COUNTING).fit(Rollouts(play, workers=2, max_staleness=5), max_steps=40)
    finally:
        gc.enable()
    assert max(most) <= 4 and not models
    with pytest.raises(StateError, match="has ended"):
        await policies[0].predict(ONE)


@pytest.mark.parametrize("slow", ["learner", "rollouts"])
async def test_timings_and_the_timeline_show_who_waits(slow, tmp_path):
    async def play(policy):
        await asyncio.sleep(0.02 * (slow == "rollouts"))
        return ONE

    @hook(PreUpdate)
    async def dawdle(event, ctx):
        await asyncio.sleep(0.02 * (slow == "learner"))

    orchestrator = Orchestrator(COUNTING, plugins=[dawdle, Timeline(tmp_path / "trace")])
    timings = (await orchestrator.fit(Rollouts(play), max_steps=5)).timings
    name = "playing" if slow == "rollouts" else "waiting for the learner"
    assert timings.background[name] >= 0.08 and name in str(timings)
    assert slow == "learner" or timings.data >= 0.08
    trace = await asyncio.to_thread((tmp_path / "trace").read_text)
    assert "rollout worker 0" in trace and name in {each["name"] for each in json.loads(trace)}


async def test_idle_workers_are_warned_of_with_the_arithmetic(logs):
    await Orchestrator(COUNTING).fit(Rollouts(constant, workers=4), accumulate=4, max_steps=2)
    rollouts = Rollouts(constant, workers=9, max_staleness=1)
    await Orchestrator(COUNTING).fit(rollouts, accumulate=4, max_steps=2)
    (warning,) = messages(logs)
    assert "only 8 can play" in warning and "= 4 * 1 * 2" in warning


async def test_what_cannot_work_is_refused_by_name():
    def locked():
        (model := nn.Linear(1, 1)).lock = threading.Lock()
        return model

    independent = Orchestrator(COUNTING, plugins=[server(staleness=1)])
    with pytest.raises(ValueError, match="independent replicas"):
        await independent.fit(Rollouts(constant), max_steps=1)
    with pytest.raises(TypeError, match="played with copies of the model"):
        await Orchestrator(scalar_recipe(model=locked)).fit(Rollouts(constant))
    with pytest.raises(TypeError, match="play must be async"):
        await Orchestrator(COUNTING).fit(Rollouts(lambda policy: ONE))
    with pytest.raises(TypeError, match="validation source must be"):
        await Orchestrator(COUNTING).fit(values(1), Rollouts(constant))
    for options in ({"workers": 0}, {"max_staleness": -1}, {"play": 3}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            Rollouts(**{"play": constant} | options)


def test_each_process_of_a_job_plays_for_itself(children):
    async def rank(me):
        async def play(policy):
            await asyncio.sleep(0.003 * me.rank)
            drawn.append((await policy.call(lambda model: torch.rand(()).item())).output)
            return torch.tensor([1.0 + 2 * me.rank])

        drawn, plugins = [], [GradientAveraging()]
        orchestrator = Orchestrator(scalar_recipe(), distributed=True, seed=0, plugins=plugins)
        result = await orchestrator.fit(Rollouts(play, workers=2, max_staleness=1), max_steps=5)
        return result.model.w.item(), drawn

    (one, own), (other, theirs) = children.job(rank)
    assert one == other == -10 and len({*own, *theirs}) == 10


@pytest.mark.parametrize("seed", [None, 0])
async def test_a_play_that_draws_during_a_pass_does_not_disturb_it(seed):
    masks, gate, has_drawn = [], Gate(), asyncio.Event()

    def noisy(x):
        if len(masks) == 2:
            gate.hold()
        masks.append(torch.rand(()))
        return x * masks[-1]

    async def play(policy):
        if policy.step == 1:
            await gate.reached()
            torch.rand(5)
            has_drawn.set()
        return ONE

    recipe = scalar_recipe(loss=lambda m, x: checkpoint(noisy, m(x), use_reentrant=False).sum())
    rollouts = Rollouts(play, max_staleness=1)
    async with Orchestrator(recipe, seed=seed).open_run(rollouts, max_steps=3) as run:
        with gate:
            await has_drawn.wait()
        await run.wait()
    assert len(masks) == 6 and masks[::2] == masks[1::2]
