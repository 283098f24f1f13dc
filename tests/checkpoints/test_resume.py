"""Resume is exact."""

import asyncio
import random
import signal
import subprocess
import sys
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    Augmented,
    assert_same,
    join_feeders,
    mean_loss,
    messages,
    python,
    scalar_recipe,
    server,
    stop_at,
    stream,
    values,
)
from killable import train
from safetensors.torch import load_file
from torch.optim.lr_scheduler import LinearLR, MultiStepLR, SequentialLR
from torch.utils.data import DataLoader

from asynctrain import (
    Arrays,
    EpochEnded,
    EpochStarted,
    Orchestrator,
    Plugin,
    PostUpdate,
    PreUpdate,
    RunEnding,
    Validation,
    hook,
    list_checkpoints,
    observer,
)
from asynctrain.testing import Gate, Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer

KILLABLE = str(ROOT / "tests/killable.py")
EVENTS = (PostUpdate, EpochStarted, EpochEnded)


class Stateful:
    """Shuffles by a generator of its own, and can go on from any batch."""

    def __init__(self):
        self.random, self.left = np.random.default_rng(0), None

    def __iter__(self):
        self.left = deque(self.random.permutation(4)) if self.left is None else self.left
        while self.left:
            yield tiny_data(4)[self.left.popleft()]
        self.left = None

    def state_dict(self):
        return {"random": self.random.bit_generator.state, "left": self.left}

    def load_state_dict(self, state):
        self.random.bit_generator.state, self.left = state["random"], state["left"]


class AsyncStateful(Stateful):
    def __aiter__(self):
        return stream(iter(self))


