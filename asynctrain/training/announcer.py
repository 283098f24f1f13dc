"""Emitting the events of one replica."""

from ..events.registry import Registered
from ..events.scope import PluginContext, Scope
from ..events.types import FREQUENT, PostUpdate
from .context import Peers
from .reports import Report, Reports
from .worker import UpdateInProgress


class Announcer:
    """For a job on the thread of the replica whose place in this process is `index`."""

    def __init__(
        self, peers: Peers, index: int, scope: Scope, reports: Reports, current: UpdateInProgress
    ) -> None:
        self._bus, self._group = peers.bus, peers.group
        self._index, self._scope, self._reports = index, scope, reports
        self._current = current

    def emit(self, event: object, observed: bool = True) -> None:
        bus = self._bus
        observed &= type(event) in bus.delivery.observed or not isinstance(event, FREQUENT)
        if observed:
            self._reports.settle()  # Those of earlier updates come first.
        self._current.is_in_a_hook = True
        bus.emit(event, self._scope, observed=observed)
        self._current.is_in_a_hook = False  # It stays set if one has failed.
        if bus.hooks.on(type(event)):
            self._group.events_passed[self._index] += 1

    def context_of(self, owner: Registered) -> PluginContext:
        return self._scope[owner]

    def end_the_update(self, report: Report, is_read: bool) -> bool:
        """Return whether a hook was called. Numbers on a GPU are read only when needed."""
        self._reports.add(report, is_read=is_read)
        hooks = self._bus.hooks.on(PostUpdate)
        if hooks and any(handler.is_due_at(report.step) for _, handler in hooks):
            self._reports.settle()  # That tells the observers.
            self.emit(self._reports.last, observed=False)
            return True
        return False
