"""run.edit and run.restore, and saving and scoring by the clock."""

import asyncio
from concurrent.futures import Future
from datetime import timedelta

import pytest
import torch
from helpers import (
    Boom,
    assert_same,
    at_the_end,
    checkpoints_in,
    counted,
    forever,
    notes,
    scalar_recipe,
    server,
    stream,
    tallies,
    tally_recipe,
    values,
)
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.optim.lr_scheduler import StepLR

from asynctrain import (
    CheckpointError,
    CheckpointSaved,
    Inbox,
    Orchestrator,
    Plugin,
    PostUpdate,
    StateError,
    StepEnded,
    TrainerStarted,
    Validation,
    ValidationEnded,
    hook,
)
from asynctrain.testing import Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import (
    Checkpointer,
    GradientAveraging,
    ParameterAveraging,
    Quantize,
    WeightAverage,
)

ONE, MOMENT = torch.ones(1), timedelta(milliseconds=5)
SYNCS = {
    "gradients": GradientAveraging,
    "parameters": lambda: ParameterAveraging(every=3),
    "server": lambda: server(every=3, optimizer=lambda p: torch.optim.SGD(p, 1.0)),
    "compressed": lambda: server(compression=Quantize(8)),
    "stale": lambda: server(staleness=1),
}


class Feed(asyncio.Queue):
    """A stream that a test feeds by hand. None ends it."""

    async def __aiter__(self):
        while (batch := await self.get()) is not None:
            yield batch

    async def train(self, run, batches, steps=None):
        goal = run.step + (len(batches) if steps is None else steps)
        for batch in batches:
            self.put_nowait(batch)
        await run.wait_for_step(goal)

    async def finish(self, run, batches=()):
        for batch in (*batches, None):
            self.put_nowait(batch)
        return await run.wait()


def with_momentum(**changes):
    return scalar_recipe(optimizer=lambda m: torch.optim.SGD(m.parameters(), 1.0, 0.5), **changes)


@pytest.mark.parametrize("paused", [True, False])
async def test_an_edit_is_served_saved_and_scored(orchestrate, paused, tmp_path):
    feed, scores = Feed(), Recorder(ValidationEnded)
    validation = Validation(values(1), every=1, background=False)
    plugins = [Checkpointer(tmp_path, every=1), scores]
    async with orchestrate(plugins=plugins).open_run(aiter(feed), validation) as run:
        scored = run.events(ValidationEnded)
        await feed.train(run, values(1))
        await anext(scored)
        held = await run.snapshot()
        if paused:
            await run.pause()
        await run.edit(lambda ctx: ctx.model.w.data.fill_(4))
        assert (await run.predict(ONE, max_lag=99)).output == 4 and held.model.w == -1
        assert (run.step, run.revision) == (1, 1)
        await run.resume()
        await feed.finish(run)
    assert [(e.step, e.revision, e.metrics["loss"]) for e in scores.events] == [
        (1, 0, -1),
        (1, 1, 4),
    ]
    async with Orchestrator(scalar_recipe()).open_run(aiter(Feed()), resume_from=tmp_path) as run:
        assert ((await run.snapshot()).model.w, run.revision) == (4, 1)


def small(classes=3):
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, classes))


def widen(ctx):
    ctx.model[1] = nn.Linear(8, 5)
    ctx.optimizer.add_param_group({"params": ctx.model[1].parameters()})


@pytest.mark.parametrize("sync", SYNCS)
async def test_an_edit_may_replace_a_layer_under_every_sync(sync, tmp_path):
    feed, ends, data = Feed(), {}, tiny_data(8)
    plugins = [SYNCS[sync](), WeightAverage(0.5), at_the_end(ends), Checkpointer(tmp_path)]
    recipe = tiny_recipe(model=small, clip_norm=1.0)
    async with Orchestrator(recipe, replicas=2, plugins=plugins).open_run(aiter(feed)) as run:
        await feed.train(run, data, steps=0 if sync == "stale" else 4)
        await run.edit(widen)
        new = (await run.snapshot()).model[1].weight
        model = (await feed.finish(run, data)).model
    assert not torch.equal(model[1].weight, new) and len(new) == 5
    if sync == "gradients":
        assert_same(ends[0][1], ends[1][1])
    recipe, plugins = tiny_recipe(model=lambda: small(5)), [SYNCS[sync]()]
    await Orchestrator(recipe, replicas=2, plugins=plugins).fit(stream(data), resume_from=tmp_path)


