"""The task that owns a run: it keeps the first failure, and outlasts its owner's cancellation."""

import asyncio
import inspect
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import anyio
from anyio.abc import TaskGroup

from ..errors import Aborted, Explain, Failure, StateError, unchanged
from ..signals import Bell, Election, Latch, call_soon
from ..torch_compat import keep_tracing_to_its_thread
from .claims import Claims
from .clock import Clock
from .executor import Executor
from .logs import get_logger, is_configured

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

Work: TypeAlias = Callable[[], Awaitable[object]]

T = TypeVar("T")

GRACE = 2.0

_running: set[asyncio.Task[None]] = set()  # The loop would let an idle one be collected.


def is_being_cancelled() -> bool:
    """Tells this task's cancellation from that of something it awaited: both raise the same."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class Guard:
    """When it expires, the code is cancelled once, as asyncio does it, and Aborted is raised.

    An anyio scope would cancel the awaits of its clean-up too. That comes only `grace` later.
    """

    def __init__(self, grace: float, active: set["Guard"]) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._grace = grace
        self._active = active
        self._scope = anyio.CancelScope(shield=True)
        self._deadline = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._expired = False

    def __enter__(self) -> None:
        self._scope.__enter__()
        self._active.add(self)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, tb: object
    ) -> None:
        self._active.discard(self)
        if self._timer is not None:
            self._timer.cancel()
        self._scope.__exit__(kind, error, None)
        if self._expired:
            self._task.uncancel()
        if isinstance(error, asyncio.CancelledError) and not is_being_cancelled():
            if self._expired:
                raise Aborted from None
            raise RuntimeError("something that it awaited was cancelled") from error

    def expire_in(self, seconds: float) -> None:
        loop = self._task.get_loop()
        if not self._expired and loop.time() + seconds < self._deadline:
            self._deadline = loop.time() + seconds
            self._scope.deadline = self._deadline + self._grace
            if self._timer is not None:
                self._timer.cancel()
            self._timer = loop.call_later(seconds, self._expire)

    def _expire(self) -> None:
        self._expired = True
        self._task.cancel()


class Supervisor:
    """There are three ways to end early, each stronger than the one before.

    `stop` asks the work to wind up. An owner that raises also gives each async hook `grace`
    seconds to return. `abort`, which a failure or a second cancellation brings, cancels the
    work. Whichever it is, the clean-ups run, in reverse order, before `ended` is true.
    Every thread of the run polls its flags, without a lock.
    """

    _workers: TaskGroup

    def __init__(self, grace: float) -> None:
        keep_tracing_to_its_thread()
        self.name = secrets.token_hex(4)
        self.grace = grace
        self.changed = Bell()
        self.clock = Clock()
        self.claims = Claims()
        self.rank: int | None = None
        self.explain: Explain = unchanged
        """What an error on one of the run's threads stands for. It is called on that thread."""
        self.stopping = self.pausing = False
        self.aborted = False
        self.ended = False
        self.reported = False
        self.is_in_a_block = True
        """If not, nobody may ever come to ask for its failure."""
        self.has_lost_its_loop = False
        self._loop = asyncio.get_running_loop()
        self._stop: Election[str] = Election()
        self._failure: Election[Failure] = Election()
        self._cancelled_at = math.inf
        self._scope = anyio.CancelScope()
        self._warned: dict[str, object] = {}
        self._guards: set[Guard] = set()
        self._watchers: list[Callable[[], object]] = [self.changed.ring]
        self._services: set[asyncio.Task[None]] = set()
        self._cleanups: list[Callable[[], object]] = [self.claims.release]

    def log(self, **bound: Any) -> "FilteringBoundLogger":
        rank = {} if self.rank is None else {"rank": self.rank}
        return get_logger(run=self.name, **rank, **bound)

    def warn_once(self, message: str, topic: str | None = None) -> None:
        """Warn, unless this run has already warned on that `topic`, or with those very words."""
        token = object()
        if self._warned.setdefault(topic or message, token) is token:
            self.log().warning(message)

    def warn_for_the_job(self, message: str) -> None:
        """Of what holds for all of its processes, which is for rank 0 to do."""
        if not self.rank:
            self.log().warning(message)

    def tell(self, news: str, **fields: Any) -> None:
        """Log what holds for the whole run, which in a job is for rank 0 to do."""
        if not self.rank and is_configured():
            self.log().info(news, **fields)

    # Any thread may use these.

    @property
    def stop_message(self) -> str:
        return self._stop.winner

    @property
    def failure(self) -> BaseException | None:
        return self._failure.winner.error if self._failure.is_decided else None

    def raise_the_failure(self) -> None:
        if self._failure.is_decided:
            raise self._failure.winner.again()

    @property
    def hurried(self) -> bool:
        """Whether the owner was cancelled or the run aborted: users' code gets only `grace`."""
        return self.aborted or self._cancelled_at < math.inf

    def out_of_patience(self) -> bool:
        """Whether a wait for something outside this run should be given up."""
        return self.aborted or self._loop.time() > self._cancelled_at + self.grace

    def stop(self, message: str) -> None:
        self._stop.nominate(message)
        self.stopping = True
        for wake in self._watchers:
            wake()

    def abort(self) -> None:
        self.aborted = True
        self.stop("aborted")
        call_soon(self._loop, self._tear_down)

    def fail(self, error: BaseException) -> None:
        if self.ended:  # A thread that was abandoned has come back.
            return
        if isinstance(error, asyncio.CancelledError):
            if self.aborted or self._scope.cancel_called:
                return
            error = StateError("a task of the run was cancelled from outside")
        is_noted = isinstance(error, Aborted) or self._failure.nominate(Failure(error))
        if not (is_noted or error is self.failure):
            self.log().error("another error followed the first", error=repr(error))
        self.abort()

    # The work uses these, on the loop.

    def watch(self, wake: Callable[[], object]) -> None:
        """Have `wake` called on a stop and on an abort, on whichever thread asks for it."""
        self._watchers.append(wake)

    def defer(self, cleanup: Callable[[], object]) -> None:
        """Have `cleanup`, plain or async, called on every ending."""
        self._cleanups.append(cleanup)

    def executor(self, name: str, *, last: bool = False) -> Executor:
        """A thread that is waited for on every ending: with `last`, after all other clean-ups."""
        executor = Executor(f"asynctrain-{self.name}-{name}", lambda error: self.explain(error))
        self._cleanups.insert(0 if last else len(self._cleanups), executor.close)
        return executor

    def spawn(self, work: Coroutine[Any, Any, T], name: str | None = None) -> asyncio.Task[T]:
        """Start a task that the run itself will bring to an end, even when its loop is ending."""
        self._shelter(task := self._loop.create_task(work, name=name))
        return task

    def start_worker(self, work: Work) -> None:
        """Start a task that is cancelled when the run's own work ends, however it does."""
        self._workers.start_soon(self._contain, work)

    def start_service(self, service: Work) -> Latch:
        """Start a task that an abort does not cancel: a deferred clean-up has to end it.

        The latch opens when the task has ended, even if it was cancelled before it began.
        """
        ended, task = Latch(), self.spawn(self._contain(service))
        self._services.add(task)
        task.add_done_callback(self._services.discard)
        task.add_done_callback(lambda task: ended.count_down())
        return ended

    async def together(self, *works: Work) -> None:
        """Run `works` at once. The failure of one is the run's, and comes in no group."""
        async with anyio.create_task_group() as group:
            for work in works[1:]:
                group.start_soon(self._contain, work)
            await self._contain(works[0])
        if self.aborted:
            raise Aborted

    def guard(self) -> Guard:
        """Wrap users' async code: a teardown cancels it, and hurry gives it `grace` seconds."""
        guard = Guard(self.grace, self._guards)
        if self.hurried:
            guard.expire_in(self.grace)
        return guard

    # The owner uses these.

    def start(self, work: Work) -> None:
        # A task of its own, so that the owner may leave from another task than it came in by.
        _running.add(task := self.spawn(self._host(work), f"asynctrain-{self.name}"))
        task.add_done_callback(self._end)

    async def start_and_wait(self, work: Work, is_ready: Callable[[], bool]) -> None:
        """If this raises, even by a cancellation, `work` has ended."""
        self.start(work)
        try:
            if not await self.until(is_ready):
                raise StateError("the run ended before it was ready")
        except BaseException as error:
            await self.leave(error)
            raise

    @asynccontextmanager
    async def owning(self, work: Work) -> AsyncIterator[None]:
        """Start `work`. Leaving the block stops it, and waits."""
        self.start(work)
        error = None
        try:
            yield
        except BaseException as caught:
            error = caught
            raise
        finally:
            await self.leave(error, stop="the block was left")

    async def until(self, condition: Callable[[], object]) -> bool:
        """Wait for `condition`. If the run ends first, raise its failure or return False."""
        await self.changed.until(lambda: condition() or self.ended)
        if not condition():
            self.raise_the_failure()
        return bool(condition())

    async def leave(self, error: BaseException | None, stop: str | None = None) -> None:
        """Wait for the end, whatever cancels the caller. `error` is what the owner is raising."""
        cancellation = None
        if error is not None:  # A hook may be waiting for the very code that raised.
            self.hurry("cancelled" if isinstance(error, asyncio.CancelledError) else repr(error))
        elif stop is not None:
            self.stop(stop)
        while not self.ended:
            try:
                with anyio.CancelScope(shield=self._cancelled_at < math.inf):
                    await self.changed.until(lambda: self.ended)
            except asyncio.CancelledError as caught:
                cancellation = caught
                self.hurry()
        failure, reported, self.reported = self.failure, self.reported, True
        if failure is not None and failure is not error and not reported:
            if error is None and cancellation is None:
                raise failure
            self.log().error("the run failed", error=repr(failure))
        if cancellation is not None:
            raise cancellation

    def hurry(self, message: str = "cancelled") -> None:
        """The owner was cancelled, or is raising an error."""
        if self._cancelled_at < math.inf:
            self.abort()
        else:
            self._cancelled_at = self._loop.time()
            self.stop(message)
            for guard in self._guards:
                guard.expire_in(self.grace)

    def _tear_down(self) -> None:
        cleaning_up = self._scope.cancel_called
        self._scope.cancel()
        for guard in self._guards:
            guard.expire_in(self.grace if cleaning_up else 0)

    async def _host(self, work: Work) -> None:
        try:
            with self._scope:
                async with anyio.create_task_group() as self._workers:
                    await self._contain(work)
                    self._tear_down()
        finally:
            while self._cleanups:
                await self._contain(self._cleanups.pop())

    def _shelter(self, task: Any) -> None:
        """`asyncio.run` ends by cancelling every task, which would leave nothing to save the run.

        Only then is a task cancelled while the loop is not running. That is taken for a stop.
        """

        def cancel(msg: object = None) -> bool:
            if self._loop.is_running():
                return bool(type(task).cancel(task, msg))
            if not self.has_lost_its_loop:
                self.has_lost_its_loop = True
                self.stop("the event loop has ended")
                if self.hurried:
                    self.abort()
                self._loop.call_later(self.grace, lambda: None if self.hurried else self.hurry())
            return False

        if not inspect.isfunction(task.cancel):
            task.cancel = cancel
            task.add_done_callback(lambda done: delattr(done, "cancel"))

    async def _contain(self, work: Callable[[], object]) -> None:
        self._shelter(asyncio.current_task())
        try:
            if inspect.isawaitable(result := work()):
                await result
        except BaseException as error:
            self.fail(error)

    def _end(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            self.fail(asyncio.CancelledError())
        _running.discard(task)
        if self.failure is not None and not self.is_in_a_block:
            self.log().error("the run failed", error=repr(self.failure))
        self.ended = True
        self._watchers = [self.changed.ring]
        self.changed.ring()
