"""Checking that a block leaves nothing running."""

import asyncio
import os
import threading
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from ..runtime.executor import run_once

# Pools that belong to the loop or the process, and rightly outlive whoever first used them.
_SHARED_THREADS = ("asyncio_", "uvloop_", "AnyIO worker")


@asynccontextmanager
async def no_leaks() -> AsyncIterator[None]:
    """Raise AssertionError if the block leaves a thread or a task behind.

    On Linux, child processes and open descriptors count too.
    """
    before = await _census()
    yield
    left = [name for thing, name in (await _census()).items() if thing not in before]
    if left:
        raise AssertionError(f"left behind: {', '.join(sorted(left))}")


async def _census() -> dict[object, str]:
    found: dict[object, str] = {
        task: f"task {task.get_name()}"
        for task in asyncio.all_tasks()
        if task is not asyncio.current_task()
    }
    for thread in threading.enumerate():
        if not thread.name.startswith(_SHARED_THREADS):
            found[thread] = f"thread {thread.name}"
    return found | {name: name for name in await run_once(_held_by_the_process)}


def _held_by_the_process() -> list[str]:
    held = []
    # Sockets and pipes are counted, not named: a loop may trade its own for new ones.
    targets: Counter[str] = Counter()
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # The one that listed the folder has gone.
            target = os.readlink(descriptor).partition(":[")[0]
            targets[target] += 1
            held.append(f"descriptor of {target} #{targets[target]}")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"\nPPid:\t{os.getpid()}\n".encode() in (process / "status").read_bytes():
                held.append(f"process {process.name}")
    return held
