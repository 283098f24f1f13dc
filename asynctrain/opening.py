"""What starts a run or a follower: to be awaited, or to be entered with `async with`."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

from .errors import StateError
from .runtime.supervisor import Supervisor
from .serving.served import Served


class Handle(Served):
    """What the owner of a supervisor's work is given."""

    _supervisor: Supervisor

    async def aclose(self) -> None:
        """Stop it, and wait until it has, as leaving its block does. This may be repeated.

        Raises:
            Exception: Its failure, unless that has been raised to its owner already.
        """
        self._refuse_in_a_hook("aclose")
        await self._supervisor.leave(None, stop="it was closed")


H = TypeVar("H", bound=Handle)


class Opening(Generic[H]):
    def __init__(self, start: Callable[[], Coroutine[Any, Any, H]]) -> None:
        self._unused = [start]

    def __await__(self) -> Generator[Any, None, H]:
        handle = yield from self.__aenter__().__await__()
        handle._supervisor.is_in_a_block = False
        return handle

    async def __aenter__(self) -> H:
        if not self._unused:
            raise StateError("this has been opened already; call open_run or follow again")
        handle = await self._unused.pop()()
        self._supervisor = handle._supervisor
        return handle

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await vars(self).pop("_supervisor").leave(error, stop="the block was left")
