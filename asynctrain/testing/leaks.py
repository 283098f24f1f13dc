"""Checking that a block leaves nothing running."""

import asyncio
import os
import threading
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from ..runtime.executor import run_once

# These thread pools belong to the loop or the process, so they may outlive the block.
_SHARED_THREADS = ("asyncio_", "uvloop_", "AnyIO worker")


@asynccontextmanager
async def no_leaks() -> AsyncIterator[None]:
    """Check that an `async with` block leaves no thread or task running.

    On Linux, child processes and open file descriptors count too. Nothing is checked if the block
    raises.

    Raises:
        AssertionError: Something was left behind. The message lists it.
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
    # Count sockets and pipes without their inode numbers, since a loop may replace its own.
    targets: Counter[str] = Counter()
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # The descriptor that listed the folder is already closed.
            target = os.readlink(descriptor).partition(":[")[0]
            targets[target] += 1
            held.append(f"descriptor of {target} #{targets[target]}")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"\nPPid:\t{os.getpid()}\n".encode() in (process / "status").read_bytes():
                held.append(f"process {process.name}")
    return held
