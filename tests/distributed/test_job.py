"""distributed=True. Each test's `rank` function runs in every process of a job."""

import asyncio
import io
import json
import math
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from children import free_port
from helpers import (
    Boom,
    assert_same,
    at_the_end,
    counted,
    forever,
    messages,
    names_in,
    plain_loop,
    scalar_recipe,
    server,
    stream,
    tallies,
    tally_recipe,
    turns,
    values,
    weights,
)
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from asynctrain import (
    Arrays,
    EpochEnded,
    Loss,
    Orchestrator,
    Partitions,
    PostUpdate,
    PreUpdate,
    Rollouts,
    RunStarted,
    StateError,
    Validation,
    WorkerError,
    hook,
    supervised,
)
from asynctrain.distributed import channel
from asynctrain.testing import Fail, Gate, Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import (
    Checkpointer,
    EarlyStopping,
    GradientAveraging,
    MetricsLog,
    ParameterAveraging,
    Progress,
    ReduceOnPlateau,
)

SYNCS = {"gradients": GradientAveraging, "parameters": lambda: ParameterAveraging(every=3)}
either_sync = pytest.mark.parametrize("sync", SYNCS.values(), ids=SYNCS)
ENDLESS = {"train": values(*[1] * 7), "max_steps": 10**9}


def job(recipe=None, *plugins, sync=GradientAveraging, **options):
    plugins = [sync(), *plugins]
    return Orchestrator(recipe or scalar_recipe(), distributed=True, plugins=plugins, **options)


def the_same(outcomes):
    assert all(outcome == outcomes[0] for outcome in outcomes), outcomes
    return outcomes[0]


@pytest.mark.parametrize("replicas", [1, 2])
def test_in_float64_unequal_shares_equal_one_large_batch(children, replicas):
    recipe = tiny_recipe(model=lambda: nn.Linear(4, 3).double(), clip_norm=0.5)
    sizes = [[3, 1, 4, 1, 5], [9, 2]]
    shares = [[tiny_data(1, batch_size=n, seed=n)[0] for n in share] for share in sizes]
    shares = [[(x.double(), y) for x, y in share] for share in shares]

    async def rank(me):
        result = await job(recipe, seed=0, replicas=replicas).fit(shares[me.rank], epochs=2)
        return weights(result.model), result.samples

    rounds = [[b for s in shares for b in s[n : n + replicas]] for n in range(0, 5, replicas)]
    large = [tuple(map(torch.cat, zip(*batches, strict=True))) for batches in rounds]
    for theirs, samples in children.job(rank):
        assert_same(theirs, plain_loop(recipe, large, epochs=2), 1e-12)
        assert samples == 2 * 25


@either_sync
def test_three_processes_hold_0_3_and_5_batches(children, sync):
    async def rank(me):
        share, events = [[], tallies(0, 1, 2), tallies(3, 4, 5, 6, 7)][me.rank], Recorder()
        result = await job(tally_recipe(), events, sync=sync).fit(share, share)
        assert {event.replica for event in events.of(PostUpdate)} == {me.rank}
        assert events.of(RunStarted)[0].total_steps == 5
        return counted(result.model), result.steps, result.metrics, result.model.weight.tolist()

    trained, steps, metrics, (final,) = the_same(children.job(rank, size=3))
    assert (trained, steps) == (list(range(8)), 5)
    assert metrics["loss"] == pytest.approx(sum(final) / 8)


@pytest.mark.parametrize("kind", ["arrays", "partitions", "windows", "one part"])
def test_arrays_and_partitions_are_split_without_padding(children, kind):
    async def rank(me):
        seen, rows = [], torch.arange(23)
        parts = rows.split(23 if kind == "one part" else 5)
        source = Arrays(rows, rows, batch_size=4, shuffle=True)
        if kind != "arrays":
            options = {"batch_size": 4, "shuffle": True, "window": 2 if kind == "windows" else None}
            source = Partitions(parts, load=lambda part: (part, part), **options)
        look = hook(PreUpdate)(lambda e, ctx: seen.extend((e.epoch, b[0]) for b in ctx.batches))
        recipe = scalar_recipe(loss=lambda model, b: model(b[0].float()).mean())
        result = await job(recipe, look).fit(source, source, epochs=2)
        assert result.metrics["loss"] == pytest.approx(result.model.w.item() * 11)
        return [(epoch, row) for epoch, batch in seen for row in batch.tolist()]

    first, second = children.job(rank)
    assert sorted(first + second) == [(epoch, row) for epoch in (1, 2) for row in range(23)]
    assert bool(second) == (kind != "one part")


