"""The phases and the result of a run, in any process."""

from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, Literal

from torch import nn

from ..events.types import ValidationEnded
from ..runtime.clock import (
    Timings,
)
from ..runtime.supervisor import Supervisor
from ..training.recipe import Setup
from .plan import Plan


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `fit` and `run.wait()` return."""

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
    timings: Timings = field(repr=False)


class Phase(IntEnum):
    """A run goes through these in order. One that fails stays in the phase where it failed."""

    BUILDING = auto()
    """The plugins and replicas are being built, and a checkpoint is being read."""
    READY = auto()
    """The owner is being given its handle."""
    STARTING = auto()
    TRAINING = auto()
    ENDING = auto()
    """No update will follow. The last hooks, scores and saves are under way."""
    OVER = auto()
    """The result can be had, though observers and lifespans may still be winding up."""


class Lifecycle:
    """The phases of a `Session` or an `IsolatedRun`, which a `Run` is a handle on.

    Their requests raise `Over` once they can no longer be served. Whether a run has been asked to
    end early is its supervisor's to know.
    """

    def __init__(self, setup: Setup, plan: Plan, paused: bool) -> None:
        self.setup, self.plan, self.supervisor = setup, plan, Supervisor(setup.grace)
        self.supervisor.pausing = paused
        self.phase = Phase.BUILDING
        self.is_finished = False
        """Whether it has done all that it was asked to."""

    def enter(self, phase: Phase) -> None:
        if phase > self.phase:
            self.phase = phase
            self.supervisor.changed.ring()

    async def hand_over(self) -> None:
        """Let the owner's block begin first, so that what it subscribes to misses nothing."""
        self.enter(Phase.READY)
        supervisor = self.supervisor
        await supervisor.changed.until(lambda: self.phase > Phase.READY or supervisor.stopping)
