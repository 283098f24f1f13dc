"""The `Context` of hooks on a replica's events."""

from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import StateError
from ..events.bus import Bus
from ..events.place import PluginContext
from ..events.registry import Registered
from ..events.types import GradientsReady, PreUpdate

if TYPE_CHECKING:
    from .replica import Replica

T = TypeVar("T")


class ReplicaContext(PluginContext):
    def __init__(self, bus: Bus, owner: Registered, replica: "Replica") -> None:
        super().__init__(bus, owner, replica.thread, replica.model)
        self._replica = replica
        self.replica = replica.index
        self.optimizer = replica.optimizer
        self.scheduler = replica.scheduler

    @property
    def state(self) -> dict[str, Any]:
        return self._replica.plugin_states.setdefault(self._owner.key, {})

    @property
    def learning_rate(self) -> float:
        return self._replica.rate.current(self.replica)

    @property
    def batches(self) -> tuple[Any, ...]:
        return self._replica.batches

    def set_learning_rate(self, lr: float) -> None:
        self._replica.rate.set(lr, self.replica)

    def skip_update(self) -> None:
        if not isinstance(self.event, PreUpdate | GradientsReady):
            raise StateError(
                f"there is no update left to skip on {type(self.event).__name__}; call "
                "ctx.skip_update() in a hook on PreUpdate or GradientsReady"
            )
        self._replica.skip_requested = True

    def all_gather(self, value: T) -> list[T]:
        if self.handler is None or self.handler.is_async:
            raise StateError("ctx.all_gather blocks its thread; make the hook a plain `def`")
        if self.replicas == 1:
            return [value]
        self._replica.device.synchronize()
        return self._replica.gather.exchange(self.replica, value)
