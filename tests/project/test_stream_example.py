"""examples/stream.py, against a real Redis server."""

import asyncio
import json
import random
import runpy
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from children import forked_script, free_port
from helpers import ROOT, counted, tally_recipe
from redis import Redis

from asynctrain import list_checkpoints, load_checkpoint

EXAMPLE, SIZE = ROOT / "examples" / "stream.py", 2**16
BAD = [
    {"pixels": "[1,", "label": 1},
    {"pixels": "[1, 2]", "label": 1},
    {"pixels": json.dumps([0] + [float("nan")] * 63), "label": 1},
    {"pixels": json.dumps([0] * 64), "label": -100},
    {"label": 1},
]
# The example's own consumer, with a model whose weights show which messages it has been given.
LEARNER = f"""
import asyncio, pathlib, sys, time
sys.path[:0] = [{str(ROOT / "examples")!r}, {str(ROOT / "tests")!r}]
import helpers, stream

def loss(model, batch):
    time.sleep(0.01)
    pixels = batch[0].view(len(batch[0]), 64)
    return (model.weight[0, (pixels[:, 0] * 16).long()] * (1 + pixels[:, 1])).mean()

async def main(url, folder):
    async with stream.Redis.from_url(url) as redis:
        recipe = helpers.tally_recipe({SIZE}, loss=loss)
        await stream.learn(redis, pathlib.Path(folder), True, recipe)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def url(tmp_path):
    assert shutil.which("redis-server"), "install redis-server, or run `make test`"
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port := free_port())]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if "Ready to accept" in line)
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


def test_it_runs_as_its_header_says(url, tmp_path):
    assert "sent 1797" in forked_script(EXAMPLE, "send", "--url", url).stdout
    done = forked_script(EXAMPLE, "learn", "--url", url, "--until-empty", cwd=tmp_path)
    assert "1780 messages saved, 17 rejected" in done.stdout, done.stderr


def test_more_batches_may_wait_for_a_save_than_there_are_connections(url):
    async def many(redis):
        await asyncio.gather(*(redis.blpop(["absent"], 0.2) for _ in range(150)))
        served.append(True)

    served, example = [], runpy.run_path(EXAMPLE)
    example["main"].__globals__["send"] = many
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, example["main"]("send", url, None, False)).result()
    assert served


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kills", [1, pytest.param(30, marks=pytest.mark.slow)])
def test_no_message_is_lost_or_acknowledged_early_however_it_is_killed(url, kills, tmp_path):
    draw, good, bad, folder = random.Random(0), {}, set(), tmp_path / "saved"
    command = [sys.executable, "-c", LEARNER, url, folder]

    def on_disk():
        model = tally_recipe(SIZE).model()
        if list_checkpoints(folder):
            load_checkpoint(folder, model)
        return set(counted(model))

    def unacknowledged():
        (group,) = redis.xinfo_groups("digits")
        pending = redis.xpending_range("digits", "trainers", "-", "+", SIZE)
        new = redis.xrange("digits", b"(" + group["last-delivered-id"])
        return {each["message_id"] for each in pending} | {identifier for identifier, _ in new}

    with Redis.from_url(url) as redis:
        redis.xgroup_create("digits", "trainers", "0", mkstream=True)
        caught_in_between = 0
        for _ in range(kills):
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as learner:
                try:
                    assert "learning from" in learner.stdout.readline()
                    for _ in range(draw.randrange(2, 12)):
                        for _ in range(100):
                            pixels = json.dumps([number := len(good) + 1] + [0] * 63)
                            good[redis.xadd("digits", {"pixels": pixels, "label": 1})] = number
                        bad.add(redis.xadd("digits", draw.choice(BAD)))
                        time.sleep(draw.uniform(0, 0.15))  # This is the random moment.
                finally:
                    learner.kill()
            left = unacknowledged()
            assert {good[each] for each in good.keys() - left} <= on_disk()
            caught_in_between += bool(left)
        assert subprocess.run(command, stdout=subprocess.DEVNULL).returncode == 0
        assert on_disk() == set(good.values()) and not unacknowledged()
        assert sorted(each[b"id"] for _, each in redis.xrange("digits:rejected")) == sorted(bad)
        assert caught_in_between >= kills // 3
