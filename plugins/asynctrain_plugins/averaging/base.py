"""What the two averaging plugins have in common."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from asynctrain import Context, Plugin, TrainerStarted, hook

from ..tensors import ModelTensors
from .reducer import Reducer


class Averaging(Plugin):
    """Gives each replica a `Reducer`, unless there is only one replica and nothing to average."""

    sync = "lockstep"

    def __init__(self) -> None:
        self._reducers: dict[int, Reducer] = {}

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._reducers.clear()

    @hook(TrainerStarted)
    def start(self, event: TrainerStarted, ctx: Context) -> None:
        if ctx.replicas > 1:
            self._reducers[ctx.replica] = Reducer(ctx, ModelTensors(ctx, self.name))
