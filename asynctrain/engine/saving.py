"""Taking a run's checkpoints at a moment when all of its state agrees."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

import anyio

from ..checkpoints.collector import Collector
from ..checkpoints.files import Contents
from ..checkpoints.writer import Writer
from ..distributed.coordinator import Coordinator
from ..errors import CheckpointError
from ..events.bus import Bus
from ..events.scope import SaveOptions, SaveRequest
from ..models.base import Weights
from ..runtime.clock import SAVING
from ..signals import Election
from ..storage import Location, PathName, locate, with_its_password
from ..training.replica_set import ReplicaSet

Outcome: TypeAlias = Election[tuple[Location, Election[Exception | None]]]
"""Where a checkpoint will be, and the signal of its write's end."""


async def once_written(outcome: Outcome) -> Location:
    path, written = outcome.winner
    if (error := await written.wait()) is not None:
        raise error
    return path


class Saver:
    """For use while every replica is parked.

    No save is made while a score is being announced, for which the validator holds `reporting`.
    `plugins_elsewhere` fetches the states of the plugins that are in another process. `tell`
    tells the source of each checkpoint that a resume would start from.
    """

    def __init__(
        self,
        collector: Collector,
        writer: Writer,
        replicas: ReplicaSet,
        bus: Bus,
        coordinator: Coordinator,
        reporting: anyio.Lock | None = None,
        plugins_elsewhere: Callable[[], Awaitable[dict[str, Any]]] | None = None,
        tell: Callable[..., None] = lambda *news: None,
    ) -> None:
        self.last_saved: tuple[int, ...] | None = None
        self._tell = tell
        self.put_off: list[tuple[Location, SaveOptions, Outcome | None]] = []
        self._collector, self._writer, self._replicas = collector, writer, replicas
        self._bus, self._coordinator = bus, coordinator
        self._reporting, self._plugins_elsewhere = reporting or anyio.Lock(), plugins_elsewhere

    async def from_a_hook(self, request: SaveRequest) -> Location:
        path = await self._new_path(request.folder, request.options.by_checkpointer)
        if request.after_hooks:
            self.put_off.append((path, request.options, None))
        else:
            await self._save(path, request.options, fatal=True)
        return path

    async def from_outside(self, folder: PathName, weights: Weights, outcome: Outcome) -> None:
        path = await self._new_path(folder)
        outcome.nominate((path, await self._save(path, SaveOptions(weights), fatal=False)))

    async def drain(self) -> None:
        """Wait until what has been copied is on disk."""
        await self._writer.drain()

    async def catch_up(self) -> None:
        while self.put_off:
            await self._save(*self.put_off.pop(0)[:2], fatal=True)

    async def catch_up_alone(self) -> None:
        """Like `catch_up`, where the other processes of a job may not be calling it."""
        await self.catch_up()

    async def _new_path(self, folder: PathName, by_checkpointer: bool = False) -> Location:
        return await self._writer.new_path(folder, "step", self._replicas.step, by_checkpointer)

    async def _save(
        self, path: Location, options: SaveOptions, *, fatal: bool
    ) -> Election[Exception | None]:
        with self._replicas.track.doing(SAVING):
            await self._writer.make_room("step")
            # A score is either still owed, or has been seen by every plugin: never half of each.
            async with self._reporting:
                await self._bus.settle()
                plugins = await self._plugins_elsewhere() if self._plugins_elsewhere else {}
                collect = partial(self._collect, plugins, options)
                thread = self._replicas.thread
                if not options.by_checkpointer:
                    return await self._writer.save(path, thread, collect, fatal=fatal)
                self.last_saved = self._replicas.version
                self._tell("checkpoint_taken", path)
                then = partial(self._tell, "checkpoint_saved", path)
                return await self._writer.save(path, thread, collect, fatal=True, then=then)

    def _collect(self, plugins: dict[str, Any], options: SaveOptions) -> Contents:
        collect = partial(self._collector.collect, {"plugins": plugins})
        is_whole = options.weights == "all"
        contents = collect() if is_whole else self._replicas.without_the_base(collect)
        return contents._replace(metadata=options.metadata, by_checkpointer=options.by_checkpointer)


class CollectiveSaver(Saver):
    """Every process takes part in a save that any has asked for, so each waits for `catch_up`."""

    async def from_a_hook(self, request: SaveRequest) -> Location:
        return await super().from_a_hook(request._replace(after_hooks=True))

    async def from_outside(self, folder: PathName, weights: Weights, outcome: Outcome) -> None:
        self.put_off.append((await self._new_path(folder), SaveOptions(weights), outcome))

    async def catch_up_alone(self) -> None:
        """`Parking.rest` makes the saves, once all the processes have come to it."""

    async def catch_up(self) -> None:
        coordinator, asked, self.put_off = self._coordinator, self.put_off, []
        if not (await coordinator.any_of(asked))[0]:
            return
        everyone = await coordinator.all_gather(
            [
                (with_its_password(path.parent), *options, bool(caller))
                for path, options, caller in asked
            ]
        )
        wishes = [wish for theirs in everyone for wish in theirs]
        for folder in dict.fromkeys(wish[0] for wish in wishes):
            own = [
                (path, caller)
                for path, _, caller in asked
                if with_its_password(path.parent) == folder
            ]
            _, kinds, metadata, by_checkpointer, has_a_caller = zip(
                *(w for w in wishes if w[0] == folder), strict=True
            )
            path = own[0][0] if own else await self._new_path(folder)
            weights: Weights = "all" if "all" in kinds else "trainable"
            options = SaveOptions(weights, next(filter(None, metadata), None), all(by_checkpointer))
            written = await self._save(path, options, fatal=not all(has_a_caller))
            if any(has_a_caller):
                error = await written.wait()
                name, why = (
                    await coordinator.all_gather((with_its_password(path), error and repr(error)))
                )[0]
                ended: Election[Exception | None] = Election()
                ended.nominate(error or (CheckpointError(f"on rank 0, {why}") if why else None))
                for outcome in filter(None, (caller for _, caller in own)):
                    outcome.nominate((locate(name), ended))
