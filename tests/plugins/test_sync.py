"""What every way of keeping replicas in agreement has to get right."""

import asyncio
import math

import pytest
import torch
from helpers import (
    Boom,
    Scalar,
    assert_same,
    at_the_end,
    counted,
    messages,
    notes,
    plain_loop,
    scalar_recipe,
    server,
    tallies,
    tally_recipe,
    turns,
    values,
    weights,
)
from torch import nn
from torch.optim.lr_scheduler import StepLR

from asynctrain import (
    Loss,
    Orchestrator,
    PostUpdate,
    PreUpdate,
    StepEnded,
    Validation,
    hook,
)
from asynctrain.testing import Fail, Gate, Recorder, check_plugin, tiny_data, tiny_recipe
from asynctrain_plugins import (
    Checkpointer,
    GradientAveraging,
    ParameterAveraging,
    Quantize,
    Threshold,
    TopK,
    WeightAverage,
)


def outer(parameters):
    return torch.optim.SGD(parameters, 0.7, momentum=0.5, nesterov=True)


EXACT = {
    "gradients": lambda every=1: GradientAveraging(),
    "parameters": lambda every=1: ParameterAveraging(every=every),
    "moments": lambda every=1: ParameterAveraging(every=every, optimizer_state=True),
    "server": server,
}
LOCKSTEP = EXACT | {
    "topk": lambda every=1: server(every, TopK(0.1)),
    "threshold": lambda every=1: server(every, Threshold()),
    "outer-quantize": lambda every=1: server(every, Quantize(8), optimizer=outer),
}
INDEPENDENT = {
    "bounded": lambda every=1: server(every, staleness=1),
    "unbounded-topk": lambda every=1: server(every, TopK(0.1), staleness=None),
}


def over(strategies):
    return pytest.mark.parametrize("sync", strategies.values(), ids=strategies)


every_sync, lockstep, exact = over(LOCKSTEP | INDEPENDENT), over(LOCKSTEP), over(EXACT)


def replicated(recipe, *plugins, replicas=2, **options):
    return Orchestrator(recipe, replicas=replicas, plugins=plugins, **options)


def assert_agree(ends):
    assert len(ends) > 1
    for _, theirs in ends.values():
        assert_same(ends[0][1], theirs)


@every_sync
@pytest.mark.parametrize("batches", [2, 8])
async def test_unequal_and_empty_shares_all_count_to_the_last_update(sync, batches):
    ends, data = {}, tallies(*range(batches))
    result = await replicated(tally_recipe(), sync(2), at_the_end(ends), replicas=3).fit(data, data)
    assert counted(result.model) == list(range(batches)) and result.samples == batches
    assert result.metrics["loss"] == pytest.approx(result.model.weight.sum().item() / batches)
    assert_agree(ends)


@every_sync
@pytest.mark.parametrize("control", ["pause", "stop", "cancel"])
async def test_an_interruption_waits_for_the_slow_replica_and_loses_nothing(sync, control):
    gate, ends, updates = Gate(), {}, Recorder(PostUpdate)
    hold = hook(PreUpdate)(lambda event, ctx: ctx.batches[0].item() == 1 and gate.hold())
    recipe, runs = tally_recipe(5000), []

    async def own():
        orchestrator = replicated(recipe, hold, sync(2), at_the_end(ends), updates)
        async with orchestrator.open_run(tallies(*range(5000))) as run:
            runs.append(run)
            await run.wait()

    owner = asyncio.create_task(own())
    with gate:
        await gate.reached()
        asked = asyncio.create_task(runs[0].pause()) if control == "pause" else owner
        {"pause": lambda: None, "stop": runs[0].stop, "cancel": owner.cancel}[control]()
        await turns()
        assert not asked.done()
    await asyncio.wait([asked])
    runs[0].stop()
    await asyncio.wait([owner])
    assert owner.cancelled() if control == "cancel" else owner.exception() is None
    assert_agree(ends)
    trained = (ends[0][1]["weight"][0] < 0).nonzero().flatten().tolist()
    assert trained == list(range(len(updates.events))) and 2 <= len(trained) < 5000


