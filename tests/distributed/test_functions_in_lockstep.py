"""Update functions, named optimizers and closures, with several replicas."""

import dataclasses
import math
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from algorithms import (
    ALGORITHMS,
    LARGE,
    UNEVEN,
    exact_gan,
    exact_lbfgs,
    gan,
    mlp,
    regression,
    rows,
    sac,
    squared_error,
)
from helpers import Boom, assert_same, at_the_end, checkpoints_in, messages, server
from torch import nn
from torch.optim import SGD
from torch.optim.lr_scheduler import StepLR
from transformers import BatchEncoding

from asynctrain import (
    Batch,
    GradientsReady,
    Loss,
    Orchestrator,
    PreUpdate,
    StateError,
    TrainerEnded,
    TrainerStarted,
    hook,
)
from asynctrain.distributed.lookalikes import from_plain, to_plain
from asynctrain_plugins import Checkpointer, GradientAveraging, ParameterAveraging, Quantize

DATA = rows(4, 8, 6, 4, 5, 7, 4, 4, 6)
SYNCS = {
    "gradients": GradientAveraging,
    "parameters": lambda: ParameterAveraging(every=2, optimizer_state=True),
    "server": lambda: server(every=2),
    "stale server": lambda: server(staleness=2),
}


async def fit(recipe, data, *plugins, replicas=2, **options):
    orchestrator = Orchestrator(recipe, replicas=replicas, plugins=plugins, seed=0)
    return await orchestrator.fit(data, **options)


def two_losses():
    """The second loss counts only some rows, so each replica has another share of it."""

    def of_the_positive(model, batch):
        chosen = batch[1][:, 0] > 0
        return Loss(model(batch[0][chosen]).square().mean(), chosen.sum())

    def update(update):
        update.backward(of_the_positive)
        update.backward(squared_error)
        update.backward(of_the_positive)
        update.apply()

    return regression(model=lambda: mlp(4, 2).double(), update=update)


EXACT = {"GAN": exact_gan, "L-BFGS": exact_lbfgs, "two losses": two_losses}


@pytest.mark.parametrize("name", EXACT)
async def test_replicas_on_uneven_batches_equal_one_large_batch(name):
    ends, recipe = {}, EXACT[name]()
    result = await fit(recipe, UNEVEN, GradientAveraging(), at_the_end(ends), epochs=2)
    assert_same(result.model, (await fit(recipe, LARGE, replicas=1, epochs=2)).model, 1e-9)
    assert_same(ends[0][1], ends[1][1])
    assert result.samples == 62


def test_so_do_the_processes_of_a_job_which_also_share_their_rates(children):
    async def rank(me):
        models = []
        halve = hook(TrainerStarted, replica=1)(
            lambda e, ctx: ctx.set_learning_rate(0.5, optimizer="generator")
        )
        for name, make in EXACT.items():
            plugins = [GradientAveraging(), *[halve] * (name == "GAN")]
            orchestrator = Orchestrator(make(), distributed=True, plugins=plugins, seed=0)
            models.append((await orchestrator.fit(UNEVEN[me.rank :: 2])).model)
        return models

    async def alone(me):
        halve = hook(TrainerStarted)(
            lambda e, ctx: ctx.set_learning_rate(0.5, optimizer="generator")
        )
        return [
            (await fit(make(), LARGE, *[halve] * (name == "GAN"), replicas=1)).model
            for name, make in EXACT.items()
        ]

    for first, second, one in zip(*children.job(rank), children.start(alone).recv(), strict=True):
        assert_same(first, second)
        assert_same(first, one, 1e-9)


@pytest.mark.parametrize("sync", SYNCS)
@pytest.mark.parametrize("name", ["GAN", "DCGAN", "SAC", "PPO", "SAM"])
async def test_every_sync_plugin_leaves_the_replicas_equal(name, sync):
    ends, recipe = {}, ALGORITHMS[name]()[0]
    await fit(recipe, DATA, SYNCS[sync](), at_the_end(ends))
    # An average of parameters leaves a buffer as it is where it differs only by rounding.
    assert_same(ends[0][1], ends[1][1], 1e-7 * (sync == "parameters"))
    assert all(tensor.isfinite().all() for tensor in ends[0][1].values())


