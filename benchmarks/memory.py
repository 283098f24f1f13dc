"""Resident memory after 200,000 steps against that after 20,000, in one run. Linux only."""

import asyncio
import resource
import sys

from common import resident_mb, small_batches, small_recipe

from asynctrain import Orchestrator, PostUpdate, StepEnded, Validation, hook, observer

resident = {}


@hook(StepEnded, every=20_000)
def measure(event, ctx):
    resident[event.step] = resident_mb()


@observer(PostUpdate)
async def watch(event, ctx):
    pass


async def main():
    batches = small_batches(500)
    orchestrator = Orchestrator(small_recipe(), device="cpu", threads=1, plugins=[measure, watch])
    validation = Validation(batches[:4], every=100)
    async with orchestrator.open_run(batches, validation, max_steps=200_000) as run:
        unread = run.events()  # A reader that never reads must not make memory grow either.
        await run.wait()
        await unread.aclose()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))
    asyncio.run(main())
    early, late = resident[20_000], resident[200_000]
    met = abs(late - early) <= 20
    print(f"resident: {early:.1f} MB, then {late:.1f} MB; within 20: {'met' if met else 'MISSED'}")
    sys.exit(not met)
