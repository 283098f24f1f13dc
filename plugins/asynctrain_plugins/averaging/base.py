"""What the two averaging plugins have in common."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from asynctrain import Context, Plugin, Revised, TrainerStarted, hook

from ..tensors import ModelTensors
from .reducer import Reducer


class Averaging(Plugin):
    """Gives each replica its `Reducer`s, unless it is alone and there is nothing to average."""

    sync = "lockstep"

    def __init__(self) -> None:
        self._models: dict[int, ModelTensors] = {}
        self._reducers: dict[tuple[int, str], Reducer] = {}

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._models.clear()
            self._reducers.clear()

    @hook(TrainerStarted)
    def start(self, event: TrainerStarted, ctx: Context) -> None:
        if ctx.replicas > 1:
            self._models[ctx.replica] = ModelTensors(ctx, self.name)

    @hook(Revised)
    def follow(self, event: Revised, ctx: Context) -> None:
        """An edit may have changed shapes."""
        for key in [key for key in ctx.state if key.startswith("layout")]:
            del ctx.state[key]
            self._reducers.pop((ctx.replica, key), None)

    def _reducer(
        self, ctx: Context, purpose: str | None = None, kind: type[Reducer] = Reducer
    ) -> Reducer:
        """Each purpose has a buffer of its own, so that no exchange carries another's tensors."""
        key = "layout" if purpose is None else f"layout of {purpose}"
        if (ctx.replica, key) not in self._reducers:
            self._reducers[ctx.replica, key] = kind(ctx, self._models[ctx.replica], key)
        return self._reducers[ctx.replica, key]
