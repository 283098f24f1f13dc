"""Snapshots and predictions: each is of one whole step, in eval mode."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import anyio
import torch
from torch import nn

from ..batch import map_tensors
from ..criteria import call_model
from ..runtime.devices import set_thread_count
from ..runtime.randomness import RandomStream, derive_seed
from ..training.models import copy_model
from ..training.replica import autocast
from .plan import Setup


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A copy of replica 0's model, in eval mode. Others may hold the same one: do not alter it."""

    model: nn.Module = field(repr=False)
    step: int


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What the model returned, and the step whose weights it had."""

    output: Any
    step: int


def take_snapshot(model: nn.Module, step: int) -> Snapshot:
    return Snapshot(model=copy_model(model, share_frozen=True).eval(), step=step)


class Serving:
    """Keeps the newest snapshot. `take` makes one, and `run` calls a function off the loop."""

    def __init__(
        self,
        setup: Setup,
        take: Callable[[], Awaitable[Snapshot]],
        run: Callable[[Callable[[], Any]], Awaitable[Any]],
        give_up: Callable[[], bool],
    ) -> None:
        self.latest: Snapshot | None = None
        self._setup = setup
        self._take = take
        self._run = run
        self._give_up = give_up
        self._taking = anyio.Lock(fast_acquire=True)
        self._computing = anyio.Lock(fast_acquire=True)
        self._random: RandomStream | None = None
        self._needs_turn = True

    async def snapshot(self, oldest: int) -> Snapshot:
        if self.latest is None or self.latest.step < oldest:
            async with self._taking:  # Those who queue here will find the first one's copy.
                if self.latest is None or self.latest.step < oldest:
                    self.latest = None
                    return await self._take()
        return self.latest

    async def predict(self, inputs: Any, oldest: int) -> Prediction:
        snapshot = await self.snapshot(oldest)
        async with (
            self._computing
        ):  # Callers wait here, where a cancelled one leaves no job behind.
            output = await self._run(lambda: self._forward(snapshot.model, inputs))
        return Prediction(output=output, step=snapshot.step)

    def _forward(self, model: nn.Module, inputs: Any) -> Any:
        setup, device = self._setup, next(model.parameters()).device
        set_thread_count(setup.threads, len(setup.devices))
        if self._random is None:
            self._random = RandomStream(derive_seed(setup.seed, "predict"), self._give_up, device)
        random, before = self._random, self._random.states
        turn = random if self._needs_turn else nullcontext()
        with turn, torch.no_grad(), autocast(setup.recipe, device):
            output = call_model(model, map_tensors(inputs, lambda tensor: tensor.to(device)))
        # A seeded turn means waiting out a training step. Few models draw in eval mode, and one
        # that did not is spared it, unless leaving autocast would empty the trainer's cache.
        if before is not None and random.states is not None and setup.recipe.autocast is None:
            self._needs_turn = not all(map(torch.equal, before, random.states))
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return output
