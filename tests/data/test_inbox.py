"""Inbox and its tickets."""

import asyncio
import gc
import itertools
import math
import threading
import time
import warnings
import weakref
from collections import Counter, deque
from concurrent.futures import Future
from datetime import timedelta

import pytest
import torch
from algorithms import gan, lbfgs, rows
from helpers import (
    Boom,
    assert_same,
    counted,
    messages,
    plain_loop,
    scalar_recipe,
    server,
    tally_recipe,
    turns,
)
from torch import nn
from torch.utils.data import default_collate

from asynctrain import (
    CheckpointDue,
    CheckpointSaved,
    GradientsReady,
    Inbox,
    Loss,
    NonFiniteError,
    Orchestrator,
    Overloaded,
    PostUpdate,
    PreUpdate,
    StateError,
    StepEnded,
    TrainerStarted,
    hook,
    load_checkpoint,
)
from asynctrain.engine import session
from asynctrain.testing import Fail, Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, GradientAveraging, ParameterAveraging

X, Y = tiny_data(1, batch_size=24)[0]
GOOD = list(zip(X, Y, strict=True))
BAD = {
    "label": ((X[0], torch.tensor(7)), IndexError),
    "shape": ((torch.zeros(5), Y[0]), RuntimeError),
    "dtype": ((X[0].double(), Y[0]), RuntimeError),
    "nan": ((X[0] * math.nan, Y[0]), NonFiniteError),
    "kind": (None, TypeError),
}


async def outcomes(tickets, how="trained"):
    return await asyncio.gather(*(getattr(t, how)() for t in tickets), return_exceptions=True)


async def learn(recipe, samples, batch_size, *plugins, replicas=1, isolation="thread", **options):
    inbox = Inbox(batch_size=batch_size)
    tickets = list(map(inbox.put_nowait, samples))
    inbox.close()
    orchestrator = Orchestrator(
        recipe, plugins=plugins, replicas=replicas, seed=0, isolation=isolation
    )
    return await orchestrator.fit(inbox, **options), await outcomes(tickets)


async def test_samples_are_trained_in_order_as_a_loop_would(isolation):
    result, steps = await learn(tiny_recipe(), GOOD[:20], 8, isolation=isolation)
    assert steps == [1] * 8 + [2] * 8 + [3] * 4 and (result.reason, result.samples) == (
        "finished",
        20,
    )
    batches = [default_collate(GOOD[:20][start : start + 8]) for start in (0, 8, 16)]
    assert_same(result.model, plain_loop(tiny_recipe(), batches))


async def test_an_inbox_that_is_closed_empty_finishes_the_run():
    result, _ = await learn(tiny_recipe(), [], 8)
    assert (result.reason, result.steps) == ("finished", 0)


@pytest.mark.parametrize("place", [0, 3, 7])
@pytest.mark.parametrize("kind", BAD)
async def test_a_bad_sample_fails_alone_and_leaves_no_trace(kind, place):
    """The model has batch norm and dropout."""
    (bad, error), events = BAD[kind], Recorder(PreUpdate, GradientsReady, PostUpdate)
    samples = [*GOOD[:place], bad, *GOOD[place:15]]
    result, steps = await learn(tiny_recipe(), samples, 8, events)
    assert isinstance(steps.pop(place), error) and steps == [1] * 7 + [2] * 8
    assert_same(
        result.model, plain_loop(tiny_recipe(), list(map(default_collate, (GOOD[:7], GOOD[7:15]))))
    )
    assert [event.step for event in events.events] == [1, 1, 1, 2, 2, 2] and result.samples == 15


async def test_so_it_does_in_another_process_even_if_it_cannot_get_there():
    samples = [GOOD[0], BAD["label"][0], GOOD[1], (threading.Lock(), 1), BAD["nan"][0], GOOD[2]]
    _, steps = await learn(tiny_recipe(), samples, 8, isolation="process")
    kinds = [each if each == 1 else type(each) for each in steps]
    assert kinds == [1, IndexError, 1, TypeError, NonFiniteError, 1]


