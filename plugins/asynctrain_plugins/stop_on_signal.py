"""Turning a signal into a graceful stop."""

import signal
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import FrameType
from typing import Any

from asynctrain import Context, Plugin, StateError

# A process has one handler for each signal, so all runs that listen for it share that handler.
_listeners: dict[int, list[Context]] = {}
_previous_handlers: dict[int, Any] = {}


class StopOnSignal(Plugin):
    """Stops the run gracefully when the process receives a signal.

    The program's previous handler is restored after the first signal, so that it gets a second one,
    and also when the run ends. The event loop must be on the main thread, or the run fails with a
    StateError.

    Args:
        *signals: The signals to handle. Defaults to SIGINT and SIGTERM.

    Raises:
        ValueError: One of `signals` is not a signal number.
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
                if number not in _previous_handlers:
                    _previous_handlers[number] = signal.signal(number, _stop_the_runs)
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
    previous = _previous_handlers.pop(number, None)
    if signal.getsignal(number) is _stop_the_runs:  # Keep a handler that the program set since.
        signal.signal(number, signal.SIG_DFL if previous is None else previous)
