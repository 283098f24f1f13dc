"""Logging a run's metrics as TensorBoard scalars."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any

from asynctrain import (
    Context,
    EpochEnded,
    Plugin,
    PostUpdate,
    Recorded,
    RunStarted,
    ValidationEnded,
    locate,
    observer,
)

from .checks import check_count
from .scalars import WithScalars, scalars_of


class TensorBoard(Plugin):
    """Writes the metrics of updates, epochs and validations as TensorBoard scalars.

    The tags begin with train/, epoch/ and validation/, or with replica-N/ for the updates of
    replicas other than 0. After a resume, TensorBoard hides the points written after the
    checkpoint. Without the `tensorboard` package, the run fails with an ImportError.

    Args:
        folder: Where to write the event files: a path, or a URL that TensorBoard can write to.
        every: Log only every Nth update. Epochs and validations are always logged.

    Raises:
        ValueError: `every` is not a positive integer.
    """

    first_rank_only = True

    def __init__(self, folder: str | PathLike[str], *, every: int = 1) -> None:
        self.folder = locate(folder)
        # TensorBoard reads a URL itself, and so needs the whole of it.
        is_a_url = isinstance(folder, str) and not isinstance(self.folder, Path)
        self._target = str(folder if is_a_url else self.folder)
        self.every = check_count("every", every, 10)
        self._writer: Any = None

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        await ctx.run_sync(self._open)
        try:
            yield
        finally:
            writer, self._writer = self._writer, None
            await ctx.run_sync(writer.close)

    @observer(RunStarted, lossless=True)
    def start(self, event: RunStarted, ctx: Context) -> None:
        """Mark a restart, so that TensorBoard hides an earlier run's points after this step."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        start = Event(session_log=SessionLog(status=SessionLog.START))
        self._writer.file_writer.add_event(start, event.step + 1)

    @observer(PostUpdate, every=attrgetter("every"), lossless=True)
    @observer(EpochEnded, ValidationEnded, Recorded, lossless=True)
    def write(self, event: WithScalars, ctx: Context) -> None:
        group, scalars = scalars_of(event)
        for name, value in scalars.items():
            self._writer.add_scalar(f"{group}/{name}", value, event.step)

    def state_dict(self) -> dict[str, Any]:
        """Flush the writer and return no state, so that a kill loses no checkpointed points."""
        if self._writer is not None:
            self._writer.flush()
        return {}

    def _open(self) -> None:
        try:
            from torch.utils.tensorboard.writer import SummaryWriter
        except ImportError as error:
            raise ImportError(
                "the TensorBoard plugin needs `pip install tensorboard`, or "
                "the extra asynctrain[tensorboard]"
            ) from error
        self._writer = SummaryWriter(self._target, max_queue=1000, flush_secs=5)
