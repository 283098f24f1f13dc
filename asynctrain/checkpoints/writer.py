"""The checkpoint writer: state is copied at the step, and written on a thread of its own."""

import time
from collections.abc import AsyncIterator, Callable

from ..distributed.coordinator import Coordinator
from ..errors import blame
from ..events.bus import Bus
from ..events.context import SaveOptions
from ..events.types import CheckpointSaved
from ..models.base import Weights
from ..runtime.clock import SAVING
from ..runtime.executor import Executor
from ..signals import Election
from ..storage import Location, locate, patiently, with_its_password
from . import files
from .encoding import StateCopier
from .files import Contents, add_other_ranks
from .folders import Folders
from .shards import Piece


class Writer:
    """Holds at most one copy of each kind, "step" and "best": a save waits for the one before.

    In a job, only rank 0's writes, unless the model is sharded. Then all have to make every save.
    """

    def __init__(self, bus: Bus, coordinator: Coordinator, folders: Folders) -> None:
        self.new_path = folders.new_path
        self.seconds = 0.0
        """How long the last resumable checkpoint took to write."""
        self._bus, self._coordinator, self._folders = bus, coordinator, folders
        self._thread = Executor(f"asynctrain-{bus.supervisor.name}-checkpoints")
        self._copiers = {"step": StateCopier(), "best": StateCopier()}
        self._writing: dict[str, Election[Exception | None]] = {}
        bus.supervisor.defer(self._close)

    async def make_room(self, kind: str) -> None:
        if kind in self._writing:
            await self._writing[kind].wait()

    async def save(
        self,
        path: Location,
        thread: Executor,
        collect: Callable[[], Contents],
        *,
        fatal: bool,
        then: Callable[[], None] = lambda: None,
    ) -> Election[Exception | None]:
        """Copy on `thread` what `collect` returns, and return the signal of the write's end.

        That holds the write's error, if any, which also fails the run if it is `fatal`. `then` is
        called on the writer's thread once the checkpoint is on disk.
        """
        kind = path.name.partition("-")[0]
        await self.make_room(kind)
        copy = await thread.run(self._copy, self._copiers[kind], collect)
        self._writing[kind] = self._thread.submit(self._write, path, *copy, fatal, then)
        return self._writing[kind]

    async def agree_on(
        self, asked: list[tuple[Location, SaveOptions]], kind: str, step: int
    ) -> AsyncIterator[tuple[Location, SaveOptions]]:
        """One save for each folder that any process of the job has `asked` to save in."""
        own = {with_its_password(path.parent): path for path, _ in reversed(asked)}
        told = [(with_its_password(path.parent), *options) for path, options in asked]
        wishes = [wish for theirs in await self._coordinator.all_gather(told) for wish in theirs]
        for folder in dict.fromkeys(wish[0] for wish in wishes):
            _, kinds, metadata, *flags = zip(*(w for w in wishes if w[0] == folder), strict=True)
            weights: Weights = "all" if "all" in kinds else "trainable"
            by_checkpointer, is_fatal, is_awaited = flags
            merged = (all(by_checkpointer), any(is_fatal), any(is_awaited))
            path = own.get(folder) or await self.new_path(folder, kind, step)
            yield path, SaveOptions(weights, next(filter(None, metadata), None), *merged)

    async def drain(self) -> None:
        for kind in self._copiers:
            await self.make_room(kind)

    async def _close(self) -> None:
        await self._thread.close()
        self._copiers = {kind: StateCopier() for kind in self._copiers}

    def _copy(
        self, copier: StateCopier, collect: Callable[[], Contents]
    ) -> tuple[Contents, dict[str, Piece]]:
        contents = collect()
        contents = contents._replace(
            **copier.freeze({"weights": contents.weights, "state": contents.state})
        )
        return add_other_ranks(self._coordinator, contents), copier.pieces

    def _write(
        self,
        path: Location,
        contents: Contents,
        pieces: dict[str, Piece],
        fatal: bool,
        then: Callable[[], None],
    ) -> Exception | None:
        supervisor, rank = self._bus.supervisor, self._coordinator.rank
        writers = self._coordinator.writers
        if rank and writers.size == 1:
            return None
        began = time.monotonic()
        try:
            with supervisor.clock["checkpoints"].doing(SAVING), patiently():
                named = writers.broadcast(with_its_password(path))  # Rank 0 has named it.
                path = locate(named) if rank else path
                with self._folders.drafting(path) as draft:
                    files.write(draft, contents, pieces, writers)
        except Exception as error:
            blame(error, f"the checkpoint writer (step {contents.step}, to {path})")
            if fatal:
                supervisor.fail(error)
            return error
        if contents.state is not None:
            self.seconds = time.monotonic() - began
        if not rank:
            then()
            supervisor.tell("saved", step=contents.step, path=str(path))
            self._bus.announce(
                CheckpointSaved(step=contents.step, path=path, resumable=contents.state is not None)
            )
        return None
