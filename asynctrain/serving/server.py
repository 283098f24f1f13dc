"""Snapshots and predictions: each is of one whole step, in eval mode."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import anyio
import torch
from torch import Tensor, nn

from ..batch import map_tensors
from ..criteria import call_model
from ..models.borrowing import borrowed
from ..models.copying import copy_model
from ..models.independence import CannotCopy
from ..runtime.devices import set_thread_count
from ..runtime.randomness import RandomStream, derive_seed, sparing_the_autocast_cache
from ..runtime.supervisor import Supervisor
from ..training.recipe import autocast, training_function
from ..training.setup import Setup


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A copy of replica 0's model, in eval mode. Others may hold the same one: do not alter it.

    Attributes:
        model: The copy, which training does not change.
        step: How many updates the model had made when it was copied.
    """

    model: nn.Module = field(repr=False)
    step: int


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What the model returned, and the step whose weights it had.

    Attributes:
        output: The model's return value, computed in eval mode and without gradients.
        step: How many updates the model had made.
    """

    output: Any
    step: int


class WithModel(Protocol):
    """Calls `function(model, step)` off the loop, at a moment when nothing else uses the model."""

    def __call__(self, function: Callable[[nn.Module, int], Any], /) -> Awaitable[Any]: ...


def warn_of_no_copy(supervisor: Supervisor, error: CannotCopy) -> None:
    supervisor.warn_once(
        f"there can be no independent copy of the model, since {error}. So scores and predictions "
        "are computed on the model itself, while nothing trains it",
        topic="no copy",
    )


class Server:
    """Keeps the newest snapshot. `run` calls a function off the loop."""

    def __init__(
        self,
        setup: Setup,
        supervisor: Supervisor,
        with_model: WithModel,
        run: Callable[[Callable[[], Any]], Awaitable[Any]],
    ) -> None:
        self.latest: Snapshot | None = None
        self._setup = setup
        self._supervisor = supervisor
        self._with_model = with_model
        self._run = run
        self._taking = anyio.Lock(fast_acquire=True)
        self._computing = anyio.Lock(fast_acquire=True)
        self._random: RandomStream | None = None

    async def snapshot(self, oldest: int) -> Snapshot:
        try:
            return await self._newest(oldest)
        except CannotCopy as error:
            raise CannotCopy(
                f"a snapshot is a copy of the model, and {error}. Keep that out of the model, or "
                "use run.predict or run.save, which need no copy"
            ) from error

    async def predict(self, inputs: Any, oldest: int) -> Prediction:
        try:
            snapshot = await self._newest(oldest)
        except CannotCopy as error:
            warn_of_no_copy(self._supervisor, error)
            snapshot = None
        # Callers wait here, where a cancelled one leaves no job behind.
        async with self._computing:
            if snapshot is None:
                parked: Prediction = await self._with_model(partial(self._predict_parked, inputs))
                return parked
            output = await self._run(partial(self._forward, snapshot.model, inputs))
        return Prediction(output=output, step=snapshot.step)

    async def _newest(self, oldest: int) -> Snapshot:
        async with self._taking if self._is_stale(oldest) else nullcontext():
            if self._is_stale(oldest):  # Those who have queued will find the first one's copy.
                self.latest = None
                taken: Snapshot = await self._with_model(self._take)
                return taken
        assert self.latest is not None
        return self.latest

    def _is_stale(self, oldest: int) -> bool:
        return self.latest is None or self.latest.step < oldest

    def _take(self, model: nn.Module, step: int) -> Snapshot:
        copy = copy_model(model, "snapshot", training_function(self._setup.recipe)).model
        with self._stream("snapshot", step, model=model).aside():  # Going into eval mode may draw.
            copy.eval()
        self.latest = snapshot = Snapshot(model=copy, step=step)
        return snapshot

    def _predict_parked(self, inputs: Any, model: nn.Module, step: int) -> Prediction:
        with borrowed(model):
            with self._stream("snapshot", step, model=model).aside():
                model.eval()
            # The output may be a view of the weights, which are about to move on.
            return Prediction(
                output=map_tensors(self._forward(model, inputs), Tensor.clone), step=step
            )

    def _stream(self, *labels: object, model: nn.Module) -> RandomStream:
        supervisor, device = self._supervisor, next(model.parameters()).device
        return RandomStream(
            derive_seed(self._setup.seed, *labels),
            supervisor.name,
            "a prediction",
            lambda: supervisor.out_of_patience() and not supervisor.ended,
            device,
        )

    def _forward(self, model: nn.Module, inputs: Any) -> Any:
        setup, device = self._setup, next(model.parameters()).device
        set_thread_count(setup.threads, len(setup.devices))
        random = self._random = self._random or self._stream("predict", model=model)
        with (
            sparing_the_autocast_cache(),
            torch.no_grad(),
            autocast(setup.recipe, device),
            random.aside(),
        ):
            output = call_model(model, map_tensors(inputs, lambda tensor: tensor.to(device)))
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return output
