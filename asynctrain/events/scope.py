"""The `Context` that plugins get where no replica is theirs, and the base of the others."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol, TypeAlias, TypeVar

from torch import Tensor, nn

from ..distributed.rendezvous import Rank
from ..errors import StateError
from ..loss import as_scalars
from ..models.base import Weights, check_weights
from ..models.snapshot import Snapshot
from ..runtime.clock import Track
from ..runtime.executor import Executor
from ..runtime.supervisor import Supervisor
from ..storage import Location
from .context import Context
from .registry import Handler, Registered
from .types import CheckpointDue, Recorded

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from ..checkpoints.folders import CheckpointFolder

T = TypeVar("T")

_MAX_METADATA = 100_000


Folder: TypeAlias = str | PathLike[str]


class SaveOptions(NamedTuple):
    weights: Weights = "all"
    metadata: dict[str, Any] | None = None
    by_checkpointer: bool = False
    """Whether its plugin keeps the run's checkpoints, and not merely copies of them."""


class SaveRequest(NamedTuple):
    folder: Folder
    after_hooks: bool
    options: SaveOptions


Save: TypeAlias = Callable[[SaveRequest], Awaitable[Location]]


class RateControl(Protocol):
    def current(self) -> Mapping[str | None, float]: ...

    def set(self, lr: float, optimizer: str | None) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Services:
    """What a run does for its plugins, by way of their contexts."""

    replicas: int
    rank: Rank
    rates: RateControl
    steps: Callable[[], Sequence[int]]
    """Each replica's count of updates. The parent of an isolated run knows only replica 0's."""
    lock_folder: Callable[[Folder, bool], Awaitable["CheckpointFolder"]] | None = None
    forward: Callable[[object], None] = lambda event: None
    """Takes a published event to the hooks that are in another process."""


class Publisher(Protocol):
    supervisor: Supervisor
    services: Services

    def publish(self, event: object) -> None: ...

    def send(self, event: object) -> None: ...


class PluginContext:
    def __init__(
        self,
        bus: Publisher,
        owner: Registered,
        thread: Executor,
        model: nn.Module | None = None,
        save: Save | None = None,
        snapshot: Callable[[], Snapshot] | None = None,
    ) -> None:
        self._bus = bus
        self._owner = owner
        self.thread = thread
        self._model = model
        self._save, self._snapshot = save, snapshot
        self.replicas = bus.services.replicas
        self.rank, self.world_size, _ = bus.services.rank
        self.event: object = None
        self.handler: Handler | None = None

    @property
    def log(self) -> "FilteringBoundLogger":
        where = {k: getattr(self.event, k) for k in ("replica", "step") if hasattr(self.event, k)}
        return self._bus.supervisor.log(plugin=self._owner.name, **where)

    @property
    def model(self) -> nn.Module:
        if self._model is None:
            raise StateError(
                "ctx.model is for hooks on asynctrain's events, which training waits for; here "
                "the weights may be in mid-update. Use @hook in place of @observer"
            )
        return self._model

    @property
    def steps(self) -> tuple[int, ...]:
        if self._model is None:
            raise StateError(
                "ctx.steps is for hooks on asynctrain's events, which training waits for. Use "
                "@hook in place of @observer, or read event.step"
            )
        return tuple(self._bus.services.steps())

    @property
    def snapshot(self) -> Snapshot:
        if self._snapshot is None:
            raise StateError(
                "ctx.snapshot is only for a @hook on ValidationEnded. Elsewhere, use ctx.model in "
                "a hook, or `await run.snapshot()` outside one"
            )
        return self._snapshot()

    @property
    def interrupted(self) -> bool:
        return self._bus.supervisor.stopping or self._bus.supervisor.pausing

    @property
    def learning_rate(self) -> float:
        return next(iter(self.learning_rates.values()))

    @property
    def learning_rates(self) -> Mapping[str | None, float]:
        return self._bus.services.rates.current()

    def set_learning_rate(self, lr: float, *, optimizer: str | None = None) -> None:
        self._bus.services.rates.set(lr, optimizer)

    async def lock_folder(self, folder: Folder) -> "CheckpointFolder":
        if self._bus.services.lock_folder is None:
            raise StateError(
                f"{self._owner.name} cannot save here: checkpoints are made by an Orchestrator, "
                "and when it is isolated, only for plugins that have hooks"
            )
        return await self._bus.services.lock_folder(folder, self._keeps_checkpoints())

    async def save(
        self,
        folder: Folder,
        *,
        after_hooks: bool = False,
        weights: Weights = "all",
        metadata: Mapping[str, Any] | None = None,
    ) -> Location:
        check_weights(weights)
        own = None if metadata is None else _as_json(metadata)
        options = SaveOptions(weights, own, self._keeps_checkpoints())
        if self._save is None:
            raise StateError(
                "ctx.save needs every replica parked: use it in a @hook on RunStarted, "
                "EpochStarted, StepEnded, EpochEnded, CheckpointDue or RunEnding, or on "
                "ValidationEnded"
            )
        return await self._save(SaveRequest(folder, after_hooks, options))

    def stop(self, message: str = "") -> None:
        self._bus.supervisor.stop(message or f"stopped by {self._owner.name}")

    def publish(self, event: object) -> None:
        self._bus.publish(event)

    def record(self, **scalars: float | Tensor) -> None:
        metrics = {name: float(value) for name, value in as_scalars(scalars).items()}
        step = getattr(self.event, "step", None)
        step = self._bus.services.steps()[0] if step is None else step
        self._bus.send(
            Recorded(step=step, metrics=metrics, replica=getattr(self.event, "replica", 0))
        )

    async def run_sync(self, function: Callable[..., T], /, *args: Any) -> T:
        return await self.thread.run(function, *args)

    def _keeps_checkpoints(self) -> bool:
        interests = [handler.interest for handler in self._owner.handlers]
        return any(each.waits and CheckpointDue in each.kinds for each in interests)

    def __getattr__(self, name: str) -> NoReturn:
        if name in vars(Context) and not name.startswith("_"):
            raise StateError(
                f"ctx.{name} is only for a @hook on a replica's event: PreUpdate, GradientsReady, "
                "PostUpdate, TrainerStarted or TrainerEnded"
            )
        raise AttributeError(f"Context has no attribute {name!r}")


def _as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, as it will be read back."""
    try:
        text = json.dumps(dict(metadata), allow_nan=False, indent=2)
    except (TypeError, ValueError) as error:
        raise TypeError(f"metadata must be a dict that JSON can hold: {error}") from None
    if len(text) > _MAX_METADATA:
        raise ValueError(
            f"metadata is {len(text):,} bytes of JSON, and {_MAX_METADATA:,} is the most"
        )
    return dict(json.loads(text))


class Scope(dict[Registered, PluginContext]):
    """The thread that an event's hooks run on, and each plugin's context for them."""

    def __init__(
        self, thread: Executor, track: Track, make: Callable[[Registered], PluginContext]
    ) -> None:
        self.thread = thread
        self.track = track
        self._make = make

    def __missing__(self, owner: Registered) -> PluginContext:
        return self.setdefault(owner, self._make(owner))
