import asyncio
import gc
from collections import Counter

import pytest
import stores
import structlog
import torch
import torch._dynamo  # Or whichever test first made an optimizer would import it on its loop.
import uvloop
from blockbuster import blockbuster_ctx
from children import Children, ForkedProcess
from helpers import scalar_recipe
from hypothesis import settings

from asynctrain import Orchestrator
from asynctrain.testing import no_leaks

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_asyncio_loop_factories(config, item):
    loops = {"asyncio": asyncio.new_event_loop}
    if item.get_closest_marker("both_loops"):
        loops["uvloop"] = uvloop.new_event_loop
    return loops


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    counts = Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            if counts[test := item.nodeid.partition("[")[0]] % sampled.args[0]:
                item.add_marker(pytest.mark.slow)
            counts[test] += 1


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Or each full collection would walk torch, transformers and all the tests.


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


@pytest.fixture(autouse=True)
def _fork_isolated_runs(request, monkeypatch, _fork_server):
    if not request.node.get_closest_marker("fresh_child"):
        monkeypatch.setattr("asynctrain.isolation.host.ChildProcess", ForkedProcess)


@pytest.fixture(params=["thread", "process"])
def isolation(request):
    return request.param


@pytest.fixture
def orchestrate(isolation):
    """Makes an Orchestrator, in each isolation in turn."""

    def make(recipe=None, **options):
        return Orchestrator(recipe or scalar_recipe(), device="cpu", isolation=isolation, **options)

    return make


@pytest.fixture(scope="session")
def _fork_server():
    Children.warm_up()


@pytest.fixture
def children(_fork_server, _neither_blocks_nor_leaks):
    with Children() as made:
        yield made


@pytest.fixture(scope="session")
def s3_port():
    with stores.s3_server() as port:
        yield port


@pytest.fixture
def bucket(s3_port, children):
    """The URL of an empty folder on a real S3 server, which this test's children can reach."""
    children.environment |= stores.environment(s3_port)
    return f"s3://{stores.make_bucket(s3_port)}/run"


@pytest.fixture
def logs():
    """What is logged during the test, as dicts."""
    with structlog.testing.capture_logs() as entries:
        yield entries
    structlog.reset_defaults()
