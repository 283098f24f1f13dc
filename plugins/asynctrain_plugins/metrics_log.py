"""Logging a run's metrics as JSON lines."""

import json
import math
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from operator import attrgetter
from typing import Any, BinaryIO

from asynctrain import Context, EpochEnded, Plugin, PostUpdate, Recorded, ValidationEnded, observer

from .checks import check_count, check_local
from .scalars import WithScalars

_TAIL = 256


class MetricsLog(Plugin):
    """Appends a JSON line to a file for each update, epoch, validation and `ctx.record`.

    A line has "event", "time" and the event's fields. A number that is not finite is written as
    null. A resume removes the lines written after its checkpoint, since those steps are repeated.

    Args:
        path: The file to append to. It and its folder are created if necessary.
        every: Log only every Nth update. Epochs and validations are always logged.

    Raises:
        ValueError: `every` is not a positive integer.
    """

    first_rank_only = True
    _file: BinaryIO

    def __init__(self, path: str | os.PathLike[str], *, every: int = 1) -> None:
        self.path = check_local("path", path)
        self.every = check_count("every", every, 10)
        self._size, self._tail = 0, b""

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        await ctx.run_sync(self._open)
        try:
            yield
        finally:
            await ctx.run_sync(self._file.close)

    @observer(PostUpdate, every=attrgetter("every"), lossless=True)
    @observer(EpochEnded, ValidationEnded, Recorded, lossless=True)
    def write(self, event: WithScalars, ctx: Context) -> None:
        fields = {"event": type(event).__name__, "time": round(time.time(), 3), **vars(event)}
        self._append(json.dumps(_finite(fields)).encode() + b"\n")

    def state_dict(self) -> dict[str, Any]:
        return {"size": self._size, "tail": self._tail}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        size, tail = state["size"], state["tail"]
        # Truncate only the file that was checkpointed. Its tail has timestamps, so no other
        # matches.
        if tail and self._read(size - len(tail), len(tail)) == tail:
            self._file.truncate(size)
            self._size, self._tail = size, tail

    def _open(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("a+b", buffering=0)
        self._size = self._file.seek(0, os.SEEK_END)
        self._tail = self._read(max(self._size - _TAIL, 0), _TAIL)
        if self._tail and not self._tail.endswith(b"\n"):
            self._append(b"\n")

    def _read(self, start: int, count: int) -> bytes:
        self._file.seek(start)  # Writes go to the end all the same.
        return self._file.read(count)

    def _append(self, line: bytes) -> None:
        self._size += self._file.write(line)
        self._tail = (self._tail + line)[-_TAIL:]


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(part) for name, part in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