SOURCES = {
    "list": lambda: tiny_data(4),
    "Arrays": lambda: Arrays(*tiny_data(1, batch_size=30)[0], batch_size=8, shuffle=True),
    "DataLoader": lambda: DataLoader(Augmented(), 8, shuffle=True),
    "own generator": lambda: DataLoader(
        Augmented(), 8, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "stateful": Stateful,
    "async stateful": AsyncStateful,
}


def schedule(optimizer):
    return SequentialLR(optimizer, [LinearLR(optimizer), MultiStepLR(optimizer, [2, 5])], [3])


def fit(source, folder, *plugins, replicas=1, seed=0, recipe=None, **options):
    sync = [server(every=3)] * (replicas > 1)
    plugins = [Checkpointer(folder), *sync, *plugins]
    recipe = recipe or tiny_recipe(scheduler=schedule)
    orchestrator = Orchestrator(recipe, replicas=replicas, seed=seed, plugins=plugins)
    options = options if "max_steps" in options else {"epochs": 3} | options
    return orchestrator.fit(source, resume_from=folder, **options)


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.sampled(2)
async def test_stopped_at_each_step_in_turn_it_resumes_to_the_same_bits(kind, tmp_path, logs):
    source, unbroken = SOURCES[kind], Recorder(*EVENTS)
    whole = await fit(source(), tmp_path / "whole", unbroken)
    for step in range(1, 13):
        folder, recorder = tmp_path / str(step), Recorder(*EVENTS)
        assert (await fit(source(), folder, recorder, stop_at(step))).steps == step
        resumed = await fit(source(), folder, recorder)
        assert_same(resumed.model, whole.model)
        assert recorder.events == unbroken.events and resumed.samples == whole.samples
    assert not messages(logs)


@pytest.mark.parametrize("by", ["stop", "max_steps"])
@pytest.mark.parametrize("replicas", [1, 2, 3])
@pytest.mark.parametrize("kind", ["own generator", "stateful"])
@pytest.mark.sampled(3)
async def test_one_run_may_be_resumed_after_every_step(kind, replicas, by, tmp_path):
    whole = await fit(SOURCES[kind](), tmp_path / "whole", replicas=replicas, max_steps=9)
    for step in range(1, 10):
        stop, limit = (stop_at(step), 9) if by == "stop" else (Plugin(), step)
        result = await fit(
            SOURCES[kind](), tmp_path / "bits", stop, replicas=replicas, max_steps=limit
        )
    assert_same(result.model, whole.model)


async def test_loader_workers_accumulation_and_float16_resume_exactly(tmp_path):
    def part(folder, *plugins):
        loader = DataLoader(Augmented(), 4, shuffle=True, num_workers=1)
        recipe = tiny_recipe(autocast=torch.float16, loss=lambda m, b: 9 * m(b[0]).square().mean())
        return fit(loader, tmp_path / folder, *plugins, recipe=recipe, accumulate=2)

    whole = await part("whole")
    await part("broken", stop_at(6))
    assert_same((await part("broken")).model, whole.model)
    join_feeders()


@pytest.mark.parametrize("make", [Arrays, DataLoader])
async def test_an_unseeded_run_repeats_and_loses_no_batch(make, tmp_path):
    seen = []
    note = hook(PreUpdate)(lambda event, ctx: seen.append(ctx.batches[0].item()))
    for step in (3, 7, None):
        source = make(torch.arange(10.0), batch_size=1, shuffle=True)
        await fit(
            source, tmp_path, note, stop_at(step), seed=None, recipe=scalar_recipe(), epochs=1
        )
    assert sorted(seen) == list(range(10))


async def test_a_stream_goes_on_from_where_it_is_even_after_it_has_ended(tmp_path, logs):
    def part(batches, *plugins):
        return fit(stream(batches), tmp_path, *plugins, recipe=scalar_recipe(), epochs=None)

    await part(values(1, 1, 99), stop_at(2))
    assert (await part(values(10))).model.w.item() == -12
    assert (await part(values(100))).model.w.item() == -112
    assert (await part([])).steps == 4 and not messages(logs)


async def test_a_source_that_may_not_resume_exactly_is_warned_about(tmp_path, logs):
    class Plain:
        def __iter__(self):
            return iter(values(1, 10, 100))

    await fit(Plain(), tmp_path / "a", stop_at(1), recipe=scalar_recipe(), epochs=1)
    assert (await fit(Plain(), tmp_path / "a", recipe=scalar_recipe(), epochs=1)).model.w == -111
    await fit(tiny_data(4), tmp_path / "b", stop_at(1))
    await fit(tiny_data(5), tmp_path / "b")
    assert [message.partition(": ")[2] for message in messages(logs)] == [
        "it has no state_dict() and load_state_dict(), so the epoch's batches are skipped",
        "it had 4 batches, and has 5 now",
    ]


@pytest.mark.parametrize(("every", "held_at"), [(None, 6), (2, 6), (1, 3)])
async def test_validations_that_were_pending_are_scored_once_after_the_resume(
    every, held_at, tmp_path
):
    def held(model, batch):
        gate.hold()
        return mean_loss(model, batch)

    gate, validation, recorder = Gate(), Validation(values(1, 1), every=every), Recorder(PostUpdate)
    orchestrator = Orchestrator(
        scalar_recipe(validation_loss=held), plugins=[Checkpointer(tmp_path), recorder]
    )
    async with orchestrator.open_run(values(*[1] * 6), validation) as run:
        await gate.reached()
        await recorder.wait_for(PostUpdate, step=held_at)
        run.stop()
        gate.open()
    assert (await run.wait()).history == []
    result = await orchestrator.fit(values(*[1] * 6), validation, resume_from=tmp_path)
    steps = range(every or 6, 7, every or 6)
    assert [(e.step, e.metrics["loss"]) for e in result.history] == [(n, -n) for n in steps]


class Tally(Plugin):
    """Its observer lags, and its hook comes after the Checkpointer's."""

    def __init__(self):
        self.state = {"updates": 0, "epochs": 0, "where": Path("x"), "array": np.arange(2)}

    @observer(PostUpdate)
    async def update(self, event, ctx):
        await asyncio.sleep(0.001)
        self.state["updates"] += 1

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class HookedTally(Tally):
    @hook(EpochEnded)
    def epoch(self, event, ctx):
        self.state["epochs"] += 1


async def test_plugin_state_is_of_the_checkpoints_step_and_comes_back(orchestrate, tmp_path):
    def plugins():
        return [Checkpointer(tmp_path / "saved", keep=9), Tally(), HookedTally(), HookedTally()]

    await orchestrate(plugins=plugins()).fit(values(*[1] * 20), epochs=2)
    first = (await asyncio.to_thread(list_checkpoints, tmp_path / "saved"))[0]
    _, *tallies = plugins()
    await orchestrate(plugins=tallies).fit(values(*[1] * 20), epochs=3, resume_from=first.path)
    assert [(t.state["updates"], t.state["epochs"]) for t in tallies] == [(60, 0), (60, 3), (60, 3)]
    assert tallies[0].state["where"] == Path("x") and tallies[0].state["array"].tolist() == [0, 1]


async def test_a_cancelled_run_saves_and_an_isolated_one_resumes_in_either_mode(
    orchestrate, tmp_path
):
    whole = await fit(AsyncStateful(), tmp_path / "whole", replicas=2, max_steps=40)
    gate, recorder = Gate(PreUpdate, step=5), Recorder(RunEnding)

    def part(*more):
        plugins = [Checkpointer(tmp_path / "broken", every=1000), server(every=3), *more]
        orchestrator = orchestrate(
            tiny_recipe(scheduler=schedule), replicas=2, seed=0, plugins=plugins
        )
        return orchestrator.fit(AsyncStateful(), max_steps=40, resume_from=tmp_path / "broken")

    task = asyncio.create_task(part(gate, recorder))
    await gate.reached()
    task.cancel()
    await asyncio.wait([task], timeout=0.1)
    gate.open()
    await asyncio.wait([task])
    assert task.cancelled() and recorder.events[0].reason == "stopped"
    assert_same((await part()).model, whole.model)


async def test_four_steps_here_and_four_in_a_new_process_equal_eight(tmp_path):
    whole = await train(tmp_path / "whole", 8)
    await train(tmp_path / "halves", 4)
    done = await asyncio.to_thread(python, KILLABLE, str(tmp_path / "halves"), "8")
    assert done.returncode == 0, done.stderr
    assert_same(load_file(tmp_path / "halves/step-00000008/model.safetensors"), whole.model)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kills", [1, pytest.param(50, marks=pytest.mark.slow)])
def test_runs_killed_at_random_moments_resume_to_the_same_bits(kills, tmp_path):
    whole, chance, in_mid_save = asyncio.run(train(tmp_path / "whole", 60)), random.Random(0), 0
    for attempt in range(kills):
        folder = tmp_path / str(attempt)
        command = [sys.executable, KILLABLE, str(folder), "60", "linger"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as victim:
            for _ in range(chance.randint(1, 55)):
                victim.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                victim.wait(chance.uniform(0, 0.01))
            victim.kill()
        assert victim.returncode == -signal.SIGKILL
        in_mid_save += any(folder.glob(".asynctrain-partial-*"))
        assert_same(asyncio.run(train(folder, 60)).model, whole.model)
        assert not any(folder.glob(".*"))
    print(f"{kills} of {kills} resumed exactly; {in_mid_save} were killed in mid-save")
    assert in_mid_save >= kills // 4
