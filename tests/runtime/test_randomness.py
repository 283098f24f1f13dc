"""A seed repeats a run, whatever else goes on."""

import asyncio
import cProfile
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    Augmented,
    assert_same,
    mean_loss,
    messages,
    plain_loop,
    scalar_recipe,
    server,
    values,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from asynctrain import (
    Arrays,
    GradientsReady,
    Orchestrator,
    PreUpdate,
    StepEnded,
    Validation,
    hook,
)
from asynctrain.testing import Gate, Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, GradientAveraging

SOURCES = {
    "Arrays": Arrays(*tiny_data(1, batch_size=64)[0], batch_size=8, shuffle=True),
    "DataLoader": DataLoader(Augmented(64), batch_size=8, shuffle=True),
}


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("kind", SOURCES)
async def test_a_seed_repeats_a_run_whatever_goes_on_beside_it(kind, replicas):
    def orchestrator(seed, *plugins):
        recipe = tiny_recipe(validation_loss=lambda model, batch: torch.rand(()))
        return Orchestrator(recipe, replicas=replicas, seed=seed, plugins=[server(3), *plugins])

    source = SOURCES[kind]
    alone = await orchestrator(5).fit(source, epochs=4)
    async with (
        orchestrator(None).open_run(source, max_steps=10**9),
        orchestrator(6).open_run(source, epochs=4) as other_seed,
        orchestrator(5, Recorder()).open_run(
            source, Validation(source, every=3), epochs=4, prefetch=1
        ) as run,
    ):
        await run.wait_for_step(3)
        await run.pause()
        await run.resume()
        assert_same((await run.wait()).model, alone.model)
        assert not torch.equal((await other_seed.wait()).model[0].weight, alone.model[0].weight)


async def test_two_runs_at_once_each_equal_their_plain_loop():
    plain, bf16, data = tiny_recipe(), tiny_recipe(autocast=torch.bfloat16), tiny_data(40)
    one, other = await asyncio.gather(
        Orchestrator(plain, seed=1).fit(data, accumulate=4), Orchestrator(bf16, seed=2).fit(data)
    )
    assert_same(one.model, plain_loop(plain, data, 1, accumulate=4))
    assert_same(other.model, plain_loop(bf16, data, 2))


@pytest.mark.parametrize("kind", SOURCES)
async def test_a_seeded_run_leaves_the_global_generator_as_it_found_it(kind, logs):
    before = torch.get_rng_state()
    orchestrator = Orchestrator(tiny_recipe(), replicas=2, seed=0, plugins=[server()])
    await orchestrator.fit(SOURCES[kind], SOURCES[kind], epochs=2)
    assert torch.equal(torch.get_rng_state(), before)
    assert not messages(logs)


class Rewinding(nn.Dropout):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class LateRewinding(Rewinding):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) if self.calls > 3 else x


class NoisyGradient(nn.Module):
    def forward(self, x):
        x.register_hook(lambda gradient: gradient + torch.randn_like(gradient))
        return x


