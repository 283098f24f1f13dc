"""Runs that share cores hold up no other, and give their OpenMP workers back."""

import asyncio
import sys

import pytest
from helpers import assert_same, mean_loss, plain_loop, python, scalar_recipe, values
from torch.utils.data import DataLoader

from asynctrain import Orchestrator
from asynctrain.testing import Gate, tiny_data, tiny_recipe


async def test_many_runs_at_once_each_equal_a_plain_loop():
    data = tiny_data(40)
    runs = [Orchestrator(tiny_recipe(), seed=seed % 2).fit(data) for seed in range(12)]
    expected = [plain_loop(tiny_recipe(), data, seed) for seed in (0, 1)]
    for seed, result in enumerate(await asyncio.gather(*runs)):
        assert_same(result.model, expected[seed % 2])


@pytest.mark.parametrize("stuck", ["step", "loader"])
async def test_one_that_is_stuck_holds_up_no_other(stuck):
    with Gate() as gate:

        def hold(value):
            gate.hold()
            return value

        recipe = scalar_recipe(loss=lambda model, batch: hold(mean_loss(model, batch)))
        source = values(1) if stuck == "step" else DataLoader(values(1), None, collate_fn=hold)
        first = asyncio.create_task(Orchestrator(recipe).fit(source))
        await gate.reached()
        assert (await Orchestrator(scalar_recipe()).fit(values(*range(50)))).steps == 50
    assert (await first).steps == 1


async def test_many_runs_with_loaders_all_go_on():
    runs = [Orchestrator(scalar_recipe()).fit(DataLoader(values(*[1] * 50))) for _ in range(8)]
    assert [result.model.w for result in await asyncio.gather(*runs)] == [-50] * 8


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
@pytest.mark.sampled(2)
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
