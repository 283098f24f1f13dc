"""Calls from outside that the owner of a model serves, in order, between updates."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from ..signals import Election

T = TypeVar("T")


class _Request(NamedTuple):
    work: Callable[[], Awaitable[Any]]
    is_ready: Callable[[], bool]
    answer: Election[Any]


class Requests:
    """A cancelled request is withdrawn if it has not begun, and otherwise completes."""

    def __init__(self, wake: Callable[[], object]) -> None:
        self._wake = wake
        self._waiting: deque[_Request] = deque()
        self._refuse: Callable[[], BaseException] | None = None

    def __bool__(self) -> bool:
        """Whether one can be served now."""
        return bool(self._waiting) and self._waiting[0].is_ready()

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    async def ask(
        self, work: Callable[[], Awaitable[T]], is_ready: Callable[[], bool] = lambda: True
    ) -> T:
        if self._refuse is not None:
            raise self._refuse()
        answer: Election[T] = Election()
        request = _Request(work, is_ready, answer)
        self._waiting.append(request)
        self._wake()
        try:
            return await answer.wait()
        finally:
            if not answer.is_decided and request in self._waiting:
                self._waiting.remove(request)
                self._wake()

    async def serve_one(self) -> None:
        """Serve the oldest request. Its error goes to its caller alone."""
        work, _, answer = request = self._waiting.popleft()
        try:
            answer.nominate(await work())
        except Exception as error:
            answer.fail(error)
        except BaseException:
            self._waiting.appendleft(request)  # Torn down: `close` will answer it.
            raise

    def close(self, refuse: Callable[[], BaseException]) -> None:
        """Answer every request, waiting or yet to come, with the error that `refuse` makes."""
        self._refuse, self._wake = refuse, lambda: None
        while self._waiting:
            self._waiting.popleft().answer.fail(refuse())
