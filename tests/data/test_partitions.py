"""Partitions in a run: what is trained on, what is loaded when, and how a run ends."""

import asyncio
import gc
import importlib
import os
import threading
from collections import Counter
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    Boom,
    assert_same,
    forever,
    idle_until_cancelled,
    messages,
    notes,
    scalar_recipe,
    server,
    stop_at,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from asynctrain import (
    Arrays,
    DataReady,
    EpochEnded,
    Latch,
    Orchestrator,
    Partitions,
    PartLoaded,
    PostUpdate,
    PreUpdate,
    RunStarted,
    Validation,
    WorkerError,
    hook,
)
from asynctrain.data.partitions.rows import Rows
from asynctrain.data.partitions.shared import StateInRun
from asynctrain.runtime.children import caller
from asynctrain.testing import Gate, Recorder, failing, no_leaks, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, EarlyStopping, WeightAverage


def numbered(sizes):
    """Parts of these sizes, whose rows are numbered throughout."""
    return [(rows[:, None].float(), rows) for rows in torch.arange(sum(sizes)).split(sizes)]


def orchestrator(*plugins, **options):
    recipe = scalar_recipe(loss=lambda model, batch: (model(batch[0]).sin() - 1).square().mean())
    return Orchestrator(recipe, plugins=plugins, **options)


def note_rows(into):
    def note(event, ctx):
        into.extend((event.epoch, event.step, event.replica, b[1].tolist()) for b in ctx.batches)

    return hook(PreUpdate)(note)


def tiny_parts(count=4, **options):
    return Partitions(**{"parts": tiny_data(count), "load": tuple, "batch_size": 6} | options)


@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=6).filter(any),
    st.sampled_from([None, 1, 2, 4]),
    st.integers(1, 3),
    st.integers(1, 5),
    st.randoms(use_true_random=False),
)
async def test_each_row_is_trained_once_an_epoch_whoever_finishes_first(
    sizes, window, replicas, batch_size, chance
):
    async def run(workers):
        seen, loads, parts = [], Counter(), numbered(sizes)
        ranks, waiting, changed = chance.sample(range(99), len(sizes)), set(), asyncio.Condition()

        async def load(number):
            loads[number] += 1
            waiting.add(ranks[number])
            await asyncio.sleep(0)
            async with changed:
                await changed.wait_for(lambda: ranks[number] == min(waiting))
                waiting.remove(ranks[number])
                changed.notify_all()
            return parts[number]

        options = {"batch_size": batch_size, "workers": workers, "window": window}
        source = Partitions(range(len(sizes)), load=load, shuffle=True, **options)
        plugins = server(every=2), note_rows(seen)
        result = await orchestrator(*plugins, replicas=replicas, seed=0).fit(source, epochs=2)
        assert loads == dict.fromkeys(range(len(sizes)), 2 if window else 1)
        return sorted(seen), result.model

    (seen, model), (again, other) = await run(1), await run(chance.randint(2, 6))
    for epoch in (1, 2):
        rows = [row for entry in seen if entry[0] == epoch for row in entry[3]]
        assert sorted(rows) == list(range(sum(sizes)))
    assert seen == again
    assert_same(model, other)


@pytest.mark.parametrize("shuffle", [False, True])
async def test_it_trains_to_the_same_bits_as_arrays_of_all_the_rows(shuffle):
    arrays = Arrays(*map(torch.cat, zip(*tiny_data(4), strict=True)), batch_size=6, shuffle=shuffle)
    fit = Orchestrator(tiny_recipe(), seed=0).fit
    ours, theirs = await fit(tiny_parts(shuffle=shuffle), epochs=2), await fit(arrays, epochs=2)
    assert_same(ours.model, theirs.model)


@pytest.mark.both_loops
@pytest.mark.parametrize("kind", ["plain", "async", "a lambda around an async one"])
async def test_parts_are_loaded_at_once_and_where_they_should_be(kind):
    together, met, threads = threading.Barrier(4, timeout=60), Latch(4), set()

    def plain(part):
        threads.add(threading.current_thread())
        together.wait()
        return part

    async def fetch(part):
        threads.add(threading.current_thread())
        met.count_down()
        await met.wait(60)
        return part

    load = {"plain": plain, "async": fetch}.get(kind, lambda part: fetch(part))
    assert (await Orchestrator(tiny_recipe()).fit(tiny_parts(load=load))).samples == 32
    assert (threading.current_thread() in threads, len(threads)) == (
        (False, 4) if kind == "plain" else (True, 1)
    )


