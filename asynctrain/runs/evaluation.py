"""Scoring a model outside any run."""

from collections.abc import Callable

from torch import nn

from ..data.sources import Source
from ..runtime.claims import refuse_if_claimed
from ..runtime.randomness import RandomStream
from ..runtime.supervisor import Supervisor
from ..runtime.team import Team
from ..training.models import copy_model
from ..training.recipe import make_model
from .loading import load_partitions
from .plan import Setup, Validation, share_out
from .scoring import Scorer

_PREFETCH = 16


async def evaluate(
    setup: Setup, validation: Validation, given: nn.Module | None
) -> dict[str, float]:
    supervisor, scores = Supervisor(setup.grace), dict[str, float]()
    validation, team = share_out(validation, setup.seat), Team(supervisor, setup.seat)
    scorer = Scorer(supervisor, team, setup, validation, _PREFETCH)

    def prepare() -> nn.Module:
        where = scorer.device.where
        with RandomStream(setup.seed, supervisor.out_of_patience, where):
            model = make_model(setup.recipe) if given is None else given
        refuse_if_claimed(model)
        # Moving a copy would move the parameters that it shares, too.
        in_place = all(parameter.device == where for parameter in model.parameters())
        return copy_model(model, share_frozen=in_place).to(where)

    async def wait(is_ready: Callable[[], bool]) -> None:
        await supervisor.changed.until(lambda: is_ready() or supervisor.stopping)

    async def work() -> None:
        await team.join("evaluate")
        await scorer.open()
        model = await scorer.thread.run(prepare)
        await load_partitions([Source(validation.source, "validation")], supervisor, team, wait)
        if not supervisor.stopping:
            scores.update(await scorer.score(model, step=0) or {})

    async with supervisor.owning(work):
        await supervisor.until(lambda: supervisor.ended and supervisor.failure is None)
    return scores
