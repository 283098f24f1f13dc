"""What the two averaging plugins have in common."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from asynctrain import Context, Plugin, TrainerStarted, hook

from ..tensors import ModelTensors
from .pool import Pool


class Averaging(Plugin):
    """A replica that is alone has no entry in `_replicas`, and nothing to do."""

    sync = "lockstep"

    def __init__(self) -> None:
        self._replicas: dict[int, tuple[ModelTensors, Pool]] = {}

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._replicas.clear()

    @hook(TrainerStarted)
    def start(self, event: TrainerStarted, ctx: Context) -> None:
        if ctx.replicas > 1:
            model = ModelTensors(ctx, self.name)
            self._replicas[ctx.replica] = (model, Pool(ctx, model))
