"""What a run was asked to do. It is checked before anything starts, and agreed on in a job."""

import math

from torch.nn.parameter import is_lazy

from ..data.arrays import Arrays, draw_seed, outline
from ..data.digests import digest_source
from ..data.inbox import Inbox
from ..data.kinds import make_source
from ..data.partitions.partitions import Partitions
from ..data.source import Batches, Source
from ..distributed.coordinator import Coordinator
from ..distributed.rendezvous import Rank
from ..errors import check_count
from ..events.plugin_set import PluginSet
from ..events.types import Setting
from ..rollouts.players import LocalPlayers, Rollouts
from ..rollouts.source import Items, RolloutSource
from ..runtime.randomness import RandomStream, derive_seed
from ..runtime.supervisor import Supervisor
from ..storage import PathName, locate
from ..training.recipe import Setup, setting_for
from ..training.replica import Replica
from ..training.reports import with_prefix
from ..validation.scorer import Validations, as_sets, source_of

_DIVIDED = "their Arrays, Partitions or items, which are divided among them"


class Plan:
    """What `fit` was given. A limit that was not set is infinite."""

    def __init__(
        self,
        rank: Rank,
        train: Batches | Inbox | Rollouts | Source,
        validation: Validations | None,
        epochs: int | None,
        max_steps: int | None,
        accumulate: int,
        prefetch: int,
        resume_from: PathName | None,
        is_steered: bool = True,
    ) -> None:
        self.is_steered = is_steered
        """Whether anyone has a handle on the run, and so may ask it for something."""
        self.counts = (epochs, max_steps, accumulate, prefetch)
        self.resume_from = None if resume_from is None else locate(resume_from)
        source: Source
        if isinstance(train, Rollouts):
            items = None if train.items is None else Items(len(train.items), train.shuffle)
            source = RolloutSource(LocalPlayers(train), train.workers, train.max_staleness, items)
        else:
            source = make_source(train, "training", rank.share())
        self.source = source
        self.accumulate = check_count("accumulate", accumulate)
        self.prefetch = check_count("prefetch", prefetch, least=0)
        self.max_steps = math.inf if max_steps is None else check_count("max_steps", max_steps)
        self.epochs: float = 1 if max_steps is None or source.is_one_shot else math.inf
        if epochs is not None:
            self.epochs = check_count("epochs", epochs)
        if source.is_one_shot and self.epochs > 1:
            raise ValueError(
                f"epochs={epochs} needs a source that can be read again, and a "
                f"{type(train).__name__} is used up after one pass. Pass a list, a DataLoader or "
                "an object with __iter__ or __aiter__, or leave out epochs="
            )
        endless = source.read_by == "task" and epochs is None and not source.has_state
        self.goes_on = source.is_one_shot or endless
        """Whether this is a stream that a resumed run takes up, even if it had ended before."""
        sets = self.validations = as_sets(validation)
        self.sources = [source, *(source_of(name, each, rank) for name, each in sets.items())]
        self.given = [train, *(each.source for each in sets.values())]
        """What the user gave for each of the `sources`, before it was divided among processes."""
        for each in self.sources:  # A job's process may rightly have an empty share.
            if rank == Rank() and each.read_by == "replica" and each.length() == 0:
                raise each.emptiness()
        for each, options in zip(self.sources[1:], sets.values(), strict=True):
            if each.is_one_shot and (self.epochs > 1 or options.every or options.check):
                raise ValueError(
                    f"{each.name} is read again for each score, and a "
                    f"{type(options.source).__name__} is used up after one pass. Pass a list, a "
                    "DataLoader or an object with __iter__ or __aiter__"
                )

    def pace(self, steps: list[int], applies: list[int]) -> int:
        """Where independent replicas are in a schedule: it follows whatever ends the run.

        Each replica has made so many `steps`, in which it has used the optimizer `applies` times.
        """
        if self.epochs == math.inf or (self.goes_on and self.max_steps < math.inf):
            return applies[0]
        return int(min(sum(applies) // len(steps), self.max_steps * sum(applies) / sum(steps)))

    async def agree(self, coordinator: Coordinator, plugins: PluginSet, replicas: int) -> None:
        """Refuse what would leave one process waiting for a collective that another never makes."""
        if coordinator.needs_consensus and not plugins.in_lockstep:
            raise ValueError(
                "distributed=True keeps all replicas in lock-step, and this sync plugin makes them "
                "independent. Use GradientAveraging() or ParameterAveraging(every=10)"
            )
        syncs = [each for each in plugins.members if each.sync]
        own = dict(zip(("epochs", "max_steps", "accumulate"), self.counts, strict=False)) | {
            "replicas": replicas,
            "the sync plugin and its intervals": [
                (each.name, *sorted({handler.every or 0 for handler in each.handlers}))
                for each in syncs
            ],
            "validation": {
                name: {"every": each.every, "score": bool(each.score), "check": each.check}
                for name, each in self.validations.items()
            },
            "resume_from given": self.resume_from is not None,
            _DIVIDED: [_outline(source) for source in self.given],
        }
        texts = {name: str(value) for name, value in own.items()}
        everyone = await coordinator.all_gather((texts, self.epochs, self.goes_on))
        first = everyone[0][0]
        for rank, (theirs, _, _) in enumerate(everyone):
            for name in (name for name in first if first[name] != theirs[name]):
                raise ValueError(
                    f"the job's processes differ in {name}: {first[name]} on rank 0, and "
                    f"{theirs[name]} on rank {rank}. Give all of them the same"
                )
        self.epochs = min(epochs for _, epochs, _ in everyone)
        self.goes_on = any(goes_on for _, _, goes_on in everyone)

    def describe(self, setup: Setup, replica: Replica) -> dict[str, Setting]:
        """The run's settings as plain values, for trackers. Call it on the replica's thread."""
        recipe, parameters = setup.recipe, [p for p in replica.model.parameters() if not is_lazy(p)]
        found: dict[str, object] = {
            "model": type(replica.model).__name__,
            "parameters": sum(p.numel() for p in parameters),
            "trainable_parameters": sum(p.numel() for p in parameters if p.requires_grad),
            "batch_size": getattr(self.given[0], "batch_size", None),
            "accumulate": self.accumulate,
            "epochs": self.counts[0],
            "max_steps": self.counts[1],
            "replicas": setup.replicas,
            "device": str(replica.device.where),
            "seed": setup.seed,
            "autocast": recipe.autocast and str(recipe.autocast),
            "compile": recipe.compile or None,
        }
        for name, each in replica.optimizers.items():
            scheduler, group = each.schedule.scheduler, each.optimizer.param_groups[0]
            own = {
                key: value for key, value in group.items() if key not in ("params", "param_names")
            }
            own |= {
                "lr": own.pop("initial_lr", own.get("lr")),
                "optimizer": type(each.optimizer).__name__,
            }
            own["scheduler"] = None if scheduler is None else type(scheduler).__name__
            found |= with_prefix(name, own | {"clip_norm": setting_for(recipe.clip_norm, name)})
        return {
            name: plain for name, value in found.items() if (plain := _plain(value)) is not None
        }


class DataSeed:
    """The seed of the training data. Make it on a worker thread, in all processes at once.

    Processes that divide one Arrays have to shuffle it alike, so they share a seed for that.
    """

    def __init__(
        self, coordinator: Coordinator, supervisor: Supervisor, plan: Plan, seed: int | None
    ) -> None:
        self._rank, self._is_a_job, self._seed = coordinator.rank, coordinator.needs_consensus, seed
        self._is_divided = isinstance(plan.source.batches, Arrays)
        self.shared: int | None = None
        """In a job, its seed or else one that rank 0 has drawn."""
        if not self._is_a_job:
            return
        own = [digest_source(source) for source in plan.given if isinstance(source, Arrays)]
        if any(each != own for each in coordinator.control.all_gather(own)):
            raise ValueError(
                "the processes' Arrays differ, and each reads only a share of its own. Give all of "
                "them the whole data, or pass a process's own share as a list or a DataLoader"
            )
        with RandomStream(None, supervisor.name, "the job's seed").routed():
            self.shared = coordinator.control.broadcast(draw_seed(True) if seed is None else seed)

    @property
    def value(self) -> int | None:
        if not self._is_a_job:
            return self._seed
        seed = self.shared if self._seed is None else self._seed
        return self.shared if self._is_divided else derive_seed(seed, "rank", self._rank)

    def state_dict(self) -> int | None:
        return self.shared

    def load_state_dict(self, shared: int | None) -> None:
        self.shared = self.shared if shared is None else shared  # One process has none.


def _outline(source: object) -> str | None:
    if isinstance(source, Rollouts) and source.items is not None:
        return f"{len(source.items)} items"
    if isinstance(source, Partitions):
        return f"{len(source.parts)} parts"
    return outline(source) if isinstance(source, Arrays) else None


def _plain(value: object) -> Setting | None:
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    is_numbers = isinstance(value, tuple) and all(isinstance(v, int | float) for v in value)
    return str(value) if is_numbers or isinstance(value, float) else None
