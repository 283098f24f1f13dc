"""The `Context` of hooks on a replica's events."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from ..errors import Aborted, StateError, check_count
from ..events.bus import Bus
from ..events.place import PluginContext
from ..events.registry import Registered
from ..events.types import GradientsReady, PreUpdate
from ..runtime.devices import set_thread_count

if TYPE_CHECKING:
    from .replica import Replica

T = TypeVar("T")


class ReplicaContext(PluginContext):
    def __init__(self, bus: Bus, owner: Registered, replica: "Replica") -> None:
        super().__init__(bus, owner, replica.thread, replica.model)
        self._replica = replica
        self._in_lockstep = bus.plugins.in_lockstep
        self.replica, self._index = replica.number, replica.index
        self.optimizer = replica.optimizer
        self.scheduler = replica.schedule.scheduler

    @property
    def state(self) -> dict[str, Any]:
        return self._replica.plugin_states.setdefault(self._owner.key, {})

    @property
    def learning_rate(self) -> float:
        return self._replica.rate.current(self._index)

    @property
    def schedule_step(self) -> int:
        return self._replica.schedule.step

    @schedule_step.setter
    def schedule_step(self, step: int) -> None:
        self._replica.schedule.jump_to(check_count("schedule_step", step, least=0))

    @property
    def batches(self) -> tuple[Any, ...]:
        return self._replica.batches

    def set_learning_rate(self, lr: float) -> None:
        self._replica.rate.set(lr, self._index)

    def skip_update(self) -> None:
        if not isinstance(self.event, PreUpdate | GradientsReady):
            raise StateError(
                f"there is no update left to skip on {type(self.event).__name__}; call "
                "ctx.skip_update() in a hook on PreUpdate or GradientsReady"
            )
        self._replica.skip_requested = True

    def offload(self, function: Callable[..., T], /, *args: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        name = self._owner.name

        def job() -> None:
            set_thread_count(self._replica.torch_threads, 1)
            try:
                with self._host.supervisor.clock[f"replica {self.replica} offload"].doing(name):
                    result = function(*args)
                future.set_result(result)
            except BaseException as error:
                future.set_exception(error)

        self._replica.second_thread.submit(job)
        return future

    def park_until(self, future: Future[Any]) -> None:
        self._replica.hold(future)

    def wait_for(self, future: Future[T]) -> T:
        self._check_plain("wait_for")
        while not wait([future], timeout=0.05).done:
            if self._host.supervisor.out_of_patience():
                raise Aborted
        return future.result()

    def all_gather(self, value: T) -> list[T]:
        self._check_collective("all_gather")
        return self._replica.gather.exchange(self._index, value)

    def all_reduce(self, tensor: Tensor) -> None:
        self._check_collective("all_reduce")
        if tensor.layout is not torch.strided or not tensor.is_contiguous():
            raise ValueError("ctx.all_reduce takes a dense tensor that is contiguous")
        self._replica.gather.add_up(self._index, tensor.detach().view(-1))

    def skip_together(self) -> None:
        self._check_collective("skip_together")
        if not isinstance(self.event, GradientsReady):
            raise StateError("call ctx.skip_together() in a hook on GradientsReady")
        self._replica.skips_together = True

    def _check_plain(self, call: str) -> None:
        if self.handler is None or self.handler.is_async:
            raise StateError(f"ctx.{call} blocks its thread; make the hook a plain `def`")

    def _check_collective(self, call: str) -> None:
        self._check_plain(call)
        if self.world_size > 1 and self.handler and self.handler.interest.replica is not None:
            raise StateError(f"every replica must call ctx.{call}, so drop this hook's replica=")
        if not self._in_lockstep:
            raise StateError(
                f"ctx.{call} needs replicas that take every step together, and these are "
                "independent. Use a lock-step sync plugin, such as a server with staleness=0"
            )
