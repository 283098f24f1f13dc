"""The errors that asynctrain raises, the checks of arguments, and the notes that explain them."""

import inspect
import math
import sys
from collections.abc import Callable
from datetime import timedelta
from numbers import Integral, Real
from typing import Any, TypeAlias


class StateError(RuntimeError):
    """The call cannot be served at this time or from this place."""


class Over(StateError):
    """Training is over, so the request came too late."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args or ["the run has ended, or is ending"])


class Overloaded(RuntimeError):
    """A queue is full, so the call was refused at once. Nothing of it was taken."""


class NonFiniteError(FloatingPointError):
    """The loss or gradients were not finite: for one sample, or in too many updates in a row."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, or cannot be used: it is damaged, newer, or another's."""


class StoreError(CheckpointError):
    """A store did not answer, which says nothing about the checkpoints that it holds."""


class WorkerError(RuntimeError):
    """Another process of the run is gone, or raised an error that cannot cross over."""


class Aborted(BaseException):
    """Unwinds a worker of a run that is being torn down. It never reaches the run's owner."""


class Failure:
    """An error that many callers will raise. Each would otherwise add to one long traceback."""

    def __init__(self, error: BaseException) -> None:
        self.error, self._traceback = error, error.__traceback__

    def again(self) -> BaseException:
        return self.error.with_traceback(self._traceback)


_NOTE = "asynctrain: raised by "


def blame(error: BaseException, part: str) -> BaseException:
    """Note on `error` which part raised it, unless an inner part has, and return what to raise."""
    if not isinstance(error, Exception):
        return error
    if isinstance(error, StopIteration | StopAsyncIteration):
        # These cannot cross a coroutine, and would read as the end of the data.
        error = as_an_error(error, part)
    if not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
        # Not add_note(), which an exception that is a frozen dataclass refuses.
        vars(error).setdefault("__notes__", []).append(_NOTE + part)
    return error


class blaming:
    """Applies `blame` to what its block raises. A generator would let StopIteration through."""

    def __init__(self, part: str) -> None:
        self._part = part

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and (blamed := blame(error, self._part)) is not error:
            raise blamed


def as_an_error(cause: BaseException, part: str) -> RuntimeError:
    """For what would be taken for a cancellation, or for the end of the data or of the program."""
    error = RuntimeError(f"{part} raised {type(cause).__name__}")
    error.__cause__ = cause
    return error


Explain: TypeAlias = Callable[[BaseException], BaseException]


def unchanged(error: BaseException) -> BaseException:
    return error


def check_count(name: str, value: object, least: int = 1) -> int:
    """Return `value` as an int, or say what is wrong with it."""
    advice = f"{name} must be a whole number of at least {least}, such as {name}={least + 1}"
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{advice}; got {value!r}")
    if int(value) < least:
        raise ValueError(f"{advice}; got {value!r}")
    return int(value)


def check_seed(seed: object) -> int:
    if (checked := check_count("seed", seed, least=0)) >= 2**64:
        raise ValueError(f"seed must be below 2**64, such as seed=1; got {seed}")
    return checked


def check_positive(name: str, value: object, or_zero: bool = False) -> float:
    """Return `value` as a float, or say what is wrong with it."""
    bound = "of 0 or more" if or_zero else "above 0"
    advice = f"{name} must be a finite number {bound}, such as {name}=0.1; got {value!r}"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(advice)
    if not (0 < float(value) < math.inf or (or_zero and value == 0)):
        raise ValueError(advice)
    return float(value)


def check_every(every: object) -> tuple[int | None, float | None]:
    """An `every=` as either a count or a number of seconds."""
    if not isinstance(every, timedelta):
        return None if every is None else check_count("every", every), None
    if every <= timedelta():
        raise ValueError(f"every must be above 0, such as timedelta(minutes=5); got {every!r}")
    return None, every.total_seconds()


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