async def test_of_samples_that_pass_alone_and_not_together_the_majority_is_trained_first():
    samples = [torch.ones(size) for size in (3, 2, 2, 3, 2)]
    _, steps = await learn(scalar_recipe(), samples, 8)
    assert steps == [2, 1, 1, 2, 1]


@pytest.mark.parametrize(
    "sync", [GradientAveraging, ParameterAveraging, server, lambda: server(staleness=1)]
)
@pytest.mark.parametrize("is_custom", [False, True])
async def test_replicas_train_every_good_sample_once(sync, is_custom):
    recipe = tally_recipe()
    if is_custom:
        recipe = tally_recipe(update=lambda update, loss=recipe.loss: update.minimize(loss))
    samples = [99 if n in (2, 3, 5, 16, 17, 18, 19, 24) else n for n in range(25)]
    result, steps = await learn(recipe, samples, 2, sync(), replicas=2, accumulate=2)
    assert [isinstance(step, IndexError) for step in steps] == [n == 99 for n in samples]
    assert counted(result.model) == [n for n in samples if n != 99] and result.samples == 17


@pytest.mark.parametrize("make", [gan, lbfgs])
async def test_an_update_function_or_a_closure_is_retried_without_the_bad_sample(make):
    good = list(zip(*rows(12)[0], strict=True))
    spoiled = [*good[:2], (good[0][0] * math.nan, good[0][1]), *good[2:5]]
    result, steps = await learn(make()[0], spoiled, 6)
    assert isinstance(steps.pop(2), NonFiniteError) and steps == [1] * 5
    assert_same(result.model, (await learn(make()[0], good[:5], 6))[0].model)


async def test_a_retry_undoes_what_the_function_and_the_loss_have_kept():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, model, batch):
            self.calls += 1
            return tally_recipe().loss(model, batch)

    def update(update):
        update.state.setdefault("seen", []).extend(update.batches[0].tolist())
        update.minimize(tally_recipe().loss)
        seen.append(update.state["seen"])

    seen, loss = [], Counting()
    await learn(tally_recipe(update=update), [0, 1, 2, 99], 2)
    await learn(tally_recipe(loss=loss), [0, 1, 2, 99], 2)
    assert seen[-1] == [0, 1, 2] and loss.calls == 2


async def test_a_failure_in_a_hook_or_of_no_sample_fails_the_run():
    calls = []

    def once(model, batch):
        calls.append(None)
        if len(calls) == 1:
            raise Boom
        return tally_recipe().loss(model, batch)

    for recipe, plugins in [
        (tally_recipe(), [Fail(GradientsReady, Boom())]),
        (tally_recipe(loss=once), []),
    ]:
        inbox = Inbox(batch_size=2)
        tickets = [inbox.put_nowait(n) for n in range(5)]
        with pytest.raises(Boom):
            await Orchestrator(recipe, plugins=plugins).fit(inbox)
        assert {type(each) for each in await outcomes(tickets)} == {Boom}


