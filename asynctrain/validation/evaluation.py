"""Scoring a model, and getting its outputs, outside any run."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from ..batch import describe, map_tensors
from ..criteria import Supervised, call_on_features
from ..data.dispatcher import Dispatcher, Rounds
from ..data.partitions.source import load_partitions
from ..data.prefetch import Order
from ..data.source import END, Batches, Source
from ..distributed.coordinator import Coordinator, make_coordinator
from ..distributed.rendezvous import Rank
from ..errors import StateError, blaming
from ..models.borrowing import borrowed
from ..models.losses import bypass
from ..models.members import check_has_values
from ..runtime.claims import refuse_if_claimed
from ..runtime.randomness import RandomStream, derive_seed
from ..runtime.supervisor import Supervisor
from ..serving.forward import Forward
from ..sharding.shards import shards_of
from ..signals import Election
from ..training.recipe import Setup, make_model
from .scorer import Scorer, SetName, Subject, Validation, scoring_function, source_of

_PREFETCH = 16


class _Evaluation:
    """A scorer with a supervisor of its own, and a model that it may use."""

    def __init__(
        self, setup: Setup, sets: dict[SetName, Validation], sources: list[Source], rank: Rank
    ) -> None:
        self.supervisor = Supervisor(setup.grace)
        self.coordinator: Coordinator = make_coordinator(rank, self.supervisor)
        self.scorer = Scorer(self.supervisor, self.coordinator, setup, sets, sources, _PREFETCH)
        self._setup, self._sources = setup, sources

    async def open(self, given: nn.Module | None) -> Subject:
        await self.coordinator.join("evaluate", self._setup.devices)
        await self.scorer.open()
        subject = await self.scorer.thread.run(self._prepare, given)
        await load_partitions(self._sources, self.supervisor, self.coordinator, self._wait)
        return subject

    def _prepare(self, given: nn.Module | None) -> Subject:
        setup, supervisor, where = self._setup, self.supervisor, self.scorer.device.where
        gives_up = supervisor.out_of_patience
        with RandomStream(setup.seed, supervisor.name, "evaluate", gives_up, where).routed():
            model = make_model(setup.recipe, gives_up) if given is None else given
        refuse_if_claimed(model)
        if (shards := shards_of(model)) is None:
            check_has_values(model)
        else:
            shards.connect(self.coordinator.replicas)
        if isinstance(own := setup.recipe.model, nn.Module) and own is not model:
            for function in (scoring_function(v, setup.recipe) for v in self.scorer.sets.values()):
                if why := bypass(function, own, but=model):
                    raise ValueError(f"the model that was given would not be scored: {why}")
        subject = self.scorer.subject(model, on_a_copy=True, shown={})
        if subject.is_copy:
            return subject._replace(model=subject.model.to(where))
        in_use = "this model is in use; wait for the other evaluate or run to end"
        supervisor.claims.take([model], in_use)
        if any(parameter.device != where for parameter in model.parameters()):
            raise ValueError(f"a model that cannot be copied has to be on {where}; move it there")
        return subject

    async def _wait(self, is_ready: Callable[[], bool]) -> None:
        await self.supervisor.changed.until(lambda: is_ready() or self.supervisor.stopping)


async def evaluate(
    setup: Setup, sets: dict[SetName, Validation], given: nn.Module | None
) -> dict[str, float]:
    sources = [source_of(name, each, setup.rank) for name, each in sets.items()]
    session, scores = _Evaluation(setup, sets, sources, setup.rank), dict[str, float]()
    supervisor = session.supervisor

    async def work() -> None:
        subject = await session.open(given)
        if not supervisor.stopping:
            scores.update(await session.scorer.score(subject, sets, step=0) or {})

    async with supervisor.owning(work):
        await supervisor.until(lambda: supervisor.ended and supervisor.failure is None)
    return scores


async def predict(setup: Setup, batches: Batches, given: nn.Module | None) -> AsyncIterator[Any]:
    """Each output is computed when it is asked for. A job's processes each go their own way."""
    if given is not None and shards_of(given) is not None:
        raise StateError(
            "predict needs a whole model: load_checkpoint a sharded one into a plain one"
        )
    source = source_of(None, Validation(batches), setup.rank)
    source.name = "the source of predict"
    if setup.rank.size > 1 and source.length() == 0:  # This process's share is empty.
        return
    session = _Evaluation(setup, {None: Validation(batches, score=_no_score)}, [source], Rank())
    supervisor, scorer = session.supervisor, session.scorer
    ready, forward = Election[tuple[Subject, Dispatcher]](), Forward(setup, supervisor, "predict")
    are_labelled = isinstance(setup.recipe.loss, Supervised)

    async def work() -> None:
        subject = await session.open(given)
        order = Order(
            source, [scorer.device], derive_seed(setup.seed, "predict"), None, lambda: "predicting"
        )
        dispatcher = Dispatcher(supervisor, order, Rounds(_PREFETCH))
        supervisor.defer(dispatcher.close)
        supervisor.watch(dispatcher.halt)
        dispatcher.allow(math.inf)
        ready.nominate((subject, dispatcher))
        supervisor.changed.ring()
        await supervisor.changed.until(lambda: supervisor.stopping)

    def next_output(subject: Subject, dispatcher: Dispatcher) -> Any:
        if (staged := dispatcher.take(0, lambda: None)) is None:
            return END
        batch, model = scorer.device.receive(staged[0]), subject.model
        dispatcher.finish(0)
        where = f"predict, on batch {dispatcher.batches}: {describe(batch)}"
        with blaming(where), nullcontext() if subject.is_copy else borrowed(model):
            if dispatcher.batches == 1 or not subject.is_copy:
                forward.enter_eval_mode(model, 0)
            output = forward(model, call_on_features, batch, are_labelled)
            return output if subject.is_copy else map_tensors(output, Tensor.clone)

    async with supervisor.owning(work):
        await supervisor.until(lambda: ready.is_decided)
        while (output := await scorer.thread.run(next_output, *ready.winner)) is not END:
            yield output
        ready.winner[1].raise_the_failure()


def _no_score(model: object, batches: object) -> dict[str, float]:
    return {}
