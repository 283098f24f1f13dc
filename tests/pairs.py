"""Try each pair of features together, and write the table in docs/combinations.md."""

import asyncio
import itertools
import math
import os
import random
import re
import tempfile
from contextlib import nullcontext

import simulated
import torch
from children import Children
from helpers import ROOT
from torch import nn

from asynctrain import (
    Arrays,
    Inbox,
    Loss,
    Orchestrator,
    Plugin,
    PostUpdate,
    Recipe,
    Rollouts,
    StateError,
    Validation,
    follow,
    hook,
    load_checkpoint,
)
from asynctrain.testing import Recorder
from asynctrain_plugins import (
    Checkpointer,
    GradientAveraging,
    KeepState,
    ParameterServer,
    ParameterServerHook,
    RemoteServer,
    Sharding,
    WeightAverage,
)

PAGE = ROOT / "docs" / "combinations.md"
FEATURES = {
    "update": "An update function",
    "predictor": "Predictions",
    "inbox": "`Inbox`",
    "rollouts": "`Rollouts`",
    "items": "`items`",
    "judge": "An async `score`",
    "policy": "`run.policy`",
    "follow": "`follow`",
    "keep": "`KeepState`",
    "shown": "`WeightAverage`",
    "edit": "`edit`",
    "restore": "`restore`",
    "validation": "Validation",
    "resume": "Resuming",
    "replicas": "Lock-step replicas",
    "stale": "A stale server",
    "served": "A served server",
    "isolation": "Isolation",
    "job": "A job",
    "sharding": "`Sharding`",
    "device": "An accelerator",
}
WORKS, REFUSED, EITHER, NOT_RUN = "works", "Refused with", "Instead of", "Never run with"
COLUMNS = (REFUSED, EITHER, NOT_RUN)
NOT_TRIED = {
    ("inbox", "rollouts"): EITHER,
    ("inbox", "items"): EITHER,
    ("replicas", "stale"): EITHER,
    ("stale", "served"): EITHER,
    ("sharding", "device"): NOT_RUN,
}
PAIRS = list(itertools.combinations(FEATURES, 2))
SAMPLES, STEPS = torch.eye(8), 2


def make_model():
    """Training on sample n lowers column n of its weight, and nothing else."""
    model = nn.Sequential(nn.Linear(len(SAMPLES), 2, bias=False))
    nn.init.zeros_(model[0].weight)
    return model


def loss(model, batch):
    return Loss(model(batch).sum(1).mean(), len(batch))


class WithTheDevice(Plugin):
    """An isolated run's child installs the simulated device as it unpacks this."""

    @hook(PostUpdate)
    def go_to_the_child(self, event, ctx):
        pass

    def __reduce__(self):
        return install_the_device, ()


def install_the_device():
    if not hasattr(torch, "sim"):
        simulated.install(streams=True)
    return WithTheDevice()


async def play(policy, item=None):
    await policy.predict(SAMPLES)
    return SAMPLES


async def judge(policy, batches):
    return {"loss": (await policy.predict(batches[0])).output.sum(1).mean()}


