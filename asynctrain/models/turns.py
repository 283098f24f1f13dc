"""Taking turns at making layers.

While `from_pretrained` runs, it changes torch's default dtype and init functions for every thread.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode

from ..errors import Aborted

_IDLE = 1.0  # Seconds without a call of torch's.


class Building(TorchFunctionMode):
    """Wrap users' code that makes layers. One thread of the process has the turn at a time.

    Code that waits for something else, such as a download, loses its turn if it has left torch's
    settings as it found them. It then waits for another at its next call of torch's.
    """

    _mutex = threading.Lock()
    _holder: ClassVar["Building | None"] = None

    def __init__(self, gives_up: Callable[[], bool]) -> None:
        super().__init__()
        self._gives_up, self._last_call = gives_up, math.inf

    def __enter__(self) -> None:
        self._take_the_turn()
        self._last_call = time.monotonic()
        super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        with self._mutex:
            if Building._holder is self:
                Building._holder = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        self._last_call = math.inf
        try:
            self._take_the_turn()
            return func(*args, **kwargs or {})
        finally:
            self._last_call = time.monotonic()

    def _take_the_turn(self) -> None:
        while True:
            with self._mutex:
                if (holder := Building._holder) is self:
                    return
                if holder is None or holder._is_idle():
                    Building._holder, self._as_found = self, _settings()
                    return
            if self._gives_up():
                raise Aborted
            time.sleep(0.005)

    def _is_idle(self) -> bool:
        return time.monotonic() > self._last_call + _IDLE and self._as_found == _settings()


def _settings() -> object:
    return torch.get_default_dtype(), vars(torch.nn.init).copy()
