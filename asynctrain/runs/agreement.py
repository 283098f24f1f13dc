"""What the processes of a job have to settle among themselves, beyond the next round."""

from ..data.arrays import Arrays, draw_seed, outline
from ..data.digests import digest_source
from ..data.partitions import Partitions
from ..data.sources import Source
from ..events.plugin import Plugin
from ..events.roster import Roster
from ..runtime.executor import Executor
from ..runtime.randomness import RandomStream
from ..runtime.supervisor import Supervisor
from ..runtime.team import Team
from ..training.rate import Change, Rate
from .plan import Plan, Setup

_DIVIDED = "their Arrays or Partitions, which are divided among them"


async def agree_on_the_plan(team: Team, setup: Setup, plan: Plan, plugins: Roster) -> None:
    """Refuse what would leave one process waiting for a collective that another never makes."""
    if not plugins.in_lockstep:
        raise ValueError(
            "distributed=True keeps all replicas in lock-step, and this sync plugin makes them "
            "independent. Use GradientAveraging() or ParameterAveraging(every=10)"
        )
    syncs = [each for each in plugins.members if isinstance(each.entry, Plugin) and each.entry.sync]
    validation = plan.validation
    own = dict(zip(("epochs", "max_steps", "accumulate"), plan.counts, strict=False)) | {
        "replicas": len(setup.devices),
        "the sync plugin and its intervals": [
            (each.name, *sorted({handler.every or 0 for handler in each.handlers}))
            for each in syncs
        ],
        "validation": validation and {"every": validation.every, "score": bool(validation.score)},
        "resume_from given": plan.resume_from is not None,
        _DIVIDED: [_outline(source) for source in plan.undivided],
    }
    everyone = await team.gather(({k: str(v) for k, v in own.items()}, plan.epochs, plan.goes_on))
    first = everyone[0][0]
    for rank, (theirs, _, _) in enumerate(everyone):
        for name in (name for name in first if first[name] != theirs[name]):
            raise ValueError(
                f"the job's processes differ in {name}: {first[name]} on rank 0, and "
                f"{theirs[name]} on rank {rank}. Give all of them the same"
            )
    plan.epochs = min(epochs for _, epochs, _ in everyone)
    plan.goes_on = any(goes_on for _, _, goes_on in everyone)


def _outline(source: object) -> str | None:
    if isinstance(source, Partitions):
        return f"{len(source.parts)} parts"
    return outline(source) if isinstance(source, Arrays) else None


def compare_arrays(team: Team, supervisor: Supervisor, plan: Plan) -> None:
    samples = team.control.gather(
        [digest_source(s) for s in plan.undivided if isinstance(s, Arrays)]
    )
    if not team.rank and any(theirs != samples[0] for theirs in samples):
        supervisor.log().warning(
            "the processes' Arrays differ, and each reads only a share of its own. Give all of "
            "them the whole data, or pass a process's own share as a list or a DataLoader"
        )


def agree_on_a_seed(team: Team, supervisor: Supervisor, seed: int | None) -> int | None:
    with RandomStream(None, supervisor.name, "the job's seed").aside():
        own = draw_seed(shuffle=True) if seed is None else seed
    return team.control.from_the_first(own)


async def longest(team: Team, source: Source, thread: Executor) -> tuple[int | None, int | None]:
    """The batches of this process's share and of the longest, where known. One must have some."""
    own = await thread.run(source.length)
    lengths = await team.gather(own)
    known = [length for length in lengths if length is not None]
    if len(known) < len(lengths):
        return own, None
    if not max(known):
        raise source.emptiness()
    return own, max(known)


def vote(team: Team, rate: Rate, *flags: object) -> list[bool]:
    """The vote on a round also carries a change of rate, so that all take it up at one step."""
    proposal = rate.proposal
    is_proposed, *outcome = team.control.any_of(proposal is not None, *flags)
    if is_proposed:
        proposals = team.control.gather(proposal and (proposal.wanted, proposal.scheduled))
        rate.adopt(Change(*next(each for each in proposals if each)), proposal)
    return outcome