async def test_a_new_layer_is_the_same_in_every_replica_and_is_refused_if_untrained():
    made = []

    def replace(ctx):
        ctx.model[1] = nn.Linear(8, 3)
        made.append(ctx.model[1].weight)

    orchestrator = Orchestrator(tiny_recipe(model=small), replicas=2, plugins=[GradientAveraging()])
    async with orchestrator.open_run(tiny_data(), paused=True) as run:
        with pytest.raises(ValueError, match=r"1\.weight, which no optimizer holds"):
            await run.edit(replace)
        await run.edit(lambda ctx: (replace(ctx), ctx.model[1].requires_grad_(False)))
    assert torch.equal(*made[1:])


async def test_a_failed_edit_is_undone_and_the_run_goes_on(orchestrate):
    def fail(ctx):
        raise Boom

    def fail_late(ctx):
        ctx.optimizer.param_groups[0]["lr"] = 5
        raise Boom

    async with orchestrate().open_run(stream(values(1), forever)) as run:
        with pytest.raises(Boom) as caught:
            await run.edit(fail)
        assert "the run goes on" in notes(caught) and run.revision == 0
        await run.wait_for_step(1)
        with pytest.raises(TypeError, match="plain function"):
            await run.edit(asyncio.sleep)
        with pytest.raises(Boom) as caught:
            await run.edit(fail_late)
        assert "undone" in notes(caught) and run.state == "running"


async def test_a_restore_takes_the_optimizer_back_and_lets_the_schedule_go_on(
    orchestrate, tmp_path
):
    feed, recipe = Feed(), with_momentum(scheduler=lambda optimizer: StepLR(optimizer, 3, 0.5))
    plugins = [Checkpointer(tmp_path / "all", every=99)]
    async with orchestrate(recipe, plugins=plugins).open_run(aiter(feed)) as run:
        await feed.train(run, values(2))
        good = await run.save(tmp_path / "good")
        await feed.train(run, values(100, 100))
        await run.snapshot()
        await run.restore(good)
        assert [each.step for each in await checkpoints_in(tmp_path / "all")] == [3]
        answer = await run.predict(ONE, max_lag=99)
        assert (answer.output, answer.step, answer.revision) == (-2, 3, 1)
        assert (await feed.finish(run, values(1))).model.w == -2 - 0.5 * (1 + 1)


async def test_weights_alone_clear_the_optimizer_and_any_restore_the_average(tmp_path):
    feed, saved = Feed(), Recorder(CheckpointSaved)
    plugins = [Checkpointer(tmp_path, best="loss", mode="max"), WeightAverage(0.5), saved]
    validation = Validation(values(1), every=1, background=False)
    async with Orchestrator(with_momentum(), plugins=plugins).open_run(
        aiter(feed), validation
    ) as run:
        events = run.events(CheckpointSaved)
        await feed.train(run, values(2, 100))
        best = await anext(events)
        await run.restore(best.path)
        assert (await feed.finish(run, values(1))).model.w == -3
    assert [event.resumable for event in saved.events[:2]] == [False, True]


@pytest.mark.parametrize("sync", SYNCS)
async def test_a_restore_reaches_every_replica_and_the_server(sync, tmp_path):
    feed, ends = Feed(), {}
    orchestrator = Orchestrator(
        scalar_recipe(), replicas=2, plugins=[SYNCS[sync](), at_the_end(ends)]
    )
    async with orchestrator.open_run(aiter(feed)) as run:
        start, updates = await run.save(tmp_path), run.events(PostUpdate)
        await feed.train(run, values(*[100] * 8), steps=0)
        for _ in range(8):
            await anext(updates)
        await run.restore(start)
        await feed.finish(run, values(0, 0, 0, 0, 0, 0))
    assert [end[1]["w"] for end in ends.values()] == [0, 0]


