"""What can be told of a user's function without calling it."""

import inspect
from collections.abc import Callable
from typing import Any


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def accepts(function: Callable[..., Any], *arguments: object) -> bool:
    """Whether `function` can be called so. One whose signature is hidden is trusted."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def is_plain(function: Any, arguments: int) -> bool:
    """Whether it is a function that is not async, and takes so many arguments."""
    return callable(function) and not is_async(function) and accepts(function, *[None] * arguments)