def test_validation_is_the_mean_over_all_rows_at_any_batch_size(children):
    async def rank(me):
        recipe = scalar_recipe(validation_loss=lambda model, batch: batch[0].mean())
        losses, scores = torch.tensor([0.0, 0, 0, 0, 10]), []
        for size in (1, 4, 5):
            source = Arrays(losses, losses, batch_size=size)
            scores.append((await job(recipe).fit(values(1), source)).metrics["loss"])
            scores.append((await job(recipe).evaluate(source, model=recipe.model()))["loss"])
        rows = Validation(source, score=lambda model, bs: {"rows": sum(len(b[0]) for b in bs)})
        return scores, await job(recipe).evaluate(rows, model=recipe.model())

    assert the_same(children.job(rank)) == ([2.0] * 6, {"rows": 5})


@pytest.mark.parametrize("rows", [200, 20])
def test_a_metric_object_scores_the_rows_of_all_processes(children, rows):
    x, y = tiny_data(1, batch_size=rows)[0]

    async def rank(me):
        from torchmetrics.classification import MulticlassAUROC

        recorder, source = Recorder(EpochEnded), Arrays(x, y, batch_size=25)
        recipe = tiny_recipe(
            model=lambda: nn.Linear(4, 3),
            optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0),
            loss=supervised(nn.CrossEntropyLoss(), metrics={"auroc": MulticlassAUROC(3)}),
        )
        result = await job(recipe, recorder, seed=0).fit(source, source)
        truth = MulticlassAUROC(3)(result.model(x).detach(), y).item()
        return result.metrics["auroc"] - truth, recorder.events[0].metrics["auroc"] - truth

    assert children.job(rank) == [(pytest.approx(0, abs=1e-6),) * 2] * 2


def test_one_ranks_source_fails_the_job_after_its_batches(children):
    async def rank(me):
        def batches():
            yield from values(*[1] * (3 if me.rank else 50))
            raise Boom

        recorder = Recorder(PostUpdate)
        (error,) = await asyncio.gather(job(None, recorder).fit(batches()), return_exceptions=True)
        return type(error).__name__, len(recorder.events)

    assert children.job(rank) == [("WorkerError", 3), ("Boom", 3)]


def test_between_two_averages_rank_0s_weights_are_scored(children):
    async def rank(me):
        share, validation = values(*[(1, 3)[me.rank]] * 3), Validation(values(1), every=1)
        result = await job(sync=SYNCS["parameters"]).fit(share, validation)
        return [event.metrics["loss"] for event in result.history]

    assert the_same(children.job(rank)) == [-1, -2, -6]


@either_sync
def test_a_stop_on_one_rank_stops_all_at_one_step(children, sync):
    async def rank(me):
        stop = hook(PostUpdate, replica=1, every=10)(lambda event, ctx: ctx.stop("enough"))
        result = await job(None, stop, sync=sync).fit(**ENDLESS)
        return result.reason, result.message, result.steps, result.model.w.item()

    assert the_same(children.job(rank)) == ("stopped", "enough", 10, -10)


def test_a_stop_reaches_a_rank_whose_stream_is_idle(children):
    async def rank(me):
        share = stream(values(1, 1), then=forever) if me.rank else values(1, 1, 1, 1)
        async with job().open_run(share) as run:
            await run.wait_for_step(2)
            if me.rank == 0:
                run.stop()
            return (await run.wait()).steps

    assert children.job(rank) == [2, 2]


def test_one_rank_can_pause_save_predict_and_set_the_rate_for_all(children, tmp_path):
    async def rank(me):
        updates = Recorder(PostUpdate)
        async with job(None, updates).open_run(**ENDLESS) as run:
            if me.rank == 1:
                await run.wait_for_step(3)
                await run.pause()
                step, path = run.step, await run.save(tmp_path)
                assert (await run.predict(torch.ones(1))).output.item() == -step
                assert path.name == f"step-{step:08}" and (path / "manifest.json").exists()
                await run.set_learning_rate(0.5)
                await run.resume()
                await run.wait_for_step(step + 20)
                run.stop()
            result = await run.wait()
        return result.model.w.item(), [event.lr for event in updates.events]

    final, rates = the_same(children.job(rank))
    assert final == -sum(rates) and rates[0] == 1 and rates[-20:] == [0.5] * 20