async def train(pair, folder, updates, steps, address):
    """One run, whose weights have to show each of its updates and each call."""
    is_a_job = bool({"job", "sharding"} & pair)
    syncs = [Sharding(blocks=nn.Linear)] if "sharding" in pair else []
    syncs += [ParameterServerHook(ParameterServer(staleness=1))] if "stale" in pair else []
    syncs += [ParameterServerHook(RemoteServer(address))] if address else []
    syncs = syncs or ([GradientAveraging()] if is_a_job or "replicas" in pair else [])
    (generator := random.Random(steps)).random()
    syncs += [KeepState(generator=generator)] if "keep" in pair else []
    syncs += [WeightAverage()] if "shown" in pair else []
    recipe = Recipe(
        model=make_model,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 1.0),
        loss=loss,
        update=(lambda update: update.minimize(loss)) if "update" in pair else None,
    )
    orchestrator = Orchestrator(
        recipe,
        replicas=2 if {"replicas", "stale"} & pair else 1,
        device=(device := "sim" if "device" in pair else "cpu"),
        isolation="process" if "isolation" in pair else "thread",
        distributed=is_a_job,
        plugins=[*syncs, updates, Checkpointer(folder), *[install_the_device] * ("device" in pair)],
    )
    source = Rollouts(play) if "rollouts" in pair else Arrays(SAMPLES.repeat(99, 1), batch_size=8)
    source = Rollouts(play, items=range(4), shuffle=True) if "items" in pair else source
    source = Inbox(batch_size=8) if "inbox" in pair else source
    validation = Validation([SAMPLES] * 2, every=1) if "validation" in pair else None
    validation = Validation([SAMPLES], every=1, score=judge) if "judge" in pair else validation
    options = {"max_steps": steps, "resume_from": folder, "paused": True}
    async with orchestrator.open_run(source, validation, **options) as run:
        before, edits = run.step, 0
        saved = await run.save(f"{folder}-asked") if "restore" in pair else None
        if "edit" in pair:
            await run.edit(lambda ctx: ctx.model[0].weight.data[0].sub_(100))
            edits = 1
        if saved:
            await run.restore(saved)
            edits = 0
        if "policy" in pair:
            async with run.policy() as policy:
                assert (await policy.predict(SAMPLES)).step == before
        if "predictor" in pair:
            assert (await (predictor := run.predictor(max_lag=0))(SAMPLES)).step == before
        for sample in SAMPLES.repeat(99, 1) if "inbox" in pair else ():
            source.put_nowait(sample)
        await run.resume()
        result = await run.wait()
        model = result.model
        if "sharding" in pair:
            await asyncio.to_thread(load_checkpoint, folder, model := make_model())
        weight = model[0].weight.detach().cpu()
        if "predictor" in pair:
            assert torch.equal((await predictor(SAMPLES)).output.cpu(), weight.T)
    if "follow" in pair:
        if "stale" in pair:  # Its last checkpoint comes before its last exchange.
            await asyncio.to_thread(load_checkpoint, folder, model := make_model())
        async with follow(folder, model=make_model, device=device) as served:
            answer = await served.predict(SAMPLES)
        assert answer.step == steps and torch.equal(answer.output.cpu(), model[0].weight.cpu().T)
    if "keep" in pair:
        (first := random.Random(STEPS)).random()
        assert generator.random() == first.random()
    assert (before, result.steps) == (steps - STEPS, steps)
    assert weight[1].max() < 0 and (weight[1] == weight[1, 0]).all()
    shown = (steps + 1) / 2 if "shown" in pair else steps  # A young average is the plain mean.
    assert "stale" in pair or math.isclose(weight[1].sum(), -shown, rel_tol=1e-6)
    assert (weight[1] - weight[0]).sum() == 800 * edits * steps // STEPS
    if validation:
        assert result.metrics["loss"] == weight.sum().item() / len(SAMPLES)


async def attempt(parent, pair, folder):
    pair, updates = set(pair), Recorder(PostUpdate)
    if "device" in pair:
        install_the_device()
    try:
        for runs in (1, 2) if "resume" in pair else (1,):
            async with ParameterServer().serve() if "served" in pair else nullcontext() as address:
                await train(pair, folder, updates, runs * STEPS, address)
        parent.send(WORKS)
    except (ValueError, TypeError, StateError) as error:
        if updates.events:
            raise
        parent.send(f"{REFUSED}: {error}")
    await asyncio.to_thread(parent.recv)  # torch keeps a thread for the device, so this is killed.


def try_out(children, pair, folder):
    """The cell of the table, and after a colon the refusal, if there is one."""
    if pair in NOT_TRIED:
        return NOT_TRIED[pair]
    arguments = (attempt, pair, os.path.join(folder, "saved"))
    is_a_job = bool({"job", "sharding"} & set(pair))
    started = children.start_job(*arguments) if is_a_job else [children.start(*arguments)]
    first, *others = [child.recv() for child in started]
    assert all(other == first for other in others)
    return first


def render(cells):
    lines = [["Feature", *COLUMNS], ["---"] * (len(COLUMNS) + 1)]
    for name, title in FEATURES.items():
        row = {
            FEATURES[other]: cells.get((name, other)) or cells.get((other, name))
            for other in FEATURES
        }
        lists = [", ".join(other for other in row if row[other] == column) for column in COLUMNS]
        lines.append([title, *lists])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def read():
    names = {title: name for name, title in FEATURES.items()}
    rows = [line.strip("|").split("|") for line in re.findall(r"^\|.*", PAGE.read_text(), re.M)[2:]]
    cells = {
        (names[title.strip()], names[other]): column
        for title, *lists in rows
        for column, others in zip(COLUMNS, lists, strict=True)
        for other in filter(None, others.strip().split(", "))
    }
    return {pair: cells.get(pair, WORKS) for pair in PAIRS}


if __name__ == "__main__":
    import pairs  # Children find its functions under this name.

    Children.warm_up()
    found = {}
    for each in PAIRS:
        with Children() as made, tempfile.TemporaryDirectory() as scratch:
            print(each, outcome := pairs.try_out(made, each, scratch), flush=True)
        found[each] = outcome.partition(":")[0]
    before, _, after = re.split(r"((?:\|.*\n)+)", PAGE.read_text())
    PAGE.write_text(before + render(found) + after)
