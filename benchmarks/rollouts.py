"""Playing while training.

The CNN on one torch thread, in rounds of 100 updates. One worker makes a prediction and then
sleeps, so that a rollout takes as long as an update.
"""

import asyncio
import time

from common import cnn_batches, cnn_recipe, interleave, report

from asynctrain import Orchestrator, Rollouts

UPDATES, (BATCH,) = 100, cnn_batches(1)


def fit(source):
    orchestrator = Orchestrator(cnn_recipe(), device="cpu", threads=1)
    return asyncio.run(orchestrator.fit(source, max_steps=UPDATES))


async def play(policy):
    until = time.perf_counter() + SECONDS
    await policy.predict(BATCH[0][:1])
    await asyncio.sleep(until - time.perf_counter())
    return BATCH


if __name__ == "__main__":
    fit([BATCH])
    SECONDS = fit([BATCH]).timings.computing / UPDATES
    contenders = {n: lambda n=n: fit(Rollouts(play, max_staleness=n)) for n in (0, 1)}
    times = interleave(contenders, 7)
    report("An update, in ms", [SECONDS * 1e3], form="{:.1f}")
    report("Updates a second with `max_staleness=1`, against 0", times[0] / times[1], at_least=1.8)
