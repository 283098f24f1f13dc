"""A `play` stays in the host. The child says when to play, and keeps the versions."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from ..models.snapshot import Snapshot
from ..rollouts.players import Players
from ..rollouts.rollouts import Version
from ..rollouts.source import RolloutSource
from ..runtime.children.connection import Connection, ConnectionEnded
from ..runtime.executor import await_on_loop
from ..runtime.supervisor import Supervisor
from ..serving.server import Job, Lane, Prediction

T = TypeVar("T")


class RolloutsHandle(NamedTuple):
    """Sent in their place."""

    workers: int
    max_staleness: int

    def open(self, connection: Connection) -> RolloutSource:
        return RolloutSource(RemotePlayers(connection), *self)


class RemotePlayers:
    """The child's end. The host calls a version by its number, for as long as a play has it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._versions: WeakValueDictionary[int, Version] = WeakValueDictionary()

    def begin(self, supervisor: Supervisor) -> None:
        pass

    async def play(self, worker: int, version: Version, seed: int | None) -> Any:
        self._versions[id(version)] = version
        key = (id(version), version.step, version.revision)
        return await self._connection.ask("play", worker, key, seed)

    async def stop(self) -> None:
        with suppress(ConnectionEnded):
            await self._connection.ask("stop_playing")

    async def call(self, number: int, function: Callable[..., Any], args: Any) -> Prediction:
        return await self._versions[number].call(function, args)


class PlayersInTheHost:
    """The host's end. It joins the inputs of `predict` on the thread of `lane`."""

    def __init__(self, players: Players, lane: Lane) -> None:
        self._players, self._lane, self.stop = players, lane, players.stop
        self._versions: WeakValueDictionary[tuple[int, int, int], Version] = WeakValueDictionary()

    async def play(
        self, connection: Connection, worker: int, key: tuple[int, int, int], seed: int | None
    ) -> Any:
        version = self._versions.setdefault(key, _RemoteVersion(connection, self._lane, *key))
        return await self._players.play(worker, version, seed)


class _RemoteVersion:
    def __init__(
        self, connection: Connection, lane: Lane, number: int, step: int, revision: int
    ) -> None:
        self._connection, self._lane, self._number = connection, lane, number
        self.step, self.revision = step, revision

    async def call(self, function: Callable[..., Any], args: Any) -> Prediction:
        answer: Prediction = await self._connection.ask("policy", self._number, function, args)
        return answer

    async def batch(self, job: Job[T], lag: int, pinned: Snapshot | None) -> T:
        def call(function: Callable[..., Any], *args: Any) -> Prediction:
            return await_on_loop(partial(self.call, function, args))

        return await self._lane.run(partial(job, call))
