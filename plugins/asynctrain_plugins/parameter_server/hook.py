"""The plugin that syncs a run's replicas through a parameter server."""

import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from asynctrain import Context, Plugin, PostUpdate, PreUpdate, TrainerEnded, TrainerStarted, hook

from ..checks import check_count
from ..compression import Compression
from .ledger import Ledger
from .link import Link
from .server import ParameterServer


class ParameterServerHook(Plugin):
    """Every `every` updates, and at the end, each replica pushes the change in its weights.

    In lock-step it waits for the round within that update, so a snapshot of the step holds merged
    weights. Otherwise it goes on, and takes up the answer before a later update.
    """

    def __init__(
        self, server: ParameterServer, *, every: int = 1, compression: Compression | None = None
    ) -> None:
        if not isinstance(server, ParameterServer):
            raise TypeError(f"write ParameterServerHook(ParameterServer()); got {server!r}")
        if isinstance(compression, type) or not isinstance(compression, Compression | None):
            raise TypeError(
                "compression takes TopK(0.01), Quantize(8), Threshold(), or an object of your own "
                f"with encode and decode; got {compression!r}"
            )
        self.server = server
        self.every = check_count("every", every, 10)
        self.compression = compression
        self.sync = "lockstep" if server.staleness == 0 else "independent"
        self._run = ""
        self._links: dict[int, Link] = {}

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        # A round is merged in the order of these names, which is that in which the runs began.
        self._run = f"{time.time_ns():x}-{secrets.token_hex(4)}"
        try:
            yield
        finally:
            links, self._links = self._links, {}
            for link in links.values():
                link.is_closed = True
            for link in links.values():
                await ctx.run_sync(link.session.leave)

    def state_dict(self) -> dict[str, Any]:
        for link in list(self._links.values()):
            link.wait_until_pushed()
        return self.server.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.server.load_state_dict(state)

    @hook(TrainerStarted)
    def join(self, event: TrainerStarted, ctx: Context) -> None:
        ledger = Ledger(ctx, self.name, self.compression)
        session = self.server._connect(self.compression)
        self._links[ctx.replica] = link = Link(ctx, ledger, session, self.sync == "lockstep")
        link.join(self._run)

    @hook(PreUpdate)
    def pull(self, event: PreUpdate, ctx: Context) -> None:
        self._links[ctx.replica].catch_up()

    @hook(PostUpdate)
    def push(self, event: PostUpdate, ctx: Context) -> None:
        link = self._links[ctx.replica]
        if not event.skipped:
            link.ledger.model.follow()
            ctx.state["weight"] += event.weight
        if event.step % self.every == 0:
            link.sync()

    @hook(TrainerEnded)
    def finish(self, event: TrainerEnded, ctx: Context) -> None:
        self._links[ctx.replica].finish()
