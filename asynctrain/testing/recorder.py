"""Keeping the events of a run."""

from typing import Any, TypeVar

from ..events.context import Context
from ..events.plugin import Plugin, observer
from ..signals import Latch

E = TypeVar("E")


def matches(event: object, fields: dict[str, Any]) -> bool:
    return all(getattr(event, name) == value for name, value in fields.items())


class Recorder(Plugin):
    """A plugin that records a run's events in the list `events`, without dropping any.

    Args:
        *kinds: The event types to record. Defaults to all but `Span`, which must be named.
    """

    def __init__(self, *kinds: type) -> None:
        self.events: list[Any] = []
        self._news = Latch()
        self.record = observer(*kinds or [object], lossless=True)(self._record)

    def of(self, kind: type[E], **fields: Any) -> list[E]:
        """Select from the events recorded so far, as in `of(PostUpdate, replica=0)`.

        Args:
            kind: The event type.
            **fields: Values that the event's fields must equal.

        Returns:
            The matching events, in order.
        """
        return [e for e in self.events if isinstance(e, kind) and matches(e, fields)]

    async def wait_for(self, kind: type[E], **fields: Any) -> E:
        """Wait until a matching event has been recorded.

        Args:
            kind: The event type.
            **fields: Values that the event's fields must equal.

        Returns:
            The first matching event, which may have been recorded before this call.
        """
        while not (found := self.of(kind, **fields)):
            await self._news.wait()
        return found[0]

    async def _record(self, event: object, ctx: Context) -> None:
        self.events.append(event)
        news, self._news = self._news, Latch()
        news.count_down()
