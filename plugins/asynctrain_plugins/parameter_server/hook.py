"""The plugin that syncs a run's replicas through a parameter server."""

import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from asynctrain import Context, Plugin, PostUpdate, PreUpdate, TrainerEnded, TrainerStarted, hook

from ..checks import check_count
from ..compression import Compression, check_compression
from ..remote.client import RemoteServer, RemoteSession
from ..tensors import ModelTensors
from .ledger import Ledger
from .link import Link
from .messages import Session
from .server import ParameterServer


class ParameterServerHook(Plugin):
    """Every `every` updates, and at the end, each replica pushes the change in its weights.

    In lock-step it waits for the round within that update, so a snapshot of the step holds merged
    weights. Otherwise it goes on, and takes up the answer before a later update. Without a
    `server` it makes a lock-step one.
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
        self._links: dict[int, Link] = {}

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        if ctx.world_size > 1:
            raise ValueError(
                "with distributed=True, use GradientAveraging() or ParameterAveraging(every=10). "
                "The workers of a server are separate runs: start each without distributed=True"
            )
        # A round is merged in the order of these names, which is that in which the runs began.
        self._run = f"{time.time_ns():x}-{secrets.token_hex(4)}"
        if isinstance(self.server, RemoteServer):
            asking = RemoteSession(self.server, None, ctx.log)
            try:
                self.sync = "lockstep" if await ctx.run_sync(asking.is_lockstep) else "independent"
            finally:
                asking.give_up()
        try:
            yield
        finally:
            links, self._links = list(self._links.values()), {}
            for link in links:
                link.is_closed = True
            await ctx.run_sync(_leave, links)

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self.server, RemoteServer):
            return {}
        for link in list(self._links.values()):
            link.wait_until_pushed()
        return self.server.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and isinstance(self.server, ParameterServer):
            self.server.load_state_dict(state)

    @hook(TrainerStarted)
    def join(self, event: TrainerStarted, ctx: Context) -> None:
        session: Session
        if isinstance(self.server, ParameterServer):
            session, state = self.server._connect(self.compression), ctx.state
        else:  # What was unsent at a checkpoint may have been sent since, so it is not kept.
            session, state = RemoteSession(self.server, self.compression, ctx.log), {}
        ledger = Ledger(ctx, ModelTensors(ctx, self.name), self.compression, state)
        self._links[ctx.replica] = link = Link(ctx, ledger, session, self.sync == "lockstep")
        link.join(ledger.hello(self._run, is_fresh=event.step == 0))

    @hook(PreUpdate)
    def pull(self, event: PreUpdate, ctx: Context) -> None:
        self._links[ctx.replica].catch_up()

    @hook(PostUpdate)
    def push(self, event: PostUpdate, ctx: Context) -> None:
        link = self._links[ctx.replica]
        link.ledger.follow()
        if not event.skipped:
            link.ledger.state["weight"] += event.weight
        if event.step % self.every == 0:
            link.sync()

    @hook(TrainerEnded)
    def finish(self, event: TrainerEnded, ctx: Context) -> None:
        self._links[ctx.replica].finish()


def _leave(links: list[Link]) -> None:
    for link in links:
        link.session.leave()
