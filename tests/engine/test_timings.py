"""A part that is made to take a known time is charged at least that, and no second twice."""

import asyncio
import itertools
import json
import time
from collections import defaultdict

import pytest
from helpers import mean_loss, scalar_recipe, values

from asynctrain import (
    Orchestrator,
    Partitions,
    PostUpdate,
    Span,
    StepEnded,
    Validation,
    ValidationEnded,
    hook,
)
from asynctrain.testing import Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, GradientAveraging, Timeline

TICK = 0.01


def slowly(function):
    return lambda *args: (time.sleep(TICK), function(*args))[1]


@hook(PostUpdate)
def plain(event, ctx):
    time.sleep(TICK)


@hook(PostUpdate, StepEnded)
async def on_the_loop(event, ctx):
    await asyncio.sleep(TICK)


@hook(ValidationEnded)
def scored(event, ctx):
    time.sleep(TICK)


async def test_each_part_is_charged_its_own_time(orchestrate, tmp_path):
    async def source():
        for batch in values(1, 1, 1, 1):
            await asyncio.sleep(TICK)
            yield batch

    plugins = [plain, on_the_loop, scored, Checkpointer(tmp_path, every=2)]
    orchestrator = orchestrate(scalar_recipe(loss=slowly(mean_loss)), plugins=plugins)
    validation = Validation(values(1, 1), every=2, background=False)
    timings = (await orchestrator.fit(source(), validation, prefetch=0)).timings
    hooks, least = timings.hooks, 4 * TICK * 0.9
    assert min(timings.computing, timings.data, timings.validation, hooks["plain"]) >= least
    assert hooks["on_the_loop"] >= 2 * least and hooks.pop("scored") >= least / 2
    assert timings.background["validation"] >= least and timings.background["saving"] > 0
    assert timings.saving > 0 == timings.sync and timings.other >= 0
    parts = [timings.computing, timings.data, timings.validation, timings.saving, timings.other]
    hooks.pop("Checkpointer.save_best")
    assert sum([timings.starting, *parts, *hooks.values()]) == pytest.approx(timings.total)
    assert "hook on_the_loop" in str(timings)


async def test_waiting_for_a_slow_replica_is_sync():
    def loss(model, batch):
        time.sleep(3 * TICK * batch.item())
        return mean_loss(model, batch)

    orchestrator = Orchestrator(scalar_recipe(loss=loss), replicas=2, plugins=[GradientAveraging()])
    timings = (await orchestrator.fit(values(0, 1) * 10)).timings
    assert timings.sync > 0 and timings.sync + timings.computing >= 20 * TICK
    assert not timings.hooks


async def test_a_pause_is_charged_to_nothing_even_where_a_validation_is_due():
    recorder = Recorder(Span)
    orchestrator = Orchestrator(scalar_recipe(), plugins=[recorder])
    validation = Validation(values(1), every=1)
    async with orchestrator.open_run(values(1), validation, max_steps=10**9) as run:
        await run.wait_for_step(3)
        await run.pause()
        await recorder.wait_for(Span, track="validation")
        await run.snapshot()
        await asyncio.sleep(20 * TICK)
        moment = time.perf_counter()
        await run.resume()
    own = recorder.of(Span, track="replica 0")
    assert own and not [span for span in own if span.start < moment < span.start + span.seconds]


async def test_spans_go_only_to_those_who_name_them(orchestrate):
    everything, named = Recorder(), Recorder(Span)
    await orchestrate(plugins=[everything, named]).fit(values(1, 1, 1))
    assert len(named.of(Span, name="computing")) == 3 and not everything.of(Span)
    with pytest.raises(TypeError, match="@observer"):
        hook(Span)


async def test_a_timeline_has_a_track_for_each_replica_and_worker(orchestrate, tmp_path):
    path, data = tmp_path / "traces" / "run.json", tiny_data(4)
    plugins = [GradientAveraging(), Checkpointer(tmp_path / "saved"), Timeline(path), plain]
    train = Partitions(data, load=tuple, batch_size=8, workers=2, window=2)
    await orchestrate(tiny_recipe(), replicas=2, plugins=plugins).fit(train, data)
    events = json.loads(path.read_text())
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        tracks[names[event["tid"]]].append(event)
    workers = {"validation", "checkpoints", "training source", "training loader 0"}
    assert set(tracks) >= {"replica 0", "replica 1", *workers}
    assert {e["name"] for e in tracks["replica 1"]} == {"computing", "data", "sync", "hook plain"}
    for spans in tracks.values():
        assert all(0 <= a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(spans))
