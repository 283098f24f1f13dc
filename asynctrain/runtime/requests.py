"""Calls from outside that the owner of a model serves, in order, between updates."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ..signals import Election

T = TypeVar("T")


class Requests:
    """A cancelled request is withdrawn if it has not begun, and otherwise completes."""

    def __init__(self, wake: Callable[[], object]) -> None:
        self._wake = wake
        self._waiting: deque[tuple[Callable[[], Awaitable[Any]], Election[Any]]] = deque()
        self._refusal: BaseException | None = None

    def __bool__(self) -> bool:
        return bool(self._waiting)

    async def ask(self, work: Callable[[], Awaitable[T]]) -> T:
        if self._refusal is not None:
            raise self._refusal
        answer: Election[T] = Election()
        self._waiting.append((work, answer))
        self._wake()
        try:
            return await answer.wait()
        finally:
            if not answer.is_decided and (work, answer) in self._waiting:
                self._waiting.remove((work, answer))

    async def serve_one(self) -> None:
        """Serve the oldest request. Its error goes to its caller alone."""
        work, answer = self._waiting.popleft()
        try:
            answer.nominate(await work())
        except Exception as error:
            answer.fail(error)
        except BaseException:
            self._waiting.appendleft((work, answer))  # Torn down: `close` will answer it.
            raise

    def close(self, refusal: BaseException) -> None:
        """Answer every request, waiting or yet to come, with `refusal`."""
        self._refusal = refusal
        while self._waiting:
            self._waiting.popleft()[1].fail(refusal)