async def test_a_restore_finds_each_parameters_state_after_an_edit_added_a_group(tmp_path):
    def half(model):
        return torch.optim.SGD([model.weight], 1.0, 0.5)

    feed, states = Feed(), []
    recipe = scalar_recipe(model=lambda: nn.Linear(1, 1), optimizer=half)
    async with Orchestrator(recipe).open_run(aiter(feed)) as run:
        await feed.train(run, values(2))
        await run.save(tmp_path)
        await run.edit(lambda ctx: ctx.optimizer.add_param_group({"params": [ctx.model.bias]}))
        await feed.train(run, values(7))
        await run.restore(tmp_path)
        await run.edit(lambda ctx: states.append(ctx.optimizer.state_dict()))
    assert len(states[0]["param_groups"]) == 2 and states[0]["state"] == {0: {"momentum_buffer": 2}}


async def test_what_cannot_be_restored_is_refused_before_any_weight_changes(tmp_path):
    class Own(Plugin):
        sync = "lockstep"

    adam = scalar_recipe(optimizer=lambda model: torch.optim.Adam(model.parameters()))
    await Orchestrator(adam, plugins=[Checkpointer(tmp_path / "adam")]).fit(values(1))
    await Orchestrator(tiny_recipe(), plugins=[Checkpointer(tmp_path / "other")]).fit(tiny_data())
    async with Orchestrator(scalar_recipe()).open_run(stream(values(5), forever)) as run:
        await run.wait_for_step(1)
        for name, why in [
            ("adam", "is Adam, not SGD"),
            ("other", "w is missing"),
            ("no", "no check"),
        ]:
            with pytest.raises(CheckpointError, match=why):
                await run.restore(tmp_path / name)
        assert ((await run.snapshot()).model.w, run.revision, run.state) == (-5, 0, "running")
    async with Orchestrator(adam, plugins=[Own()]).open_run(values(1), paused=True) as run:
        with pytest.raises(StateError, match="Own would undo a restore"):
            await run.restore(tmp_path / "adam")


def test_a_job_refuses_both_and_keeps_time_together(children, tmp_path):
    async def rank(me):
        plugins = [GradientAveraging(), Checkpointer(tmp_path, every=MOMENT)]
        orchestrator = Orchestrator(scalar_recipe(), distributed=True, plugins=plugins)
        validation = Validation(values(1, 1), every=MOMENT)
        async with orchestrator.open_run(stream(values(1), forever), validation) as run:
            scores, saves = run.events(ValidationEnded), run.events(CheckpointSaved)
            for call in (run.edit(id), run.restore(tmp_path)):
                with pytest.raises(StateError, match="only this process of the job"):
                    await call
            steps = [(await anext(events)).step for events in [scores, saves][: 2 - me.rank]]
            if me.rank:
                await run.wait()
        return steps

    assert children.job(rank) == [[1, 1], [1]]


async def test_the_clock_saves_and_scores_an_idle_run_once_for_each_state(orchestrate, tmp_path):
    feed, events = Feed(), Recorder(CheckpointSaved, ValidationEnded)
    plugins = [Checkpointer(tmp_path, every=MOMENT * 4), events]
    async with orchestrate(plugins=plugins).open_run(
        aiter(feed), Validation(values(1), every=MOMENT)
    ) as run:
        saves, scores = run.events(CheckpointSaved), run.events(ValidationEnded)
        for change in (feed.train(run, values(1)), run.edit(lambda ctx: ctx.model.w.data.add_(9))):
            await change
            await anext(saves), await anext(scores)
            await asyncio.sleep(0.1)  # Long enough for the clock to strike again, were it to.
        names = [event.path.name for event in events.of(CheckpointSaved)]
    assert names == ["step-00000001", "step-00000001.1"]
    assert [event.metrics["loss"] for event in events.of(ValidationEnded)] == [-1, 8]


