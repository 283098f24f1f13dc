"""A thread of a run's own, which does jobs in order for the coroutines that await them."""

import asyncio
import contextvars
import math
import queue
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import anyio

from ..errors import Aborted, Explain, StateError, as_an_error, blame, unchanged
from ..signals import Election, Latch, call_soon
from .native import release_openmp_threads

T = TypeVar("T")


class _Caller:
    """A coroutine that is waiting for a job, and so can await something on the job's behalf."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        # A bare future, since with an async hook this is on every step's path.
        self.message: asyncio.Future[Any] = self.loop.create_future()
        self.is_gone = False

    def send(self, value: object) -> None:
        call_soon(self.loop, self._settle, asyncio.Future.set_result, value)

    def fail(self, error: BaseException) -> None:
        call_soon(self.loop, self._settle, asyncio.Future.set_exception, error)

    def _settle(self, how: Callable[..., None], outcome: object) -> None:
        if not self.message.done():
            how(self.message, outcome)


class _Errand:
    """What a job has asked its caller to await."""

    def __init__(self, work: Callable[[], Awaitable[object]]) -> None:
        self.work = work
        self.result: Any = None
        self.errors: list[Exception] = []
        self.is_done = False

    def finish(self) -> None:
        self.is_done = True


class Executor:
    """The thread starts with the first job. `around()` is entered on it for each job.

    `explain` is called there with a job's error, and returns the error that its caller gets.
    """

    def __init__(self, name: str, explain: Explain = unchanged) -> None:
        self._explain = explain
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
        caller = _Caller()
        self._queue(self._do_for, (caller, function, args), caller.send, caller.fail)
        try:
            while isinstance(message := await caller.message, _Errand):
                caller.message = caller.loop.create_future()
                try:
                    message.result = await message.work()
                except Exception as error:
                    message.errors.append(error)
                self._jobs.put(message.finish)
        except BaseException:
            caller.is_gone = True
            caller.message.cancel()
            self._jobs.put(_wake)
            raise
        result: T = message
        return result

    def wait_for(self, caller: _Caller, errand: _Errand) -> None:
        """For `await_on_loop`."""
        with self.around():  # Leaving it lets other threads see what this one has computed.
            pass
        caller.send(errand)
        while not errand.is_done:
            if caller.is_gone or not self._do_the_next():
                raise Aborted
        with self.around():  # Entering it has this thread see what they have done.
            pass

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
        while self._do_the_next():
            pass
        self._finished.count_down()

    def _do_the_next(self) -> bool:
        """Wait for a job and do it, or return False if there will be no more."""
        if not self.keeps_openmp_threads and self._jobs.empty():
            release_openmp_threads()
        if (job := self._jobs.get()) is None:
            self._jobs.put(None)
            return False
        job()
        return True

    def _do_for(self, caller: _Caller, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        token = _job.set((self, caller))
        try:
            return function(*args)
        finally:
            _job.reset(token)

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
        except asyncio.CancelledError as cause:  # Nothing cancels a thread.
            fail(as_an_error(cause, f"a job on the thread {self._thread.name}"))
        except BaseException as error:
            fail(self._explain(error))
        else:
            succeed(result)


_job: contextvars.ContextVar[tuple[Executor, _Caller]] = contextvars.ContextVar("asynctrain_job")


def await_on_loop(work: Callable[[], Awaitable[T]]) -> T:
    """From inside a job of `Executor.run`: have its caller await `work()`, and return the result.

    The thread does other jobs meanwhile, since `work` may need it. If the caller is cancelled,
    this raises Aborted.
    """
    executor, caller = _job.get()
    executor.wait_for(caller, errand := _Errand(work))
    if errand.errors:
        raise errand.errors.pop()
    result: T = errand.result
    return result


def _wake() -> None:
    """A job that only has the thread look at whether its caller is still there."""


async def run_once(function: Callable[..., T], /, *args: Any) -> T:
    """Do one job on a thread that is gone when this returns."""
    executor = Executor("asynctrain-job")
    try:
        return await executor.run(function, *args)
    finally:
        await executor.close()
