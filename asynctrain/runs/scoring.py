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
from ..runtime.team import Team
from ..training.models import copy_model, evaluating
from ..training.replica import autocast
from .agreement import longest
from .checkpoints.ranks import digests
from .plan import Setup, Validation


class _Stopped(BaseException):
    """Passes through a user's `score`, which must not take part of the data for all of it."""


class Scorer:
    """Has a thread, a device stream and a random stream of its own, so training is untouched."""

    device: Device

    def __init__(
        self,
        supervisor: Supervisor,
        team: Team,
        setup: Setup,
        validation: Validation,
        prefetch: int,
    ) -> None:
        self.thread = supervisor.executor("validation")
        self._supervisor = supervisor
        self._team = team
        self._setup = setup
        self._source = Source(validation.source, "validation")
        self._custom = validation.score
        self._prefetch = prefetch
        self._dealer: Dealer | None = None
        supervisor.watch(lambda: None if self._dealer is None else self._dealer.halt())

    async def open(self) -> None:
        await self.thread.run(set_thread_count, self._setup.threads, len(self._setup.devices))
        first = self._team.local_rank * len(self._setup.devices)
        self.device = await self.thread.run(open_device, self._setup.devices[0], first)
        self.thread.around = self.device.working
        await longest(self._team, self._source, self.thread)

    async def score(self, model: nn.Module, step: int) -> dict[str, float] | None:
        """The means of the loss and the metrics, or None if the run was stopped meanwhile."""
        team = self._team
        if team.size > 1:
            model = await self.thread.run(self._as_on_rank_0, model)
        own = Means() if team.rank and self._custom else await self._score_share(model, step)
        shares, means = await team.gather(None if own is None else own.entries), Means()
        for entries in shares:
            if entries is None:
                return None
            means.merge(entries)
        has_data = self._custom or (self._dealer is not None and self._dealer.batches)
        if not (await team.any_of(has_data))[0]:
            raise self._source.emptiness()
        return means.result() or ({} if self._custom else {"loss": math.nan})

    def _as_on_rank_0(self, model: nn.Module) -> nn.Module:
        """Between two averages, another process's own weights are not those to be scored."""
        control, weights = self._team.control, model.state_dict()
        own = digests(weights)
        is_other = control.from_the_first(own) != own
        if control.any_of(is_other)[0]:
            weights = control.from_the_first(weights)
        if is_other:
            model = copy_model(model)
            model.load_state_dict(weights)
        return model

    async def _score_share(self, model: nn.Module, step: int) -> Means | None:
        where = f"replica 0's weights of step {step}"
        dealer = self._dealer = Dealer(
            self._supervisor,
            self._source,
            [self.device],
            seed=derive_seed(self._setup.seed, "validation data", step),
            prefetch=self._prefetch,
            track=self._supervisor.clock["validation"],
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

    def _score(self, model: nn.Module, dealer: Dealer, step: int) -> Means:
        with evaluating(model), torch.no_grad(), closing(self._batches(dealer, step)) as batches:
            if self._custom is None:
                return self._mean_loss(model, batches, step)
            scores, means = self._custom(model, batches), Means()
            try:
                means.add({str(name): float(value) for name, value in scores.items()}, 1)
            except (AttributeError, TypeError, ValueError, RuntimeError):
                raise TypeError(
                    f'score must return a dict of numbers, such as {{"auc": 0.9}}; '
                    f"got {describe(scores)}"
                ) from None
            return means

    def _mean_loss(self, model: nn.Module, batches: Iterator[Any], step: int) -> Means:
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
        return means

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
        if not dealer.batches and self._custom:  # Before it computes anything from no batches.
            raise self._source.emptiness()
