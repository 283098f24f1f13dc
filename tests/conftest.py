import asyncio

import pytest
import structlog
import torch
import uvloop
from blockbuster import blockbuster_ctx
from hypothesis import settings

from asynctrain.testing import no_leaks

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_asyncio_loop_factories(config, item):
    loops = {"asyncio": asyncio.new_event_loop}
    if item.get_closest_marker("both_loops"):
        loops["uvloop"] = uvloop.new_event_loop
    return loops


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def _stay_on_the_cpu(request, monkeypatch):
    """Most tests compare with a loop on the CPU, so there device="auto" must not find a GPU."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(autouse=True)
async def _neither_blocks_nor_leaks():
    async with no_leaks():
        with blockbuster_ctx(["asynctrain", "asynctrain_plugins"]):
            yield


@pytest.fixture
def logs():
    """What is logged during the test, as dicts."""
    with structlog.testing.capture_logs() as entries:
        yield entries
    structlog.reset_defaults()
