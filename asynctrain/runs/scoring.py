"""One pass of a model over a source, without training it."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import torch
from torch import nn

from ..batch import describe
from ..data.dealer import Dealer
from ..data.sources import Source
from ..errors import blame
from ..loss import Means, unpack
from ..runtime.devices import Device, open_device, set_thread_count
from ..runtime.randomness import RandomStream, derive_seed
from ..runtime.supervisor import Supervisor
from ..training.models import evaluating
from ..training.replica import autocast
from .plan import Setup, Validation


class _Stopped(BaseException):
    """Passes through a user's `score`, which must not take part of the data for all of it."""


class Scorer:
    """Has a thread, a device stream and a random stream of its own, so training is untouched."""

    device: Device

    def __init__(
        self, supervisor: Supervisor, setup: Setup, validation: Validation, prefetch: int
    ) -> None:
        self.thread = supervisor.executor("validation")
        self._supervisor = supervisor
        self._setup = setup
        self._source = Source(validation.source, "validation")
        self._custom = validation.score
        self._prefetch = prefetch
        self._dealer: Dealer | None = None
        supervisor.watch(lambda: None if self._dealer is None else self._dealer.wake())

    async def open(self) -> None:
        await self.thread.run(set_thread_count, self._setup.threads, len(self._setup.devices))
        self.device = await self.thread.run(open_device, self._setup.devices[0])
        self.thread.around = self.device.working
        if await self.thread.run(self._source.length) == 0:
            raise self._source.emptiness()

    async def score(self, model: nn.Module, step: int) -> dict[str, float] | None:
        """The means of the loss and the metrics, or None if the run was stopped meanwhile."""
        where = f"replica 0's weights of step {step}"
        dealer = self._dealer = Dealer(
            self._supervisor,
            self._source,
            [self.device],
            seed=derive_seed(self._setup.seed, "validation data", step),
            prefetch=self._prefetch,
            where=lambda: f"scoring {where}",
        )
        try:
            dealer.allow(math.inf)
            return await self.thread.run(self._score, model, dealer, step)
        except _Stopped:
            return None
        except Exception as error:
            raise blame(error, f"validation ({where})")  # noqa: B904
        finally:
            await dealer.close()

    def _score(self, model: nn.Module, dealer: Dealer, step: int) -> dict[str, float]:
        with evaluating(model), torch.no_grad(), closing(self._batches(dealer, step)) as batches:
            if self._custom is None:
                return self._mean_loss(model, batches, step)
            scores = self._custom(model, batches)
            try:
                return {str(name): float(value) for name, value in scores.items()}
            except (AttributeError, TypeError, ValueError, RuntimeError):
                raise TypeError(
                    f'score must return a dict of numbers, such as {{"auc": 0.9}}; '
                    f"got {describe(scores)}"
                ) from None

    def _mean_loss(self, model: nn.Module, batches: Iterator[Any], step: int) -> dict[str, float]:
        recipe, means = self._setup.recipe, Means()
        loss = recipe.validation_loss or recipe.loss
        for batch in batches:
            try:
                _, weight, scalars = unpack(loss(model, batch), batch, read=False)
            except Exception as error:
                where = f"validation (replica 0's weights of step {step}) on {describe(batch)}"
                raise blame(error, where)  # noqa: B904
            if weight:
                numbers = self.device.read(list(scalars.values()))
                means.add(dict(zip(scalars, numbers, strict=True)), weight)
        return means.result() or {"loss": math.nan}

    def _batches(self, dealer: Dealer, step: int) -> Generator[Any]:
        """Whoever takes a batch has the random stream and autocast until they take the next."""
        seed = derive_seed(self._setup.seed, "validation", step)
        random = RandomStream(seed, self._supervisor.out_of_patience, self.device.where)
        while (hand := dealer.take(0, lambda: None)) is not None:
            with random, autocast(self._setup.recipe, self.device.where):
                yield self.device.receive(hand[0])
            dealer.finish(0)
        if not dealer.exhausted:
            raise _Stopped
        if not dealer.batches:
            raise self._source.emptiness()
