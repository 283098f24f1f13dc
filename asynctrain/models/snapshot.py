"""A copy of a model as it was between two updates."""

from dataclasses import dataclass, field

from torch import nn


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A copy of replica 0's model, in eval mode. Others may hold the same one: do not alter it.

    Attributes:
        model: The copy, which training does not change.
        step: How many updates the model had made when it was copied.
        revision: How many edits and restores there had been, which give one step other weights.
    """

    model: nn.Module = field(repr=False)
    step: int
    revision: int = 0
