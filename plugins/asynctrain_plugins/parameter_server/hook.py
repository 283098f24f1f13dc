"""The plugin that syncs a run's replicas through a parameter server."""

import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from asynctrain import (
    Context,
    Election,
    Plugin,
    PostUpdate,
    RunStarted,
    TrainerEnded,
    TrainerStarted,
    hook,
)

from ..checks import check_count
from .server import Member, ParameterServer
from .weights import Push, Weights, differences, load_weights, read_push, read_weights

_run_numbers = itertools.count()
_every = attrgetter("every")


@dataclass
class _Link:
    """One replica's side of the exchange."""

    member: Member
    base: Weights
    round: Election[Weights] | None = None


class ParameterServerHook(Plugin):
    """Every `every` updates, and at the end, each replica pushes the change in its weights.

    It waits for the round within that update, so a snapshot of the step holds merged weights.
    """

    sync = "lockstep"

    def __init__(self, server: ParameterServer, *, every: int = 1) -> None:
        if not isinstance(server, ParameterServer):
            raise TypeError(f"write ParameterServerHook(ParameterServer()); got {server!r}")
        self.server = server
        self.every = check_count("every", every, 10)
        self._run = 0
        self._links: dict[int, _Link] = {}

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        self._run = next(_run_numbers)
        try:
            yield
        finally:
            self._links.clear()
            await ctx.run_sync(self.server.leave, self._run)

    def state_dict(self) -> dict[str, Any]:
        return self.server.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.server.load_state_dict(state)

    @hook(TrainerStarted)
    def join(self, event: TrainerStarted, ctx: Context) -> None:
        member, own = Member(self._run, ctx.replica), read_weights(ctx.model)
        weights = self.server.join(member, own)
        if faults := differences(ctx.model, weights):
            raise ValueError(
                f"the server holds the weights of another model: {'; '.join(faults[:5])}. "
                "Give this run a ParameterServer() of its own"
            )
        # A resumed replica keeps what it had learned since its last push.
        if "weight" not in ctx.state and weights is not own:
            load_weights(ctx.model, weights)
        ctx.state.setdefault("weight", 0.0)
        self._links[ctx.replica] = _Link(member, weights)

    @hook(RunStarted)
    def reserve(self, event: RunStarted, ctx: Context) -> None:
        self.server.reserve(self._run)

    @hook(PostUpdate)
    def count(self, event: PostUpdate, ctx: Context) -> None:
        if not event.skipped:
            ctx.state["weight"] += event.weight

    # An exchange is three hooks, so that the tensor work is on the replica's thread and only
    # the wait is on the loop.

    @hook(PostUpdate, TrainerEnded, every=_every)
    def push(self, event: PostUpdate | TrainerEnded, ctx: Context) -> None:
        link = self._links[ctx.replica]
        push = read_push(ctx.model, link.base, ctx.state["weight"])
        if not push.is_finite():
            ctx.log.warning("left a replica out of this round: its weights are not finite")
            link.base = Weights({}, {})  # So that it takes up the server's, new or not.
            push = Push(0, {}, link.base)
        ctx.state["weight"] = 0.0
        link.round = self.server.push(link.member, push, last=isinstance(event, TrainerEnded))

    @hook(PostUpdate, TrainerEnded, every=_every)
    async def wait(self, event: PostUpdate | TrainerEnded, ctx: Context) -> None:
        if (result := self._links[ctx.replica].round) is not None:
            await result.wait()

    @hook(PostUpdate, TrainerEnded, every=_every)
    def pull(self, event: PostUpdate | TrainerEnded, ctx: Context) -> None:
        link = self._links[ctx.replica]
        if link.round is not None and link.round.winner is not link.base:
            link.base = link.round.winner
            load_weights(ctx.model, link.base)
