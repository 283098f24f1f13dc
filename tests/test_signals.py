import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import Boom, turns

from asynctrain import Election, Latch, StateError

pytestmark = pytest.mark.both_loops


async def test_a_latch_opens_on_its_last_count_from_any_thread():
    latch = Latch(3)
    waiter = asyncio.create_task(latch.wait())
    latch.count_down()
    await asyncio.to_thread(latch.count_down)
    await turns()
    assert not waiter.done() and not latch.is_open
    await asyncio.to_thread(latch.count_down)
    await waiter
    assert latch.is_open
    assert not latch.fail(Boom())
    await latch.wait(timeout=0)


async def test_a_latch_of_zero_is_open():
    assert Latch(0).is_open
    await Latch(0).wait()


async def test_exactly_one_of_many_threads_wins():
    election = Election()
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(election.nominate, range(200)))
    assert won.count(True) == 1
    assert await election.wait() == election.winner == won.index(True)


@pytest.mark.parametrize("make", [Latch, Election])
async def test_a_failure_wakes_present_and_later_waiters(make):
    signal, error = make(), Boom()
    waiters = [asyncio.create_task(signal.wait()) for _ in range(3)]
    await turns()
    await asyncio.to_thread(signal.fail, error)
    assert await asyncio.gather(*waiters, signal.wait(), return_exceptions=True) == [error] * 4


async def test_a_timeout_names_the_signal_and_leaves_it_usable():
    election = Election(name="the main worker")
    with pytest.raises(TimeoutError, match="the main worker"):
        await election.wait(timeout=0.01)
    with pytest.raises(StateError, match="not decided"):
        _ = election.winner
    election.nominate(None)
    assert await election.wait() is None


async def test_waiters_may_be_on_different_loops():
    latch = Latch()
    elsewhere = asyncio.create_task(asyncio.to_thread(asyncio.run, latch.wait(5)))
    here = asyncio.create_task(latch.wait(5))
    await turns()
    latch.count_down()
    assert await asyncio.gather(elsewhere, here) == [None, None]
