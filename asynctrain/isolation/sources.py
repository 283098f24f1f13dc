"""The sources that stay in the host: async streams, an `Inbox`, and the `play` of `Rollouts`."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

from ..data.inbox import InboxSource, Ledger, Sample
from ..data.kinds import AsyncStream, close_async_iterator
from ..data.source import Source
from ..errors import blame
from ..models.copying import Snapshot
from ..rollouts.players import Players
from ..rollouts.source import Items, RolloutSource
from ..runtime.children.connection import Connection, ConnectionEnded, Proxy
from ..runtime.children.packing import pack, unpack
from ..runtime.executor import Executor, await_on_loop
from ..runtime.supervisor import Supervisor
from ..serving.forward import Job, Prediction
from ..serving.server import Lane, Version

T = TypeVar("T")


class StandIn(NamedTuple):
    """Sent in a source's place. `make` builds the child's end from a proxy of the host's."""

    name: str
    make: Callable[[Proxy], object]


def stand_in_for(source: Source) -> StandIn | None:
    """None for a source that is copied to the child."""
    make: Callable[[Proxy], object]
    if isinstance(source, InboxSource):
        make = partial(_RemoteInbox, source.collate, source.batch_size)
    elif isinstance(source, RolloutSource):
        make = partial(_remote_rollouts, source.workers, source.max_staleness, source.items)
    elif isinstance(source, AsyncStream):
        kind = _OneShotInlet if source.is_one_shot else Inlet
        make = partial(kind, source.has_state, source.saved_state())
    else:
        return None
    return StandIn(source.name, make)


def hosts_end_of(source: Source, connection: Connection, thread: Executor, lane: Lane) -> object:
    if isinstance(source, InboxSource):
        return _PackingLedger(source.ledger, thread)
    if isinstance(source, RolloutSource):
        return _PlayersInTheHost(source.players, connection, lane)
    return Outlet(source)


class Outlet:
    """The host's end of a stream."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.error: BaseException | None = None
        self._iterator: AsyncIterator[Any] | None = None
        self._given = 0
        self._last: Any = None

    def on_epoch(self, epoch: int) -> None:
        self.source.set_epoch(epoch)

    def on_state(self, state: Any) -> None:
        self.source.batches.load_state_dict(state)

    async def next(self, afresh: bool) -> tuple[list[Any], Any]:
        """One batch, or none at the end, and the source's state after it."""
        batches: Any = self.source.batches
        try:
            if afresh or self._iterator is None:
                await self.close()
                self._iterator = aiter(batches)
            async for batch in self._iterator:
                self._given, self._last = self._given + 1, batch
                return [batch], self.source.saved_state()
        except Exception as error:
            self.error = blame(error, f"{self.source.name}, at its batch {self._given + 1}")
            raise self.error  # noqa: B904
        return [], self.source.saved_state()

    def in_transit(self, received: int) -> list[Any]:
        """The batch that was taken from the stream but never reached the child, if any."""
        return [self._last] if received < self._given else []

    async def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        await close_async_iterator(iterator, self.source)


class Inlet:
    """The child's end, which is a source of the same kind as the host's."""

    def __init__(self, has_state: bool, state: Any, outlet: Proxy) -> None:
        self.received, self._afresh = 0, False
        self._outlet, self._state = outlet, state
        if has_state:
            self.state_dict = lambda: self._state
            self.load_state_dict = self._load

    def set_epoch(self, epoch: int) -> None:
        self._outlet.tell("epoch", epoch)

    async def __aiter__(self) -> AsyncIterator[Any]:
        self._afresh = True
        with suppress(StopAsyncIteration):
            while True:
                yield await self.next()

    async def next(self) -> Any:
        afresh, self._afresh = self._afresh, False
        batches, self._state = await self._outlet.ask("next", afresh)
        if not batches:
            raise StopAsyncIteration
        self.received += 1
        return batches[0]

    def _load(self, state: Any) -> None:
        self._state = state
        self._outlet.tell("state", state)


class _OneShotInlet(Inlet):
    __anext__ = Inlet.next


class _RemoteInbox(InboxSource):
    def __init__(self, collate: Callable[[list[Any]], Any], batch_size: int, ledger: Proxy) -> None:
        Source.__init__(self, None, "training")
        self.collate, self.batch_size = partial(_collate, collate), batch_size
        self._ledger = ledger

    def begin(self, supervisor: Supervisor) -> None:
        """The host settles the tickets when the run ends."""

    async def ask(self, method: str, *args: Any) -> Any:
        return await self._ledger.ask(method, *args)

    def tell(self, news: str, *args: Any) -> None:
        self._ledger.tell(news, *args)


class _PackingLedger:
    """Each sample is packed by itself, so that one that cannot cross fails alone."""

    def __init__(self, ledger: Ledger, thread: Executor) -> None:
        self._ledger, self._thread = ledger, thread

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ledger, name)

    async def take(self, batches: int) -> list[list[Sample]]:
        return await self._thread.run(_pack_each, await self._ledger.take(batches))


def _pack_each(batches: list[list[Sample]]) -> list[list[Sample]]:
    return [[Sample(number, _pack(value)) for number, value in batch] for batch in batches]


def _pack(value: object) -> bytes | str:
    try:
        return pack(value)
    except Exception as error:
        return f'this sample cannot be copied, as isolation="process" needs: {error}'


def _collate(collate: Callable[[list[Any]], Any], packed: list[Any]) -> Any:
    for each in packed:
        if isinstance(each, str):
            raise TypeError(each)
    return collate(list(map(unpack, packed)))


def _remote_rollouts(workers: int, bound: int, items: Items | None, players: Proxy) -> Source:
    return RolloutSource(_RemotePlayers(players), workers, bound, items)


class _RemotePlayers:
    """The host can call a version for as long as a play has it."""

    def __init__(self, players: Proxy) -> None:
        self._players = players

    def begin(self, supervisor: Supervisor) -> None:
        pass

    async def play(self, worker: int, version: Version, seed: int | None, item: int | None) -> Any:
        self._players.connection.offered[name := f"version {id(version)}"] = version
        key = (name, version.step, version.revision)
        return await self._players.ask("play", worker, key, seed, item)

    async def stop(self) -> None:
        with suppress(ConnectionEnded):
            await self._players.ask("stop")


class _PlayersInTheHost:
    """It joins the inputs of `predict` on the thread of `lane`."""

    def __init__(self, players: Players, connection: Connection, lane: Lane) -> None:
        self._players, self._connection, self._lane = players, connection, lane
        self._versions: WeakValueDictionary[tuple[str, int, int], Version] = WeakValueDictionary()
        self.stop = players.stop

    async def play(self, worker: int, key: tuple[str, int, int], *rest: Any) -> Any:
        new = _RemoteVersion(Proxy(self._connection, key[0]), self._lane, *key[1:])
        return await self._players.play(worker, self._versions.setdefault(key, new), *rest)


class _RemoteVersion(Version):
    def __init__(self, version: Proxy, lane: Lane, step: int, revision: int) -> None:
        super().__init__(step, revision, lane.joiner)
        self._version, self._lane = version, lane

    async def call(self, function: Callable[..., Any], args: Any) -> Prediction:
        return cast(Prediction, await self._version.ask("call", function, args))

    async def batch(self, job: Job[T], lag: int, pinned: Snapshot | None) -> T:
        def call(function: Callable[..., Any], *args: Any) -> Prediction:
            return await_on_loop(partial(self.call, function, args))

        return await self._lane.run(partial(job, call))
