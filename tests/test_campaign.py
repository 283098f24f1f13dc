"""A seeded sample of `make soak`."""

import asyncio

import pytest
import soak
import uvloop
from agent_campaign import run_agent_campaign
from campaign import run_campaign
from children import forked_script
from folder_campaign import run_folder_campaign
from hostile_campaign import run_hostile_campaign
from job_campaign import run_job_campaign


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


def test_they_hold_in_a_job_that_is_sharded_or_not(children, tmp_path):
    assert run_job_campaign(children, range(2), tmp_path) == 2


def test_what_is_saved_stays_saved_when_two_runs_share_a_folder(children, tmp_path, s3_port):
    counts = run_folder_campaign(children, range(6), tmp_path, s3_port)
    assert counts["sequences"] == 6 and all(counts[n] for n in ("stalled", "killed", "refused"))


@pytest.mark.parametrize(
    ("isolation", "seed"), [*(("thread", seed) for seed in range(5)), ("process", 5)]
)
async def test_a_hostile_client_does_no_harm_to_an_honest_one(isolation, seed):
    counts = await run_hostile_campaign(seed, isolation)
    assert counts["trained"] == counts["answered"] and counts["refused"] and counts["cancelled"]


@pytest.mark.parametrize("seed", range(3))
async def test_each_completion_is_of_one_version_whatever_happens_to_the_run(seed):
    assert await run_agent_campaign(seed) > 0


def test_they_hold_on_the_simulated_device():
    done = forked_script(soak.__file__, "--loop", "asyncio", "--seed", 0, "--simulated", 5)
    assert done.returncode == 0 and "5 sequences on the simulated device" in done.stdout, (
        done.stderr
    )


async def test_runs_of_every_ending_leave_the_process_as_it_was():
    before, after = await soak.many_runs(24)
    assert (after.threads, after.descriptors) == (before.threads, before.descriptors)
