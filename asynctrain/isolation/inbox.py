"""An `Inbox` stays in the host, and the child asks it for samples."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..data.inbox.ledger import Ledger, Sample, Verdict
from ..data.inbox.source import InboxSource
from ..runtime.children.connection import Connection
from ..runtime.children.packing import pack, pack_error, unpack, unpack_error
from ..runtime.executor import Executor
from ..runtime.supervisor import Supervisor


class InboxHandle(NamedTuple):
    """Sent in an inbox's place."""

    collate: Callable[[list[Any]], Any]
    batch_size: int

    def open(self, connection: Connection) -> InboxSource:
        return InboxSource(
            _RemoteLine(connection), partial(_collate, self.collate), self.batch_size
        )


class _RemoteLine:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def begin(self, supervisor: Supervisor) -> None:
        """The host settles the tickets when the run ends."""

    async def ask(self, name: str, *args: Any) -> Any:
        return await self._connection.ask("inbox_call", name, *args)

    def tell(self, news: str, *args: Any) -> None:
        if news == "verdict":
            step, trained, failed = args[0]
            args = (
                step,
                trained,
                [(number, error and pack_error(error)) for number, error in failed],
            )
        self._connection.tell("inbox_news", news, *args)


async def answer(ledger: Ledger, thread: Executor, name: str, *args: Any) -> Any:
    """Each sample is packed by itself, so that one that cannot cross fails alone."""
    result = await getattr(ledger, name)(*args)
    return await thread.run(_pack_each, result) if name == "take" else result


def hear(ledger: Ledger, news: str, *args: Any) -> None:
    if news == "verdict":
        step, trained, failed = args
        errors: list[Any] = [
            (number, packed and unpack_error(*packed)) for number, packed in failed
        ]
        args = (Verdict(step, trained, errors),)
    getattr(ledger, f"on_{news}")(*args)


def _pack_each(batches: list[list[Sample]]) -> list[list[Sample]]:
    return [[Sample(number, _pack(value)) for number, value in batch] for batch in batches]


def _pack(value: object) -> bytes | str:
    try:
        return pack(value)
    except Exception as error:
        return f'this sample cannot be copied, as isolation="process" needs: {error}'


def _collate(collate: Callable[[list[Any]], Any], packed: list[Any]) -> Any:
    for each in packed:
        if isinstance(each, str):
            raise TypeError(each)
    return collate(list(map(unpack, packed)))
