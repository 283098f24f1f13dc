"""What the processes of a job have to settle among themselves before they train."""

from functools import partial

from ..data.arrays import Arrays, draw_seed, outline
from ..data.digests import digest_source
from ..data.partitions.partitions import Partitions
from ..distributed.coordinator import Coordinator
from ..events.plugin import Plugin
from ..events.plugin_set import PluginSet
from ..runtime.randomness import RandomStream
from ..runtime.supervisor import Supervisor
from .plan import Plan

_DIVIDED = "their Arrays or Partitions, which are divided among them"


async def agree_on_the_plan(
    coordinator: Coordinator, plan: Plan, plugins: PluginSet, replicas: int
) -> None:
    """Refuse what would leave one process waiting for a collective that another never makes."""
    if coordinator.needs_consensus and not plugins.in_lockstep:
        raise ValueError(
            "distributed=True keeps all replicas in lock-step, and this sync plugin makes them "
            "independent. Use GradientAveraging() or ParameterAveraging(every=10)"
        )
    syncs = [each for each in plugins.members if isinstance(each.entry, Plugin) and each.entry.sync]
    own = dict(zip(("epochs", "max_steps", "accumulate"), plan.counts, strict=False)) | {
        "replicas": replicas,
        "the sync plugin and its intervals": [
            (each.name, *sorted({handler.every or 0 for handler in each.handlers}))
            for each in syncs
        ],
        "validation": {
            name: {"every": each.every, "score": bool(each.score), "check": each.check}
            for name, each in plan.validations.items()
        },
        "resume_from given": plan.resume_from is not None,
        _DIVIDED: [_outline(source) for source in plan.given],
    }
    texts = {name: str(value) for name, value in own.items()}
    everyone = await coordinator.all_gather((texts, plan.epochs, plan.goes_on))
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


class DataSeed:
    """The seed of the training data. Make it on a worker thread, in all processes at once.

    Processes that divide one Arrays have to shuffle it alike, so they share a seed for that.
    """

    def __init__(
        self, coordinator: Coordinator, supervisor: Supervisor, plan: Plan, seed: int | None
    ) -> None:
        arrays = [source for source in plan.given if isinstance(source, Arrays)]
        if (
            not coordinator.all_agree(lambda: list(map(digest_source, arrays)))
            and not coordinator.rank
        ):
            supervisor.log().warning(
                "the processes' Arrays differ, and each reads only a share of its own. Give all of "
                "them the whole data, or pass a process's own share as a list or a DataLoader"
            )
        self._shared = coordinator.shared_seed(seed, partial(_draw, supervisor))
        self._is_divided = isinstance(plan.source.batches, Arrays)
        self._coordinator, self._seed = coordinator, seed

    @property
    def value(self) -> int | None:
        return self._coordinator.data_seed(self._seed, self._shared if self._is_divided else None)

    def state_dict(self) -> int | None:
        return self._shared

    def load_state_dict(self, shared: int | None) -> None:
        self._shared = self._shared if shared is None else shared  # One process has none.


def _draw(supervisor: Supervisor) -> int | None:
    with RandomStream(None, supervisor.name, "the job's seed").aside():
        return draw_seed(shuffle=True)
