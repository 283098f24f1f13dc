"""What a run was asked to do, checked before anything starts."""

import math

from ..data.inbox.inbox import Inbox
from ..data.kinds import make_source
from ..data.source import Batches, Source
from ..distributed.rendezvous import Rank
from ..errors import check_count
from ..rollouts.players import LocalPlayers
from ..rollouts.rollouts import Rollouts
from ..rollouts.source import RolloutSource
from ..storage import PathName, locate
from ..validation.options import Validations, as_sets, source_of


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
            source = RolloutSource(LocalPlayers(train.play), train.workers, train.max_staleness)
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