async def test_a_long_series_of_bad_samples_fails_only_their_tickets_and_is_logged(logs):
    _, steps = await learn(tiny_recipe(), [*[BAD["label"][0]] * 120, *GOOD[:8]], 8)
    assert {type(each) for each in steps[:120]} == {IndexError} and steps[120:] == [16] * 8
    (error,) = messages(logs, "error")
    assert "104 samples in a row were bad" in error


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_sample_that_fails_after_a_step_leaves_no_trace(sparse, replicas):
    def model():
        parts = nn.ModuleList([nn.Embedding(9, 2, sparse=sparse), nn.Linear(2, 1), nn.Linear(2, 1)])
        parts.register_buffer("mean", torch.zeros(()), persistent=False)
        parts[2].requires_grad_(False)
        return parts

    def update(update):
        def loss(model, ids):
            return model[1](model[0](ids)).square().mean()

        model, (ids,) = update.model, update.batches
        update.minimize(loss, "table")
        model[2].weight.data.lerp_(model[1].weight.data, 0.5)
        model.mean.lerp_(ids.float().mean(), 0.5)
        kept = update.state.setdefault("kept", {"ids": deque(), "sum": torch.zeros(())})
        kept["ids"].extend(ids.tolist())
        kept["sum"] += ids.sum()
        if 8 in ids:
            raise Boom
        update.minimize(loss, "head")
        ends[update.replica] = list(kept["ids"]), kept["sum"].item(), model.mean.item()

    optimizers = {
        "table": lambda model: torch.optim.Adagrad(model[0].parameters(), 0.1),
        "head": lambda model: torch.optim.Adam(model[1].parameters(), 0.1),
    }
    halving = {"scheduler": lambda each: torch.optim.lr_scheduler.StepLR(each, 1, 0.5)}
    recipe, ends = tiny_recipe(model=model, optimizer=optimizers, update=update, **halving), {}
    size = 4 // replicas
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse invariant checks")
        samples, sync = [0, 1, 2, 3, 4, 5, 6], ParameterAveraging(every=9)
        clean, _ = await learn(recipe, samples, size, sync, replicas=replicas)
        expected = ends.copy()
        spoiled, steps = await learn(recipe, [*samples, 8], size, sync, replicas=replicas)
    assert isinstance(steps[-1], Boom) and ends == expected
    assert_same(spoiled.model, clean.model)


@pytest.mark.parametrize("size", [1e6, 1e25])
@pytest.mark.parametrize("model", [tiny_recipe().model, lambda: nn.Linear(4, 3)])
async def test_one_huge_number_fails_its_own_ticket(model, size):
    outlier = (torch.tensor([size, 0, 0, 0]), Y[0])
    recipe = tiny_recipe(model=model, loss=lambda model, batch: model(batch[0]).square().mean())
    result, steps = await learn(recipe, [*GOOD[:20], outlier, *GOOD[20:23]], 8)
    assert isinstance(steps.pop(20), NonFiniteError) and set(steps) == {1, 2, 3}
    assert_same(result.model, (await learn(recipe, GOOD[:23], 8))[0].model)


async def test_features_that_are_all_large_are_no_outliers():
    _, steps = await learn(tiny_recipe(), [(1e6 * x, y) for x, y in GOOD * 2], 8)
    assert set(steps) == {1, 2, 3, 4, 5, 6}


JSON = {
    "floats": lambda x, y: (x.tolist(), y.item()),
    "a list of fields": lambda x, y: [x.tolist(), y.item()],
    "whole numbers": lambda x, y: (x.long().tolist(), y.item()),
    "some tensors": lambda x, y: (x.tolist(), y) if y else (x, y.item()),
}


@pytest.mark.parametrize("form", JSON)
async def test_numbers_and_lists_train_as_tensors_do(form, isolation):
    whole = [((3 * x).round(), y) for x, y in GOOD]
    samples = [JSON[form](*each) for each in whole]
    result, steps = await learn(tiny_recipe(), samples, 8, isolation=isolation)
    assert set(steps) == {1, 2, 3}
    assert_same(result.model, (await learn(tiny_recipe(), whole, 8))[0].model)


async def test_a_model_of_doubles_gets_a_dicts_numbers_whole():
    def loss(model, batch):
        return model(batch["x"]).sum()

    recipe = scalar_recipe(model=lambda: scalar_recipe().model().double(), loss=loss)
    result, steps = await learn(recipe, [{"x": [[0.1]], "id": "a"}, {"x": [[1], []], "id": "b"}], 2)
    assert result.model.w.item() == -0.1 and isinstance(steps[1], Exception)


