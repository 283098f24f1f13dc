"""Workers that come and go.

Two workers of `asynctrain serve --staleness 2` learn Fashion-MNIST, with `every=20`. Calm periods
of 15 s alternate with periods that open with a kill and a restart of one of them.
"""

import asyncio
import itertools
import multiprocessing
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from common import report

from asynctrain import Arrays, Orchestrator, Recipe, accuracy, supervised
from asynctrain_plugins import ParameterServerHook, RemoteServer

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from fashion_mnist import load, mlp

ROUNDS, SECONDS = 7, 15
RECIPE = Recipe(
    model=mlp,
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), 3e-4),
    loss=supervised(F.cross_entropy, metrics={"accuracy": accuracy}),
)


def open_run(address):
    sync = ParameterServerHook(RemoteServer(address), every=20)
    train = Arrays(*load("train"), batch_size=64, shuffle=True)
    orchestrator = Orchestrator(RECIPE, device="cpu", threads=1, plugins=[sync])
    return orchestrator.open_run(train, max_steps=10**9)


def victim(address, is_training):
    async def train():
        async with open_run(address) as run:
            await run.wait_for_step(100)
            is_training.set()
            await run.wait()

    asyncio.run(train())


async def survive(address):
    """Periods of calm alternate with periods that open with a kill and a restart."""
    spawn, steps = multiprocessing.get_context("spawn"), []

    def start():
        is_training = spawn.Event()
        (process := spawn.Process(target=victim, args=(address, is_training), daemon=True)).start()
        return process, is_training

    async with open_run(address) as run:
        other, is_training = start()
        await asyncio.to_thread(is_training.wait)
        for is_calm in itertools.islice(itertools.cycle([True, False]), 2 * ROUNDS):
            before = run.step
            if not is_calm:
                other.kill()
                other, is_training = start()
            await asyncio.sleep(SECONDS)
            assert is_training.is_set(), "the other worker has not come back"
            steps.append(run.step - before)
        other.kill()
    test = Arrays(*load("t10k"), batch_size=1000)
    scores = await Orchestrator(RECIPE).evaluate(test, model=(await run.wait()).model)
    ratios = [churn / calm for calm, churn in zip(steps[::2], steps[1::2], strict=True)]
    report("The rate that the other worker keeps", ratios, at_least=0.9)
    report("Test accuracy at the end", [scores["accuracy"]], at_least=0.85)


if __name__ == "__main__":
    torch.set_num_threads(1)
    command = [Path(sys.executable).with_name("asynctrain"), "serve", "--staleness", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            asyncio.run(survive(server.stdout.readline().split()[-1].decode()))
        finally:
            server.terminate()
