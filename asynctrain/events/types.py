"""The events of a run. None holds a tensor. Steps and epochs count from 1, replicas from 0."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ..storage import Location

Setting: TypeAlias = str | int | float


@dataclass(frozen=True, kw_only=True)
class Event:
    """The base of asynctrain's events. Users' own event types may, but need not, extend it."""


@dataclass(frozen=True, kw_only=True)
class ReplicaEvent(Event):
    replica: int
    step: int


@dataclass(frozen=True, kw_only=True)
class UpdateEvent(ReplicaEvent):
    epoch: int


@dataclass(frozen=True, kw_only=True)
class PreUpdate(UpdateEvent):
    """The batches of an update are at hand, and its forward pass is next."""


@dataclass(frozen=True, kw_only=True)
class GradientsReady(UpdateEvent):
    """The gradients are unscaled means over `weight`; the finite check and clipping are next.

    `optimizer` names the one that is about to use them, if the recipe's optimizers have names.
    """

    weight: float
    optimizer: str | None = None


@dataclass(frozen=True, kw_only=True)
class PostUpdate(UpdateEvent):
    """An update is over. `loss` and `metrics` are means over `weight`; `lr` is what it used.

    With named optimizers, `metrics` has "critic/loss" and so on. `loss`, `weight` and `lr` are
    then those of the first in the recipe that was used, and `skipped` is true if any step was.
    `grad_norm` is the norm before clipping, of the first optimizer that has a `clip_norm`.
    """

    loss: float
    weight: float
    metrics: Mapping[str, float] = field(default_factory=dict)
    lr: float
    skipped: bool
    grad_norm: float | None = None


@dataclass(frozen=True, kw_only=True)
class TrainerStarted(ReplicaEvent):
    """A replica is built, and has made no update in this run."""


@dataclass(frozen=True, kw_only=True)
class TrainerEnded(ReplicaEvent):
    """A replica has made its last update. Sync plugins make their last exchange here."""

    reason: Literal["finished", "stopped"] = "finished"


@dataclass(frozen=True, kw_only=True)
class Revised(ReplicaEvent):
    """An edit, or a restore if `restored`, has given this step other weights.

    Every replica has them by now. It is sent to one replica after the other, in their order.
    """

    revision: int
    restored: bool
    changed: frozenset[str]
    """The parameters and buffers that an edit has changed, added or removed in any replica."""


@dataclass(frozen=True, kw_only=True)
class RunStarted(Event):
    """Training is about to begin. `epochs` and `total_steps` are None where not known ahead.

    `step` and `epoch` are 0, unless the run has resumed from the checkpoint `resumed_from`.
    `validation_sets` are the names of several, and `settings` describe the run for a tracker.
    """

    step: int
    epoch: int
    epochs: int | None
    total_steps: int | None
    validates: bool
    resumed_from: Location | None = None
    validation_sets: tuple[str, ...] = ()
    settings: Mapping[str, Setting] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class EpochStarted(Event):
    """The source is about to be opened for an epoch."""

    step: int
    epoch: int


@dataclass(frozen=True, kw_only=True)
class StepEnded(Event):
    """Every replica has finished `step`, hooks included. Of independent ones, replica 0 has."""

    step: int
    epoch: int


@dataclass(frozen=True, kw_only=True)
class EpochEnded(Event):
    """The source has run out. `metrics` are the epoch's training means, "loss" among them."""

    step: int
    epoch: int
    metrics: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class RunEnding(Event):
    """Training is over, and nothing has been wound up yet."""

    step: int
    epoch: int
    reason: Literal["finished", "stopped"]


@dataclass(frozen=True, kw_only=True)
class RunEnded(Event):
    """The last event of a run. When it has failed, observers get this and hooks do not."""

    step: int
    reason: Literal["finished", "stopped", "failed"]
    message: str


@dataclass(frozen=True, kw_only=True)
class DataEvent(Event):
    """About the `parts` that a `Partitions` prepares together: all of them, or those of a window.

    `window` counts from 1 in each pass, and is None for a source that has no windows.
    """

    source: Literal["training", "validation"]
    window: int | None
    parts: int


@dataclass(frozen=True, kw_only=True)
class PartLoaded(DataEvent):
    """One more part has arrived, which makes `loaded` of them."""

    loaded: int


@dataclass(frozen=True, kw_only=True)
class DataReady(DataEvent):
    """All of their `rows` are in one dataset, `seconds` after loading began."""

    rows: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class ValidationEnded(Event):
    """The weights of `step` have been scored, as they were after `revision` edits and restores."""

    step: int
    epoch: int
    metrics: Mapping[str, float]
    revision: int = 0


@dataclass(frozen=True, kw_only=True)
class Recorded(Event):
    """Scalars from `ctx.record`, where there was no update under way whose metrics could have them.

    `step` is that of the event that the handler was called for, or else the run's.
    """

    step: int
    metrics: Mapping[str, float]
    replica: int = 0


@dataclass(frozen=True, kw_only=True)
class CheckpointDue(Event):
    """A checkpoint is needed now: a ticket waits for one, or the weights have been restored.

    The reason "clock" is for a source of unknown length, whose epoch may never end.
    """

    step: int
    reason: Literal["ticket", "restore", "clock"] = "ticket"


@dataclass(frozen=True, kw_only=True)
class CheckpointSaved(Event):
    """A checkpoint is whole and on disk. One that is not `resumable` holds the weights alone."""

    step: int
    path: Location
    resumable: bool = True


@dataclass(frozen=True, kw_only=True)
class Span:
    """A replica or worker spent `seconds` on `name`, from `start` by `time.perf_counter`.

    It is no `Event`: spans are made only for observers and readers that ask for this very type.
    """

    track: str
    name: str
    start: float
    seconds: float


FREQUENT = (PreUpdate, GradientsReady, PostUpdate, StepEnded)