async def test_the_clock_saves_a_busy_or_paused_run_and_a_stop_does_not_repeat_that(tmp_path):
    saved = Recorder(CheckpointSaved)
    orchestrator = Orchestrator(
        scalar_recipe(), plugins=[Checkpointer(tmp_path, every=MOMENT), saved]
    )
    async with orchestrator.open_run(values(1) * 10**6) as run:
        saves = run.events(CheckpointSaved)
        await anext(saves)
        await run.pause()
        while saved.events[-1].step < run.step if saved.events else True:
            await asyncio.sleep(0.005)
    steps = [event.step for event in saved.events]
    assert steps == sorted(set(steps)) and steps[-1] == run.step


def test_a_time_is_only_for_a_hook_on_step_ended():
    with pytest.raises(TypeError, match=r"only @hook\(StepEnded\) takes"):
        Orchestrator(scalar_recipe(), plugins=[hook(PostUpdate, every=MOMENT)(lambda e, ctx: None)])
    for make in (
        lambda every: Checkpointer("unused", every=every),
        lambda every: Validation(values(1), every=every),
        lambda every: Orchestrator(scalar_recipe(), plugins=[hook(StepEnded, every=every)(print)]),
    ):
        with pytest.raises(ValueError, match="every must be above 0"):
            make(timedelta())


async def test_a_run_goes_on_from_an_older_checkpoint_and_keeps_the_later_ones(tmp_path):
    async def fit(value, steps, start, keep=2):
        plugins = [Checkpointer(tmp_path, every=2, keep=keep)]
        fitting = Orchestrator(scalar_recipe(), plugins=plugins).fit
        return (await fitting(values(value), max_steps=steps, resume_from=start)).model.w.item()

    await fit(1, 8, None, keep=9)
    older, *later = await checkpoints_in(tmp_path)
    assert await fit(10, 4, older) == -22
    assert await fit(10, 12, tmp_path) == -102
    for each in later:
        await asyncio.to_thread(each.verify)
    found = await checkpoints_in(tmp_path)
    assert [each.step for each in found if each.is_set_aside] == [4, 6, 8]
    assert [each.step for each in found if not each.is_set_aside] == [10, 12]
    assert await fit(1, 9, later[-1]) == -9 == await fit(1, 9, tmp_path)


@pytest.mark.parametrize("sync", SYNCS)
async def test_neither_a_sync_nor_an_average_undoes_an_edit(sync):
    feed, plugins = Feed(), [SYNCS[sync](), WeightAverage(0.99)]
    orchestrator = Orchestrator(scalar_recipe(), replicas=2, plugins=plugins)
    async with orchestrator.open_run(aiter(feed)) as run:
        updates = run.events(PostUpdate)
        await feed.train(run, values(1, 2, 3, 4), steps=0)
        for _ in range(4):
            await anext(updates)
        await run.edit(lambda ctx: ctx.model.w.data.fill_(100))
        assert (await feed.finish(run, values(*[0] * 8))).model.w == 100


