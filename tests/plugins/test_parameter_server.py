import asyncio

import pytest
import torch
from helpers import (
    Scalar,
    assert_same,
    counted,
    plain_loop,
    scalar_recipe,
    server,
    stop_at,
    tallies,
    tally_recipe,
    turns,
    values,
)
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, StepLR

from asynctrain import DeltaOptimizer, Orchestrator, PostUpdate, PreUpdate, Trainer, hook
from asynctrain.testing import Gate, Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, ParameterServer, ParameterServerHook, TopK
from asynctrain_plugins.stages import LearningRate, Nesterov


def worker(shared, recipe=None, **options):
    return Trainer(recipe or scalar_recipe(), plugins=[ParameterServerHook(shared, **options)])


def nesterov(parameters):
    return torch.optim.SGD(parameters, lr=0.7, momentum=0.9, nesterov=True)


@pytest.mark.parametrize(("staleness", "every"), [(1, 1), (3, 1), (2, 4)])
async def test_a_replica_gets_exactly_k_syncs_ahead_and_counts_as_parked(staleness, every):
    sync, updates = server(every, staleness=staleness), Recorder(PostUpdate)
    start, slow = Gate(PreUpdate, replica=0, step=1), Gate(PreUpdate, replica=1, step=1)
    orchestrator = Orchestrator(scalar_recipe(), replicas=2, plugins=[start, slow, sync, updates])
    async with orchestrator.open_run(values(*[1] * 100)) as run:
        with slow:
            with start:
                await slow.reached()
            furthest = (staleness + 1) * every
            await updates.wait_for(PostUpdate, replica=0, step=furthest)
            # Far more work than the fast replica would need to get further.
            await Orchestrator(scalar_recipe()).fit(values(*[1] * 200))
            assert (run.step, sync.server.stats.version) == (furthest, staleness)
            pausing = asyncio.create_task(run.pause())
            await turns()
        await pausing
        assert run.step == furthest
        await run.resume()
        assert (await run.wait()).samples == 100
    assert sync.server.stats.max_staleness == staleness


async def test_without_a_bound_the_free_replica_takes_all_the_batches():
    sync, updates = server(staleness=None), Recorder(PostUpdate)
    start, slow = Gate(PreUpdate, replica=0, step=1), Gate(PreUpdate, replica=1, step=1)
    orchestrator = Orchestrator(tally_recipe(), replicas=2, plugins=[start, slow, sync, updates])
    async with orchestrator.open_run(tallies(*range(40))) as run:
        with slow:
            with start:
                await slow.reached()
            await updates.wait_for(PostUpdate, replica=0, step=39)
        result = await run.wait()
    assert counted(result.model) == list(range(40)) and sync.server.stats.max_staleness >= 38


async def test_an_exchange_overlaps_the_next_updates_and_a_pull_keeps_them():
    gate = Gate()

    class Slow:
        def encode(self, values, state):
            gate.hold()
            return [values]

        def decode(self, payload, size):
            return payload[0]

    async with worker(ParameterServer(1), every=3, compression=Slow()) as trainer:
        with gate:
            for batch in values(1, 2, 4, 8, 16):
                await trainer.feed(batch)
            await gate.reached()
        for batch in values(32, 64):
            await trainer.feed(batch)
        assert (await trainer.get_model()).w.item() == -127


async def test_a_push_is_divided_among_the_workers_that_contribute():
    shared = ParameterServer(staleness=None)

    async def applied(trainer, value):
        version = shared.stats.version
        await trainer.feed(*values(value))
        while shared.stats.version == version:
            await turns()
        return (await asyncio.to_thread(shared.state_dict))["weights"]["parameters"]["w"].item()

    async with worker(shared) as stays, worker(shared):
        assert await applied(stays, 1) == -1
        async with worker(shared) as leaves:
            assert await applied(leaves, 4) == -3
            assert await applied(stays, 2) == -4
        assert await applied(stays, 1) == -5


