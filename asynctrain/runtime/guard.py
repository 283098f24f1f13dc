"""A time limit, set later, on users' async code."""

import asyncio
import math

import anyio

from ..errors import Aborted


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
