import asyncio
import multiprocessing
import threading

import anyio
import numpy as np
import pytest
import torch
from helpers import (
    Boom,
    forever,
    join_feeders,
    mean_loss,
    messages,
    notes,
    scalar_recipe,
    server,
    stop_at,
    stream,
    turns,
    values,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset

from asynctrain import (
    Arrays,
    Batch,
    EpochEnded,
    Latch,
    Orchestrator,
    Partitions,
    PostUpdate,
    PreUpdate,
    SharedState,
    hook,
)
from asynctrain.testing import Gate, Recorder, failing


class Again:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches


class AsyncAgain:
    def __init__(self, batches):
        self.batches = batches

    def __aiter__(self):
        return stream(self.batches)


class OwnWorkers:
    """A source of a user's own, whose workers meet in a SharedState."""

    def __init__(self, batches):
        self.batches = batches

    async def __aiter__(self):
        shared = SharedState(len(self.batches))

        async def work(index, batch):
            await asyncio.to_thread(shared.add, index, (batch, None))
            await shared.build(index)

        await asyncio.gather(*map(work, range(len(self.batches)), self.batches))
        for batch in await asyncio.to_thread(list, shared.dataset.batches(1)):
            yield batch


def partitions(**options):
    return lambda batches: Partitions(
        batches, load=lambda batch: (batch, None), batch_size=1, shuffle=True, **options
    )


SOURCES = {
    "list": list,
    "iterable": Again,
    "async iterable": AsyncAgain,
    "Arrays": lambda batches: Arrays(torch.cat(batches), batch_size=1, shuffle=True),
    "DataLoader": lambda batches: DataLoader(torch.cat(batches), shuffle=True),
    "Partitions": partitions(),
    "Partitions with a window": partitions(window=3),
    "own workers": OwnWorkers,
}


def features(batch):
    return batch[0] if isinstance(batch, tuple) else batch


def any_form(loss=mean_loss):
    """`scalar_recipe` for all of the sources, some of which give `(features, None)`."""
    return scalar_recipe(loss=lambda model, batch: loss(model, features(batch)))


def collect(into):
    return hook(PreUpdate)(
        lambda e, ctx: into.extend((e.epoch, features(b).item()) for b in ctx.batches)
    )


@pytest.mark.parametrize("kind", SOURCES)
@given(st.integers(1, 11), st.integers(1, 3), st.integers(1, 3), st.sampled_from([0, 1, 16]))
async def test_an_epoch_trains_each_batch_once(kind, count, replicas, accumulate, prefetch):
    seen = []
    plugins = [server(every=3), collect(seen)]
    result = await Orchestrator(any_form(), replicas=replicas, plugins=plugins).fit(
        SOURCES[kind](values(*range(count))), epochs=2, accumulate=accumulate, prefetch=prefetch
    )
    assert sorted(seen) == [(epoch, n) for epoch in (1, 2) for n in range(count)]
    assert result.steps == 2 * -(-count // (replicas * accumulate))
    assert (result.samples, result.unconsumed) == (2 * count, [])


@pytest.mark.parametrize("kind", SOURCES)
async def test_any_source_can_be_scored_again_and_again(kind):
    source = SOURCES[kind](values(0, 0, 0, 0, 10))
    orchestrator = Orchestrator(any_form(lambda model, batch: (batch + 0 * model.w).mean()))
    result = await orchestrator.fit(values(1), source, epochs=2)
    assert [event.metrics for event in result.history] == [{"loss": 2.0}] * 2
    assert await orchestrator.evaluate(source, model=result.model) == {"loss": 2.0}


@pytest.mark.parametrize("kind", SOURCES)
async def test_any_source_can_be_left_in_mid_epoch_and_read_again(kind):
    source, seen = SOURCES[kind](values(*range(8))), []
    stopped = await Orchestrator(any_form(), plugins=[stop_at(2)]).fit(source)
    assert (stopped.steps, stopped.reason) == (2, "stopped")
    with pytest.raises(Boom):
        await Orchestrator(any_form(failing(mean_loss, Boom(), call=2))).fit(source)
    await Orchestrator(any_form(), plugins=[collect(seen)]).fit(source, max_steps=16)
    assert sorted(seen) == [(epoch, n) for epoch in (1, 2) for n in range(8)]


@pytest.mark.parametrize("kind", SOURCES)
async def test_a_seed_repeats_the_order_of_any_source_and_leaves_the_generator_alone(kind):
    source, orders, before = SOURCES[kind](values(*range(8))), ([], []), torch.get_rng_state()
    for seen in orders:
        await Orchestrator(any_form(), seed=1, plugins=[collect(seen)]).fit(source, epochs=2)
    assert orders[0] == orders[1] and torch.equal(torch.get_rng_state(), before)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("fails_at", [2, 1000])
async def test_a_dataloaders_workers_are_gone_when_a_run_ends_early(fails_at):
    collate = failing(torch.stack, Boom(), call=fails_at)
    fit = Orchestrator(scalar_recipe()).fit(
        DataLoader(
            torch.ones(100), num_workers=1, collate_fn=collate, multiprocessing_context="fork"
        ),
        max_steps=3,
    )
    (outcome,) = await asyncio.gather(fit, return_exceptions=True)
    assert isinstance(outcome, Boom) == (fails_at == 2)
    assert not multiprocessing.active_children()
    join_feeders()


@pytest.mark.parametrize(("max_steps", "ended"), [(7, [3, 6]), (6, [3, 6]), (2, [])])
async def test_max_steps_takes_as_many_epochs_as_it_needs(max_steps, ended):
    recorder = Recorder(EpochEnded)
    orchestrator = Orchestrator(scalar_recipe(), plugins=[recorder])
    result = await orchestrator.fit(values(1, 1, 1), max_steps=max_steps)
    assert (result.steps, result.reason) == (max_steps, "finished")
    assert [event.step for event in recorder.events] == ended


async def test_a_streams_end_is_a_normal_finish_and_an_empty_one_is_an_error():
    orchestrator = Orchestrator(scalar_recipe())
    result = await orchestrator.fit(stream(values(1, 1, 1)), max_steps=100)
    assert (result.steps, result.reason) == (3, "finished")
    with pytest.raises(ValueError, match="training source is empty"):
        await orchestrator.fit(stream([]), max_steps=100)


async def test_a_source_that_is_empty_the_second_time_ends_max_steps_but_fails_epochs():
    orchestrator = Orchestrator(scalar_recipe())
    assert (await orchestrator.fit(Again(iter(values(1, 1))), max_steps=9)).steps == 2
    with pytest.raises(ValueError, match="used it up") as caught:
        await orchestrator.fit(Again(iter(values(1, 1))), epochs=2)
    assert "epoch 2" in notes(caught)


class Counted:
    """An endless stream that counts what is asked of it."""

    def __init__(self, expected):
        self.asked, self.all_asked = 0, Latch(expected)

    def take(self):
        self.asked += 1
        self.all_asked.count_down()
        return torch.tensor([float(self.asked)])

    def plain(self):
        return iter(self.take, None)

    async def asynchronous(self):
        while True:
            yield self.take()


@pytest.mark.parametrize("kind", ["plain", "asynchronous"])
@pytest.mark.parametrize("prefetch", [0, 5])
async def test_prefetch_is_bounded_and_what_it_held_is_returned(kind, prefetch):
    source, gate = Counted(1 + prefetch), Gate(PostUpdate)
    batches = getattr(source, kind)()
    async with Orchestrator(scalar_recipe(), plugins=[gate]).open_run(
        batches, prefetch=prefetch
    ) as run:
        await gate.reached()
        await source.all_asked.wait()
        await turns()
        run.stop()
        gate.open()
        result = await run.wait()
    assert (result.steps, source.asked) == (1, 1 + prefetch)
    assert result.unconsumed == values(*range(2, 2 + prefetch))
    following = next(batches) if kind == "plain" else await anext(batches)
    assert following.item() == 2 + prefetch
    if kind != "plain":
        await batches.aclose()


async def test_a_stream_is_not_read_past_max_steps():
    source = Counted(0)
    await Orchestrator(scalar_recipe()).fit(source.plain(), max_steps=3, accumulate=2)
    assert source.asked == 6


async def test_a_fast_replica_cannot_deal_past_the_prefetch_bound():
    source, gate, recorder = Counted(6), Gate(PreUpdate, replica=1), Recorder(PostUpdate)
    orchestrator = Orchestrator(scalar_recipe(), replicas=2, plugins=[server(100), gate, recorder])
    async with orchestrator.open_run(source.plain(), prefetch=4) as run:
        await recorder.wait_for(PostUpdate, replica=0, step=3)
        await turns()
        assert (run.step, source.asked) == (3, 6)
        gate.open()


async def test_a_blocking_source_is_abandoned_with_a_warning_and_holds_up_no_other_run(logs):
    threads = []
    with Gate() as gate:

        class Stuck(Dataset):
            def __len__(self):
                return 5

            def __getitem__(self, index):
                threads.append(threading.current_thread())
                gate.hold()
                return torch.ones(())

        before = torch.get_rng_state()
        orchestrator = Orchestrator(scalar_recipe(), seed=0, grace=0.1)
        async with orchestrator.open_run(DataLoader(Stuck())):
            await gate.reached()
        assert "training source did not return" in messages(logs)[0]
        assert torch.equal(torch.get_rng_state(), before)
        assert (await orchestrator.fit(values(1))).steps == 1
    threads[0].join()


async def test_a_quick_loader_that_then_blocks_holds_up_neither_its_batches_nor_the_end(logs):
    threads = set()
    with Gate() as gate:

        class Stuck(Dataset):
            def __len__(self):
                return 200

            def __getitem__(self, index):
                threads.add(threading.current_thread())
                if index == 101:
                    gate.hold()
                return torch.ones(())

        async with Orchestrator(scalar_recipe(), grace=0.1).open_run(DataLoader(Stuck())) as run:
            await run.wait_for_step(101)
            await gate.reached()
        assert run.step == 101 and "training source did not return" in messages(logs)[0]
    threads.pop().join()


@pytest.mark.parametrize("idle", [True, False])
async def test_an_async_source_gets_to_clean_up_and_may_hold_a_task_group(idle):
    cleaned = Latch()

    class Connected:
        async def __aiter__(self):
            try:
                async with anyio.create_task_group() as group:
                    group.start_soon(forever)
                    yield torch.ones(1)
                    await forever()
            finally:
                await asyncio.sleep(0)
                cleaned.count_down()

    async with Orchestrator(scalar_recipe()).open_run(Connected(), max_steps=1 + idle) as run:
        await run.wait_for_step(1)
    assert cleaned.is_open


async def test_an_async_source_that_waits_on_a_thread_does_not_hold_up_a_stop():
    def wait():
        try:
            gate.hold()
        finally:
            returned.count_down()

    with Gate() as gate:
        returned = Latch()
        source = stream([], lambda: anyio.to_thread.run_sync(wait, abandon_on_cancel=True))
        async with Orchestrator(scalar_recipe(), grace=1000).open_run(source) as run:
            await gate.reached()
        assert run.state == "stopped" and not returned.is_open
    await returned.wait()


async def test_an_idle_source_does_not_freeze_a_seeded_neighbour():
    with Gate() as gate:
        orchestrator = Orchestrator(scalar_recipe(), seed=0)
        async with orchestrator.open_run(iter(gate.hold, None)) as idle:
            await gate.reached()
            assert (await orchestrator.fit(values(1, 1))).steps == 2
            idle.stop()
            gate.open()


@pytest.mark.parametrize("wrap", [iter, stream])
async def test_a_failing_source_is_named(wrap):
    def batches():
        yield from values(1, 1)
        raise Boom

    with pytest.raises(Boom) as caught:
        await Orchestrator(scalar_recipe()).fit(wrap(batches()))
    assert "the training source, at its batch 3 (epoch 1, with replica 0 at step" in notes(caught)


async def test_a_partial_round_waits_and_is_returned_on_a_stop():
    idle = Latch()

    async def then():
        idle.count_down()
        await forever()

    orchestrator = Orchestrator(scalar_recipe(), replicas=2, plugins=[server()])
    async with orchestrator.open_run(stream(values(1, 2, 3), then)) as run:
        await asyncio.gather(idle.wait(), run.wait_for_step(1))
    assert (await run.wait()).unconsumed == values(3)


def test_arrays_read_a_memory_map_in_place(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(4))
    arrays = Arrays(np.load(tmp_path / "x.npy", mmap_mode="r"), batch_size=4)
    np.load(tmp_path / "x.npy", mmap_mode="r+")[0] = 7
    assert next(iter(arrays)).tolist() == [7, 0, 0, 0]


def test_arrays_cut_nests_and_shuffle_them_together():
    x = np.arange(10.0)
    batches = list(Arrays({"x": x}, torch.arange(10), batch_size=4, shuffle=True))
    assert [len(y) for _, y in batches] == [4, 4, 2]
    assert all(torch.equal(features["x"], y.double()) for features, y in batches)
    assert sorted(torch.cat([y for _, y in batches]).tolist()) == list(range(10))
    first, _ = Arrays(Batch(x, x, labels_mask=x > 1), batch_size=5)
    assert first.labels_mask.tolist() == [False, False, True, True, True]
    first.features.zero_()
    assert x[1] == 1


async def test_a_fast_replica_cannot_run_past_the_bound_on_data_in_memory_either():
    gate, recorder = Gate(PreUpdate, replica=1), Recorder(PostUpdate)
    orchestrator = Orchestrator(scalar_recipe(), replicas=2, plugins=[server(100), gate, recorder])
    async with orchestrator.open_run(values(*range(40)), prefetch=4) as run:
        await recorder.wait_for(PostUpdate, replica=0, step=3)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run.wait_for_step(4), 0.2)
        gate.open()