@every_sync
async def test_a_paused_run_goes_on_to_the_end(sync):
    async with replicated(tally_recipe(), sync(2)).open_run(tallies(*range(64))) as run:
        for _ in range(3):
            await run.pause()
            await run.snapshot()
            await run.resume()
            await turns()
        assert counted((await run.wait()).model) == list(range(64))


@every_sync
async def test_a_second_cancellation_frees_a_replica_that_waits_for_another(sync):
    gate, updates = Gate(PreUpdate, blocking=False, step=1, replica=1), Recorder(PreUpdate)
    orchestrator = replicated(scalar_recipe(), gate, updates, sync(), grace=60)
    task = asyncio.create_task(orchestrator.fit(values(*[1] * 100), max_steps=10**9))
    with gate:
        await gate.reached()
        await updates.wait_for(PreUpdate, replica=0)
        for _ in range(2):
            task.cancel()
            await turns()
        await asyncio.wait([task])
    assert task.cancelled()


@every_sync
async def test_a_failure_in_one_replica_ends_them_all(sync):
    orchestrator = replicated(scalar_recipe(), Fail(PreUpdate, Boom(), replica=1, step=3), sync())
    with pytest.raises(Boom) as caught:
        await orchestrator.fit(values(*[1] * 100), max_steps=10**9)
    assert "replica 1, step 3" in notes(caught)


@every_sync
async def test_one_replica_alone_can_stop_them_all(sync):
    ends, stop = {}, hook(PreUpdate, replica=1, every=3)(lambda event, ctx: ctx.stop())
    orchestrator = replicated(scalar_recipe(), stop, sync(), at_the_end(ends))
    result = await orchestrator.fit(values(*[1] * 100), max_steps=10**9)
    assert (result.reason, ends[1][0]) == ("stopped", 3)
    assert_agree(ends)


@lockstep
async def test_a_resume_between_two_syncs_is_exact(sync):
    await check_plugin(lambda folder: sync(3), replicas=2, data=tiny_data(7))


@every_sync
@pytest.mark.parametrize("ending", ["stop", "crash"])
async def test_a_resumed_run_counts_each_batch(sync, ending, tmp_path):
    @hook(StepEnded, every=3)
    async def interrupt(event, ctx):
        await ctx.save(tmp_path)
        ctx.stop()

    data = tallies(*range(3000))
    fault = [Fail(PreUpdate, Boom(), step=4, replica=0)]
    first = [interrupt] if ending == "stop" else [Checkpointer(tmp_path, every=3), *fault]
    try:
        await replicated(tally_recipe(3000), sync(2), *first).fit(data)
    except Boom:
        assert ending == "crash"
    result = await replicated(tally_recipe(3000), sync(2)).fit(
        data, resume_from=tmp_path, max_steps=10
    )
    assert counted(result.model) == list(range(result.samples)) and result.steps == 10


@every_sync
@pytest.mark.parametrize("skip_nonfinite", [True, False])
async def test_one_replicas_nan_reaches_nobody(sync, skip_nonfinite, logs):
    plugin, ends = sync(), {}
    recipe = scalar_recipe(skip_nonfinite=skip_nonfinite or isinstance(plugin, GradientAveraging))
    data = values(1, 1, 4, math.nan, 1, 1, 1, 1)
    result = await replicated(recipe, plugin, at_the_end(ends)).fit(data)
    assert -20 < result.model.w.item() < -1 and "not finite" in messages(logs)[0]
    assert_agree(ends)


@over(EXACT | {"bounded": INDEPENDENT["bounded"], "free": lambda n: server(n, staleness=None)})
@pytest.mark.parametrize("every", [1, 3])
async def test_one_worker_equals_plain_training(sync, every):
    result = await replicated(tiny_recipe(), sync(every), replicas=1, seed=0).fit(tiny_data())
    assert_same(result.model, plain_loop(tiny_recipe(), tiny_data()), 1e-6)


