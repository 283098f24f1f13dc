"""The phases and the result of a run, and what its owner can ask of it, in any process."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, Literal

from torch import nn

from ..events.bus import Bus
from ..events.context import Context
from ..events.types import ValidationEnded
from ..models.base import Weights
from ..runtime.clock import (
    COMPUTING,
    DATA,
    PLAYING,
    SAVING,
    SYNC,
    VALIDATION,
    WAITING,
    WORKER,
    Clock,
    Track,
)
from ..runtime.supervisor import Supervisor
from ..serving.server import Serving
from ..storage import Location
from ..training.recipe import Setup
from .plan import Plan


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Where the `total` seconds of a run went, as its first replica spent them. Print it."""

    total: float
    starting: float
    """Building the plugins and replicas, and resuming. torch's first optimizer takes seconds."""
    computing: float
    """In updates, less their hooks."""
    data: float
    """Waiting for batches, or cutting them."""
    sync: float
    """In the sync plugin's hooks, and waiting for other replicas."""
    validation: float
    """Held up by validation: copying the model, and waiting for scores."""
    saving: float
    """Held up by checkpoints: copying the state, and waiting for the disk."""
    other: float
    """Pausing, serving snapshots, and passing between the loop and the thread."""
    hooks: dict[str, float]
    """By name. For one that ran in several places, the most that a replica or worker spent."""
    background: dict[str, float]
    """How long the workers took over "validation" and "saving", whether training waited or not.

    With `Rollouts`, also a worker's mean time "playing" and "waiting for the learner".
    """

    def __str__(self) -> str:
        rows = {name: getattr(self, name) for name in ("starting", *_PARTS)}
        rows |= {f"hook {name}": seconds for name, seconds in self.hooks.items()}
        rows |= {"other": self.other}
        rows |= {f"({name}, by its worker)": s for name, s in self.background.items() if s}
        rows, width = rows | {"total": self.total}, max(map(len, rows))
        return "\n".join(
            f"{name:<{width}} {seconds:9.3f} s {seconds / self.total:6.1%}"
            for name, seconds in rows.items()
        )


_PARTS = (COMPUTING, DATA, SYNC, VALIDATION, SAVING)


def read_timings(clock: Clock, first: Track, starting: float, total: float) -> Timings:
    hooks: dict[str, float] = {}
    for track in list(clock.values()):
        for name, seconds in list(track.seconds.items()):
            if name is not None and name.startswith("hook "):
                hooks[name[5:]] = max(seconds, hooks.get(name[5:], 0.0))
    workers = [track for name, track in list(clock.items()) if name.startswith(WORKER)]
    rollouts = {
        name: sum(track.seconds[name] for track in workers) / len(workers)
        for name in ((PLAYING, WAITING) if workers else ())
    }
    return Timings(
        total=total,
        starting=starting,
        **{part: first.seconds[part] for part in _PARTS},
        other=total - starting - sum(seconds for name, seconds in first.seconds.items() if name),
        hooks=hooks,
        background={
            VALIDATION: clock["validation"].seconds[VALIDATION],
            SAVING: clock["checkpoints"].seconds[SAVING],
            **rollouts,
        },
    )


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


class Lifecycle(ABC):
    """What a `Run` is a handle on. Its requests raise `Over` once they can no longer be served.

    Whether it has been asked to end early is its supervisor's to know.
    """

    bus: Bus
    serving: Serving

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

    async def take_over(self) -> bool:
        """For the owner: whether it has got ready. It goes on once it enters the phase STARTING."""
        supervisor = self.supervisor
        await supervisor.changed.until(lambda: self.phase >= Phase.READY or supervisor.ended)
        return self.phase >= Phase.READY

    @abstractmethod
    async def run(self) -> None: ...

    @abstractmethod
    def position(self) -> tuple[int, int]:
        """The step and the revision."""

    @abstractmethod
    def metrics(self) -> dict[str, float]: ...

    @abstractmethod
    def is_paused(self) -> bool: ...

    @abstractmethod
    def result(self) -> Result: ...

    @abstractmethod
    async def pause(self) -> None: ...

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    async def set_learning_rate(self, lr: float, optimizer: str | None) -> None: ...

    @abstractmethod
    async def save(self, folder: Location, weights: Weights) -> Location: ...

    @abstractmethod
    async def edit(self, function: Callable[[Context], object]) -> None: ...

    @abstractmethod
    async def restore(self, path: Location) -> None: ...
