"""Calls from outside that the owner of a model serves between updates."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import Over
from ..signals import Election


class Request(NamedTuple):
    work: Callable[..., Any]
    is_ready: Callable[[], bool]
    answer: Election[Any]


class Requests:
    """A cancelled request is withdrawn if it has not begun, and otherwise completes.

    `wake` has the owner see to those that are `waiting` soon.
    """

    def __init__(self, wake: Callable[[], object]) -> None:
        self.waiting: dict[Request, bool] = {}
        """In order. Two threads may change it, each time by one atomic operation."""
        self._wake: Callable[[], object] | None = wake

    def __bool__(self) -> bool:
        """Whether the oldest can be served now."""
        return bool(self.waiting) and next(iter(self.waiting)).is_ready()

    async def ask(self, work: Callable[..., Any], is_ready: Callable[[], bool]) -> Any:
        """Raises Over once this has been closed."""
        if (wake := self._wake) is None:
            raise Over
        self.waiting[request := Request(work, is_ready, Election())] = True
        wake()
        try:
            return await request.answer.wait()
        finally:
            if self.waiting.pop(request, False):
                wake()

    async def serve_one(self) -> None:
        """Await the oldest one's work. Its error goes to its caller alone."""
        del self.waiting[request := next(iter(self.waiting))]
        try:
            request.answer.nominate(await request.work())
        except Exception as error:
            request.answer.fail(error)
        except BaseException:
            self.waiting[request] = True  # The run is being torn down, and `close` will answer.
            raise

    def close(self) -> None:
        self._wake = None
        for request in self._take(self.waiting.copy()):
            request.answer.fail(Over())

    def _take(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Those that have not been withdrawn by the time that their turn comes."""
        return (request for request in requests if self.waiting.pop(request, False))
