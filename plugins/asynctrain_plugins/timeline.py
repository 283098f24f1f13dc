"""A trace of where a run's time goes."""

import json
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TextIO

from asynctrain import Context, Plugin, Span, observer

from .checks import check_local


class Timeline(Plugin):
    """Writes a trace for Perfetto, with a track for each replica and worker.

    Args:
        path: The file to write, which is replaced if it exists. In a distributed job, each rank N
            above 0 writes `name.rank-N.json` beside `name.json`.
    """

    _file: TextIO

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = check_local("path", path)
        self._tracks: dict[str, int] = {}
        self._origin = 0.0

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        await ctx.run_sync(self._open, ctx.rank)
        try:
            yield
        finally:
            await ctx.run_sync(self._close)

    @observer(Span, lossless=True)
    def write(self, event: Span, ctx: Context) -> None:
        if event.track not in self._tracks:
            number = self._tracks[event.track] = len(self._tracks) + 1
            self._add(ph="M", name="thread_name", tid=number, args={"name": event.track})
        # Round both ends to whole microseconds. If rounding made two spans overlap, a viewer would
        # drop one of them.
        start, end = (round((event.start - self._origin + s) * 1e6) for s in (0, event.seconds))
        self._add(ph="X", name=event.name, tid=self._tracks[event.track], ts=start, dur=end - start)

    def _open(self, rank: int) -> None:
        path = self.path.with_stem(f"{self.path.stem}.rank-{rank}") if rank else self.path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("w", encoding="ascii")
        self._tracks, self._origin = {}, time.perf_counter()
        self._add("[", ph="M", name="process_name", args={"name": f"rank {rank}"})

    def _add(self, before: str = ",\n", **fields: Any) -> None:
        self._file.write(before + json.dumps(fields | {"pid": os.getpid()}))

    def _close(self) -> None:
        with self._file:
            self._file.write("]\n")