async def test_those_who_wait_for_room_get_it_in_their_order_even_if_one_is_cancelled():
    inbox = Inbox(batch_size=1, capacity=1)
    inbox.put_nowait(0)
    putters = [asyncio.create_task(inbox.put(number)) for number in range(1, 6)]
    await turns()
    putters.pop(1).cancel()
    async with Orchestrator(tally_recipe()).open_run(inbox):
        assert [await (await each).trained() for each in putters] == [2, 3, 4, 5]


async def test_an_overflow_of_the_loss_scale_is_retried_and_a_hooks_skip_is_not():
    def loss(model, batch):
        return Loss((model.w.half() * batch.half()).float().mean(), len(batch))

    recipe = scalar_recipe(loss=loss, autocast=torch.float16)
    result, steps = await learn(recipe, [8.0, math.nan, 8.0], 4)
    assert result.model.w == -8 and steps[::2] == [1, 1] and isinstance(steps[1], NonFiniteError)
    skip = hook(GradientsReady)(lambda event, ctx: event.step == 1 and ctx.skip_update())
    _, steps = await learn(tally_recipe(), [0, 1, 2], 2, skip)
    assert ["was skipped" in str(each) for each in steps] == [True, True, False]


async def test_after_max_wait_a_short_round_trains_and_is_served():
    inbox = Inbox(batch_size=2, max_wait=0.01)
    orchestrator = Orchestrator(tally_recipe(), replicas=2, plugins=[GradientAveraging()])
    async with orchestrator.open_run(inbox, accumulate=2) as run:
        for step, count in enumerate([1, 2, 3, 5], 1):
            tickets = [await inbox.put(10 * step + n) for n in range(count)]
            assert await tickets[-1].trained() == step == run.step
            assert 10 * step + count - 1 in counted((await run.snapshot()).model)


async def test_a_full_inbox_refuses_or_waits_and_copies_what_it_takes():
    inbox, buffer = Inbox(batch_size=8, max_wait=60, capacity=2), torch.ones(1)
    inbox.put_nowait(buffer), inbox.put_nowait(buffer.add_(2))
    with pytest.raises(Overloaded, match="holds 2 samples"):
        inbox.put_nowait(buffer)
    cancelled, waiting = (asyncio.create_task(inbox.put(torch.zeros(1))) for _ in "ab")
    await turns()
    cancelled.cancel()
    async with Orchestrator(scalar_recipe()).open_run(inbox) as run:
        ticket = await waiting
        assert inbox.waiting == 1
        with pytest.raises(StateError, match="feeds a live run"):
            await Orchestrator(scalar_recipe()).fit(inbox)
        inbox.close()
        assert await ticket.trained() == 2 and (await run.wait()).model.w == -2
    with pytest.raises(StateError, match="it has been closed"):
        await inbox.put(buffer)


async def test_an_idle_run_saves_for_a_ticket_and_only_once(orchestrate, tmp_path):
    inbox, saves = Inbox(batch_size=4, max_wait=0), Recorder(CheckpointSaved)
    async with orchestrate(tally_recipe(), plugins=[Checkpointer(tmp_path), saves]).open_run(inbox):
        tickets = [inbox.put_nowait(n) for n in (0, 99, 1)]
        first, error, second = await outcomes(tickets, "saved")
        assert first == second == await tickets[0].saved() and isinstance(error, IndexError)
        await asyncio.to_thread(load_checkpoint, first, model := tally_recipe().model())
        assert counted(model) == [0, 1]
    assert len(saves.events) == 1


async def test_saved_needs_a_checkpointer(orchestrate):
    inbox = Inbox()
    saving = asyncio.create_task(inbox.put_nowait(0).saved())
    async with orchestrate(tally_recipe()).open_run(inbox, paused=True):
        with pytest.raises(StateError, match=r"Add Checkpointer\(folder\)"):
            await saving


