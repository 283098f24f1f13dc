"""The checked arguments of `Partitions`."""

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...callables import is_async
from ...errors import check_count, check_positive
from ...runtime.children.process import check_for_children


@dataclass(frozen=True, eq=False)
class Options:
    parts: Sequence[Any]
    _: KW_ONLY
    load: Callable[[Any], Any]
    batch_size: int
    shuffle: bool = False
    workers: int = 4
    window: int | None = None
    timeout: float | None = None
    processes: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.parts, Iterable) or isinstance(self.parts, str | bytes | Set):
            raise TypeError(
                "parts must list what load is to be called with, in a fixed order, as in "
                f'sorted(folder.glob("*.csv")) or range(8); got {type(self.parts).__name__}'
            )
        if not callable(self.load):
            raise TypeError(
                f"load must be a function part -> (features, labels); got {self.load!r}"
            )
        if self.processes and is_async(self.load):
            raise TypeError("processes=True needs a plain load; an async one runs on the loop")
        if self.processes:
            check_for_children("processes=True", "leave it out, to load on threads")
        vars(self).update(
            parts=tuple(self.parts),
            batch_size=check_count("batch_size", self.batch_size),
            workers=check_count("workers", self.workers),
            window=None if self.window is None else check_count("window", self.window),
            timeout=None if self.timeout is None else check_positive("timeout", self.timeout),
        )