async def test_diloco_equals_its_hand_written_loop():
    recipe = tiny_recipe(
        model=lambda: nn.Linear(4, 3).double(),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.01),
    )
    data = [(x.double(), y) for x, y in tiny_data(24)]
    plugins = [ParameterServerHook(ParameterServer(optimizer=nesterov), every=4)]
    result = await Orchestrator(recipe, replicas=2, plugins=plugins, seed=0).fit(data)

    shared, *models = [plain_loop(recipe, []) for _ in range(3)]
    outer, inner = nesterov(shared.parameters()), [recipe.optimizer(each) for each in models]
    for step in range(12):
        for replica, model in enumerate(models):
            model.zero_grad()
            recipe.loss(model, data[2 * step + replica]).value.backward()
            inner[replica].step()
        if step % 4 == 3:
            for p, a, b in zip(*(each.parameters() for each in (shared, *models)), strict=True):
                p.grad = (p - (a + b) / 2).detach()
            outer.step()
            for model in models:
                model.load_state_dict(shared.state_dict())
    assert_same(result.model, shared, 1e-12)


async def test_stats_count_what_would_cross_a_wire():
    sync = server(every=2)
    await Orchestrator(tally_recipe(100), replicas=2, plugins=[sync]).fit(tallies(*range(12)))
    stats = sync.server.stats
    assert (stats.version, stats.max_staleness) == (3, 0)
    # One replica brings the weights, and the other is sent them.
    assert stats.bytes_pushed == stats.bytes_pulled == 400 * (3 * 2 + 1)


@pytest.mark.parametrize("staleness", [0, 2])
async def test_a_late_worker_starts_from_the_servers_weights_and_place_in_the_schedule(staleness):
    shared = ParameterServer(staleness)
    recipe = scalar_recipe(scheduler=lambda optimizer: StepLR(optimizer, 1, 0.5))
    async with worker(shared, recipe) as first:
        for batch in values(*[16] * 5):
            await first.feed(batch)
        while shared.stats.version < 4:
            await turns()
    async with worker(shared, recipe) as late:
        assert (await late.get_model()).w.item() == -31
        assert (await late.feed(*values(1))).lr == 1 / 32


async def test_trainers_with_0_3_and_5_batches_all_finish_and_all_count():
    shared = ParameterServer()
    trainers = [worker(shared, tally_recipe()) for _ in range(3)]
    await asyncio.gather(*(trainer.start() for trainer in trainers))

    async def work(trainer, share):
        for batch in tallies(*share):
            await trainer.feed(batch)
        await trainer.shutdown()

    await asyncio.gather(*map(work, trainers, [[], range(3), range(3, 8)]))
    weight = (await trainers[2].get_model()).weight
    assert weight[0, :9].tolist() == [-0.5] * 6 + [-1, -1, 0]


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize("control", ["pause", "stop"])
async def test_a_run_that_waits_for_an_idle_one_can_still_pause_and_stop(staleness, control):
    shared, updates = ParameterServer(staleness), Recorder(PreUpdate)
    plugins = [ParameterServerHook(shared), updates]
    orchestrator = Orchestrator(tally_recipe(), replicas=2, plugins=plugins)
    async with worker(shared, tally_recipe()), orchestrator.open_run(tallies(*range(64))) as run:
        await updates.wait_for(PreUpdate)
        if control == "pause":
            await run.pause()
        run.stop()
        result = await run.wait()
    assert counted(result.model) == list(range(result.samples)) and 0 < result.samples <= 4


@pytest.mark.parametrize("limit", [{"epochs": 2}, {"max_steps": 30}])
async def test_independent_replicas_share_one_schedule(limit):
    recipe = scalar_recipe(scheduler=lambda o: OneCycleLR(o, 0.1, total_steps=30))
    start, slow = Gate(PreUpdate, replica=0, step=1), Gate(PreUpdate, replica=1, step=1)
    updates = Recorder(PostUpdate)
    plugins = [start, slow, server(staleness=None), updates]
    orchestrator = Orchestrator(recipe, replicas=2, plugins=plugins)
    async with orchestrator.open_run(values(*[1] * 30), **limit) as run:
        with slow:
            with start:
                await slow.reached()
            await run.wait_for_step(28)
        await run.wait()
    assert min(event.lr for event in updates.events[-3:]) < 0.003


