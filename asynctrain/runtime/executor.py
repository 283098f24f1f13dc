"""A thread of a run's own, which does jobs in order for the coroutines that await them."""

import asyncio
import contextvars
import math
import queue
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import anyio

from ..errors import StateError, blame
from ..signals import Election, Latch

T = TypeVar("T")


class Executor:
    """The thread starts with the first job. `around()` is entered on it for each job."""

    def __init__(self, name: str) -> None:
        self.around: Callable[[], AbstractContextManager[object]] = nullcontext
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.closed = False
        self._finished = Latch()
        # A daemon, so that one that had to be abandoned cannot keep the process alive.
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    def submit(self, function: Callable[..., T], /, *args: Any) -> Election[T]:
        """Queue a job, with the caller's context variables, and return the signal of its end."""
        if self.closed:
            raise StateError(f"the thread {self._thread.name} has ended with its run")
        outcome: Election[T] = Election()
        job = partial(function, *args)
        self._jobs.put(partial(contextvars.copy_context().run, self._do, job, outcome))
        if self._thread.ident is None:
            self._thread.start()
        return outcome

    async def run(self, function: Callable[..., T], /, *args: Any) -> T:
        """Do a job. Cancelling the caller leaves the job to finish: `close` waits for it."""
        return await self.submit(function, *args).wait()

    async def close(self, patience: float = math.inf) -> bool:
        """Wait, whatever cancels the caller, for the thread to end. False if it was abandoned."""
        self.closed = True
        self._jobs.put(None)
        deadline = anyio.current_time() + patience
        while self._thread.is_alive() and anyio.current_time() < deadline:
            with (
                suppress(asyncio.CancelledError),
                anyio.CancelScope(deadline=deadline, shield=True),
            ):
                await self._finished.wait()
                await anyio.sleep(0.0005)  # The signal is the thread's last act, not its end.
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # An idle thread must not keep a snapshot or a batch alive.
        self._finished.count_down()

    def _do(self, job: Callable[[], T], outcome: Election[T]) -> None:
        try:
            with self.around():
                result = job()
        except StopIteration as error:
            outcome.fail(blame(error, f"a job on the thread {self._thread.name}"))
        except BaseException as error:
            outcome.fail(error)
        else:
            outcome.nominate(result)


async def run_once(function: Callable[..., T], /, *args: Any) -> T:
    """Do one job on a thread that is gone when this returns."""
    executor = Executor("asynctrain-job")
    try:
        return await executor.run(function, *args)
    finally:
        await executor.close()
