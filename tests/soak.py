"""The fault campaign at length, and then many runs in one process. Linux only.

asyncio's loop and uvloop each get a process, half of the sequences, and all of the runs.
"""

import argparse
import asyncio
import gc
import itertools
import os
import resource
import secrets
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import stores
import structlog
import uvloop
from agent_campaign import run_agent_campaign
from campaign import run_campaign, run_on_the_simulated_device
from children import Children
from folder_campaign import run_folder_campaign
from helpers import Boom
from hostile_campaign import run_hostile_campaign
from job_campaign import run_job_campaign
from scenarios import BLAMED, SAVE_EVERY, SOURCES, SYNCS, Scenario, X

from asynctrain import StateError
from asynctrain_plugins import Checkpointer

LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
RARELY = 20  # One sequence in so many is of each slow kind: in a child, in a job, on a device.
BETWEEN_RESTARTS = 50  # Each killed process keeps descriptors open until its `Children` close.
MEGABYTES, OBJECTS = 10, 1000


class Census(NamedTuple):
    threads: int
    descriptors: int
    objects: int
    megabytes: float


def census():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Census(
        threading.active_count(),
        len(os.listdir("/proc/self/fd")),
        len(gc.get_objects()),
        round(pages * resource.getpagesize() / 1e6, 1),
    )


async def one_run(number, sync, source, fault):
    replicas = 1 if sync == "none" else 2
    source = "list" if "rollouts" in source and sync in ("stale", "unbounded") else source
    choices = {"background": bool(number % 2), "is_custom": number % 3 == 0}
    scenario = Scenario(
        "thread", "plain", replicas, sync, source, 1, fault=fault, call=2, **choices
    )
    with tempfile.TemporaryDirectory() as folder, suppress(Boom, OSError, StateError):
        saver = Checkpointer(Path(folder, "saved"), every=SAVE_EVERY)
        orchestrator, arguments = scenario.make(folder, plugins=[saver])
        async with (
            asyncio.timeout(None) as limit,
            orchestrator.open_run(**arguments, max_steps=6) as run,
        ):
            await run.wait_for_step(1)
            await run.predict(X)
            if number % 3 == 0:
                limit.reschedule(0)
            if number % 3 < 2:
                await run.wait()


async def many_runs(count):
    """They finish, stop, fail and are cancelled. Returns a census after a fifth, and at the end."""
    kinds = map(itertools.cycle, (SYNCS, list(SOURCES)[:-1], [None, *BLAMED]))
    for number, kind in enumerate(itertools.islice(zip(*kinds, strict=False), count)):
        if number == count // 5:
            before = census()
        await one_run(number, *kind)
    return before, census()


def drop(*entry):
    raise structlog.DropEvent


def soak(loop, sequences, runs, seed):
    resource.setrlimit(resource.RLIMIT_DATA, (6 * 2**30, 6 * 2**30))
    Children.warm_up()
    few = sequences // RARELY
    for isolation, share in {"thread": sequences - 3 * few, "process": few}.items():
        done = run_campaign(LOOPS[loop], isolation, share, seed) if share else 0
        print(f"{loop}: {done} sequences with isolation={isolation!r} passed", flush=True)
    with Children() as children, tempfile.TemporaryDirectory() as folder:
        done = run_job_campaign(children, range(seed * few, (seed + 1) * few), folder)
        print(f"{loop}: {done} sequences in a job passed", flush=True)
    with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
        for each in range(seed * few, (seed + 1) * few):
            runner.run(run_hostile_campaign(each))
        print(f"{loop}: {few} sequences with a hostile client passed", flush=True)
        for each in range(seed * few, (seed + 1) * few):
            runner.run(run_agent_campaign(each))
        print(f"{loop}: {few} sequences with an agent passed", flush=True)
        before, after = runner.run(many_runs(runs))
    print(f"{loop}: after {runs // 5} runs {before}, and after {runs} {after}")
    assert (after.threads, after.descriptors) == (before.threads, before.descriptors)
    assert after.objects - before.objects < OBJECTS
    assert after.megabytes - before.megabytes < MEGABYTES
    if few:  # torch takes a new back end only before a process's first backward pass.
        alone = [f"--loop={loop}", f"--simulated={few}", f"--seed={seed}"]
        subprocess.run([sys.executable, __file__, *alone], check=True)


def on_shared_folders(sequences, seed):
    Children.warm_up()
    for first in range(seed * sequences, (seed + 1) * sequences, BETWEEN_RESTARTS):
        seeds = range(first, min(first + BETWEEN_RESTARTS, (seed + 1) * sequences))
        with (
            Children() as children,
            tempfile.TemporaryDirectory() as root,
            stores.s3_server() as s3,
        ):
            counts = run_folder_campaign(children, seeds, root, s3)
        print(f"two runs on one folder passed: {dict(counts)}", flush=True)


def on_the_device(loop, sequences, seed):
    done = run_on_the_simulated_device(LOOPS[loop], sequences, seed)
    print(f"{loop}: {done} sequences on the simulated device passed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=2000)
    parser.add_argument("--shared", type=int, default=500, help="those of two runs on one folder")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--loop", choices=LOOPS, help="do this loop's half alone")
    parser.add_argument("--simulated", type=int, help="do only so many on the simulated device")
    options = parser.parse_args()
    structlog.configure(processors=[drop])
    if options.simulated:
        on_the_device(options.loop or "asyncio", options.simulated, options.seed)
    elif options.loop:
        seed = 2 * options.seed + (options.loop == "uvloop")
        on_shared_folders(options.shared // 2, seed)
        if options.sequences:
            soak(options.loop, options.sequences // 2, options.runs, seed)
    else:
        print(f"--seed {options.seed}", flush=True)
        command = [sys.executable, *sys.argv, "--seed", str(options.seed), "--loop"]
        halves = [subprocess.Popen([*command, name]) for name in LOOPS]
        sys.exit([half.wait() for half in halves] != [0, 0])
