"""Scoring a model outside any run."""

from collections.abc import Callable

from torch import nn

from ..data.partitions.source import load_partitions
from ..distributed.coordinator import make_coordinator
from ..models.members import check_has_values
from ..runtime.claims import refuse_if_claimed
from ..runtime.randomness import RandomStream
from ..runtime.supervisor import Supervisor
from ..sharding.shards import shards_of
from ..training.recipe import make_model
from ..training.setup import Setup
from .options import Validation, source_of
from .scorer import Scorer, Subject

_PREFETCH = 16


async def evaluate(
    setup: Setup, validation: Validation, given: nn.Module | None
) -> dict[str, float]:
    supervisor, scores = Supervisor(setup.grace), dict[str, float]()
    coordinator, source = (
        make_coordinator(setup.rank, supervisor),
        source_of(validation, setup.rank),
    )
    scorer = Scorer(supervisor, coordinator, setup, validation, source, _PREFETCH)

    def prepare() -> Subject:
        where, gives_up = scorer.device.where, supervisor.out_of_patience
        with RandomStream(setup.seed, supervisor.name, "evaluate", gives_up, where).aside():
            model = make_model(setup.recipe) if given is None else given
        refuse_if_claimed(model)
        if (shards := shards_of(model)) is None:
            check_has_values(model)
        else:
            shards.connect(coordinator.replicas)
        subject = scorer.subject(model, on_a_copy=True)
        if subject.is_copy:
            return subject._replace(model=subject.model.to(where))
        in_use = "this model is in use; wait for the other evaluate or run to end"
        supervisor.claims.take([model], in_use)
        if any(parameter.device != where for parameter in model.parameters()):
            raise ValueError(f"a model that cannot be copied has to be on {where}; move it there")
        return subject

    async def wait(is_ready: Callable[[], bool]) -> None:
        await supervisor.changed.until(lambda: is_ready() or supervisor.stopping)

    async def work() -> None:
        await coordinator.join("evaluate")
        await scorer.open()
        subject = await scorer.thread.run(prepare)
        await load_partitions([source], supervisor, coordinator, wait)
        if not supervisor.stopping:
            scores.update(await scorer.score(subject, step=0) or {})

    async with supervisor.owning(work):
        await supervisor.until(lambda: supervisor.ended and supervisor.failure is None)
    return scores