async def test_a_rate_that_is_set_reaches_every_independent_replica():
    updates = Recorder(PostUpdate)
    lower = hook(PostUpdate, replica=0)(lambda e, ctx: e.step == 1 and ctx.set_learning_rate(0.25))
    plugins = [lower, server(staleness=1), updates]
    await Orchestrator(scalar_recipe(), replicas=2, plugins=plugins).fit(values(*[1] * 20))
    assert [updates.of(PostUpdate, replica=replica)[-1].lr for replica in (0, 1)] == [0.25, 0.25]


async def test_a_server_keeps_its_weights_for_a_later_run():
    plugins = [server(compression=TopK(0.5))]
    for expected in (-1, -2):
        result = await Orchestrator(scalar_recipe(), plugins=plugins).fit(values(1))
        assert result.model.w.item() == expected


def with_frozen(value):
    model = Scalar()
    model.base = nn.Parameter(torch.tensor(value), requires_grad=False)
    return model


@pytest.mark.parametrize(
    ("other", "fault"),
    [
        (Scalar, "another model: base is only on the server"),
        (lambda: with_frozen(1.0).double(), r"w is float64\[\], not float32\[\]"),
        (lambda: with_frozen([1.0]), r"base is float32\[1\], not float32\[\]"),
        (lambda: with_frozen(2.0), "base is frozen, so it is never sent, and it differs"),
    ],
)
async def test_another_model_is_refused_and_the_server_carries_on(other, fault):
    shared = ParameterServer()
    async with worker(shared, scalar_recipe(model=with_frozen(1.0))) as first:
        with pytest.raises(ValueError, match=fault):
            await worker(shared, scalar_recipe(model=other)).start()
        await first.feed(*values(1))
    assert shared.stats.version == 1


async def test_a_checkpoint_with_an_outer_optimizer_needs_one(tmp_path):
    plugins = [server(optimizer=nesterov), Checkpointer(tmp_path), stop_at(1)]
    await Orchestrator(scalar_recipe(), plugins=plugins).fit(values(1, 1))
    with pytest.raises(ValueError, match="had an outer SGD"):
        await Orchestrator(scalar_recipe(), plugins=[server()]).fit(values(1), resume_from=tmp_path)


async def test_settings_that_make_no_sense():
    with pytest.raises(ValueError, match="staleness=2; got -1"):
        ParameterServer(staleness=-1)
    with pytest.raises(TypeError, match=r"lambda parameters.*got a SGD"):
        ParameterServer(optimizer=nesterov(Scalar().parameters()))
    with pytest.raises(TypeError, match="must return an optimizer"):
        await worker(ParameterServer(optimizer=lambda parameters: None)).start()


async def test_a_run_that_stops_takes_no_half_of_another_runs_round_and_tears_no_reply():
    shared, gate, updates = ParameterServer(), Gate(PreUpdate, replica=1), Recorder(PreUpdate)
    pair = Orchestrator(scalar_recipe(), replicas=2, plugins=[gate, ParameterServerHook(shared)])
    single = Orchestrator(scalar_recipe(), plugins=[updates, ParameterServerHook(shared)])
    async with pair.open_run(values(2, 4, 2, 4)) as run:
        with gate:
            await gate.reached()
            async with single.open_run(values(100, 100)):
                await updates.wait_for(PreUpdate)
        assert (await run.wait()).model.w.item() == -106


async def test_a_chain_of_stages_is_an_outer_optimizer_also_across_a_resume(tmp_path):
    async def train(outer, *more, **options):
        plugins = [server(2, optimizer=outer), *more]
        orchestrator = Orchestrator(tiny_recipe(), replicas=2, plugins=plugins, seed=0)
        return (await orchestrator.fit(tiny_data(16), **options)).model

    def chain(parameters):
        return DeltaOptimizer(parameters, Nesterov(0.9), LearningRate(0.7))

    for more in ([stop_at(5)], []):
        resumed = await train(chain, Checkpointer(tmp_path), *more, resume_from=tmp_path)
    expected = await train(lambda p: torch.optim.SGD(p, 0.7, momentum=0.9, nesterov=True))
    assert_same(resumed, expected, 1e-5)
