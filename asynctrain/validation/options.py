"""What a run is asked to validate on, and how."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any, TypeAlias

from numpy import ndarray
from torch import Tensor

from ..callables import is_plain
from ..data.kinds import check_batches, make_source
from ..data.source import Batches, Source
from ..distributed.rendezvous import Rank
from ..errors import check_count, check_every
from ..training.recipe import Recipe


@dataclass(frozen=True)
class Validation:
    """Score `source` every `every` updates, or by default at each epoch's end.

    The final weights of a finished run are always scored as well.

    Args:
        source: The held-out batches, in any form that a training source may have.
        every: How many updates lie between two scores. None means once for each epoch. With a
            `timedelta` it goes by the clock, even while the run is idle, if the weights are new.
        background: Whether a snapshot is scored while training goes on. If not, training waits
            while the model itself is scored.
        score: A function `(model, batches) -> dict` of numbers that takes the loss's place, for
            scores that are not means over the batches.
        check: How many batches to try before the first update. That reports nothing but an error.

    Raises:
        TypeError: If `source` is no source of batches, or `score` is not such a function.
        ValueError: If `every` is below 1.
    """

    source: Batches
    _: KW_ONLY
    every: int | timedelta | None = None
    background: bool = True
    score: Callable[[Any, Iterator[Any]], Mapping[str, Any]] | None = None
    check: int = 0

    def __post_init__(self) -> None:
        check_batches(self.source, "validation")
        check_every(self.every)
        check_count("check", self.check, least=0)
        if self.score is not None and not is_plain(self.score, 2):
            raise TypeError(
                f"score must be a plain function (model, batches) -> dict; got {self.score!r}"
            )


SetName: TypeAlias = str | None
"""That of a run's only set, given without a name, is None."""
Validations: TypeAlias = Batches | Validation | Mapping[str, Batches | Validation]


def as_sets(given: Validations | None) -> dict[SetName, Validation]:
    """What was given as `validation=`, by name."""
    if given is None:
        return {}
    sets: dict[SetName, Any] = {None: given}
    if isinstance(given, Mapping) and not any(
        isinstance(v, Tensor | ndarray) for v in given.values()
    ):
        sets = {name: given[name] for name in given}
        if not sets or not all(isinstance(name, str) and name and "/" not in name for name in sets):
            raise ValueError(
                'name each validation set, without a "/", as in validation={"news": source}; got '
                f"the names {list(sets)}"
            )
    return {n: v if isinstance(v, Validation) else Validation(v) for n, v in sets.items()}


def source_of(name: SetName, validation: Validation, rank: Rank) -> Source:
    """What `score` computes is no mean, so it cannot be put together from processes' shares."""
    source = make_source(validation.source, "validation", rank.share(validation.score is None))
    source.name += "" if name is None else f" {name!r}"
    return source


def scoring_function(validation: Validation, recipe: Recipe) -> Callable[..., Any]:
    for function in (validation.score, recipe.validation_loss, recipe.loss):
        if function is not None:
            return function
    raise ValueError(
        "validation needs something to compute, and the recipe has only an update function. Give "
        "Recipe(loss=...), or Validation(source, score=...)"
    )
