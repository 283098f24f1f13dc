"""What a run leaves behind."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from ..events.types import ValidationEnded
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
