"""Failures on cue."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from ..events.context import Context
from ..events.plugin import Plugin, hook
from .recorder import matches

T = TypeVar("T")


class Fail(Plugin):
    """Raises `error` at the first matching event, as in `Fail(PostUpdate, error, step=3)`."""

    def __init__(self, kind: type, error: BaseException, **fields: Any) -> None:
        self._error = error
        self._fields = fields
        self.at = hook(kind)(self._raise)

    def _raise(self, event: object, ctx: Context) -> None:
        if matches(event, self._fields):
            raise self._error


def failing(function: Callable[..., T], error: BaseException, *, call: int) -> Callable[..., T]:
    """Wrap a loss, a metric or a collate function so that its `call`-th call raises `error`."""
    calls = itertools.count(1)

    def wrapper(*args: Any, **kwargs: Any) -> T:
        if next(calls) == call:
            raise error
        return function(*args, **kwargs)

    return wrapper