def test_plugins_that_decide_on_a_score_act_at_one_step_everywhere(children):
    async def rank(me):
        updates, plugins = Recorder(PostUpdate), [ReduceOnPlateau("loss", patience=0)]
        orchestrator = job(None, updates, *plugins, EarlyStopping("loss", patience=2))
        result = await orchestrator.fit(validation=Validation(values(-1), every=2), **ENDLESS)
        return result.reason, [event.lr for event in updates.events]

    assert the_same(children.job(rank)) == ("stopped", [1, 1, 1, 1, 0.1, 0.1])


def test_the_loop_is_free_during_a_collective_and_a_cancellation_stops_all(children):
    async def rank(me):
        gate = Gate(PreUpdate, step=3, replica=1)
        events = Recorder(PreUpdate)
        task = asyncio.create_task(job(None, events, gate).fit(**ENDLESS))
        with gate:
            await events.wait_for(PreUpdate, step=3)
            await turns(1000)
            if me.rank == 0:
                task.cancel()
                await turns()
            me.send(task.done())
            await me.says()
        await asyncio.wait([task])
        return task.cancelled() or task.result().steps

    ranks = children.start_job(rank)
    assert [child.recv() for child in ranks] == [False, False]
    for child in ranks:
        child.send("go")
    assert [child.recv() for child in ranks] == [True, 3]


def test_a_failure_on_one_rank_is_named_on_the_others(children):
    async def rank(me):
        await job(None, Fail(PreUpdate, Boom("bad row"), replica=1, step=3)).fit(**ENDLESS)

    first, second = children.start_job(rank)
    with pytest.raises(Boom):
        second.recv()
    with pytest.raises(WorkerError, match=r"rank 1 failed: Boom\('bad row'\)"):
        first.recv()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_is_not_held_by_a_peer_that_is_killed_or_frozen(children, fate):
    async def rank(me):
        tell = hook(PostUpdate)(lambda event, ctx: event.step == 3 and me.send("training"))
        task = asyncio.create_task(job(None, tell, grace=0.05).fit(**ENDLESS))
        if await me.says() == signal.SIGSTOP:
            task.cancel()
        await asyncio.wait([task])
        return "cancelled" if task.cancelled() else type(task.exception())

    first, second = children.start_job(rank)
    assert first.recv() == second.recv() == "training"
    second.signal(fate)
    first.send(fate)
    assert first.recv() == (WorkerError if fate == signal.SIGKILL else "cancelled")


@either_sync
def test_one_ranks_nan_reaches_nobody(children, sync):
    async def rank(me):
        result = await job(sync=sync).fit(values(1, math.nan if me.rank else 1, 1))
        return result.model.w.item()

    assert the_same(children.job(rank)) == pytest.approx(-2 if sync is GradientAveraging else -2.6)


@either_sync
def test_tokens_buffers_and_sparse_gradients(children, sync):
    def make():
        return nn.Sequential(nn.BatchNorm1d(1, momentum=1.0), nn.Embedding(2, 1, sparse=True))

    def loss(model, batch):
        model[0](batch[:, None])
        return Loss((model[1](torch.tensor([0])) * batch).mean(), len(batch))

    async def rank(me):
        model, ends = make(), {}
        nn.init.constant_(model[1].weight, me.rank)  # Rank 0's are what counts.
        share = [torch.zeros(6)] if me.rank else [torch.tensor([2.0, 6.0])]
        await job(scalar_recipe(model=model, loss=loss), at_the_end(ends), sync=sync).fit(share)
        return {name: tensor.tolist() for name, tensor in ends[me.rank][1].items()}

    final = the_same(children.job(rank))
    assert final["1.weight"] == [[-1], [0]] and final["0.num_batches_tracked"] == 1
    assert (final["0.running_mean"], final["0.running_var"]) == ([1], [2])


