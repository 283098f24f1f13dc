"""An `Inbox` as a run reads it: a round of parcels at a time, which the replicas collate."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from ...runtime.supervisor import Supervisor
from ..source import END, Pass, Reading, Source
from .inbox import Inbox, parts_of_an_inbox
from .ledger import Ledger, Sample


class Parcel:
    """The samples of one batch. A short round is filled up with empty ones."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples


class Line(Protocol):
    """The way to a `Ledger`, which may be in another process."""

    def begin(self, supervisor: Supervisor) -> None: ...

    async def ask(self, name: str, *args: Any) -> Any:
        """Await its method `name`."""

    def tell(self, news: str, *args: Any) -> None:
        """Have its `on_<news>` called. From any thread, and in order."""


class DirectLine:
    _loop: asyncio.AbstractEventLoop

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def begin(self, supervisor: Supervisor) -> None:
        async def end() -> None:
            await asyncio.sleep(0)  # The news that is on its way comes first.
            why = supervisor.stop_message if supervisor.stopping else "it has finished"
            self.ledger.end(supervisor.failure, why)

        self.ledger.begin()
        self._loop = asyncio.get_running_loop()
        supervisor.defer(end)

    async def ask(self, name: str, *args: Any) -> Any:
        return await getattr(self.ledger, name)(*args)

    def tell(self, news: str, *args: Any) -> None:
        self._loop.call_soon_threadsafe(getattr(self.ledger, f"on_{news}"), *args)


class InboxSource(Source):
    read_by = "task"
    is_one_shot = may_be_empty = True
    most_rounds_ahead = 1

    def __init__(self, line: Line, collate: Callable[[list[Any]], Any], batch_size: int) -> None:
        super().__init__(None, "training")
        self.line, self.collate, self.batch_size = line, collate, batch_size

    @classmethod
    def of(cls, inbox: Inbox, is_a_job: bool) -> "InboxSource":
        if is_a_job:
            raise ValueError(
                "an Inbox cannot feed a run with distributed=True. Use replicas= in one process, "
                "or separate runs that share a parameter server"
            )
        ledger, collate = parts_of_an_inbox(inbox)
        return cls(DirectLine(ledger), collate, ledger.batch_size)

    def begin(self, supervisor: Supervisor) -> None:
        self.line.begin(supervisor)

    def open(self, reading: Reading) -> Pass:
        return _Rounds(self.line, reading.round_size)

    def tell(self, news: str, *args: Any) -> None:
        self.line.tell(news, *args)

    async def until_a_save_is_wanted(self, if_idle: float, if_busy: float) -> None:
        await self.line.ask("until_a_save_is_wanted", if_idle, if_busy)


class _Rounds(Pass):
    def __init__(self, line: Line, size: int) -> None:
        self._line, self._size = line, size
        self._parcels: deque[Parcel] = deque()

    async def read(self) -> Any:
        if not self._parcels:
            if not (batches := await self._line.ask("take", self._size)):
                return END
            self._parcels += map(Parcel, batches + [[]] * (self._size - len(batches)))
        return self._parcels.popleft()

    async def close(self) -> None:
        pass
