"""Scoring a model outside any run."""

from collections.abc import Callable

from torch import nn

from ..data.sources import Source
from ..runtime.claims import Claims, refuse_if_claimed
from ..runtime.randomness import RandomStream
from ..runtime.supervisor import Supervisor
from ..runtime.team import Team
from ..training.recipe import make_model
from .loading import load_partitions
from .plan import Setup, Validation, share_out
from .scoring import Scorer, Subject

_PREFETCH = 16


async def evaluate(
    setup: Setup, validation: Validation, given: nn.Module | None
) -> dict[str, float]:
    supervisor, scores = Supervisor(setup.grace), dict[str, float]()
    validation, team = share_out(validation, setup.seat), Team(supervisor, setup.seat)
    claims = Claims()
    supervisor.defer(claims.release)
    scorer = Scorer(supervisor, team, setup, validation, _PREFETCH)

    def prepare() -> Subject:
        where = scorer.device.where
        random = RandomStream(
            setup.seed, supervisor.name, "evaluate", supervisor.out_of_patience, where
        )
        with random.aside():
            model = make_model(setup.recipe) if given is None else given
        refuse_if_claimed(model)
        subject = scorer.subject(model, on_a_copy=True)
        if subject.is_copy:
            return subject._replace(model=subject.model.to(where))
        claims.take([model], "this model is in use; wait for the other evaluate or run to end")
        if any(parameter.device != where for parameter in model.parameters()):
            raise ValueError(f"a model that cannot be copied has to be on {where}; move it there")
        return subject

    async def wait(is_ready: Callable[[], bool]) -> None:
        await supervisor.changed.until(lambda: is_ready() or supervisor.stopping)

    async def work() -> None:
        await team.join("evaluate")
        await scorer.open()
        subject = await scorer.thread.run(prepare)
        await load_partitions([Source(validation.source, "validation")], supervisor, team, wait)
        if not supervisor.stopping:
            scores.update(await scorer.score(subject, step=0) or {})

    async with supervisor.owning(work):
        await supervisor.until(lambda: supervisor.ended and supervisor.failure is None)
    return scores