@either_sync
@pytest.mark.sampled(2)
def test_a_stopped_job_resumes_exactly_with_no_shared_disk(children, sync, tmp_path):
    async def rank(me, folder, stop):
        x, y = tiny_data(1, batch_size=68)[0]
        own, halt = (
            folder / str(me.rank),
            hook(PostUpdate)(lambda e, c: e.step == stop and c.stop()),
        )
        plugins = [Checkpointer(own, best="loss"), halt]
        result = await job(tiny_recipe(), *plugins, sync=sync, seed=1).fit(
            Arrays(x, y, batch_size=8, shuffle=True), tiny_data(2), epochs=3, resume_from=own
        )
        return weights(result.model), result.samples, result.history

    unbroken = children.job(rank, tmp_path / "unbroken", None)
    for stop in (4, 7, None):
        resumed = children.job(rank, tmp_path / "broken", stop)
    for ours, theirs in zip(resumed, unbroken, strict=True):
        assert_same(ours[0], theirs[0])
        assert ours[1:] == theirs[1:]
    assert names_in(tmp_path / "broken") == ["0"]


def test_progress_and_logs_appear_once(children, tmp_path):
    async def rank(me):
        plugins = [Progress(file=(shown := io.StringIO())), MetricsLog(tmp_path / "log.jsonl")]
        await job(None, *plugins).fit(values(*[(1, 3)[me.rank]] * 2), values(1))
        return shown.getvalue(), messages(me.logs, "info")

    first, second = children.job(rank)
    assert "epoch 1" in first[0] and first[1].count("run ended") == 1 and second == ("", [])
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [(line["metrics"] or line)["loss"] for line in lines] == [0, -2, -2, -4]


@pytest.mark.parametrize("given", ["a process group", "the environment alone"])
def test_a_job_without_torchrun(children, tmp_path, given):
    def train(number):
        if given == "a process group":
            dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=number, world_size=2)
        return [asyncio.run(job().fit(values(1 + 2 * number))).model.w.item() for _ in range(2)]

    async def rank(me, number):
        me.send(await asyncio.to_thread(train, number))
        await forever()

    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    environments = [{} if given == "a process group" else place | {"RANK": n} for n in (0, 1)]
    ranks = [children.start(rank, n, **environments[n]) for n in (0, 1)]
    assert the_same([child.recv() for child in ranks]) == [-2, -2]


@pytest.mark.parametrize(
    ("fit", "fault"),
    [
        (lambda n: job().fit(values(1), epochs=n + 1), "differ in epochs: 1 on rank 0, and 2"),
        (lambda n: job(sync=lambda: ParameterAveraging(every=n + 1)).fit(values(1)), "intervals"),
        (lambda n: job(tally_recipe(n + 1)).fit(tallies(0)), "rank 0 has another model.*weight"),
        (lambda n: job(sync=server).fit(values(1)), "workers of a server are separate runs"),
        (lambda n: job().fit([]), "training source"),
        (lambda n: job().fit(Arrays(torch.ones(n + 2), batch_size=1)), "divided.*2 rows.*3 rows"),
        (lambda n: (job().evaluate if n else job().fit)(values(1)), "called evaluate and fit"),
        (
            lambda n: job(None, hook(PreUpdate, replica=0)(lambda e, c: c.all_gather(1))).fit(
                values(1)
            ),
            "drop this hook's replica=",
        ),
    ],
)
def test_a_job_that_cannot_work_is_refused_on_every_rank(children, fit, fault):
    async def rank(me):
        await fit(me.rank)

    for child in children.start_job(rank):
        with pytest.raises((ValueError, StateError, WorkerError), match=fault):
            child.recv()


def test_all_gather_crosses_processes_without_unpickling(children):
    async def rank(me):
        got = []
        gather = hook(PreUpdate)(lambda e, ctx: got.append(ctx.all_gather({"from": ctx.replica})))
        await job(None, gather, replicas=2).fit(values(1))
        with pytest.raises((TypeError, WorkerError), match="without unpickling"):
            await job(None, hook(PreUpdate)(lambda e, ctx: ctx.all_gather(Path()))).fit(values(1))
        return got

    assert the_same(children.job(rank)) == [[{"from": n} for n in range(4)]] * 2


def test_runs_that_begin_at_once_pair_up_in_order(children):
    async def rank(me):
        results = await asyncio.gather(*(job().fit(values(n + me.rank)) for n in (1, 10, 100)))
        return [result.model.w.item() for result in results]

    assert the_same(children.job(rank)) == [-1.5, -10.5, -100.5]