class Autocasting(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        with torch.autocast("cpu"):
            return F.dropout(super().forward(super().forward(x))).float()


LAYERS = [nn.Dropout, nn.RReLU, Rewinding, LateRewinding, NoisyGradient, Autocasting]


def with_a(layer):
    return tiny_recipe(model=lambda: nn.Sequential(nn.Linear(4, 8), layer(), nn.Linear(8, 3)))


@pytest.mark.parametrize("layer", LAYERS)
async def test_seeded_replicas_repeat_side_by_side(layer):
    orchestrator = Orchestrator(with_a(layer), replicas=2, seed=0, plugins=[GradientAveraging])
    assert_same(*[(await orchestrator.fit(tiny_data(16))).model for _ in range(2)])


@pytest.mark.parametrize("layer", LAYERS)
async def test_a_seeded_pass_and_the_host_do_not_see_each_others_draws(layer):
    """The host draws before, in and after each forward pass, from a thread of its own."""
    recipe, hosts = with_a(layer), []

    def loss(model, batch):
        value = recipe.loss(model, batch)
        hosts.append(host.submit(torch.rand, 2).result())
        return value

    torch.manual_seed(1)
    expected = torch.stack([torch.rand(2) for _ in range(6)])
    torch.manual_seed(1)
    with ThreadPoolExecutor(1) as host:
        result = await Orchestrator(replace(recipe, loss=loss), seed=0).fit(tiny_data(6))
    assert torch.equal(torch.stack(hosts), expected)
    assert_same(result.model, plain_loop(recipe, tiny_data(6)))


async def test_the_host_may_seed_itself_in_the_middle_of_a_pass():
    with Gate() as gate:
        recipe = with_a(Rewinding)
        held = replace(recipe, loss=lambda *args: (recipe.loss(*args), gate.hold())[0])
        async with Orchestrator(held, seed=0).open_run(tiny_data(4)) as run:
            await gate.reached()
            state = torch.manual_seed(1).get_state()
            gate.open()
            result = await run.wait()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.random.default_generator is torch.default_generator
    assert_same(result.model, plain_loop(recipe, tiny_data(4)))


def drawing_hook(how, kind, into):
    def draw(event, ctx):
        into.append((event.step, torch.rand(()).item()))

    async def on_the_loop(event, ctx):
        await asyncio.sleep(0)
        draw(event, ctx)

    async def by_run_sync(event, ctx):
        await ctx.run_sync(draw, event, ctx)

    return hook(kind)({"plain": draw, "async": on_the_loop, "run_sync": by_run_sync}[how])


@pytest.mark.parametrize("kind", [GradientsReady, StepEnded])
@pytest.mark.parametrize("how", ["plain", "async", "run_sync"])
async def test_a_hooks_draws_repeat_and_resume_and_move_nothing_else(how, kind, tmp_path):
    async def fit(into, *plugins, **options):
        plugins = [drawing_hook(how, kind, into), *plugins]
        return await Orchestrator(recipe, seed=0, plugins=plugins).fit(tiny_data(6), **options)

    recipe, before, whole, broken = with_a(nn.Dropout), torch.get_rng_state(), [], []
    assert_same((await fit(whole)).model, plain_loop(recipe, tiny_data(6)))
    await fit(broken, Checkpointer(tmp_path), max_steps=3)
    await fit(broken, resume_from=tmp_path)
    assert whole == broken and len({number for _, number in whole}) == 6
    assert torch.equal(torch.get_rng_state(), before)


async def test_each_replicas_hooks_draw_their_own_numbers():
    drawn = []
    plugins = [GradientAveraging(), *(drawing_hook("plain", PreUpdate, drawn) for _ in range(2))]
    await Orchestrator(tiny_recipe(), replicas=2, seed=0, plugins=plugins).fit(tiny_data(4))
    assert len({number for _, number in drawn}) == 8


async def test_seeded_replicas_run_in_parallel_unless_they_use_autocast(logs):
    both = threading.Barrier(2, timeout=20)

    def loss(model, batch):
        both.wait()
        return mean_loss(model, batch + 0 * torch.rand(()))

    options = {"replicas": 2, "seed": 0, "plugins": [GradientAveraging]}
    assert (
        await Orchestrator(scalar_recipe(loss=loss), **options).fit(values(*[1] * 6))
    ).steps == 3
    await Orchestrator(tiny_recipe(autocast=torch.bfloat16), **options).fit(tiny_data(2))
    (warning,) = messages(logs)
    assert "take turns" in warning


async def test_seeded_replicas_and_epochs_each_draw_their_own_numbers():
    draws, orders = [], {}
    recipe = scalar_recipe(loss=lambda m, x: draws.append(torch.rand(()).item()) or mean_loss(m, x))

    @hook(PreUpdate, replica=0)
    def order(event, ctx):
        orders[event.epoch] = tuple(ctx.batches[0].tolist())

    await Orchestrator(recipe, replicas=2, seed=0, plugins=[server(), order]).fit(
        Arrays(torch.arange(20.0), batch_size=10, shuffle=True), epochs=3
    )
    assert len(set(draws)) == 6 and len(set(orders.values())) == 3


async def test_unseeded_replicas_run_in_parallel():
    both = threading.Barrier(2, timeout=20)

    def loss(model, batch):
        both.wait()
        return mean_loss(model, batch)

    orchestrator = Orchestrator(scalar_recipe(loss=loss), replicas=2, plugins=[server()])
    assert (await orchestrator.fit(values(*[1] * 8))).steps == 4


@pytest.mark.parametrize("reentrant", [False, True])
async def test_activation_checkpointing_replays_the_right_dropout_mask(reentrant):
    class Recomputing(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.ones(20_000))

        def forward(self, x):
            out = checkpoint(lambda w: F.dropout(F.dropout(w)), self.w, use_reentrant=reentrant)
            self.kept = out != 0
            return out

    right = []

    @hook(GradientsReady)
    def compare(event, ctx):
        right.append(torch.equal(ctx.model.w.grad != 0, ctx.model.kept))
        ctx.skip_update()

    plugins = [server(1000), compare]
    await Orchestrator(scalar_recipe(model=Recomputing), replicas=2, plugins=plugins).fit(
        values(*[1] * 200)
    )
    assert right == [True] * 200


async def test_a_profiler_that_a_hook_has_started_goes_on():
    profile = cProfile.Profile()
    start = hook(PreUpdate)(lambda event, ctx: profile.enable())
    stop = hook(GradientsReady)(lambda event, ctx: profile.disable())
    await Orchestrator(tiny_recipe(), plugins=[start, stop]).fit(tiny_data(1))
    assert any(getattr(each.code, "co_name", "") == "apply" for each in profile.getstats())


async def test_a_collection_while_a_source_reads_the_generators_state_does_no_harm():
    class Collecting:
        def __iter__(self):
            gc.set_threshold(1, 1000, 1000)
            for batch in tiny_data(4):
                same.append(torch.equal(torch.get_rng_state(), torch.get_rng_state()))
                yield batch

    same, before = [], gc.get_threshold()
    gc.callbacks.append(callback := lambda phase, info: None)
    try:
        await Orchestrator(tiny_recipe(), seed=0).fit(Collecting())
    finally:
        gc.set_threshold(*before)
        gc.callbacks.remove(callback)
    assert same == [True] * 4


async def test_a_seeded_run_on_a_cpu_reads_its_data_without_a_profiler():
    def batches():
        for batch in tiny_data(2):
            profilers.append(sys.getprofile())
            yield batch

    profilers = []
    await Orchestrator(tiny_recipe(), seed=0).fit(batches())
    assert profilers == [None, None]