async def test_a_run_loads_each_part_once_and_says_so_before_it_starts():
    loads, recorder = [], Recorder(DataReady, PartLoaded, RunStarted)

    def source(numbers):
        return Partitions(numbers, load=lambda n: loads.append(n) or tiny_data(5)[n], batch_size=6)

    plugins = [server(), recorder]
    async with Orchestrator(tiny_recipe(), replicas=2, plugins=plugins).open_run(
        source([0, 1, 2]), Validation(source([3, 4]), every=1), epochs=3
    ) as run:
        ready = [event async for event in run.events(DataReady)]
    assert sorted(loads) == [0, 1, 2, 3, 4] and len((await run.wait()).history) == 6
    assert [(e.source, e.window, e.parts, e.rows) for e in ready] == [
        ("training", None, 3, 24),
        ("validation", None, 2, 16),
    ]
    assert [e.loaded for e in recorder.of(PartLoaded, source="training", parts=3)] == [1, 2, 3]
    assert recorder.events[-3:-1] == ready and recorder.events[-1].total_steps == 6


async def test_max_steps_at_the_end_of_the_rows_ends_the_epoch():
    recorder = Recorder(EpochEnded)
    await Orchestrator(tiny_recipe(), plugins=[recorder]).fit(tiny_parts(3), max_steps=8)
    assert [event.step for event in recorder.events] == [4, 8]


async def test_training_and_validation_number_their_groups_together():
    def source(*keys):
        return Partitions(keys, load=lambda k: (torch.ones(1), torch.ones(1), [k]), batch_size=9)

    def score(model, batches):
        return {str(n): group for n, group in enumerate(next(batches)[2])}

    result = await orchestrator().fit(source("a", "b"), Validation(source("b", "c"), score=score))
    assert result.metrics == {"0": 1, "1": 2}


@pytest.mark.parametrize("window", [None, 1])
async def test_validation_may_differ_from_training_but_not_in_the_order_of_its_columns(window):
    def load(columns):
        return pd.DataFrame(1.0, range(2), list(columns)), None

    def fit(columns):
        train = Partitions(["ab"], load=load, batch_size=2, window=window)
        return orchestrator().fit(train, Partitions([columns], load=load, batch_size=2))

    assert (await fit("abc")).reason == "finished"
    with pytest.raises(ValueError, match=r"\(ba\) of the validation source.* in another order"):
        await fit("ba")


@pytest.mark.parametrize("paused", [False, True])
async def test_a_run_can_be_steered_and_saved_before_its_data_is_ready(paused, tmp_path):
    release = Latch()

    async def load(part):
        await release.wait()
        return part

    def steered():
        plugins = [WeightAverage(0.5), EarlyStopping("loss"), server()]
        return Orchestrator(tiny_recipe(), replicas=2, seed=0, plugins=plugins)

    async with steered().open_run(tiny_parts(load=load), tiny_data(1), paused=paused) as run:
        await run.set_learning_rate(0.5)
        path = await run.save(tmp_path)
        release.count_down()
        await run.resume()
        whole = await run.wait()
    resumed = await steered().fit(tiny_parts(), tiny_data(1), resume_from=path)
    assert_same(resumed.model, whole.model)


async def test_an_async_loader_that_will_not_be_cancelled_is_abandoned_too(logs):
    waiting, gone = Latch(), Latch()

    async def load(part):
        asyncio.current_task().add_done_callback(lambda task: gone.count_down())
        waiting.count_down()
        with suppress(asyncio.CancelledError):
            await forever()
        await forever()

    async with orchestrator(grace=0.05).open_run(Partitions(["x"], load=load, batch_size=1)):
        await waiting.wait()
    assert "part 0 (x) of the training source did not return" in messages(logs)[0]
    await gone.wait()


async def test_no_tensor_work_is_done_on_the_loop():
    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **kwargs or {})

    async def load(part):
        return part

    calls, train, held_out = [], tiny_parts(load=load, window=2), tiny_parts(load=load)
    with Watch():
        result = await Orchestrator(tiny_recipe(), seed=0).fit(train, held_out)
    assert calls == [] and result.samples == 32