class Codebook(nn.Module):
    """`mean` follows each replica's own data by hand, and `base` never changes."""

    def __init__(self):
        super().__init__()
        self.net = mlp(4, 2)
        self.base = nn.Parameter(torch.rand(300, 300), requires_grad=False)
        self.mean = nn.Parameter(torch.zeros(4), requires_grad=False)

    def forward(self, x):
        return self.net(x - self.mean) + self.base[0, 0]


def follow_the_data(update):
    update.minimize(squared_error)
    update.model.mean.data.lerp_(update.batches[0][0].mean(0), 0.5)


@pytest.mark.parametrize("sync", [GradientAveraging, ParameterAveraging, server])
async def test_what_is_moved_by_each_replicas_data_is_averaged_and_a_base_is_left_alone(
    sync, tmp_path
):
    recipe, ends, names = regression(model=Codebook, update=follow_the_data), {}, []
    look = hook(TrainerEnded)(lambda event, ctx: names.append(ctx.moved_by_hand))
    saver = Checkpointer(tmp_path, every=1, keep=99)
    model = (await fit(recipe, DATA, sync(), at_the_end(ends), look, saver)).model
    expected = torch.zeros(4)
    for start in range(0, len(DATA), 2):
        expected.lerp_(torch.cat([x for x, _ in DATA[start : start + 2]]).mean(0), 0.5)
    torch.testing.assert_close(model.mean.data, expected)
    assert_same(ends[0][1], ends[1][1])
    assert "mean" in names[0] and "base" not in names[0] | names[1]
    for each in (await checkpoints_in(tmp_path))[:4]:
        assert_same((await fit(recipe, DATA, sync(), resume_from=each.path)).model, model)


async def test_a_target_network_follows_under_compression_too(logs):
    ends = {}
    await fit(sac()[0], DATA, server(compression=Quantize(8)), at_the_end(ends))
    assert_same(ends[0][1], ends[1][1])


@pytest.mark.parametrize("sync", ["gradients", "parameters", "server"])
async def test_every_replica_gets_the_same_outcome(sync):
    seen = {0: [], 1: []}

    def loss(model, batch):
        return Loss(model.weight.sum() * 0 + batch.mean(), len(batch), {"most": batch.max()})

    def update(update):
        outcome = update.minimize(loss)
        seen[update.replica].append((outcome.skipped, str(outcome.loss), update.has_data))
        assert outcome.skipped or outcome.metrics == {"most": outcome.loss}

    data = [torch.tensor(each) for each in ([1.0], [5.0] * 3, [1.0], [math.nan], [7.0])]
    await fit(regression(model=lambda: nn.Linear(1, 1), update=update), data, SYNCS[sync]())
    assert seen[0] == [(False, "4.0", True), (True, "nan", True), (False, "7.0", True)]
    assert seen[1] == [*seen[0][:2], (False, "7.0", False)]


async def test_a_skip_by_one_replicas_hook_skips_the_function_in_all():
    calls = []
    skip = hook(PreUpdate, replica=1)(lambda event, ctx: event.step == 1 and ctx.skip_update())
    recipe = regression(update=lambda u: calls.append(u.step) or u.minimize(squared_error))
    await fit(recipe, DATA[:4], GradientAveraging(), skip)
    assert calls == [2, 2]


def disagree(update):
    if update.replica == 0 or update.step == 1:
        update.minimize(lambda model, batch: model.critic(batch[0]).mean(), "critic")


DISAGREEMENT = (
    r"replica 0 came to update.minimize\(optimizer='critic'\), and replica 1 to the end of the func"
)


@pytest.mark.parametrize("sync", ["gradients", "parameters", "server"])
async def test_replicas_that_make_different_calls_are_told_of_both(sync):
    with pytest.raises(StateError, match=DISAGREEMENT):
        await fit(gan(update=disagree)[0], DATA, SYNCS[sync]())


def test_so_are_the_processes_of_a_job(children):
    async def rank(me):
        recipe = gan(update=disagree)[0]
        with pytest.raises(Exception, match=DISAGREEMENT):
            await Orchestrator(recipe, distributed=True, plugins=[GradientAveraging()]).fit(DATA)
        return True

    assert children.job(rank) == [True, True]


