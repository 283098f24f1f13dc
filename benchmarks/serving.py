"""Serving while training.

The small MLP trains on one torch thread all the while, and callers send one row each. Both
`predict` and the predictor have `max_lag=10`, and the predictor has `max_batch=256`. Contenders
take turns of 1 s, between which training runs alone. Steady calls come every 2 ms.
"""

import asyncio
import time
from collections import defaultdict
from functools import partial

import numpy as np
import torch
from common import report, small_batches, small_recipe

from asynctrain import Orchestrator

SECONDS, ROUNDS, ROW = 1.0, 7, torch.randn(1, 64)


async def callers(count, call):
    """Each sends its next call when it has its answer. Returns how many were answered."""
    until = time.perf_counter() + SECONDS

    async def caller():
        answers = 0
        while time.perf_counter() < until:
            await call(ROW)
            answers += 1
        return answers

    return sum(await asyncio.gather(*(caller() for _ in range(count))))


async def steady(call, rate=500):
    began = time.perf_counter()
    async with asyncio.TaskGroup() as calls:
        for number in range(int(rate * SECONDS)):
            await asyncio.sleep(began + number / rate - time.perf_counter())
            calls.create_task(call(ROW))
    return rate * SECONDS


async def measure(isolation):
    """For each contender, the calls answered and the steps made in a second of each round."""
    orchestrator = Orchestrator(small_recipe(), device="cpu", threads=1, isolation=isolation)
    async with orchestrator.open_run(small_batches(10_000), max_steps=10**9) as run:
        predict, predictor = partial(run.predict, max_lag=10), run.predictor(max_batch=256)
        patient = run.predictor(max_wait=0.02)
        contenders = {
            "nobody": lambda: asyncio.sleep(SECONDS, 0),
            "256 predictor": lambda: callers(256, predictor),
            "256 predict": lambda: callers(256, predict),
            "1 predictor": lambda: callers(1, predictor),
            "1 predict": lambda: callers(1, predict),
            "steady": lambda: steady(predictor),
            "patient": lambda: steady(patient),
        }
        calls, steps = defaultdict(list), defaultdict(list)
        for _ in range(ROUNDS + 1):
            for name, contender in contenders.items():
                await run.predict(ROW)  # This brings `run.step` up to date.
                step, began = run.step, time.perf_counter()
                answers = await contender()
                await run.predict(ROW)
                seconds = time.perf_counter() - began
                calls[name].append(answers / seconds)
                steps[name].append((run.step - step) / seconds)
    return ({name: np.array(each[1:]) for name, each in kind.items()} for kind in (calls, steps))


if __name__ == "__main__":
    for isolation in ("thread", "process"):
        calls, steps = asyncio.run(measure(isolation))
        many, kept = calls["256 predictor"], steps["256 predictor"] / steps["nobody"]
        report(
            f"Answers a second to 256 callers, with `isolation={isolation}`", many, form="{:,.0f}"
        )
        report("Against `predict`", many / calls["256 predict"], at_least=10, form="{:.1f}")
        report(
            "The speed that training keeps", kept, at_least=0.5 if isolation == "process" else None
        )
        alone = calls["1 predict"] / calls["1 predictor"]
        report("A lone caller's wait, against `predict`", alone, at_most=1.1)
        kept, least = steps["steady"] / steps["nobody"], 0.85 if isolation == "process" else 0.7
        report("The speed that training keeps at 500 calls a second", kept, at_least=least)
        report("The same with `max_wait=0.02`", steps["patient"] / steps["nobody"])
