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
from .openmp import release_openmp_threads

T = TypeVar("T")


class Executor:
    """The thread starts with the first job. `around()` is entered on it for each job."""

    def __init__(self, name: str) -> None:
        self.keeps_openmp_threads = False
        """Whether its OpenMP workers stay between jobs, as only a replica's should."""
        self.around: Callable[[], AbstractContextManager[object]] = nullcontext
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.closed = False
        self._finished = Latch()
        # A daemon, so that one that had to be abandoned cannot keep the process alive.
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    def submit(self, function: Callable[..., T], /, *args: Any) -> Election[T]:
        """Queue a job, with the caller's context variables, and return the signal of its end."""
        outcome: Election[T] = Election()
        self._queue(function, args, outcome.nominate, outcome.fail)
        return outcome

    async def run(self, function: Callable[..., T], /, *args: Any) -> T:
        """Do a job. Cancelling the caller leaves the job to finish: `close` waits for it."""
        # A bare future, since with an async hook this is on every step's path.
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        succeed, fail = future.set_result, future.set_exception
        self._queue(function, args, partial(_tell, future, succeed), partial(_tell, future, fail))
        return await future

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

    def _queue(self, *job: Any) -> None:
        if self.closed:
            raise StateError(f"the thread {self._thread.name} has ended with its run")
        self._jobs.put(partial(contextvars.copy_context().run, self._do, *job))
        if self._thread.ident is None:
            self._thread.start()

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # An idle thread must not keep a snapshot or a batch alive.
            if not self.keeps_openmp_threads and self._jobs.empty():
                release_openmp_threads()
        self._finished.count_down()

    def _do(
        self,
        function: Callable[..., T],
        args: tuple[Any, ...],
        succeed: Callable[[T], object],
        fail: Callable[[BaseException], object],
    ) -> None:
        try:
            with self.around():
                result = function(*args)
        except StopIteration as error:
            fail(blame(error, f"a job on the thread {self._thread.name}"))
        except BaseException as error:
            fail(error)
        else:
            succeed(result)


def _tell(future: asyncio.Future[Any], settle: Callable[[T], object], outcome: T) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        future.get_loop().call_soon_threadsafe(lambda: future.done() or settle(outcome))


async def run_once(function: Callable[..., T], /, *args: Any) -> T:
    """Do one job on a thread that is gone when this returns."""
    executor = Executor("asynctrain-job")
    try:
        return await executor.run(function, *args)
    finally:
        await executor.close()
