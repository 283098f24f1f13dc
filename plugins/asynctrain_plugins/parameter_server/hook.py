"""The plugin that syncs a run's replicas through a parameter server."""

import copy
import math
import secrets
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, cast

from asynctrain import (
    Context,
    Plugin,
    PostUpdate,
    PreUpdate,
    Revised,
    StateError,
    TrainerEnded,
    TrainerStarted,
    hook,
)

from ..checks import check_count, refuse_schedule_free
from ..compression import Compression, check_compression
from ..remote.client import RemoteServer, RemoteSession
from ..tensors import ModelTensors, can_average, weight_behind
from .messages import JoinRequest, Payload, Push, Session
from .replica_state import ReplicaState
from .server import ParameterServer
from .server_state import ServerSession

_POLL_SECONDS, _GRACE_SECONDS = 0.05, 1.0


class SyncClient:
    """Runs one replica's exchanges with the server, on the replica's offload thread.

    An exchange is a push followed by a pull. At most one is in flight, so nothing queues up behind
    a slow server or replica.
    """

    def __init__(
        self, ctx: Context, replica: ReplicaState, session: Session, in_lockstep: bool
    ) -> None:
        self.replica = replica
        self._ctx, self.session, self._in_lockstep = ctx, session, in_lockstep
        self._pushed: Future[None] | None = None
        self._reply: Future[Payload] | None = None
        self._is_sync_overdue = self._is_ending = self.is_closed = False

    def join(self, request: JoinRequest) -> None:
        """Join the server and take its weights, unless both were resumed from one checkpoint."""
        ctx, replica, session = self._ctx, self.replica, self.session
        if replica.is_resumed and isinstance(session, ServerSession):
            replica.set_layout(session.resume(request, replica.state))
            return
        joined = ctx.wait_for(ctx.offload(session.join, request, replica.initial))
        replica.set_layout(joined)
        replica.apply_pull(ctx.wait_for(ctx.offload(self._pull)), keep_progress=False)
        ctx.schedule_step = joined.schedule_step

    def sync(self) -> None:
        """Start an exchange, or park the replica if the previous one is still in flight."""
        if self._reply is not None and not self._reply.done():
            self._is_sync_overdue = True
            self._ctx.park_until(self._reply)
            return
        self._apply_reply(keep_progress=True)
        self._start_exchange(is_last=False)
        if self._in_lockstep and self._wait_for_reply():
            self._apply_reply(keep_progress=False)

    def catch_up(self) -> None:
        """Before an update, make a sync that was postponed, or apply a reply that has arrived."""
        if self._is_sync_overdue:
            self.sync()
        elif self._reply is not None and self._reply.done():
            self._apply_reply(keep_progress=True)

    def finish(self, is_finished: bool) -> None:
        """Make the last exchange, and wait for the final weights."""
        self._is_ending = True
        self._apply_reply(keep_progress=True)
        self._start_exchange(is_last=True, is_finished=is_finished)
        self._apply_reply(keep_progress=False)

    def wait_until_pushed(self) -> None:
        """Wait for the push in flight, so that server and replica agree on what has been sent."""
        if self._pushed is not None:
            wait([self._pushed])

    def _start_exchange(self, is_last: bool, is_finished: bool = False) -> None:
        self._is_sync_overdue = False
        push = replace(self.replica.make_push(is_last), is_finished=is_finished)
        self._pushed = self._ctx.offload(self._push, push)
        self._reply = self._ctx.offload(self._pull)

    def _wait_for_reply(self) -> bool:
        """Return whether to apply the lock-step reply within this update.

        If a pause or stop is requested while the server is not answering, park the replica and
        return False, so that the run can still pause or save its last checkpoint.
        """
        assert self._reply is not None
        if isinstance(self.session, ServerSession) and self.session.never_holds_up:
            return True
        while not wait([self._reply], _POLL_SECONDS).done:
            if self._ctx.interrupted and not wait([self._reply], _GRACE_SECONDS).done:
                self._ctx.park_until(self._reply)
                return False
        return True

    def _apply_reply(self, keep_progress: bool) -> None:
        if self._reply is not None:
            try:
                reply, self._reply = self._ctx.wait_for(self._reply), None
            except ConnectionError:
                # A Trainer can outlive this error. The session still has the push, so a new pull
                # delivers it.
                self._pushed = None
                self._reply = self._ctx.offload(self._pull)
                raise
            self.replica.apply_pull(reply, keep_progress)
            if isinstance(self.session, ServerSession) and reply.encoded is not None:
                self.replica.state["down"] = copy.deepcopy(self.session.codec_state)

    def _push(self, push: Push) -> None:
        self.session.push(self.replica.compress(push))

    def _pull(self) -> Payload:
        if self._pushed is not None:
            self._pushed.result()
        warn_at = time.monotonic() + _GRACE_SECONDS
        while not self.is_closed:
            # A replica that waits on the staleness bound already counts as parked, so only in
            # lock-step does a pause make the pull urgent.
            urgent = self._ctx.interrupted if self._in_lockstep else self._is_ending
            if (reply := self.session.pull(urgent, self._ctx.stopping)) is not None:
                return reply
            if (missing := self.session.missing) and time.monotonic() > warn_at:
                warn_at = math.inf
                self._ctx.log.warning(f"the server's min_workers needs {missing} more to join")
        raise StateError("the run has ended")