@pytest.mark.parametrize("window", [None, 1])
@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
async def test_a_load_may_fill_one_buffer_for_each_worker_and_not_one_for_all(make, window):
    def load(number):
        buffer[:] = number
        return buffer, None

    async def load_at_once(number):
        arrived.count_down()
        await arrived.wait()
        return load(number)

    def loss(model, batch):
        seen.append(batch[0].item())
        return model.w * 0

    buffer, seen, arrived = make(1), [], Latch(2)
    orchestrator = Orchestrator(scalar_recipe(loss=loss))
    await orchestrator.fit(Partitions(range(6), load=load, batch_size=1, workers=1, window=window))
    assert seen == list(range(6))
    with pytest.raises(ValueError, match="same memory for"):
        await orchestrator.fit(Partitions(range(2), load=load_at_once, batch_size=1))
    assert len(seen) == 6


def datasets_alive():
    return sum(type(thing) is Rows for thing in gc.get_objects())


async def test_a_window_that_is_given_up_is_freed_at_once(monkeypatch):
    class Windows(StateInRun):
        async def build(self, *indices):
            await super().build(*indices)
            if len(self.dataset) == 2:
                is_filled.count_down()
                try:
                    await forever()
                except asyncio.CancelledError as error:
                    self.error = error  # As when a waiter raises what a signal holds.
                    raise

    is_filled = Latch()
    monkeypatch.setattr("asynctrain.data.partitions.loading.StateInRun", Windows)
    source = Partitions(numbered([1, 2]), load=tuple, batch_size=1, window=1)
    gc.collect()
    gc.disable()
    try:
        before = datasets_alive()
        async with orchestrator().open_run(source):
            await is_filled.wait()
        assert datasets_alive() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("window", [None, 1])
async def test_two_windows_are_held_at_most_and_nothing_once_the_run_has_ended(window):
    gc.collect()
    gc.disable()
    try:
        before, counts = datasets_alive(), []
        count = hook(PostUpdate, every=2)(lambda event, ctx: counts.append(datasets_alive()))
        source = Partitions(numbered([1] * 8), load=tuple, batch_size=1, window=window)
        async with orchestrator(count, stop_at(6)).open_run(source, prefetch=0) as run:
            await run.wait()
        assert max(counts) - before <= (2 if window else 1) and datasets_alive() == before
    finally:
        gc.enable()


async def test_the_next_window_is_prepared_behind_training_and_no_further():
    loads, gate, recorder, parts = [], Gate(PostUpdate), Recorder(DataReady), numbered([50] * 6)
    source = Partitions(
        range(6), load=lambda n: loads.append(n) or parts[n], batch_size=1, window=2
    )
    async with orchestrator(gate, recorder).open_run(source) as run:
        await gate.reached()
        await recorder.wait_for(DataReady, window=2)
        assert sorted(loads) == [0, 1, 2, 3]
        gate.open()
        assert (await run.wait()).steps == 300


async def test_training_goes_on_while_the_next_window_waits_and_a_stop_needs_no_more():
    async def load(number):
        return numbered([3])[0] if number == 0 else await forever()

    source = Partitions(range(2), load=load, batch_size=1, window=1)
    async with orchestrator(grace=1000).open_run(source) as run:
        await run.wait_for_step(3)
    result = await run.wait()
    assert (result.steps, result.reason, result.unconsumed) == (3, "stopped", [])


