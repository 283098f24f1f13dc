"""A seeded sample of `make soak`."""

import asyncio

import pytest
import soak
import uvloop
from campaign import run_campaign


@pytest.fixture(autouse=True)
def _neither_blocks_nor_leaks(logs):
    """The campaign looks for leaks itself, and checks its runs on their loop."""


@pytest.mark.parametrize(
    ("make_loop", "isolation", "sequences"),
    [
        (asyncio.new_event_loop, "thread", 25),
        (uvloop.new_event_loop, "thread", 15),
        (asyncio.new_event_loop, "process", 2),
    ],
)
def test_the_guarantees_hold_whatever_is_asked_and_whatever_fails(make_loop, isolation, sequences):
    assert run_campaign(make_loop, isolation, sequences) >= sequences


async def test_runs_of_every_ending_leave_the_process_as_it_was():
    before, after = await soak.many_runs(24)
    assert (after.threads, after.descriptors) == (before.threads, before.descriptors)