async def test_a_servers_optimizer_does_not_take_an_edit_for_a_gradient():
    plugins = [server(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.5, 0.9))]
    orchestrator = Orchestrator(scalar_recipe(), plugins=plugins)
    async with orchestrator.open_run(values(0, 0, 0), paused=True) as run:
        await run.edit(lambda ctx: ctx.model.w.data.fill_(100))
        await run.resume()
        assert (await run.wait()).model.w == 100


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 0.9**step),
        lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, total_steps=20),
        lambda optimizer: schedulers.CyclicLR(optimizer, 0.01, 0.1, 3),
        lambda optimizer: schedulers.SequentialLR(
            optimizer,
            [schedulers.ConstantLR(optimizer, 1), schedulers.CosineAnnealingLR(optimizer, 9)],
            [3],
        ),
    ],
)
async def test_a_group_that_an_edit_adds_follows_the_schedule(scheduler, tmp_path):
    recipe = tiny_recipe(
        model=small,
        optimizer=lambda model: torch.optim.Adam(model[0].parameters(), 0.01),
        scheduler=scheduler,
    )
    rates, data = [], tiny_data(8)
    note = hook(PostUpdate)(lambda e, ctx: rates.append(ctx.scheduler.get_last_lr()))
    orchestrator = Orchestrator(recipe, plugins=[note, Checkpointer(tmp_path)])
    async with orchestrator.open_run(data, max_steps=4, paused=True) as run:
        await run.edit(lambda c: c.optimizer.add_param_group({"params": c.model[1].parameters()}))
        await run.resume()
        await run.wait()
    await orchestrator.fit(data, resume_from=tmp_path)
    assert len(rates) == 8 and all(first == pytest.approx(new) for first, new in rates[1:])


async def test_a_restore_leaves_the_checkpoint_that_it_undoes(tmp_path):
    feed, plugins = Feed(), [Checkpointer(tmp_path, every=1, keep=9)]
    async with Orchestrator(scalar_recipe(), plugins=plugins).open_run(aiter(feed)) as run:
        saves = run.events(CheckpointSaved)
        await feed.train(run, values(1, 1))
        await run.restore((await anext(saves)).path)
    found = await checkpoints_in(tmp_path)
    assert [(each.step, each.revision) for each in found] == [(1, 0), (2, 0), (2, 1)]


@pytest.mark.parametrize("sync", [lambda: ParameterAveraging(every=9), lambda: server(9)])
async def test_a_restore_gives_back_what_every_replica_had_learned(orchestrate, sync, tmp_path):
    async def train(is_restored):
        feed = Feed()
        orchestrator = orchestrate(tally_recipe(), replicas=2, plugins=[sync()])
        async with orchestrator.open_run(aiter(feed)) as run:
            await feed.train(run, [torch.tensor([0, 1, 2]), torch.tensor([3])], steps=1)
            if is_restored:
                path = await run.save(tmp_path)
                await feed.train(run, tallies(8, 9), steps=1)
                await run.restore(path)
            return (await feed.finish(run, tallies(4, 5))).model

    restored = await train(is_restored=True)
    assert counted(restored) == [0, 1, 2, 3, 4, 5]
    assert_same(restored, await train(is_restored=False))


async def test_a_restore_takes_a_stale_server_back_with_all_that_was_pushed(tmp_path):
    stay_behind = hook(TrainerStarted, replica=0)(lambda event, ctx: ctx.park_until(Future()))
    inbox, plugins = (
        Inbox(max_wait=0),
        [server(staleness=None), Checkpointer(tmp_path), stay_behind],
    )
    async with Orchestrator(tally_recipe(), replicas=2, plugins=plugins).open_run(inbox) as run:
        path = await inbox.put_nowait(0).saved()
        await inbox.put_nowait(1).trained()
        await run.restore(path)
        inbox.close()
        assert (await run.wait()).model.weight[0, :2].tolist() == [-1, 0]


@pytest.mark.parametrize("replicas", [1, 2])
async def test_other_replicas_are_restored_to_the_mean(replicas, tmp_path):
    saving = Orchestrator(scalar_recipe(), replicas=2, plugins=[ParameterAveraging(every=9)])
    async with saving.open_run(stream(values(2, 6), forever)) as run:
        await run.wait_for_step(1)
        path, ends = await run.save(tmp_path), {}
    plugins = [GradientAveraging(), at_the_end(ends)]
    async with Orchestrator(scalar_recipe(), replicas=replicas, plugins=plugins).open_run(
        values(0, 0), paused=True
    ) as run:
        await run.restore(path)
    assert [end[1]["w"] for end in ends.values()] == [-4] * replicas
