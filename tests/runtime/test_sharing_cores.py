"""Taking the floor in turn, and giving back OpenMP workers, never change what a run does."""

import asyncio
import sys
import threading

import pytest
from helpers import assert_same, mean_loss, plain_loop, python, scalar_recipe, values
from torch.utils.data import DataLoader

from asynctrain import Orchestrator
from asynctrain.runtime import floor
from asynctrain.runtime.clock import Clock
from asynctrain.testing import Gate, tiny_data, tiny_recipe


@pytest.fixture(autouse=True)
def _the_floor_is_left_empty():
    yield
    assert not floor._queue and not floor._brief


async def test_many_runs_at_once_each_equal_a_plain_loop():
    data = tiny_data(40)
    runs = [Orchestrator(tiny_recipe(), seed=seed % 2).fit(data) for seed in range(12)]
    expected = [plain_loop(tiny_recipe(), data, seed) for seed in (0, 1)]
    for seed, result in enumerate(await asyncio.gather(*runs)):
        assert_same(result.model, expected[seed % 2])


@pytest.mark.parametrize("stuck", ["step", "loader"])
async def test_one_that_is_stuck_on_the_floor_holds_up_no_other(stuck):
    with Gate() as gate:

        def hold(value):
            gate.hold()
            return value

        recipe = scalar_recipe(loss=lambda model, batch: hold(mean_loss(model, batch)))
        source = values(1) if stuck == "step" else DataLoader(values(1), None, collate_fn=hold)
        first = asyncio.create_task(Orchestrator(recipe).fit(source))
        await gate.reached()
        assert len(floor._queue) == 1
        assert (await Orchestrator(scalar_recipe()).fit(values(*range(50)))).steps == 50
    assert (await first).steps == 1


async def test_runs_go_on_when_the_floor_is_taken_from_everyone_at_once(monkeypatch):
    monkeypatch.setattr(floor, "_STALL", 0)
    runs = [Orchestrator(scalar_recipe()).fit(DataLoader(values(*[1] * 50))) for _ in range(8)]
    assert [result.model.w for result in await asyncio.gather(*runs)] == [-50] * 8


def test_the_floor_has_one_holder_and_passes_in_order(monkeypatch):
    monkeypatch.setattr(floor, "_STALL", 1000)
    order, first = [], floor.Speaker(lambda: False, Clock()["a"])
    first.take()

    def speak(name, queued):
        speaker = floor.Speaker(lambda: queued.set(), Clock()[name])
        speaker.take()
        order.append(name)
        speaker.leave()

    threads = []
    for name in "abc":
        queued = threading.Event()
        threads.append(threading.Thread(target=speak, args=(name, queued)))
        threads[-1].start()
        queued.wait()
    assert not order
    first.leave()
    for thread in threads:
        thread.join()
    assert order == list("abc")


@pytest.mark.parametrize(
    ("computes", "takes", "stays"), [(2e-4, 3e-4, True), (5e-3, 5e-3, False), (1e-4, 2e-3, False)]
)
def test_work_that_is_large_or_waits_leaves_the_floor(monkeypatch, computes, takes, stays):
    piece = 0
    monkeypatch.setattr(floor, "perf_counter", lambda: 1 + piece * takes)
    monkeypatch.setattr(floor, "thread_time", lambda: piece * computes)
    speaker = floor.Speaker(lambda: False, Clock()["a"])
    for piece in range(90):  # noqa: B007
        speaker.take()
    assert bool(floor._queue) == stays
    speaker.leave()


def test_small_work_that_a_crowd_has_slowed_keeps_the_floor_or_comes_back_to_it(monkeypatch):
    now = spent = 1
    monkeypatch.setattr(floor, "perf_counter", lambda: now)
    monkeypatch.setattr(floor, "thread_time", lambda: spent)
    speaker = floor.Speaker(lambda: False, Clock()["a"])

    def on_the_floor(pieces, computes, takes):
        nonlocal now, spent
        for _ in range(pieces):
            speaker.take()
            yield bool(floor._queue)
            now, spent = now + takes, spent + computes

    crowded, alone = (1.2e-3, 6e-3), (3e-4, 3e-4)
    assert all([*on_the_floor(5, *crowded), *on_the_floor(200, *alone)])
    stayed = list(on_the_floor(150, *crowded))
    assert True in stayed[stayed.index(False) :]
    assert all(list(on_the_floor(3000, *alone))[2000:])
    speaker.leave()


@pytest.mark.skipif(sys.platform != "linux", reason="libgomp")
def test_only_the_replica_keeps_openmp_workers_and_the_host_gets_its_own_back():
    done = python(
        source="""
        import asyncio, os, threading, time, torch
        from asynctrain import Orchestrator, Recipe

        def native(expected):
            for _ in range(1000):  # A thread that was joined stays listed for a moment.
                if (n := len(os.listdir("/proc/self/task")) - threading.active_count()) == expected:
                    break
                time.sleep(0.005)
            return n

        async def main():
            recipe = Recipe(
                model=lambda: torch.nn.Linear(512, 512),
                optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.001),
                loss=lambda model, x: model(x).square().mean(),
            )
            async with Orchestrator(recipe, device="cpu").open_run([x], max_steps=10**9) as run:
                await run.wait_for_step(1)
                await run.predict(x)
                await run.pause()
                assert native(others + 1) == others + 1

        torch.set_num_threads(2)
        others = len(os.listdir("/proc/self/task")) - 1
        x = torch.rand(512, 512).exp()
        assert native(others + 1) == others + 1
        asyncio.run(main())
        assert native(others) == others
        x.exp()
        assert native(others + 1) == others + 1 and torch.get_num_threads() == 2
        """
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("before", ["import asynctrain", "pass"])
def test_a_process_that_was_forked_after_a_parallel_call_can_train(before):
    done = python(
        source=f"""
        import asyncio, os, signal, torch
        {before}
        torch.set_num_threads(2)
        torch.ones(2000, 2000).sum()
        if not os.fork():
            signal.alarm(60)
            from asynctrain import Orchestrator
            from asynctrain.testing import tiny_data, tiny_recipe
            print(asyncio.run(Orchestrator(tiny_recipe(), device="cpu").fit(tiny_data(3))).steps)
        else:
            os.wait()
        """
    )
    assert done.stdout == "3\n", done.stderr


@pytest.mark.parametrize(("is_brief", "pieces"), [(False, 41), (True, 5)])
def test_slices_are_short_for_one_that_parks_often_and_its_wait_is_not_for_data(
    monkeypatch, is_brief, pieces
):
    piece, queued, clock = 0, threading.Event(), Clock()
    for name in ("perf_counter", "thread_time"):
        monkeypatch.setattr(floor, name, lambda: 1 + piece * 0.00049)
    holder, waiter = floor.Speaker(bool, Clock()["a"]), floor.Speaker(queued.set, clock["b"])
    served_at, spans = [], []

    def wait():
        with clock["b"].doing("data"):
            waiter.take()
            served_at.append(piece)
            waiter.leave()

    if is_brief:
        wait()
    clock.listener = lambda *span: spans.append(span)
    holder.take()
    (thread := threading.Thread(target=wait)).start()
    queued.wait()
    assert len(spans) == 1
    for piece in range(1, 50):  # noqa: B007
        holder.take()
    holder.leave()
    thread.join()
    assert served_at[-1] == pieces