class ParameterServerHook(Plugin):
    """Keeps a run's replicas in sync through a parameter server.

    Every `every` updates, and at the end, each replica pushes the change in its weights and pulls
    the server's. If the server's staleness is 0, the replica waits for the result within that
    update, so a snapshot of that step holds the merged weights. Otherwise it keeps training, and
    applies the result before a later update.

    A run with `distributed=True` cannot use this plugin, and fails with a ValueError.

    Args:
        server: A `ParameterServer` or a `RemoteServer`. Defaults to a new `ParameterServer()`.
        every: The number of updates between syncs.
        compression: A codec for pushes and pulls, such as `TopK(0.01)` or `Quantize(8)`.

    Raises:
        TypeError: `server` is not a server, or `compression` is not a codec instance.
        ValueError: `every` is not a positive integer.
    """

    def __init__(
        self,
        server: ParameterServer | RemoteServer | None = None,
        *,
        every: int = 1,
        compression: Compression | None = None,
    ) -> None:
        server = ParameterServer() if server is None else server
        if not isinstance(server, ParameterServer | RemoteServer):
            raise TypeError(
                "write ParameterServerHook(ParameterServer()), or for an address "
                f"ParameterServerHook(RemoteServer(address)); got {server!r}"
            )
        self.server = server
        self.every = check_count("every", every, 10)
        self.compression = None if compression is None else check_compression(compression)
        is_lockstep = isinstance(server, RemoteServer) or server.staleness == 0
        self.sync = "lockstep" if is_lockstep else "independent"
        self._run = ""
        self._seen: dict[str, Any] = {}
        """Which of a remote server's weights the run had when it was saved."""
        self._clients: dict[int, SyncClient] = {}
        self._models: dict[int, ModelTensors] = {}
        self._restored: tuple[dict[str, Any], list[dict[str, Any]]] = ({}, [])

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        if ctx.world_size > 1:
            raise ValueError(
                "with distributed=True, use GradientAveraging() or ParameterAveraging(every=10). "
                "The workers of a server are separate runs: start each without distributed=True"
            )
        # The server merges a round in order of run name. Starting the name with the time makes that
        # the order in which the runs began.
        self._run = f"{time.time_ns():x}-{secrets.token_hex(4)}"
        if isinstance(self.server, RemoteServer):
            probe = RemoteSession(self.server, None, ctx.log)
            try:
                self.sync = "lockstep" if await ctx.run_sync(probe.is_lockstep) else "independent"
            finally:
                probe.cancel()
        try:
            yield
        finally:
            clients, self._clients, self._models = list(self._clients.values()), {}, {}
            self._seen = {}
            for client in clients:
                client.is_closed = True
            await ctx.run_sync(_leave, clients)

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self.server, RemoteServer):
            first = self._clients.get(0)
            return {"seen": cast(RemoteSession, first.session).seen if first else self._seen}
        for client in list(self._clients.values()):
            client.wait_until_pushed()
        return self.server.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if isinstance(self.server, RemoteServer):
            self._seen = state.get("seen", {})
        elif "weights" in state:
            self.server.load_state_dict(state)

    def restore(self, state: dict[str, Any], replica_states: list[dict[str, Any]]) -> None:
        self._restored = (state, replica_states)

    @hook(TrainerStarted)
    def join(self, event: TrainerStarted | Revised, ctx: Context) -> None:
        refuse_schedule_free(ctx, self.name, "GradientAveraging(), or another optimizer")
        session: Session
        if isinstance(self.server, ParameterServer):
            session, state = self.server._connect(self.compression), ctx.state
        else:
            # Start with empty state: what was unsent at a checkpoint may have reached the remote
            # server since.
            session, state = RemoteSession(self.server, self.compression, ctx.log), {}
        if ctx.replica not in self._models:
            self._models[ctx.replica] = ModelTensors(ctx, self.name)
        replica = ReplicaState(ctx, self._models[ctx.replica], self.compression, state)
        client = SyncClient(ctx, replica, session, in_lockstep=self.sync == "lockstep")
        self._clients[ctx.replica] = client
        request = replica.join_request(self._run, is_fresh=event.step == 0)
        if isinstance(self.server, RemoteServer):
            request = replace(request, name=self.server.name or self._run, **self._seen)
        is_reset = isinstance(event, Revised) and ctx.replica == 0 and not replica.is_resumed
        if is_reset and isinstance(session, ServerSession):
            session.reset_the_server(request, replica.initial())
        client.join(request)

    @hook(Revised, every=lambda self: 1 if isinstance(self.server, ParameterServer) else None)
    def start_again(self, event: Revised, ctx: Context) -> None:
        """Give the server the new weights. Pushed as progress, they would be scaled or undone.

        After a restore, it and the replicas go on as they would from a resume, if they can.
        """
        saved, replica_states = self._restored
        if ctx.replica == 0 and (event.restored or event.changed):
            clients, self._clients = list(self._clients.values()), {}
            for client in clients:
                client.is_closed = True
                client.wait_until_pushed()
            _leave(clients)
            if not ("weights" in saved and cast(ParameterServer, self.server)._go_back_to(saved)):
                replica_states.clear()
                _merge_into_the_first([self._models[each] for each in range(ctx.replicas)])
            saved.clear()
        if ctx.replica not in self._clients:
            for key in ctx.state.keys() - {"frozen"}:
                del ctx.state[key]
            ctx.state.update((replica_states.pop(0) if replica_states else {}) | ctx.state)
            self.join(event, ctx)

    @hook(PreUpdate)
    def pull(self, event: PreUpdate, ctx: Context) -> None:
        self._clients[ctx.replica].catch_up()

    @hook(PostUpdate)
    def push(self, event: PostUpdate, ctx: Context) -> None:
        client = self._clients[ctx.replica]
        client.replica.refresh()
        client.replica.state["weight"] += weight_behind(event, ctx)
        if event.step % self.every == 0:
            client.sync()

    @hook(TrainerEnded)
    def finish(self, event: TrainerEnded, ctx: Context) -> None:
        self._clients[ctx.replica].finish(event.reason == "finished")


def _leave(clients: list[SyncClient]) -> None:
    for client in clients:
        client.session.leave()


def _merge_into_the_first(models: list[ModelTensors]) -> None:
    """Every replica is parked. The mean keeps what each has learned since it last pushed."""
    for model in models:
        model.refresh()
    for name, own in models[0].trained().items():
        if can_average(own):
            others = (each.parameters[name].detach().to(own.device) for each in models[1:])
            own.detach().add_(sum(other - own.detach() for other in others) / len(models))