async def test_windows_are_drawn_anew_for_each_epoch_and_shuffled_within():
    seen = []
    source = Partitions(numbered([4] * 8), load=tuple, batch_size=8, window=2, shuffle=True)
    await orchestrator(note_rows(seen), seed=0).fit(source, epochs=2)
    windows = [sorted({row // 4 for row in entry[3]}) for entry in seen]
    assert all(len(parts) == 2 for parts in windows) and windows[:4] != windows[4:]
    assert any(len({row // 4 for row in entry[3][:4]}) == 2 for entry in seen)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("window", "replicas"), [(None, 1), (2, 1), (2, 2)])
async def test_it_resumes_exactly_from_every_step_and_skips_finished_windows(
    window, replicas, grouped, tmp_path, logs
):
    parts = [(x, y, y // 2)[: 2 + grouped] for x, y in numbered([4, 2, 4, 6, 2])]

    async def fit(folder, stop, seen):
        loads, sync = [], [server(every=2)] * (replicas > 1)
        options = {"batch_size": 4, "shuffle": True, "window": window}
        source = Partitions(range(5), load=lambda n: loads.append(n) or parts[n], **options)
        plugins = Checkpointer(tmp_path / folder, every=99), *sync, note_rows(seen), stop_at(stop)
        run = orchestrator(*plugins, replicas=replicas, seed=0)
        return await run.fit(source, epochs=2, resume_from=tmp_path / folder), loads

    unbroken, seen = [], []
    whole, _ = await fit("whole", None, unbroken)
    for step in [*range(1, whole.steps + 1), None]:
        trained = [row for entry in seen if entry[0] == 2 for row in entry[3]]
        result, loads = await fit("broken", step, seen)
        if window and trained:
            unfinished = {n for n in range(5) if set(parts[n][1].tolist()) - set(trained)}
            assert len(set(loads) - unfinished) <= (window - 1 if unfinished else 0)
    assert sorted(seen) == sorted(unbroken) and "resume" not in str(messages(logs))
    assert_same(result.model, whole.model)


async def test_a_resume_at_the_edge_of_a_window_loads_only_the_rest(tmp_path):
    loads, parts = [], numbered([2] * 6)
    source = Partitions(
        range(6), load=lambda n: loads.append(n) or parts[n], batch_size=2, window=2
    )
    await orchestrator(Checkpointer(tmp_path), stop_at(4)).fit(source)
    loads.clear()
    assert (await orchestrator().fit(source, resume_from=tmp_path)).samples == 12
    assert sorted(loads) == [4, 5]


async def test_an_unseeded_run_resumes_without_repeating_or_losing_a_row(tmp_path):
    seen = []
    source = Partitions(numbered([3] * 5), load=tuple, batch_size=2, shuffle=True, window=2)
    for step in (2, 5, None):
        plugins = Checkpointer(tmp_path), note_rows(seen), stop_at(step)
        await orchestrator(*plugins).fit(source, resume_from=tmp_path)
    assert sorted(row for entry in seen for row in entry[3]) == list(range(15))


async def test_resuming_on_other_data_is_warned_about(tmp_path, logs):
    def fit(sizes, *plugins):
        source = Partitions(numbered(sizes), load=tuple, batch_size=1)
        return orchestrator(*plugins).fit(source, resume_from=tmp_path)

    await fit([2, 2], Checkpointer(tmp_path), stop_at(1))
    await fit([2, 3])
    await fit([2, 1, 1])
    assert [message.partition("exactly: ")[2] for message in messages(logs)] == [
        "it had 4 rows, and has 5 rows now",
        "it had 2 parts, batch_size=1, window=None, and has 3 parts, batch_size=1, window=None now",
    ]


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("role", ["training", "validation"])
async def test_a_failure_names_the_part_and_cancels_the_other_loads(role, window, logs):
    error, waiting, cleaned = Boom(), Latch(), Latch()

    async def load(name):
        if name == "b.csv":
            await waiting.wait()
            raise error
        await idle_until_cancelled(waiting, cleaned)

    source = Partitions(["a.csv", "b.csv"], load=load, batch_size=1, window=window)
    with pytest.raises(Boom) as caught:
        await Orchestrator(tiny_recipe(), grace=1000).fit(
            *(source, None) if role == "training" else (tiny_parts(), source)
        )
    assert caught.value is error and cleaned.is_open and not messages(logs, "error")
    assert notes(caught) == f"asynctrain: raised by part 1 (b.csv) of the {role} source"


@pytest.mark.parametrize("error", [StopIteration, asyncio.CancelledError])
async def test_a_loader_cannot_pass_off_an_error_as_an_ending(error):
    def load(part):
        raise error

    with pytest.raises(RuntimeError) as caught:
        await orchestrator().fit(Partitions([7], load=load, batch_size=1))
    assert "part 0 (7) of the training source" in notes(caught)


async def test_a_loader_that_never_answers_times_out_by_name():
    async def load(name):
        return await forever() if name == "slow" else numbered([1])[0]

    source = Partitions(["slow"], load=load, batch_size=1, timeout=0.05)
    for attempt in (orchestrator(grace=1000).fit, orchestrator(grace=1000).evaluate):
        with pytest.raises(TimeoutError, match=r"part 0 \(slow\) of the .* timeout=0.05 s"):
            await attempt(source)


@pytest.mark.parametrize("window", [None, 1])
@pytest.mark.parametrize("ending", ["stop", "timeout"])
async def test_a_blocked_loader_is_abandoned_with_a_warning(ending, window, logs):
    threads = []

    def load(name):
        threads.append(threading.current_thread())
        gate.hold()
        return numbered([1])[0]

    limit = 0.05 if ending == "timeout" else None
    source = Partitions(
        ["stuck", "never"], load=load, batch_size=1, workers=1, window=window, timeout=limit
    )
    with Gate() as gate:
        if ending == "timeout":
            with pytest.raises(TimeoutError, match="stuck"):
                await orchestrator(grace=0.1).fit(source)
        else:
            async with orchestrator(grace=0.1).open_run(source):
                await gate.reached()
    (warning,) = messages(logs)
    assert "part 0 (stuck) of the training source did not return within 0.1 s" in warning
    threads[0].join()
    assert len(threads) == 1


@pytest.mark.both_loops
@pytest.mark.parametrize("cancels", [1, 3])
@pytest.mark.parametrize("call", ["fit", "evaluate"])
@pytest.mark.parametrize("window", [None, 1])
async def test_cancelling_a_preparation_returns_at_once(window, call, cancels, logs):
    waiting, cleaned = Latch(), Latch()

    async def load(part):
        await idle_until_cancelled(waiting, cleaned)

    source = Partitions([0], load=load, batch_size=1, window=window)
    task = asyncio.create_task(getattr(orchestrator(grace=1000), call)(source))
    await waiting.wait()
    for _ in range(cancels):
        task.cancel()
        await asyncio.sleep(0)
    await asyncio.wait([task])
    assert task.cancelled() and cleaned.is_open and not messages(logs) + messages(logs, "error")


async def test_a_run_answers_while_it_prepares_and_a_stop_there_can_be_resumed(tmp_path, logs):
    waiting = Latch()

    async def idle(part):
        waiting.count_down()
        await forever()

    whole = await Orchestrator(tiny_recipe(), seed=0).fit(tiny_parts(shuffle=True))
    saving = Orchestrator(tiny_recipe(), seed=0, plugins=[Checkpointer(tmp_path), stop_at(2)])
    await saving.fit(tiny_parts(shuffle=True))
    async with saving.open_run(tiny_parts(load=idle, shuffle=True), resume_from=tmp_path) as run:
        await waiting.wait()
        await run.pause()
        assert (await run.predict(tiny_data()[0][0])).step == 2
    assert run.state == "stopped"
    assert_same(
        (await saving.fit(tiny_parts(shuffle=True), resume_from=tmp_path)).model, whole.model
    )
    assert not messages(logs)


@pytest.mark.parametrize("window", [None, 1])
@pytest.mark.parametrize("sizes", [[], [0, 0]])
async def test_no_rows_at_all_is_an_error(sizes, window):
    empty = Partitions(sizes, load=lambda size: ([], []), batch_size=1, window=window)
    with pytest.raises(ValueError, match=f"training source is empty.* its {len(sizes)} parts"):
        await Orchestrator(tiny_recipe()).fit(empty, tiny_parts(), max_steps=5)
    with pytest.raises(ValueError, match="validation source is empty: there are no rows"):
        await Orchestrator(tiny_recipe()).fit(tiny_parts(), empty)


async def test_one_partitions_serves_two_runs_at_once_and_both_roles():
    source, fit = tiny_parts(shuffle=True, window=3), Orchestrator(tiny_recipe(), seed=0).fit
    one, other = await asyncio.gather(fit(source, source, epochs=2), fit(source, epochs=2))
    assert_same(one.model, other.model)


async def test_a_score_may_leave_a_windowed_source_unfinished():
    validation = Validation(tiny_parts(8, window=1), score=lambda m, b: {"rows": len(next(b)[0])})
    result = await Orchestrator(tiny_recipe()).fit(tiny_data(1), validation, epochs=4, prefetch=0)
    assert [event.metrics for event in result.history] == [{"rows": 6}] * 4


async def test_an_isolated_run_loads_in_its_own_process():
    host, recorder = os.getpid(), Recorder(DataReady)

    async def load(part):
        assert os.getpid() != host
        return part

    def fit(load, **options):
        sources = tiny_parts(load=load, shuffle=True, window=2), tiny_parts(load=load)
        return Orchestrator(tiny_recipe(), seed=0, **options).fit(*sources, epochs=2)

    there, here = await fit(load, isolation="process", plugins=[recorder]), await fit(tuple)
    assert_same(there.model, here.model)
    assert there.metrics == here.metrics and len(recorder.events) == 5


@pytest.mark.slow
async def test_an_isolated_run_stops_while_it_prepares(logs):
    async def load(number):
        return tiny_data(1)[0] if number == 0 else await asyncio.Event().wait()

    recorder, source = Recorder(PartLoaded, DataReady), tiny_parts(parts=range(2), load=load)
    isolated = Orchestrator(tiny_recipe(), isolation="process", plugins=[recorder], grace=1000)
    async with isolated.open_run(source) as run:
        await recorder.wait_for(PartLoaded)
    assert (run.state, run.step, len(recorder.events)) == ("stopped", 0, 1) and not messages(logs)


async def test_loader_processes_serve_every_window_and_are_killed_on_a_stop(logs):
    seen, gate = [], Gate()

    def load(number):
        if number == 4:
            gate.hold()
        return torch.ones(1, 2).to_sparse(), torch.tensor([os.getpid()])

    source = Partitions(range(5), load=load, batch_size=1, workers=2, window=2, processes=True)
    with gate:
        async with orchestrator(note_rows(seen), grace=1000).open_run(source) as run:
            await gate.reached()
            await run.wait_for_step(4)
    processes = {entry[3][0] for entry in seen}
    assert len(processes - {os.getpid()}) == len(processes) <= 2 and not messages(logs)


@pytest.mark.parametrize(
    ("load", "error", "text"),
    [
        (lambda part: {}[part], KeyError, "x"),
        pytest.param(lambda part: os._exit(3), WorkerError, "status 3", marks=pytest.mark.slow),
        (threading.Lock().__eq__, TypeError, "as processes=True needs"),
    ],
)
async def test_a_failure_in_a_loader_process_names_the_part(load, error, text):
    with pytest.raises(error, match=text) as caught:
        await orchestrator().fit(Partitions(["x"], load=load, batch_size=1, processes=True))
    assert "part 0 (x) of the training source" in notes(caught)


async def test_a_stop_does_not_wait_for_loader_processes_to_start(logs):
    started = Latch()

    async def held_out(part):
        started.count_down()
        await forever()

    async with Orchestrator(tiny_recipe(), grace=1000).open_run(
        tiny_parts(processes=True, workers=2), tiny_parts(1, load=held_out)
    ) as run:
        await started.wait()
    assert run.state == "stopped" and not messages(logs) + messages(logs, "error")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"parts": "data/"}, "in a fixed order"),
        ({"parts": {"a", "b"}}, "in a fixed order"),
        ({"parts": 8}, r"range\(8\)"),
        ({"load": "a.csv"}, "load must be a function"),
        ({"load": forever, "processes": True}, "needs a plain load"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"workers": 0}, "workers must be"),
        ({"window": 1.5}, "window must be"),
        ({"timeout": -1}, "timeout must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        Partitions(**{"parts": [1], "load": tuple, "batch_size": 1} | options)


async def test_a_loaders_module_is_imported_on_its_processs_main_thread(tmp_path, monkeypatch):
    (tmp_path / "sets_a_signal.py").write_text(
        "import signal, torch\n"
        "signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))\n"
        "def load(part): return torch.ones(1), None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    load = importlib.import_module("sets_a_signal").load
    recipe = scalar_recipe(loss=lambda model, batch: model(batch[0]).mean())
    parts = Partitions([0], load=load, batch_size=1, processes=True)
    assert (await Orchestrator(recipe).fit(parts)).steps == 1


async def test_a_loader_process_that_cannot_start_leaves_nothing_behind(monkeypatch):
    fails = failing(caller.ChildProcess, OSError("too many open files"), call=1)
    monkeypatch.setattr(caller, "ChildProcess", fails)
    parts = Partitions([0, 1], load=print, batch_size=1, workers=2, processes=True)
    async with no_leaks():
        with pytest.raises(OSError, match="too many open files"):
            await Orchestrator(scalar_recipe()).fit(parts)
