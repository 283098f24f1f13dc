"""A long run.

The small MLP with an observer, a validation every 100 steps, and a subscriber that never reads.
"""

import asyncio
import resource

from common import report, resident_mb, small_batches, small_recipe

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
    growth = resident[200_000] - resident[20_000]
    report("Resident MB gained from step 20,000 to 200,000", [growth], at_most=20, form="{:.1f}")
