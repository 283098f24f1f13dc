"""The child process: an ordinary run, steered by its host."""

import asyncio
import socket
from contextlib import suppress
from typing import Any, NoReturn

import structlog

from ..engine.lifecycle import Phase
from ..engine.session import Session
from ..errors import Over, StateError
from ..events.delivery import EventQueue
from ..events.types import FREQUENT, PostUpdate, Span
from ..models.copying import Snapshot
from ..runtime.children.connection import Connection
from ..runtime.children.packing import pack
from ..runtime.children.process import die, watch_the_host
from ..runtime.executor import run_once
from ..signals import Election
from ..training.recipe import Name
from .messages import Outcome, Request, Status, pack_result, refusal, unpack_request
from .sources import Inlet


def main(descriptor: int, host: int) -> None:
    watch_the_host(host)
    sock = socket.socket(fileno=descriptor)
    sock.set_inheritable(False)
    asyncio.run(Child(sock).live())


class Child:
    _session: Session
    _connection: Connection
    _tap: EventQueue

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._request: Election[Request] = Election()
        self._told = False
        self._forwarding = False

    async def live(self) -> None:
        self._connection = Connection(self._sock, self, self._lose_the_host, self._fail, refusal)
        structlog.configure(processors=[structlog.processors.format_exc_info, self._forward_log])
        try:
            outcome = await self._run(await self._request.wait())
        except Exception as error:
            outcome = Outcome(error)
        try:
            await self._connection.ask("take_the_outcome", outcome)
        except TypeError as error:
            await self._connection.ask("take_the_outcome", Outcome(outcome.error or error))
        self._told = True
        await self._connection.close()

    async def _run(self, request: Request) -> Outcome:
        setup, plan = unpack_request(request, self._connection)
        host_states = self._host_states if request.host_has_state else None
        run = self._session = Session(setup, plan, request.paused, host_states)
        supervisor = run.supervisor
        self._tap = EventQueue(supervisor, "the host", (object, Span))
        self._tap.lossless, self._tap.ignored = True, {Span}
        run.bus.delivery.listen(self._tap)
        forwarder = asyncio.create_task(self._forward_events())
        supervisor.start(run.run)
        await supervisor.changed.until(lambda: run.phase >= Phase.READY or supervisor.ended)
        if run.phase >= Phase.READY:
            self._connection.tell("ready", self._status(), run.plugins.loaded)
        await supervisor.changed.until(lambda: supervisor.ended)
        await forwarder
        received = plan.source.batches.received if isinstance(plan.source.batches, Inlet) else 0
        if run.phase < Phase.READY:
            return Outcome(supervisor.failure, received=received)
        return Outcome(
            supervisor.failure,
            await run_once(pack_result, run.result(), setup.recipe),
            await run_once(run.plugins.state_dict),
            received,
            await self.last_snapshot(),
            _why_partly_applied(run),
        )

    def _status(self) -> Status:
        session, supervisor = self._session, self._session.supervisor
        stop = supervisor.stop_message if supervisor.stopping and not supervisor.aborted else None
        if session.phase < Phase.READY:
            return 0, 0, {}, {}, stop
        return *session.position(), session.rates.current(), session.metrics(), stop

    async def _forward_events(self) -> None:
        tap, bus = self._tap, self._session.bus
        while await tap.wait():
            events = [tap.entries.popleft()[0] for _ in range(len(tap.entries))]
            self._forwarding = True
            try:
                # The answer comes when the host has room, so nothing piles up on the way.
                await self._connection.ask("take_events", self._status(), events)
            except TypeError as error:
                self._fail(error)
            self._forwarding = False
            bus.progress.ring_on_loop()

    async def _host_states(self) -> dict[str, Any]:
        await self._session.bus.progress.until(lambda: not (self._tap.entries or self._forwarding))
        states: dict[str, Any] = await self._connection.ask("plugin_states")
        return states

    def _forward_log(self, logger: object, level: str, entry: Any) -> NoReturn:
        plain = (str, int, float, type(None))
        self._connection.tell(
            "log", level, {k: v if type(v) in plain else str(v) for k, v in entry.items()}
        )
        raise structlog.DropEvent

    def _fail(self, error: BaseException) -> None:
        if not self._request.fail(error):
            self._session.supervisor.fail(error)

    def _lose_the_host(self) -> None:
        if not self._told:
            die()

    # What the host calls. All but the first come only once it has been told that all is ready.

    def on_request(self, request: Request) -> None:
        self._request.nominate(request)

    def on_start(self) -> None:
        self._session.enter(Phase.STARTING)

    def on_listen(self, kinds: frozenset[type]) -> None:
        # The host learns the step from PostUpdate, whoever else listens.
        self._tap.ignored = {*FREQUENT, Span} - kinds - {PostUpdate}
        self._session.bus.delivery.listen()

    def on_stop(self, message: str, hurried: bool, aborted: bool) -> None:
        supervisor = self._session.supervisor
        supervisor.stop(message)
        if aborted:
            supervisor.abort()
        elif hurried and not supervisor.hurried:
            supervisor.hurry()

    def on_publish(self, event: object) -> None:
        self._session.bus.queue_for_hooks(event)

    def on_rate(self, lr: float, optimizer: Name) -> None:
        with suppress(StateError):  # The host checked it a moment ago, and cannot be told now.
            self._session.rates.set(lr, optimizer)

    def on_resume(self) -> None:
        self._session.resume()

    async def ping(self) -> None:
        """The loop answers this however long a step takes."""

    async def last_snapshot(self) -> bytes | None:
        entry = self._session.serving.last_whole
        return None if entry is None else await run_once(_pack, entry.snapshot)

    async def control(self, name: str, *args: Any) -> tuple[Any, object]:
        answer = await getattr(self._session, name)(*args)
        if self._session.supervisor.ended and name == "pause":
            raise Over
        return answer, self._status()

    async def serve(self, name: str, *args: Any) -> tuple[Any, object]:
        """Once training is over the host serves, so that this process can end."""
        server = self._session.serving
        if self._session.phase is Phase.OVER or self._session.supervisor.aborted:
            raise Over
        return await getattr(server, name)(*args), self._status()


def _pack(snapshot: Snapshot) -> bytes | None:
    with suppress(Exception):  # It may not be picklable.
        return pack(snapshot)
    return None


def _why_partly_applied(session: Session) -> str | None:
    try:
        session.replicas.first.check_whole()
    except StateError as error:
        return str(error)
    return None
