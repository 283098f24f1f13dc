"""An async source stays in the host, and the child asks it for one batch at a time."""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple, Self

from ..data.passes import close_async_iterator
from ..data.source import Source
from ..errors import blame
from ..runtime.children.connection import Connection


class Handle(NamedTuple):
    """Sent in a stream's place."""

    name: str
    is_one_shot: bool
    has_state: bool
    state: Any


class Outlet:
    """The host's end."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.error: BaseException | None = None
        self._iterator: AsyncIterator[Any] | None = None
        self._given = 0
        self._last: Any = None

    def handle(self) -> Handle:
        source = self.source
        return Handle(source.name, source.is_one_shot, source.has_state, source.saved_state())

    async def next(self, afresh: bool) -> tuple[list[Any], Any]:
        """One batch, or none at the end, and the source's state after it."""
        batches: Any = self.source.batches
        try:
            if afresh or self._iterator is None:
                await self.close()
                self._iterator = aiter(batches)
            async for batch in self._iterator:
                self._given, self._last = self._given + 1, batch
                return [batch], self.source.saved_state()
        except Exception as error:
            self.error = blame(error, f"{self.source.name}, at its batch {self._given + 1}")
            raise self.error  # noqa: B904
        return [], self.source.saved_state()

    def in_transit(self, received: int) -> list[Any]:
        """The batch that was taken from the stream but never reached the child, if any."""
        return [self._last] if received < self._given else []

    async def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        await close_async_iterator(iterator, self.source)


class Inlet:
    """The child's end, which is a source of the same kind as the host's."""

    def __init__(self, connection: Connection, handle: Handle) -> None:
        self.received = 0
        self._connection = connection
        self._name = handle.name
        self._state = handle.state
        self._afresh = False
        if handle.has_state:
            self.state_dict = lambda: self._state
            self.load_state_dict = self._load

    def set_epoch(self, epoch: int) -> None:
        self._connection.tell("source_epoch", self._name, epoch)

    def __aiter__(self) -> AsyncIterator[Any]:
        self._afresh = True
        return _Pass(self)

    async def next(self) -> Any:
        afresh, self._afresh = self._afresh, False
        batches, self._state = await self._connection.ask("next_batch", self._name, afresh)
        if not batches:
            raise StopAsyncIteration
        self.received += 1
        return batches[0]

    def _load(self, state: Any) -> None:
        self._state = state
        self._connection.tell("source_state", self._name, state)


class _Pass:
    def __init__(self, inlet: Inlet) -> None:
        self._inlet = inlet

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await self._inlet.next()


class OneShotInlet(Inlet):
    async def __anext__(self) -> Any:
        return await self.next()
