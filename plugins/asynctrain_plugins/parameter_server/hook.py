"""The plugin that syncs a run's replicas through a parameter server."""

import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

from asynctrain import (
    Context,
    Plugin,
    PostUpdate,
    PreUpdate,
    Revised,
    TrainerEnded,
    TrainerStarted,
    hook,
)

from ..checks import check_count
from ..compression import Compression, check_compression
from ..remote.client import RemoteServer, RemoteSession
from ..tensors import ModelTensors, can_average, weight_behind
from .messages import Session
from .replica_state import ReplicaState
from .server import ParameterServer
from .server_state import ServerSession
from .sync_client import SyncClient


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
            for client in clients:
                client.is_closed = True
            await ctx.run_sync(_leave, clients)

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self.server, RemoteServer):
            return {}
        for client in list(self._clients.values()):
            client.wait_until_pushed()
        return self.server.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and isinstance(self.server, ParameterServer):
            self.server.load_state_dict(state)

    def restore(self, state: dict[str, Any], replica_states: list[dict[str, Any]]) -> None:
        self._restored = (state, replica_states)

    @hook(TrainerStarted)
    def join(self, event: TrainerStarted | Revised, ctx: Context) -> None:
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
            if not (saved and cast(ParameterServer, self.server)._go_back_to(saved)):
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
        self._clients[ctx.replica].finish()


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