async def test_a_restore_fails_what_was_trained_and_not_saved(orchestrate, tmp_path):
    inbox = Inbox(max_wait=0)
    async with orchestrate(tally_recipe(), plugins=[Checkpointer(tmp_path)]).open_run(inbox) as run:
        path = await (kept := await inbox.put(0)).saved()
        await (undone := await inbox.put(1)).trained()
        await run.restore(path)
        with pytest.raises(StateError, match="restore has undone"):
            await undone.saved()
        assert await kept.saved() == path != await (await inbox.put(2)).saved()
        assert counted((await run.snapshot()).model) == [0, 2]


async def test_the_end_of_a_run_settles_every_ticket_and_another_run_may_follow(
    orchestrate, tmp_path
):
    inbox = Inbox(batch_size=1)
    tickets = [inbox.put_nowait(n) for n in range(4)]
    await orchestrate(tally_recipe(), plugins=[Checkpointer(tmp_path)]).fit(inbox, max_steps=2)
    ends = await outcomes(tickets, "saved")
    assert ends[0] == ends[1] == tmp_path / "step-00000002"
    assert all("ended before it trained" in str(each) for each in ends[2:])
    with pytest.raises(StateError, match="its run has ended"):
        inbox.put_nowait(5)
    async with Orchestrator(tally_recipe()).open_run(inbox, resume_from=tmp_path):
        assert await inbox.put_nowait(5).trained() == 3


async def test_a_ticket_that_nobody_awaits_costs_nothing(logs, caplog):
    inbox = Inbox(max_wait=0)
    async with Orchestrator(tally_recipe()).open_run(inbox):
        dropped = [weakref.ref(inbox.put_nowait(n)) for n in (0, 99)]
        await inbox.put_nowait(1).trained()
        await inbox.put_nowait(2).trained()
        gc.collect()
        assert [each() for each in dropped] == [None, None]
    assert not messages(logs) and not caplog.records


