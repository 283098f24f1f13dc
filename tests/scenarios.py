"""The runs that the fault campaign draws: their replicas, data and scripted failure."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from helpers import Boom, server, tallies, tally_recipe
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from zoo import MergingLora

from asynctrain import (
    Arrays,
    GradientsReady,
    Inbox,
    Orchestrator,
    Partitions,
    PostUpdate,
    PreUpdate,
    Rollouts,
    StepEnded,
    Validation,
    hook,
)
from asynctrain.testing import tiny_data, tiny_recipe
from asynctrain_plugins import (
    GradientAveraging,
    ParameterAveraging,
    ParameterServerHook,
    RemoteServer,
    TopK,
    WeightAverage,
)

STEPS, PREFETCH, SAVE_EVERY, TALLIES = 24, 4, 4, 160
BATCHES = tiny_data(7)
X, Y = map(torch.cat, zip(*BATCHES, strict=True))

SYNCS = {
    "none": list,
    "gradients": lambda: [GradientAveraging()],
    "parameters": lambda: [ParameterAveraging(every=3)],
    "server": lambda: [server()],
    "served": lambda: [server()],  # Its oracle has this one. The run itself is given an address.
    "compressed": lambda: [server(2, TopK(0.3))],
    "stale": lambda: [server(staleness=1)],
    "unbounded": lambda: [server(2, staleness=None)],
}
BLAMED = {
    "source": "source",
    "loss": "the loss",
    "function": "the update function",
    "plain hook": "the hook plain",
    "async hook": "the hook on_the_loop",
    "run-wide hook": "the hook run_wide",
    "validation": "validation",
    "writer": "the checkpoint writer",
}


class Stream:
    """An endless async source that can be resumed."""

    def __init__(self, trip):
        self.place, self.trip = 0, trip

    async def __aiter__(self):
        while True:
            await asyncio.sleep(0)
            self.trip()
            self.place += 1
            yield BATCHES[self.place % len(BATCHES)]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def _loader(trip):
    def collate(rows):
        trip()
        return torch.utils.data.default_collate(rows)

    return DataLoader(TensorDataset(X, Y), 8, shuffle=True, collate_fn=collate)


def _partitions(trip):
    def load(part):
        trip()
        return BATCHES[part]

    return Partitions(range(7), load=load, batch_size=8, shuffle=True, window=2, workers=2)


def _rollouts(trip, workers=1, max_staleness=0):
    async def play(policy):
        await policy.predict(X[:2])
        trip()
        # The order of stale rollouts varies, so only if they are all alike does the run repeat.
        return BATCHES[0 if max_staleness else policy.step % len(BATCHES)]

    return Rollouts(play, workers=workers, max_staleness=max_staleness)


def _items(trip):
    async def play(policy, item):
        await policy.predict(X[:2])
        trip()
        return BATCHES[item]

    return Rollouts(play, items=range(7), shuffle=True)


SOURCES = {
    "list": lambda trip: BATCHES,
    "arrays": lambda trip: Arrays(X, Y, batch_size=8, shuffle=True),
    "loader": _loader,
    "stream": Stream,
    "partitions": _partitions,
    "rollouts": _rollouts,
    "rollouts of items": _items,
    "stale rollouts": lambda trip: _rollouts(trip, workers=3, max_staleness=2),
    "inbox": lambda trip: Inbox(batch_size=2, max_wait=0.001),
}


@dataclass(frozen=True)
class Scenario:
    isolation: str
    model: str
    replicas: int
    sync: str
    source: str
    accumulate: int
    background: bool
    is_custom: bool
    fault: str | None
    call: int
    device: str = "cpu"
    is_averaged: bool = False

    @property
    def repeats(self):
        return self.sync not in ("stale", "unbounded")

    @property
    def is_exact(self):
        """Whether replica 0 has, after each step, all that any replica has learned."""
        return self.sync in ("none", "gradients", "server")

    def first_model(self):
        with torch.random.fork_rng([]):
            torch.manual_seed(1)
            return MODELS[self.model]().to(self.device)

    def make(self, folder=None, model=None, plugins=(), address=None, average=WeightAverage):
        """The orchestrator, and the arguments of its run. Without a `folder`, nothing fails.

        Nor is anything validated. With one, steps are slow enough to be interrupted, and a failure
        leaves a file in it.
        """
        fault, call = (self.fault, self.call) if folder else (None, 0)

        def tripwire(part):
            calls = iter(range(1, 10**9))

            def trip():
                if part == fault and next(calls) == call:
                    Path(folder, "fired").touch()
                    raise Boom(part)

            return trip

        is_live = self.source == "inbox"
        recipe = tally_recipe if is_live else tiny_recipe
        trips, supervised = {part: tripwire(part) for part in BLAMED}, recipe().loss

        def loss(model, batch):
            trips["loss" if model.training else "validation"]()
            time.sleep(0.001 if folder else 0)
            return supervised(model, batch)

        def update(update):
            update.minimize(loss, "head")
            trips["function"]()
            if update.step % 2:
                update.minimize(loss, "body")
            decay(update.model)

        def plain(event, ctx):
            trips["plain hook"]()

        async def on_the_loop(event, ctx):
            await asyncio.sleep(0)
            trips["async hook"]()

        def run_wide(event, ctx):
            trips["run-wide hook"]()

        def block_the_writer(event, ctx):
            if event.step == -(-call // SAVE_EVERY) * SAVE_EVERY:
                for revision in ("", *(f".{n}" for n in range(1, 30))):
                    name = f".asynctrain-partial-step-{event.step:08d}{revision}"
                    Path(folder, "saved", name).touch()
                Path(folder, "fired").touch()

        hooks = {
            "plain hook": hook(PostUpdate)(plain),
            "async hook": hook(GradientsReady if self.is_custom else PreUpdate)(on_the_loop),
            "run-wide hook": hook(StepEnded)(run_wide),
            "writer": hook(StepEnded, every=SAVE_EVERY)(block_the_writer),
        }
        custom = {"update": update, "optimizer": HALVES} if self.is_custom else {}
        if is_live and self.is_custom:
            custom = {"update": lambda update: update.minimize(loss)}
        syncs = [ParameterServerHook(RemoteServer(address))] if address else SYNCS[self.sync]()
        averages = [average(0.8)] if self.is_averaged else []
        orchestrator = Orchestrator(
            recipe(loss=loss, model=model or self.first_model(), **custom),
            replicas=self.replicas,
            device=self.device,
            threads=1,
            seed=0,
            isolation=self.isolation if folder else "thread",
            plugins=[*syncs, *averages, *([hooks[fault]] if fault in hooks else []), *plugins],
        )
        validation = Validation(
            tallies(1, 2) if is_live else BATCHES[:2], every=3, background=self.background
        )
        return orchestrator, {
            "train": SOURCES[self.source](trips["source"]),
            "validation": validation if folder else None,
            "accumulate": self.accumulate,
            "prefetch": PREFETCH,
        }


HALVES = {
    "head": lambda model: torch.optim.Adam(model[-1].parameters(), 0.01),
    "body": lambda model: torch.optim.Adam(model[:-1].parameters(), 0.01),
}


def decay(model):
    """By hand, and for the awkward model on a frozen weight."""
    next(model.parameters()).data.mul_(0.99)


def awkward():
    """Eval mode rewrites its frozen weight, and its forward pass is a closure over the original."""
    model = nn.Sequential(MergingLora(8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
    forward = model.forward
    model.forward = lambda x: forward(x) + 0.1 * model[3].bias
    return model


MODELS = {"plain": tiny_recipe().model, "awkward": awkward, "tallies": tally_recipe(TALLIES).model}


@st.composite
def scenarios(draw, isolation, device):
    sync = draw(st.sampled_from(list(SYNCS)))
    fault = draw(st.sampled_from([None, None, None, *BLAMED]))
    # An Inbox would blame a sample for a loss that fails once.
    is_live = fault not in ("source", "loss", "function") and draw(st.booleans())
    is_live &= sync != "served"  # It refuses the edits and restores of such a run.
    sources = list(SOURCES)[2 if fault == "source" else 0 : -1]
    if sync in ("stale", "unbounded"):
        sources = [source for source in sources if "rollouts" not in source]
    return Scenario(
        isolation=isolation,
        device=device,
        model="tallies" if is_live else draw(st.sampled_from(["plain", "awkward"])),
        replicas=1 if sync == "none" else draw(st.sampled_from([2, 1, 3])),
        sync=sync,
        source="inbox" if is_live else draw(st.sampled_from(sources)),
        accumulate=draw(st.integers(1, 2)),
        background=draw(st.booleans()),
        is_custom=fault == "function" or draw(st.booleans()),
        is_averaged=not is_live and draw(st.booleans()),
        fault=fault,
        call=draw(st.integers(1, 12)),
    )
