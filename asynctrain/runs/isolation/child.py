"""The child process: an ordinary run, steered over the line."""

import asyncio
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import structlog

from ...errors import StateError
from ...events.mailbox import Mailbox
from ...events.types import FREQUENT, PostUpdate, Span
from ...runtime.children.packing import pack_error
from ...runtime.children.process import die, watch_the_host
from ...runtime.executor import run_once
from ...signals import Election
from ..engine import Over
from ..loop import RunLoop
from ..serving import Prediction, Snapshot
from .job import Job, Outcome, pack_result, unpack_job
from .peer import Peer
from .streams import Inlet


def main(descriptor: int, host: int) -> None:
    watch_the_host(host)
    line = socket.socket(fileno=descriptor)
    line.set_inheritable(False)
    asyncio.run(Child(line).live())


class Child:
    _loop: RunLoop
    _peer: Peer
    _tap: Mailbox

    def __init__(self, line: socket.socket) -> None:
        self._line = line
        self._job: Election[Job] = Election()
        self._told = False
        self._forwarding = False

    async def live(self) -> None:
        self._peer = Peer(self._line, self, self._lose_the_host, self._fail)
        structlog.configure(processors=[structlog.processors.format_exc_info, self._forward_log])
        try:
            outcome = await self._run(await self._job.wait())
        except Exception as error:
            outcome = Outcome(pack_error(error), None, {}, 0)
        try:
            await self._peer.ask("outcome", outcome)
        except TypeError as error:
            await self._peer.ask(
                "outcome", Outcome(outcome.error or pack_error(error), None, {}, 0)
            )
        self._told = True
        await self._peer.close()

    async def _run(self, job: Job) -> Outcome:
        setup, plan = unpack_job(job, self._peer)
        loop = self._loop = RunLoop(setup, plan, job.paused)
        supervisor = loop.supervisor
        self._tap = Mailbox(supervisor, "the host", (object, Span))
        self._tap.lossless, self._tap.ignored = True, {Span}
        loop.bus.mail.listen(self._tap)
        if job.host_has_state:
            loop.saver.plugins_elsewhere = self._host_states
        forwarder = asyncio.create_task(self._forward_events())
        supervisor.start(loop.run)
        await supervisor.changed.until(lambda: loop.ready or supervisor.ended)
        if loop.ready:
            self._peer.tell("ready", self._status(), loop.resumed_plugins)
        await supervisor.changed.until(lambda: supervisor.ended)
        await forwarder
        source = plan.source.batches
        return Outcome(
            None if supervisor.failure is None else pack_error(supervisor.failure),
            await run_once(pack_result, loop.result(), setup.recipe) if loop.ready else None,
            await run_once(loop.bus.plugins.state_dicts) if loop.ready else {},
            source.received if isinstance(source, Inlet) else 0,
        )

    def _status(self) -> tuple[int, float, str | None]:
        loop, supervisor = self._loop, self._loop.supervisor
        rate = 0.0 if loop.bus.rate is None else loop.bus.rate.current()
        stopping = supervisor.stopping and not supervisor.aborted
        return loop.step, rate, supervisor.stop_message if stopping else None

    async def _forward_events(self) -> None:
        tap, bus = self._tap, self._loop.bus
        while await tap.wait():
            events = [tap.letters.popleft()[0] for _ in range(len(tap.letters))]
            self._forwarding = True
            try:
                # The answer comes when the host has room, so nothing piles up on the way.
                await self._peer.ask("events", self._status(), events)
            except TypeError as error:
                self._fail(error)
            self._forwarding = False
            bus.progress.ring_on_loop()

    async def _host_states(self) -> dict[str, Any]:
        await self._loop.bus.progress.until(lambda: not (self._tap.letters or self._forwarding))
        states: dict[str, Any] = await self._peer.ask("plugin_states")
        return states

    def _forward_log(self, logger: object, level: str, entry: Any) -> NoReturn:
        plain = (str, int, float, type(None))
        self._peer.tell(
            "log", level, {k: v if type(v) in plain else str(v) for k, v in entry.items()}
        )
        raise structlog.DropEvent

    def _fail(self, error: BaseException) -> None:
        if not self._job.fail(error):
            self._loop.supervisor.fail(error)

    def _lose_the_host(self) -> None:
        if not self._told:
            die()

    # What the host calls. All but the first come only once it has been told that all is ready.

    def on_job(self, job: Job) -> None:
        self._job.nominate(job)

    def on_release(self) -> None:
        self._loop.release()

    def on_listen(self, kinds: frozenset[type]) -> None:
        # The host learns the step from PostUpdate, whoever else listens.
        self._tap.ignored = {*FREQUENT, Span} - kinds - {PostUpdate}
        self._loop.bus.mail.listen()

    def on_stop(self, message: str, hurried: bool, aborted: bool) -> None:
        supervisor = self._loop.supervisor
        supervisor.stop(message)
        if aborted:
            supervisor.abort()
        elif hurried and not supervisor.hurried:
            supervisor.hurry()

    def on_publish(self, event: object) -> None:
        self._loop.bus.queue_for_hooks(event)

    def on_rate(self, lr: float) -> None:
        with suppress(StateError):  # The host checked it a moment ago, and cannot be told now.
            self._loop.state.replicas[0].rate.set(lr)

    def on_resume(self) -> None:
        self._loop.resume()

    async def on_control(self, name: str, *args: Any) -> tuple[Any, object]:
        answer: Path | Snapshot | Prediction | None = await getattr(self._loop, name)(*args)
        if self._loop.supervisor.ended and name == "pause":
            raise Over
        return answer, self._status()
