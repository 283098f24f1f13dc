"""The `Context` that plugins get where no replica is theirs, and the base of the others."""

from collections.abc import Awaitable, Callable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias, TypeVar

from torch import nn

from ..errors import StateError
from ..runtime.clock import Track
from ..runtime.executor import Executor
from ..runtime.supervisor import Supervisor
from ..runtime.team import Team
from .context import Context
from .registry import Handler, Registered

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

T = TypeVar("T")


Folder: TypeAlias = str | PathLike[str]
Save: TypeAlias = Callable[[Folder, bool], Awaitable[Path]]


class RateControl(Protocol):
    def current(self) -> float: ...

    def set(self, lr: float) -> None: ...


class Host(Protocol):
    """What a context needs of the bus."""

    supervisor: Supervisor
    team: Team
    replicas: int
    rate: RateControl | None
    lock_folder: Callable[[Folder], Awaitable[None]] | None

    def publish(self, event: object) -> None: ...


class PluginContext:
    def __init__(
        self,
        host: Host,
        owner: Registered,
        thread: Executor,
        model: nn.Module | None = None,
        save: Save | None = None,
    ) -> None:
        self._host = host
        self._owner = owner
        self.thread = thread
        self._model = model
        self._save = save
        self.replicas = host.replicas
        self.rank, self.world_size = host.team.rank, host.team.size
        self.event: object = None
        self.handler: Handler | None = None

    @property
    def log(self) -> "FilteringBoundLogger":
        where = {k: getattr(self.event, k) for k in ("replica", "step") if hasattr(self.event, k)}
        return self._host.supervisor.log(plugin=self._owner.name, **where)

    @property
    def model(self) -> nn.Module:
        if self._model is None:
            raise StateError(
                "ctx.model is for hooks on asynctrain's events, which training waits for; here "
                "the weights may be in mid-update. Use @hook in place of @observer"
            )
        return self._model

    @property
    def interrupted(self) -> bool:
        return self._host.supervisor.stopping or self._host.supervisor.pausing

    @property
    def learning_rate(self) -> float:
        return self._rate().current()

    def set_learning_rate(self, lr: float) -> None:
        self._rate().set(lr)

    async def lock_folder(self, folder: Folder) -> None:
        if self._host.lock_folder is None:
            raise StateError(
                f"{self._owner.name} cannot save here: checkpoints are made by an Orchestrator, "
                "and when it is isolated, only for plugins that have hooks"
            )
        await self._host.lock_folder(folder)

    async def save(self, folder: Folder, *, after_hooks: bool = False) -> Path:
        if self._save is None:
            raise StateError(
                "ctx.save needs every replica parked: use it in a @hook on RunStarted, "
                "EpochStarted, StepEnded, EpochEnded or RunEnding, or on ValidationEnded"
            )
        return await self._save(folder, after_hooks)

    def stop(self, message: str = "") -> None:
        self._host.supervisor.stop(message or f"stopped by {self._owner.name}")

    def publish(self, event: object) -> None:
        self._host.publish(event)

    async def run_sync(self, function: Callable[..., T], /, *args: Any) -> T:
        return await self.thread.run(function, *args)

    def _rate(self) -> RateControl:
        if self._host.rate is None:
            raise StateError(
                "there is no optimizer yet; use a hook on RunStarted or TrainerStarted"
            )
        return self._host.rate

    def __getattr__(self, name: str) -> NoReturn:
        if name in vars(Context) and not name.startswith("_"):
            raise StateError(
                f"ctx.{name} is only for a @hook on a replica's event: PreUpdate, GradientsReady, "
                "PostUpdate, TrainerStarted or TrainerEnded"
            )
        raise AttributeError(f"Context has no attribute {name!r}")


class Place(dict[Registered, PluginContext]):
    """Somewhere that hooks are called, and each plugin's context there, made when needed."""

    def __init__(
        self, thread: Executor, track: Track, make: Callable[[Registered], PluginContext]
    ) -> None:
        self.thread = thread
        self.track = track
        self._make = make

    def __missing__(self, owner: Registered) -> PluginContext:
        return self.setdefault(owner, self._make(owner))

    def close(self) -> None:
        """Let go of the contexts and of what makes them, which refer back to whoever has this."""
        self.clear()
        del self._make
