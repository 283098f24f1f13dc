"""The cost of a step.

The small MLP on one torch thread, in rounds of 2,500 steps with start-up included. Each observer
and hook is checked to have seen every step. The batches come from a list, or from a shuffling
DataLoader without workers. Ignite uses `create_supervised_trainer`, and Lightning `barebones=True`.
The bare rows use none of asynctrain. In one, a plain loop on a thread waits for a coroutine after
each step, with `run_coroutine_threadsafe`. In the other, a second thread reads 16 batches at a time
while the loop waits.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import torch
from common import interleave, plain, report, small_batches, small_recipe
from peers import ignite_fit, lightning_fit
from torch.utils.data import DataLoader, Dataset, TensorDataset

from asynctrain import Orchestrator, PostUpdate, hook, observer

STEPS, ROUNDS = 2500, 15


class Rows(Dataset):
    def __init__(self, rows):
        self.x, self.y = torch.randn(rows, 64), torch.randint(10, (rows,))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def bare_hook(batches):
    async def hook():
        pass

    async def main():
        loop = asyncio.get_running_loop()
        await asyncio.to_thread(
            plain,
            batches,
            after_a_step=lambda: asyncio.run_coroutine_threadsafe(hook(), loop).result(),
        )

    asyncio.run(main())


def bare_reader(batches):
    def in_turns(iterator):
        with ThreadPoolExecutor(1) as pool:
            while group := pool.submit(list, islice(iterator, 16)).result():
                yield from group

    plain(in_turns(iter(batches)))


def ours(batches, decorate=observer, is_async=True, seed=None):
    steps = []

    def note(event, ctx):
        steps.append(event.step)

    async def note_on_the_loop(event, ctx):
        steps.append(event.step)

    plugins = [decorate(PostUpdate)(note_on_the_loop if is_async else note)]
    orchestrator = Orchestrator(small_recipe(), device="cpu", threads=1, plugins=plugins, seed=seed)
    asyncio.run(orchestrator.fit(batches))
    assert steps == list(range(1, len(batches) + 1)), "events were lost"


def compare(source, title, rows):
    rows = {"plain": (plain, None)} | rows
    rows["Ignite"] = (partial(ignite_fit, small_recipe()), None)
    rows["Lightning"] = (partial(lightning_fit, small_recipe()), None)
    times = interleave({name: partial(fit, source) for name, (fit, _) in rows.items()}, ROUNDS)
    theirs = times.pop("plain")
    report(f"A plain step {title}, in ms", theirs / STEPS * 1e3, form="{:.3f}")
    for name, seconds in times.items():
        report(f"Against its time: {name}", seconds / theirs, at_most=rows[name][1])
    return times


if __name__ == "__main__":
    torch.set_num_threads(1)
    from_a_list = {
        "asynctrain with an async observer": (ours, 1.05),
        "the same with `seed=`": (partial(ours, seed=0), None),
        "asynctrain with a plain hook": (partial(ours, decorate=hook, is_async=False), 1.10),
        "asynctrain with an async hook": (partial(ours, decorate=hook), 1.5),
        "a bare thread and future": (bare_hook, None),
    }
    times = compare(small_batches(STEPS), "from a list", from_a_list)
    ratios = times["asynctrain with an async hook"] / times["a bare thread and future"]
    report("The async hook against the bare thread and future", ratios, at_most=1.15)
    rows, name = Rows(32 * STEPS), "asynctrain with an async observer"
    loader = DataLoader(TensorDataset(rows.x, rows.y), 32, shuffle=True)
    compare(loader, "from a DataLoader over a `TensorDataset`", {name: (ours, 1.1)})
    contenders = {name: (ours, 1.05), "a bare reading thread": (bare_reader, None)}
    compare(
        DataLoader(rows, 32, shuffle=True), "from a DataLoader over a Python dataset", contenders
    )