async def test_a_peers_failure_unwinds_the_function():
    unwound = []

    def update(update):
        try:
            if update.replica == 1:
                raise Boom
            update.minimize(squared_error)
        finally:
            unwound.append(update.replica)

    with pytest.raises(Boom):
        await fit(regression(update=update), DATA, GradientAveraging())
    assert 1 in unwound and unwound.count(0) <= 1


async def test_a_closure_sees_the_same_gradients_everywhere_and_needs_them_averaged():
    seen = {0: [], 1: []}
    look = hook(GradientsReady)(
        lambda e, ctx: seen[e.replica].append(ctx.model[0].bias.grad.tolist())
    )
    await fit(exact_lbfgs(), UNEVEN, GradientAveraging(), look)
    assert seen[0] == seen[1] and len(seen[0]) > 12
    with pytest.raises(ValueError, match=r"LBFGS .* Use plugins=\[GradientAveraging\(\)\]"):
        await fit(exact_lbfgs(), UNEVEN, ParameterAveraging())


async def test_a_parameter_in_two_optimizers_is_synced_for_each():
    def update(update):
        update.minimize(squared_error, "all")
        update.minimize(lambda model, batch: F.l1_loss(model(batch[0]), batch[1]), "first")

    optimizers = {
        "all": lambda model: SGD(model.parameters(), 0.1),
        "first": lambda model: SGD(model[0].parameters(), 0.1, momentum=0.5),
    }
    recipe = regression(model=lambda: mlp(4, 2).double(), optimizer=optimizers, update=update)
    model = (await fit(recipe, UNEVEN, GradientAveraging())).model
    assert_same(model, (await fit(recipe, LARGE, replicas=1)).model, 1e-9)


async def test_an_independent_replicas_schedules_count_their_own_optimizers_steps():
    counts = []

    @hook(TrainerEnded, replica=0)
    def look(event, ctx):
        counts.extend(each.param_groups[0]["lr"] for each in ctx.optimizers.values())

    recipe = gan(scheduler=lambda optimizer: StepLR(optimizer, 1, 0.5))[0]
    await fit(recipe, DATA, server(staleness=1), look, max_steps=10)
    assert counts == [0.01 * 0.5**10, 0.01 * 0.5**2]


async def test_a_worker_that_joins_late_is_told_which_schedules_do_not_catch_up(logs):
    recipe, sync = gan(scheduler=lambda optimizer: StepLR(optimizer, 1, 0.5))[0], server()
    await fit(recipe, DATA, sync, replicas=1)
    assert not messages(logs)
    await fit(recipe, DATA, sync, replicas=1)
    assert "only the schedule of 'critic' catches up" in messages(logs)[0]


def test_a_stand_in_from_another_process_looks_like_its_original():
    x = torch.ones(2)
    batch = [Batch(x, (x, 3)), BatchEncoding({"ids": x}), namedtuple("Pair", "a b")(x, object())]
    record, encoding, pair = from_plain(to_plain(batch))
    assert dataclasses.is_dataclass(record) and record.labels[1] == 3
    assert torch.equal(encoding.ids, encoding["ids"]) and (len(pair.a), pair.b) == (2, None)


@pytest.mark.parametrize("sync", [GradientAveraging, ParameterAveraging, server])
async def test_mirrored_moves_and_integers_are_made_equal_too(sync):
    def make():
        model = mlp(4, 2)
        model.balance = nn.Parameter(torch.zeros(4), requires_grad=False)
        model.count = nn.Parameter(torch.zeros((), dtype=torch.int64), requires_grad=False)
        return model

    def update(update):
        update.minimize(squared_error)
        update.model.balance.data += torch.tensor([1.0, -1, -1, 1]) * (-1) ** update.replica
        update.model.count.data += 1 + update.replica

    ends = {}
    await fit(regression(model=make, update=update), rows(4, 4), sync(), at_the_end(ends))
    assert_same(ends[0][1], ends[1][1])
    assert not ends[0][1]["balance"].any()
