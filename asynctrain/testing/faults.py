"""Injecting failures at a chosen point."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ..events.context import Context
from ..events.plugin import Plugin, hook
from .recorder import matches

T = TypeVar("T")


class Fail(Plugin):
    """A plugin that raises an error at a matching event, as in `Fail(PostUpdate, error, step=3)`.

    Args:
        kind: The event type.
        error: The exception to raise.
        **fields: Values that the event's fields must equal.
    """

    def __init__(self, kind: type, error: BaseException, **fields: Any) -> None:
        self._error = error
        self._fields = fields
        self.at = hook(kind)(self._raise)

    def _raise(self, event: object, ctx: Context) -> None:
        if matches(event, self._fields):
            raise self._error


def failing(function: Callable[..., T], error: BaseException, *, call: int) -> Callable[..., T]:
    """Wrap a function, such as a loss or a metric, so that one of its calls raises an error.

    Args:
        function: The function to wrap.
        error: The exception to raise.
        call: Which call raises, counting from 1.

    Returns:
        A function that passes every other call on to `function`.
    """
    calls = iter(range(1, sys.maxsize))  # Python 3.14 cannot pickle an itertools.count.

    def wrapper(*args: Any, **kwargs: Any) -> T:
        if next(calls) == call:
            raise error
        return function(*args, **kwargs)

    return wrapper
