"""Partitions.

Rows of 64 float32 features and a label, and 8 workers. Time runs from `open_run` to `DataReady`.
A peak is the rise in resident memory during a `fit`, in a new process. The window is 4 parts of
10 MB, and its peak includes 16 prefetched batches of 1 MB. Speed is a shuffled pass over 64,000
loaded rows at batch 32, against a DataLoader over a `TensorDataset`, on one torch thread.
"""

import asyncio
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from common import peak_mb, report, resident_mb, small_recipe
from torch.utils.data import DataLoader, TensorDataset

from asynctrain import Arrays, DataReady, Orchestrator, Partitions

ROW_BYTES = 64 * 4 + 8


def make_part(rows):
    return np.full((rows, 64), 0.5, dtype="float32"), np.arange(rows) % 10


def make_tensors(rows):
    return torch.full((rows, 64), 0.5), torch.arange(rows) % 10


def orchestrator():
    return Orchestrator(small_recipe(), device="cpu", threads=1)


def sleep_then_load(rows):
    time.sleep(0.5)
    return make_part(rows)


async def wait_then_load(rows):
    await asyncio.sleep(0.5)
    return make_part(rows)


async def seconds_until_ready(load):
    source = Partitions([1000] * 8, load=load, batch_size=32, workers=8)
    began = time.perf_counter()
    async with orchestrator().open_run(source) as run:
        await anext(run.events(DataReady))
        return time.perf_counter() - began


def peak(parts, part_bytes, window, load=make_part):
    """How far resident memory rises in a run. For a new process, which has no peak yet."""
    resource.setrlimit(resource.RLIMIT_DATA, (6 * 2**30, 6 * 2**30))

    def fit(sizes, **options):
        source = Partitions(
            sizes, load=load, batch_size=4096, shuffle=True, workers=8, window=window
        )
        asyncio.run(orchestrator().fit(source, **options))

    fit([4096])
    before = resident_mb()
    fit([part_bytes // ROW_BYTES] * parts, max_steps=None if window else 1)
    return (peak_mb() - before) * 1e6


def peaks(*job):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["asynctrain", "torch._dynamo"])  # Seconds saved on each.
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        return [pool.submit(peak, *job).result() for _ in range(3)]


def seconds_for_a_pass(source):
    """From the first batch on, which leaves out the loading that a run does only once."""
    batches = iter(source)
    next(batches)
    began = time.perf_counter()
    rows = sum(labels.shape[0] for _, labels in batches)
    assert rows == 64_000 - 32
    return time.perf_counter() - began


def speedups():
    x, y = map(torch.from_numpy, make_part(64_000))
    parts, options = zip(x.chunk(8), y.chunk(8), strict=True), {"batch_size": 32, "shuffle": True}
    loader = DataLoader(TensorDataset(x, y), **options)
    ours = Arrays(x, y, **options), Partitions(parts, load=tuple, **options)
    rounds = [[seconds_for_a_pass(source) for source in (loader, *ours)] for _ in range(11)]
    return [[times[0] / times[n] for times in rounds] for n in (1, 2)]


def main():
    asyncio.run(orchestrator().fit([make_part(32)]))  # torch's first optimizer imports for long.
    for name, load in [("a plain", sleep_then_load), ("an async", wait_then_load)]:
        seconds = [asyncio.run(seconds_until_ready(load)) for _ in range(5)]
        report(f"Seconds for 8 parts that each wait 0.5 s, with {name} `load`", seconds, at_most=1)
    # Small parts, and torch's aligned ones, are those that malloc is slow to give back.
    for parts, load in [(8, make_part), (1000, make_part), (100, make_tensors)]:
        ratios = [each / 1e9 for each in peaks(parts, 10**9 // parts, None, load)]
        kind = "NumPy parts" if load is make_part else "tensors"
        report(f"Peak memory for 1 GB in {parts:,} {kind}, against its size", ratios, at_most=1.5)
    few, many = (np.array(peaks(parts, 10**7, 4)) for parts in (20, 200))
    report("Peak MB with a window, over 20 parts", few / 1e6, form="{:.0f}")
    report("Over 200 parts, against that", many / few, at_most=1.15)
    torch.set_num_threads(1)
    for name, ratios in zip(("Arrays", "Partitions"), speedups(), strict=True):
        report(f"Speed of `{name}` against a DataLoader", ratios, at_least=5, form="{:.1f}")


if __name__ == "__main__":
    main()
