"""Emitting the events of one replica."""

from ..events.scope import Scope
from ..events.types import FREQUENT, PostUpdate
from .context import Peers
from .reports import Report, Reports


class Announcer:
    """For a job on the thread of the replica whose place in this process is `index`."""

    def __init__(self, peers: Peers, index: int, scope: Scope, reports: Reports) -> None:
        self._bus, self._group = peers.bus, peers.group
        self._index, self._scope, self._reports = index, scope, reports

    def emit(self, event: object, observed: bool = True) -> None:
        bus = self._bus
        observed &= type(event) in bus.delivery.observed or not isinstance(event, FREQUENT)
        if observed:
            self._reports.settle()  # Those of earlier updates come first.
        bus.emit(event, self._scope, observed=observed)
        if bus.hooks.on(type(event)):
            self._group.events_passed[self._index] += 1

    def end_the_update(self, report: Report, is_read: bool) -> bool:
        """Return whether a hook was called. Numbers on a GPU are read only when needed."""
        self._reports.add(report, is_read=is_read)
        hooks = self._bus.hooks.on(PostUpdate)
        if hooks and any(handler.is_due_at(report.step) for _, handler in hooks):
            self._reports.settle()  # That tells the observers.
            self.emit(self._reports.last, observed=False)
            return True
        return False
