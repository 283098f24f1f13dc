"""A parameter server under TLS.

The server and each worker are processes in a new network namespace, with one torch thread each. A
round of 25M floats has a step that only adds to them. For the link, `tc` limits the loopback
interface to 1 Gbit/s, and a sync is a step with it less a step without. Flower 1.42 runs FedAvg
through `start_server`, with the same two workers and no limit. The other rows have 100,000 floats,
and workers that are threads of one process. For memory, each of four leaves after 25 syncs.
"""

import asyncio
import json
import logging
import multiprocessing
import secrets
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import structlog
import torch
from common import report, resident_mb
from jobs import enter_a_namespace
from torch import nn

from asynctrain import Loss, Recipe, Trainer, get_logger
from asynctrain_plugins import ParameterServer, ParameterServerHook, RemoteServer
from asynctrain_plugins.parameter_server.messages import JoinRequest, Payload, Push
from asynctrain_plugins.remote.client import RemoteSession

LARGE, SMALL, ROUNDS = 25 * 10**6, 10**5, 5
SPAWN, HERE = multiprocessing.get_context("spawn"), Path(__file__).parent


def serve(line, token, min_workers):
    """It answers each message with its memory, its CPU time and its loop's longest delay."""

    async def main():
        async with ParameterServer(min_workers=min_workers).serve(token=token) as address:
            line.send(address)
            delay = 0.0
            while True:
                began = time.perf_counter()
                await asyncio.sleep(0.005)
                delay = max(delay, time.perf_counter() - began - 0.005)
                if line.poll() and line.recv():
                    line.send((resident_mb(), time.process_time(), delay))

    torch.set_num_threads(1)
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    asyncio.run(main())


@contextmanager
def served(min_workers=1):
    (ours, theirs), token = SPAWN.Pipe(), secrets.token_urlsafe()
    (process := SPAWN.Process(target=serve, args=(theirs, token, min_workers))).start()
    try:
        yield RemoteServer(ours.recv(), token), lambda: (ours.send(True), ours.recv())[1]
    finally:
        process.kill()
        process.join()


def steps(remote):
    """The seconds of each, but for the first."""

    async def main():
        recipe = Recipe(
            model=lambda: nn.ParameterList([torch.zeros(LARGE)]),
            optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
            loss=lambda model, x: Loss(model[0].sum(), 1),
        )
        marks, plugins = [], [ParameterServerHook(remote)] if remote else []
        async with Trainer(recipe, plugins=plugins, threads=1) as trainer:
            for _ in range(ROUNDS + 1):
                await trainer.feed(torch.ones(1))
                marks.append(time.perf_counter())
        return np.diff(marks)

    return asyncio.run(main())


def flower():
    python, address = HERE.parent / ".venv/flower/bin/python", "localhost:7000"
    with tempfile.TemporaryDirectory() as folder:
        request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem"
        names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
        subprocess.run([*request.split(), *names], cwd=folder, check=True, capture_output=True)

        def start(role):
            command = [python, HERE / "flower_peer.py", role, address, folder, LARGE, ROUNDS]
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            environment = {"FLWR_TELEMETRY_ENABLED": "0", "HOME": folder}
            return subprocess.Popen(map(str, command), env=environment, **options)

        server = start("server")
        while server.poll() is None:
            with suppress(OSError), socket.create_connection(("localhost", 7000)):
                break
            time.sleep(0.1)
        with start("client"), start("client"):
            return np.array(json.loads(server.communicate()[0].splitlines()[-1]))


def sync(remote, count):
    name, flat = secrets.token_hex(4), torch.zeros(SMALL)
    session = RemoteSession(remote, None, get_logger())
    own = {"replica": 0, "size": flat.nbytes, "forms": {}, "frozen": {}, "shapes": {"w": [SMALL]}}
    session.join(JoinRequest(run=name, name=name, **own), lambda: Payload(dense=flat))
    for number in range(count):
        session.push(Push(dense=flat, weight=1, is_last=number == count - 1))
        while session.pull(False) is None:
            pass
    session.leave()


def together(remote, workers, *counts):
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(sync, [remote] * len(counts), counts))


def seconds_for_a_push(workers):
    """Of the server's CPU."""
    with served(workers) as (remote, ask):
        marks = [ask()[1]]
        for _ in range(ROUNDS):
            together(remote, workers, *[25] * workers)
            marks.append(ask()[1])
    return np.diff(marks) / (25 * workers)


if __name__ == "__main__":
    enter_a_namespace()
    with served(2) as (remote, ask), ProcessPoolExecutor(2, SPAWN) as pool:
        ours, _ = pool.map(steps, [remote] * 2)
        delay = ask()[2]
    report("A round of two workers, in seconds", ours)
    report("Flower's round against that", flower() / ours, at_least=2)
    report("The longest delay of the server's event loop, in ms", [1000 * delay], form="{:.0f}")
    with served() as (remote, ask):
        together(remote, 4, *[25] * 16)
        before = ask()[0]
        together(remote, 4, *[25] * 64)
        report(
            "The server's memory after 2,000 syncs, against 400", [ask()[0] / before], at_most=1.02
        )
    few, many = seconds_for_a_push(4), seconds_for_a_push(40)
    report("Its time for a push with 40 workers, against 4", many / few, at_most=1)
    limit = "tc qdisc add dev lo root tbf rate 1gbit burst 1mb latency 100ms"
    subprocess.run(limit.split(), check=True)
    with served() as (remote, _):
        seconds = steps(remote) - np.median(steps(None))
    report(
        "A sync at 1 Gbit/s, against its bytes' time", seconds / (64 * LARGE / 1e9), at_most=1.15
    )
