"""What a run leaves behind."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from ..events.types import ValidationEnded


@dataclass(frozen=True, kw_only=True)
class Result:
    model: nn.Module = field(repr=False)
    """Replica 0's model: the very module that the recipe held or made."""
    reason: Literal["finished", "stopped"]
    message: str
    steps: int
    samples: int
    """The rows of all the batches that all the replicas trained on."""
    metrics: dict[str, float]
    """The last validation's "loss" and other metrics. Empty if there was none."""
    history: list[ValidationEnded] = field(repr=False)
    """The last 1,000 validations, oldest first."""
    unconsumed: list[Any] = field(repr=False)
    """Batches that were taken from a stream but not trained on, in order."""