@exact
async def test_replicas_are_weighed_by_their_tokens(sync):
    result = await replicated(scalar_recipe(), sync()).fit([torch.tensor([10.0]), torch.zeros(9)])
    assert result.model.w.item() == pytest.approx(-1)


@exact
async def test_under_sgd_a_round_equals_one_large_batch(sync):
    recipe = tiny_recipe(
        model=lambda: nn.Linear(4, 3).double(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
    )
    data = [(x.double(), y) for x, y in tiny_data(12)]
    result = await replicated(recipe, sync(), replicas=3, seed=0).fit(data)
    assert_same(result.model, plain_loop(recipe, data, accumulate=3), 1e-12)


@exact
async def test_replicas_without_data_take_the_step_and_count_for_nothing(sync):
    recorder = Recorder(PostUpdate)
    recipe = scalar_recipe(scheduler=lambda optimizer: StepLR(optimizer, 1, 0.5))
    result = await replicated(recipe, sync(), recorder, replicas=3).fit(
        values(1, 2, 3, 8), epochs=2
    )
    assert result.model.w.item() == -(2 + 8 / 2 + 2 / 4 + 8 / 8)
    steps = [(event.weight, event.lr) for event in recorder.of(PostUpdate, replica=2)]
    assert steps == [(1, 1), (0, 1 / 2), (1, 1 / 4), (0, 1 / 8)]


@exact
async def test_a_snapshot_of_a_sync_step_holds_the_merged_weights(sync):
    validation = Validation(values(1), every=1)
    result = await replicated(scalar_recipe(), sync()).fit(values(1, 3, 1, 3), validation)
    assert [event.metrics["loss"] for event in result.history] == [-2, -4]


@lockstep
async def test_buffers_are_plainly_averaged_and_counters_stay_integers(sync):
    def make():
        model = nn.BatchNorm1d(1, momentum=1.0)
        model.register_buffer("constants", torch.tensor([-math.inf, torch.finfo().min, 0.1, 0.7]))
        return model

    ends, data = {}, [torch.tensor([[-1.0], [1.0]]), torch.tensor([[2.0], [6.0]])]
    orchestrator = replicated(scalar_recipe(model=make), sync(), at_the_end(ends), replicas=3)
    model = (await orchestrator.fit(data, epochs=3)).model
    assert (model.running_mean.item(), model.running_var.item()) == (2, 5)
    assert model.num_batches_tracked.dtype == torch.int64 and model.num_batches_tracked == 3
    assert torch.equal(model.constants, make().constants)
    assert_agree(ends)


@lockstep
async def test_a_sparse_embedding_equals_its_dense_twin(sync):
    data = [torch.tensor(rows) for rows in ([0, 0, 1], [1, 2], [3], [0, 3, 3], [2, 2])]

    async def train(sparse):
        recipe = scalar_recipe(
            model=lambda: nn.Embedding(5, 2, sparse=sparse).double(),
            loss=lambda model, batch: model(batch).square().mean(),
            clip_norm=0.1,
        )
        return (await replicated(recipe, sync(), seed=0).fit(data, accumulate=2, epochs=3)).model

    assert_same(await train(True), await train(False), 1e-12)


@every_sync
async def test_a_layer_that_is_unfrozen_on_the_way_is_synced_from_then_on(sync):
    ends, model = {}, nn.Sequential(Scalar().requires_grad_(False), Scalar())
    unfreeze = hook(PreUpdate, every=2)(lambda event, ctx: ctx.model.requires_grad_(True))
    recipe = scalar_recipe(model=model, loss=lambda m, x: (m[0](x) + m[1](x)).mean())
    plugin = sync()
    await replicated(recipe, plugin, unfreeze, at_the_end(ends)).fit(values(1, 3) * 3)
    assert model[0].w.item() == -4 if plugin.sync == "lockstep" else model[0].w.item() < 0
    assert_agree(ends)


class Zoo(nn.Module):
    """Tied, frozen, complex, half-precision, channels-last, empty and seldom used parts."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(6, 4), nn.Linear(4, 6, bias=False)
        self.head.weight = self.embedding.weight
        self.frozen, self.unused = nn.Linear(4, 4).requires_grad_(False), nn.Linear(2, 2)
        self.experts = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4).bfloat16()])
        self.conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.phase = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.nothing = nn.Parameter(torch.zeros(0))
        self.rnn = nn.GRU(4, 4)
        self.register_buffer("largest", torch.zeros(0))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, tokens):
        x = self.rnn(self.frozen(self.embedding(tokens)))[0]
        expert = self.experts[len(tokens) % 2]
        x = expert(x.to(expert.weight.dtype)).float()
        self.largest, self.cache = x.detach().amax(0), torch.zeros(len(tokens))
        extra = self.conv(x.sum().expand(1, 2, 2, 2)).square().sum() + self.phase.abs().sum()
        loss = nn.functional.cross_entropy(self.head(x), tokens) + 0.01 * extra
        return Loss(loss + self.nothing.sum(), len(tokens))


@every_sync
async def test_a_model_of_awkward_parts_learns_and_its_replicas_agree(sync):
    model, ends = Zoo(), {}
    before, data = weights(model), [torch.arange(size) for size in (2, 3, 4, 6, 5)]
    recipe = tiny_recipe(model=model, loss=lambda model, tokens: model(tokens))
    await replicated(recipe, sync(2), at_the_end(ends), replicas=3).fit(data, epochs=2)
    after = weights(model)
    unmoved = {name.split(".")[0] for name in before if torch.equal(before[name], after[name])}
    assert unmoved - {"unused"} == {"frozen", "nothing"}
    assert_same(before["unused.weight"], after["unused.weight"], 1e-6)
    assert model.head.weight is model.embedding.weight and model.largest.shape == (4,)
    assert all(before[name].dtype == after[name].dtype for name in before)
    assert_agree(ends)


@every_sync
async def test_what_cannot_be_shared_is_refused_by_name_before_any_update(sync):
    updates, loose = Recorder(PreUpdate), torch.ones(7, requires_grad=True)
    stray = scalar_recipe(optimizer=lambda m: torch.optim.SGD([*m.parameters(), loose], 1.0))
    lazy = scalar_recipe(model=lambda: nn.Sequential(nn.LazyLinear(1)))
    for recipe, fault in [(stray, r"shape \[7\] that the optimizer"), (lazy, "0.weight.*lazy")]:
        with pytest.raises(ValueError, match=fault):
            await replicated(recipe, sync(), updates).fit(values(1, 1))
    assert not updates.events


@exact
@pytest.mark.parametrize("order", [1, -1])
async def test_a_weight_average_is_the_result_wherever_it_is_listed(sync, order):
    plugins = [sync(), WeightAverage(0.5)][::order]
    result = await replicated(scalar_recipe(), *plugins).fit(values(2, 2, 4, 4))
    assert result.model.w.item() == -4


@over(
    {"gradients": EXACT["gradients"], "diloco": lambda n: server(n, staleness=1, optimizer=outer)}
)
async def test_in_a_child_process(sync):
    plugin = sync(2)
    result = await replicated(tally_recipe(), plugin, isolation="process").fit(tallies(*range(9)))
    assert counted(result.model) == list(range(9))
    assert plugin.sync == "lockstep" or plugin.server.stats.version >= 4


def test_two_sync_plugins_or_none_are_refused_at_once():
    with pytest.raises(ValueError, match=r"GradientAveraging and ParameterServerHook .* keep one"):
        replicated(scalar_recipe(), GradientAveraging(), server())
    with pytest.raises(ValueError, match=r"GradientAveraging\(\), ParameterAveraging"):
        replicated(scalar_recipe())
