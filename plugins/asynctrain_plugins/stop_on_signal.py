"""Turning a signal into a graceful stop."""

import signal
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import FrameType
from typing import Any

from asynctrain import Context, Plugin, StateError

# A process has one handler per signal, so all the runs that want it share that one.
_listeners: dict[int, list[Context]] = {}
_displaced: dict[int, Any] = {}


class StopOnSignal(Plugin):
    """Stops the run on SIGINT or SIGTERM, or on the signals given.

    The host's own handler is put back at the first signal, so that it gets a second one, and
    when the run ends.
    """

    def __init__(self, *signals: int) -> None:
        self.signals = {signal.Signals(each) for each in signals or (signal.SIGINT, signal.SIGTERM)}

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        if threading.current_thread() is not threading.main_thread():
            raise StateError(
                "Python handles signals on the main thread only, and this loop is on another. "
                "Leave out StopOnSignal, and call run.stop() from a handler of your own"
            )
        try:
            for number in self.signals:
                _listeners.setdefault(number, []).append(ctx)
                if number not in _displaced:
                    _displaced[number] = signal.signal(number, _stop_the_runs)
            yield
        finally:
            for number in self.signals:
                _listeners[number] = [
                    other for other in _listeners.get(number, []) if other is not ctx
                ]
                if not _listeners[number]:
                    _restore(number)


def _stop_the_runs(number: int, frame: FrameType | None) -> None:
    _restore(number)
    for ctx in _listeners[number]:
        ctx.stop(f"received {signal.Signals(number).name}")


def _restore(number: int) -> None:
    displaced = _displaced.pop(number, None)
    if signal.getsignal(number) is _stop_the_runs:  # Unless the host has since set another.
        signal.signal(number, signal.SIG_DFL if displaced is None else displaced)
