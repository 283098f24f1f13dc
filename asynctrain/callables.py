"""What can be told of a user's function without calling it."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """It leaves annotations alone, since they may use names that exist only for type checkers."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def accepts(function: Callable[..., Any], *arguments: object) -> bool:
    """Whether `function` can be called so. One whose signature is hidden is trusted."""
    try:
        signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def is_plain(function: Any, arguments: int) -> bool:
    """Whether it is a function that is not async, and takes so many arguments."""
    return callable(function) and not is_async(function) and accepts(function, *[None] * arguments)