@pytest.mark.parametrize("event", [PreUpdate, PostUpdate])
def test_a_rate_that_one_replica_sets_reaches_all_at_one_update(children, event):
    async def rank(me):
        halve = hook(event, replica=1, every=3)(lambda e, ctx: ctx.set_learning_rate(0.5))
        return (await job(None, halve, replicas=2).fit(values(*[1] * 20))).model.w.item()

    assert -10 < the_same(children.job(rank)) <= -6.5


def test_every_rank_builds_one_model_before_its_optimizer_sees_it(children):
    def make():
        model = nn.Linear(1, 1)
        model.projection = torch.randn(1).item()
        return model

    async def rank(me):
        seen = []

        def optimizer(model):
            seen.append((model.weight.item(), model.projection))
            return torch.optim.SGD(model.parameters(), 1.0)

        torch.manual_seed(me.rank)
        for seed in (0, None):
            await job(scalar_recipe(model=make, optimizer=optimizer), seed=seed).fit(values(1))
        return seen[0], seen[1][0]

    the_same(children.job(rank))


def test_arrays_that_are_already_shards_are_refused(children):
    async def rank(me):
        with pytest.raises(ValueError, match="pass a process's own share as a list"):
            await job().fit(Arrays(torch.full((4,), float(me.rank)), batch_size=1))

    children.job(rank)


def test_a_distributed_sampler_is_told_the_epoch(children):
    async def rank(me):
        rows, seen = torch.arange(40.0), []
        loader = DataLoader(rows, 20, sampler=DistributedSampler(rows, 2, me.rank))
        look = hook(PreUpdate)(lambda event, ctx: seen.append(ctx.batches[0].tolist()))
        await job(None, look).fit(loader, epochs=2)
        return seen

    first, second = children.job(rank)
    assert first[0] != first[1] and sorted(first[1] + second[1]) == list(range(40))


def test_a_collective_may_take_longer_than_connecting_may(children):
    async def rank(me):
        channel._CONNECTING = timedelta(seconds=1)
        dawdle = hook(PreUpdate, replica=1)(lambda event, ctx: time.sleep(1.5))
        return (await job(None, dawdle).fit(values(1))).steps

    assert children.job(rank) == [1, 1]


def test_outside_a_job_the_error_says_how_to_start_one():
    with pytest.raises(ValueError, match="torchrun --nproc-per-node"):
        job()
    with pytest.raises(ValueError, match="leave out isolation="):
        job(isolation="process")


@pytest.mark.parametrize("seed", [None, 0])
def test_no_two_ranks_share_a_random_stream(children, seed):
    async def rank(me):
        def draw(place):
            drawn.setdefault(place, torch.rand(()).item())

        def loss(model, batch):
            draw("a pass" if model.training else "validation")
            return model(batch).mean()

        def batches():
            draw("a loader")
            yield from values(1)

        async def play(policy):
            draw("a play")
            await policy.call(lambda model: draw("a call"))
            return values(1)[0]

        drawn = {}
        for train in (batches(), Rollouts(play)):
            torch.manual_seed(0)
            await job(scalar_recipe(loss=loss), seed=seed).fit(train, values(1), max_steps=1)
        return drawn

    first, second = children.job(rank)
    assert len({*first.values(), *second.values()}) == 10


def test_a_stream_that_asks_torch_for_its_rank_gets_the_truth(children):
    async def rank(me):
        def own_share():
            yield from tallies(*range(dist.get_rank(), 6, dist.get_world_size()))

        result = await job(tally_recipe(6)).fit(own_share())
        return result.model.weight.tolist()

    assert the_same(children.job(rank)) == [[-0.5] * 6]


def test_a_job_waits_as_long_as_the_programs_own_group_would(children, tmp_path):
    def train(number):
        place = {"rank": number, "world_size": 2, "timeout": timedelta(seconds=77)}
        dist.init_process_group("gloo", f"file://{tmp_path}/store", **place)
        asyncio.run(job().fit(values(1)))

    async def rank(me, number):
        def patient(self, options):
            seen.add(original(self, options).timeout)
            return options

        original, seen = channel.JobChannel._patient, set()
        channel.JobChannel._patient = patient
        await asyncio.to_thread(train, number)
        me.send(seen)
        await forever()

    ranks = [children.start(rank, number) for number in (0, 1)]
    assert the_same([child.recv() for child in ranks]) == {timedelta(seconds=77)}
