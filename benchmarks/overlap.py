"""Waiting and training at once.

All on one torch thread. The stream has 150 batches for the CNN, and sleeps before each for as long
as a step takes. The DataLoader has no workers, and its dataset sleeps as long for each batch, of
which there are 150 for the CNN and 1,500 for the small MLP. The bare reading thread uses none of
asynctrain, and hands batches to a plain loop through a queue. The runs are of the small MLP, with
300 steps each, gathered on one loop or awaited one after another.
"""

import asyncio
import time
from queue import SimpleQueue
from threading import Thread

import torch
import torch.nn.functional as F
from common import cnn_batches, cnn_recipe, interleave, plain, report, small_batches, small_recipe
from torch.utils.data import DataLoader, Dataset

from asynctrain import Orchestrator

BATCHES, RUNS, STEPS = 150, 32, 300


async def slowly(batches, seconds):
    for batch in batches:
        await asyncio.sleep(seconds)
        yield batch


async def fetch_and_step(source):
    recipe = cnn_recipe()
    model = recipe.model()
    optimizer = recipe.optimizer(model)
    async for x, y in source:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def stream():
    batches, orchestrator = cnn_batches(BATCHES), Orchestrator(cnn_recipe(), device="cpu")
    for _ in range(2):
        started = time.perf_counter()
        asyncio.run(fetch_and_step(slowly(batches, 0)))
    step = (time.perf_counter() - started) / BATCHES
    contenders = {
        "ours": lambda: asyncio.run(orchestrator.fit(slowly(batches, step))),
        "in turn": lambda: asyncio.run(fetch_and_step(slowly(batches, step))),
    }
    times = interleave(contenders, 7)
    name = "A stream that waits as long as a step, against fetching and stepping in turn"
    report(name, times["ours"] / times["in turn"], at_most=0.55)


class Sleepy(Dataset):
    def __init__(self, batches, seconds):
        self.batches, self.seconds = batches, seconds

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.batches[index]


def read_ahead(source):
    queue = SimpleQueue()

    def read():
        for batch in source:
            queue.put(batch)
        queue.put(None)

    Thread(target=read).start()
    return iter(queue.get, None)


def loader(name, recipe, batches):
    for _ in range(2):
        started = time.perf_counter()
        plain(batches, recipe=recipe)
    source = DataLoader(Sleepy(batches, (time.perf_counter() - started) / len(batches)), None)
    contenders = {
        "ours": lambda: asyncio.run(Orchestrator(recipe, device="cpu").fit(source)),
        "plain": lambda: plain(source, recipe=recipe),
        "bare": lambda: plain(read_ahead(source), recipe=recipe),
    }
    times = interleave(contenders, 7)
    title = f"A DataLoader that takes as long as {name}'s step, against a plain loop"
    report(title, times["ours"] / times["plain"], at_most=0.6)
    report("The same with a bare reading thread", times["bare"] / times["plain"])


def many_runs():
    batches, orchestrator = small_batches(STEPS), Orchestrator(small_recipe(), device="cpu")

    async def at_once():
        await asyncio.gather(*(orchestrator.fit(batches) for _ in range(RUNS)))

    async def in_turn():
        for _ in range(RUNS):
            await orchestrator.fit(batches)

    times = interleave({each: lambda f=each: asyncio.run(f()) for each in (at_once, in_turn)}, 9)
    name = f"{RUNS} small runs at once, against the same in turn"
    report(name, times[at_once] / times[in_turn], at_most=1.2)


if __name__ == "__main__":
    torch.set_num_threads(1)
    stream()
    loader("the CNN", cnn_recipe(), cnn_batches(BATCHES))
    loader("the small MLP", small_recipe(), small_batches(10 * BATCHES))
    many_runs()
