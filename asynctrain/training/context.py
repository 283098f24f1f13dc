"""The `Context` of hooks on a replica's events."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..distributed.replica_group import ReplicaGroup
from ..errors import Aborted, StateError, check_count
from ..events.bus import Bus
from ..events.registry import Registered
from ..events.scope import PluginContext
from ..events.types import GradientsReady, PreUpdate
from ..loss import as_scalars
from ..models.writes import WriteWatch
from .optimization import Optimization
from .optimizers import Optimizers
from .rate import Rates
from .worker import UpdateInProgress, Worker

T = TypeVar("T")


class Peers(NamedTuple):
    """What the replicas of one process have in common."""

    bus: Bus
    rates: Rates
    group: ReplicaGroup
    in_lockstep: bool
    averages_gradients: bool
    steps: list[int]
    """How many updates each has made."""


class ReplicaContext(PluginContext):
    def __init__(
        self,
        peers: Peers,
        worker: Worker,
        model: nn.Module,
        optimizers: Optimizers,
        update: UpdateInProgress,
        writes: WriteWatch | None,
        states: dict[str, dict[str, Any]],
        owner: Registered,
    ) -> None:
        super().__init__(peers.bus, owner, worker.thread, model)
        self.replica = worker.number
        self.optimizers = optimizers.bare
        self._peers, self._worker, self._update, self._states = peers, worker, update, states
        self._optimizers, self._writes = optimizers, writes

    @property
    def optimizer(self) -> Optimizer:
        return self._in_question().optimizer

    @property
    def scheduler(self) -> LRScheduler | None:
        return self._in_question().schedule.scheduler

    @property
    def has_stepped(self) -> bool:
        return self._update.has_stepped

    @property
    def moved_by_hand(self) -> frozenset[str] | None:
        return None if self._writes is None else frozenset(self._writes.written())

    @property
    def state(self) -> dict[str, Any]:
        return self._states.setdefault(self._owner.key, {})

    @property
    def learning_rates(self) -> Mapping[str | None, float]:
        return self._peers.rates.current(self._worker.index)

    @property
    def schedule_step(self) -> int:
        return self._in_question().schedule.step

    @schedule_step.setter
    def schedule_step(self, step: int) -> None:
        chosen = self._in_question()
        others = [
            n for n, o in self._optimizers.items() if o is not chosen and o.schedule.scheduler
        ]
        if check_count("schedule_step", step, least=0) > chosen.schedule.step and others:
            self._bus.supervisor.warn_once(
                f"only the schedule of {chosen.name!r} catches up with the other workers. Those of "
                f"{others} go on from where they are, since each counts its own optimizer's steps"
            )
        chosen.schedule.jump_to(step)

    @property
    def batches(self) -> tuple[Any, ...]:
        return self._update.batches

    def set_learning_rate(self, lr: float, *, optimizer: str | None = None) -> None:
        self._peers.rates.set(lr, optimizer, self._worker.index)

    def record(self, **scalars: float | Tensor) -> None:
        if isinstance(self.event, PreUpdate | GradientsReady):
            self._update.recorded |= as_scalars(scalars)
        else:
            super().record(**scalars)

    def skip_update(self) -> None:
        if not isinstance(self.event, PreUpdate | GradientsReady):
            raise StateError(
                f"there is no update left to skip on {type(self.event).__name__}; call "
                "ctx.skip_update() in a hook on PreUpdate or GradientsReady"
            )
        self._update.is_skipped = True

    def offload(self, function: Callable[..., T], /, *args: Any) -> Future[T]:
        return self._worker.offload(self._owner.name, partial(function, *args))

    def before_last_backward(self, function: Callable[[float, float], object]) -> bool:
        first = [owner for owner, _ in self._peers.bus.hooks.on(GradientsReady)][:1]
        is_default = self._writes is None and list(self._optimizers) == [None]
        if not is_default or self._optimizers.first.needs_a_closure or first != [self._owner]:
            return False
        self._update.before_last_backward = function
        return True

    def park_until(self, future: Future[Any]) -> None:
        self._worker.park_until(future)

    def wait_for(self, future: Future[T]) -> T:
        self._check_plain("wait_for")
        while not wait([future], timeout=0.05).done:
            if self._bus.supervisor.out_of_patience():
                raise Aborted
        return future.result()

    def all_gather(self, value: T) -> list[T]:
        self._check_collective("all_gather")
        return self._peers.group.all_gather(self._worker.index, value)

    def all_reduce(self, tensor: Tensor) -> None:
        self._check_collective("all_reduce")
        if tensor.layout is not torch.strided or not tensor.is_contiguous():
            raise ValueError("ctx.all_reduce takes a dense tensor that is contiguous")
        self._peers.group.all_reduce(self._worker.index, tensor.detach().view(-1))

    def skip_together(self) -> None:
        self._check_collective("skip_together")
        if not isinstance(self.event, GradientsReady):
            raise StateError("call ctx.skip_together() in a hook on GradientsReady")
        self._update.skips_together = True

    def _in_question(self) -> Optimization:
        if isinstance(self.event, GradientsReady):
            return self._optimizers[self.event.optimizer]
        return self._optimizers.first

    def _check_plain(self, call: str) -> None:
        if self.handler is None or self.handler.is_async:
            raise StateError(f"ctx.{call} blocks its thread; make the hook a plain `def`")

    def _check_collective(self, call: str) -> None:
        self._check_plain(call)
        if self.world_size > 1 and self.handler and self.handler.interest.replica is not None:
            raise StateError(f"every replica must call ctx.{call}, so drop this hook's replica=")
        if not self._peers.in_lockstep:
            raise StateError(
                f"ctx.{call} needs replicas that take every step together, and these are "
                "independent. Use a lock-step sync plugin, such as a server with staleness=0"
            )
