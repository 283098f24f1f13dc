"""What a run was asked to do, checked before anything starts."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

from ..callables import is_plain
from ..data.sources import Batches, Source
from ..errors import check_count
from ..events.registry import PluginEntry
from ..runtime.rendezvous import Seat
from ..training.recipe import Recipe
from .checkpoints.manifest import PathName
from .loading import for_one_run


@dataclass(frozen=True)
class Validation:
    """Score `source` every `every` updates, or by default at each epoch's end.

    A snapshot is scored while training goes on. With `background=False` training waits, and no
    copy of the model is made. The final weights of a finished run are always scored.
    `score(model, batches) -> dict` takes the loss's place, for metrics that are not means.
    """

    source: Batches
    _: KW_ONLY
    every: int | None = None
    background: bool = True
    score: Callable[[Any, Iterator[Any]], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        Source(self.source, "validation")
        if self.every is not None:
            check_count("every", self.every)
        score = self.score
        if score is not None and not is_plain(score, 2):
            raise TypeError(
                f"score must be a plain function (model, batches) -> dict; got {score!r}"
            )


def share_out(validation: Validation, seat: Seat) -> Validation:
    """What `score` computes is no mean, so it cannot be put together from shares."""
    source = for_one_run(validation.source, "validation", seat, validation.score is None)
    return replace(validation, source=source)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What an Orchestrator was given."""

    recipe: Recipe
    devices: list[str]
    threads: int | None
    plugins: tuple[PluginEntry, ...]
    seed: int | None
    grace: float
    seat: Seat


class Plan:
    """What `fit` was given. A limit that was not set is infinite."""

    def __init__(
        self,
        seat: Seat,
        train: Batches,
        validation: Batches | Validation | None,
        epochs: int | None,
        max_steps: int | None,
        accumulate: int,
        prefetch: int,
        resume_from: PathName | None,
    ) -> None:
        self.is_steered = True
        """Whether anyone has a handle on the run, and so may ask it for something."""
        self.counts = (epochs, max_steps, accumulate, prefetch)
        self.resume_from = None if resume_from is None else Path(resume_from).absolute()
        self.source = Source(for_one_run(train, "training", seat), "training")
        self.accumulate = check_count("accumulate", accumulate)
        self.prefetch = check_count("prefetch", prefetch, least=0)
        self.max_steps = math.inf if max_steps is None else check_count("max_steps", max_steps)
        self.epochs: float
        if epochs is not None:
            self.epochs = check_count("epochs", epochs)
        else:
            self.epochs = 1 if max_steps is None or self.source.is_one_shot else math.inf
        if self.source.is_one_shot and self.epochs > 1:
            raise ValueError(
                f"epochs={epochs} needs a source that can be read again, and a "
                f"{type(train).__name__} is used up after one pass. Pass a list, a DataLoader or "
                "an object with __iter__ or __aiter__, or leave out epochs="
            )
        endless = self.source.is_async and epochs is None and not self.source.has_state
        self.goes_on = self.source.is_one_shot or endless
        """Whether this is a stream that a resumed run takes up, even if it had ended before."""
        if validation is not None and not isinstance(validation, Validation):
            validation = Validation(validation)
        self.undivided = [train, validation and validation.source]
        self.validation, self.sources = validation and share_out(validation, seat), [self.source]
        if self.validation is not None:
            self.sources.append(Source(self.validation.source, "validation"))
        for source in self.sources:
            if seat.size == 1 and source.in_memory and source.length() == 0:
                raise source.emptiness()
        if validation and self.sources[1].is_one_shot and (self.epochs > 1 or validation.every):
            raise ValueError(
                f"the validation source is read again for each score, and a "
                f"{type(validation.source).__name__} is used up after one pass. Pass a list, a "
                "DataLoader or an object with __iter__ or __aiter__"
            )
