"""Keeping the events of a run."""

from typing import Any, TypeVar

from ..events.context import Context
from ..events.plugin import Plugin, observer
from ..signals import Latch

E = TypeVar("E")


def matches(event: object, fields: dict[str, Any]) -> bool:
    return all(getattr(event, name) == value for name, value in fields.items())


class Recorder(Plugin):
    """Keeps the events of the given types, or all, in `events`. It loses none."""

    def __init__(self, *kinds: type) -> None:
        self.events: list[Any] = []
        self._news = Latch()
        self.record = observer(*kinds or [object], lossless=True)(self._record)

    def of(self, kind: type[E], **fields: Any) -> list[E]:
        """Those so far of one type, as in `of(PostUpdate, replica=0)`."""
        return [e for e in self.events if isinstance(e, kind) and matches(e, fields)]

    async def wait_for(self, kind: type[E], **fields: Any) -> E:
        """The first such event, once it has come."""
        while not (found := self.of(kind, **fields)):
            await self._news.wait()
        return found[0]

    async def _record(self, event: object, ctx: Context) -> None:
        self.events.append(event)
        news, self._news = self._news, Latch()
        news.count_down()
