"""A hyperparameter search on one loop: a few runs at a time, with the losing ones stopped early."""

import asyncio
import itertools
from collections import defaultdict
from dataclasses import replace
from statistics import median

import torch
from digits import RECIPE, load

from asynctrain import NonFiniteError, Orchestrator, Result, Validation, ValidationEnded, hook

AT_ONCE, STEPS, RUNG = 4, 600, 100
GRID = list(itertools.product([1e-2, 1e-5, 1e-3, 1e-4, 1e-1, 1.0], [0.0, 0.1, 1.0, 10.0]))


async def main() -> None:
    train, held_out = load()
    validation = Validation(held_out.source, every=RUNG, background=False)
    slots, losses_at = asyncio.Semaphore(AT_ONCE), defaultdict(list)

    @hook(ValidationEnded)
    async def stop_if_losing(event, ctx) -> None:
        """The median rule. Async hooks share the loop, so `losses_at` needs no lock."""
        rivals, loss = losses_at[event.step], event.metrics["loss"]
        if event.step < STEPS and len(rivals) >= AT_ONCE and not loss <= median(rivals):
            ctx.stop("worse than the median")
        rivals.append(loss)

    async def trial(lr: float, decay: float) -> Result | None:
        def optimizer(model):
            return torch.optim.AdamW(model.parameters(), lr, weight_decay=decay)

        recipe = replace(RECIPE, optimizer=optimizer)
        async with slots:
            orchestrator = Orchestrator(recipe, threads=1, plugins=[stop_if_losing], seed=0)
            try:
                return await orchestrator.fit(train, validation, max_steps=STEPS)
            except NonFiniteError:
                print(f"lr {lr:<6} decay {decay:<4}  diverged")
                return None

    async with asyncio.TaskGroup() as group:  # Any other failure, or Ctrl-C, ends all the runs.
        trials = {point: group.create_task(trial(*point)) for point in GRID}
    results = {point: task.result() for point, task in trials.items() if task.result()}
    for (lr, decay), result in results.items():
        scores = "  ".join(f"{name} {value:.3f}" for name, value in result.metrics.items())
        print(f"lr {lr:<6} decay {decay:<4}  {scores}  {result.reason} at step {result.steps}")
    (lr, decay), best = min(results.items(), key=lambda each: each[1].metrics["loss"])
    print(f"best: lr {lr}, decay {decay}, with held-out accuracy {best.metrics['accuracy']:.4f}")


if __name__ == "__main__":
    asyncio.run(main())