async def test_an_inbox_is_only_for_training():
    with pytest.raises(TypeError, match="only for training"):
        await Orchestrator(tiny_recipe()).fit(tiny_data(), Inbox())
    for options in ({"batch_size": 0}, {"max_wait": -1}, {"capacity": 0}, {"collate": 3}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            Inbox(**options)


async def test_collate_may_change_the_samples_that_it_is_given():
    def collate(samples):
        return torch.stack([sample.pop("x").div_(2) for sample in samples])

    inbox = Inbox(collate=collate)
    tickets = [inbox.put_nowait({key: torch.tensor(8.0)}) for key in "xxyx"]
    inbox.close()
    assert (await Orchestrator(scalar_recipe()).fit(inbox)).model.w == -4
    assert [step == 1 for step in await outcomes(tickets)] == [True, True, False, True]


async def test_under_batch_norm_a_lone_sample_waits_for_another(orchestrate, tmp_path):
    inbox, plugins = Inbox(batch_size=2, max_wait=0), [Checkpointer(tmp_path)]
    tickets = list(map(inbox.put_nowait, GOOD[:3]))
    async with orchestrate(tiny_recipe(), plugins=plugins).open_run(inbox) as run:
        await tickets[0].saved()
        tickets += map(inbox.put_nowait, [BAD["label"][0], GOOD[3], GOOD[4], GOOD[5], GOOD[6]])
        inbox.close()
        assert (await run.wait()).samples == 6
    kinds = Counter(map(type, await outcomes(tickets)))
    assert kinds == {int: 6, IndexError: 1, StateError: 1}


async def test_only_the_checkpointers_saves_count_and_a_paused_run_makes_one(tmp_path):
    @hook(StepEnded)
    async def archive(event, ctx):
        await ctx.save(tmp_path / "archive")

    inbox, plugins = Inbox(max_wait=0), [Checkpointer(tmp_path / "kept"), archive]
    async with Orchestrator(tally_recipe(), plugins=plugins).open_run(inbox) as run:
        await (ticket := inbox.put_nowait(0)).trained()
        await run.pause()
        inbox.put_nowait(1)
        assert (await ticket.saved()).parent.name == "kept"


@pytest.mark.parametrize("by", ["finishing", "stopping", "the clock"])
async def test_what_the_others_learn_while_replica_0_stays_at_its_step_is_saved(tmp_path, by):
    @hook(TrainerStarted, replica=0)
    def stay_behind(event, ctx):
        ctx.park_until(Future())

    inbox, every = Inbox(max_wait=0), timedelta(milliseconds=5) if by == "the clock" else 100
    plugins = [server(staleness=None), Checkpointer(tmp_path, every=every), stay_behind]
    async with Orchestrator(tally_recipe(), replicas=2, plugins=plugins).open_run(inbox) as run:
        first = await inbox.put_nowait(0).saved()
        saves = run.events(CheckpointSaved)
        await (ticket := inbox.put_nowait(1)).trained()
        if by == "the clock":
            while (await anext(saves)).path == first:
                pass
        else:
            (inbox.close if by == "finishing" else run.stop)()
            await run.wait()
        assert await ticket.saved() != first and run.step == 0
    (empty := Inbox()).close()
    again = Orchestrator(tally_recipe(), replicas=2, plugins=[server(staleness=None)])
    resumed = await again.fit(empty, resume_from=tmp_path)
    assert counted(resumed.model) == [0, 1]


async def test_a_run_that_is_never_idle_saves_for_its_tickets_and_they_share(orchestrate, tmp_path):
    async def traffic():
        while True:
            ahead.append(inbox.put_nowait(1))
            await ahead.popleft().trained()

    inbox, saves = Inbox(batch_size=1), Recorder(CheckpointSaved)
    slowly = hook(StepEnded)(lambda event, ctx: time.sleep(0.002))
    plugins = [Checkpointer(tmp_path, every=10**9), slowly, saves]
    async with orchestrate(tally_recipe(), plugins=plugins).open_run(inbox):
        ahead = deque(inbox.put_nowait(1) for _ in range(50))
        sending = asyncio.create_task(traffic())
        await (await inbox.put(0)).saved()
        waiting = [asyncio.create_task((await inbox.put(2)).saved()) for _ in range(20)]
        paths = set(await asyncio.gather(*waiting))
        sending.cancel()
        await asyncio.to_thread(load_checkpoint, max(paths), model := tally_recipe().model())
    assert len(paths) < 10 and model.weight[0, 2] == -20


@pytest.mark.parametrize("source", ["inbox", "generator", "list", "every"])
async def test_a_source_without_a_length_is_saved_by_the_clock(source, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "_BY_THE_CLOCK", 0.001)
    (inbox := Inbox(max_wait=0)).put_nowait(0)
    batches = {
        "generator": itertools.repeat(torch.tensor([0])),
        "list": [torch.tensor([0])] * 10**6,
    }
    saver = Checkpointer(tmp_path, every=10**9 if source == "every" else None)
    plugins = [saver, seen := Recorder(CheckpointDue, CheckpointSaved)]
    async with Orchestrator(tally_recipe(), plugins=plugins).open_run(
        batches.get(source, inbox)
    ) as run:
        if source == "list":
            await run.wait_for_step(200)
        else:
            await seen.wait_for(CheckpointDue if source == "every" else CheckpointSaved)
        run.stop()
    reasons = {event.reason for event in seen.of(CheckpointDue)}
    assert reasons == (set() if source == "list" else {"clock"})
    assert len(seen.of(CheckpointSaved)) == 1 or source == "generator"


def test_a_job_on_a_stream_is_saved_by_the_clock(children, tmp_path):
    async def rank(me):
        session._BY_THE_CLOCK = 0.001
        plugins = [GradientAveraging(), Checkpointer(tmp_path)]
        job = Orchestrator(scalar_recipe(), distributed=True, plugins=plugins)
        async with job.open_run(itertools.repeat(torch.ones(1))) as run:
            await (run.wait() if me.rank else anext(run.events(CheckpointSaved)))
            return run.state

    assert children.job(rank) == ["running", "stopped"]
