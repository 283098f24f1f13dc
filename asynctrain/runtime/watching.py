"""Seeing one thread's calls of torch's built-in functions, without slowing the other threads.

On Python 3.11 that is what `sys.setprofile` does. From 3.12 on, it slows every thread, so there
only torch's own functions for random states and autocast are monitored.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType
from typing import Any

import torch

from ..torch_compat import never_compile

_thread = threading.local()


class Watching:
    """Has `watch`, if there is one, called as a function given to `sys.setprofile` would be."""

    def __init__(self, watch: Callable[..., None] | None) -> None:
        self._watch = watch

    def __enter__(self) -> None:
        if self._watch is not None:
            self._outer = set_watch(self._watch)

    def __exit__(self, *error: object) -> None:
        if self._watch is not None:
            set_watch(self._outer if callable(self._outer) else None)
            if hasattr(self._outer, "enable"):  # cProfile's cannot be set as a function is.
                self._outer.enable()


def set_watch(watch: Callable[..., None] | None) -> Any:
    """Set the calling thread's, and return the one that it had."""
    if monitoring := getattr(sys, "monitoring", None):
        _monitor(monitoring)
        before, _thread.watch = getattr(_thread, "watch", None), watch
    else:
        before = sys.getprofile()
        sys.setprofile(watch)
    return before


def _relay(event: str) -> Callable[..., None]:
    def relay(code: CodeType, offset: int, value: Any, first_argument: object = None) -> None:
        if (watch := getattr(_thread, "watch", None)) is not None:
            if isinstance(value, MethodDescriptorType):
                value = value.__get__(first_argument)
            if isinstance(value, BuiltinFunctionType):
                watch(sys._getframe(1), event, value)

    never_compile(relay)
    return relay


@cache
def _monitor(monitoring: Any) -> None:
    events = monitoring.events
    for tool in (4, 3, 2):  # Python sets the others aside for debuggers, coverage and optimizers.
        with suppress(ValueError):  # It is taken.
            monitoring.use_tool_id(tool, "asynctrain")
            break
    monitoring.register_callback(tool, events.CALL, _relay("c_call"))
    monitoring.register_callback(tool, events.C_RETURN, _relay("c_return"))
    monitoring.register_callback(tool, events.C_RAISE, _relay("c_exception"))
    owners = (torch.cuda.random, torch.xpu.random, torch.mps, torch.autocast)
    codes = [f.__code__ for each in owners for f in vars(each).values() if type(f) is FunctionType]
    for code in codes:
        monitoring.set_local_events(tool, code, events.CALL)
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
