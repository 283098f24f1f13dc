"""All that the processes of a job do together, and its counterpart for a lone process."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parameter import is_lazy

from ..errors import StateError, unchanged
from ..models.base import Base
from ..models.members import check_fits
from ..models.memory import LARGE, is_dense
from ..runtime.devices import open_device
from ..runtime.executor import Executor
from ..runtime.supervisor import Supervisor
from ..torch_compat import let_go_of_the_group
from . import default_group
from .channel import Channel, JobChannel, break_off
from .differences import digests, leave_out_the_same
from .rendezvous import JoinOrder, Rank, rendezvous

T = TypeVar("T")
Weights: TypeAlias = dict[str, Any]


class Coordinator:
    """Answers for a run that has one process, mostly by doing nothing.

    The async methods are for the loop, and the others for a worker thread. `control` carries the
    run's own decisions, `replicas` carries what replicas and their hooks exchange, and `writers`
    joins those who write a checkpoint together.
    """

    needs_consensus = False
    """Whether steps, saves, scores and changes of rate have to wait for other processes."""
    poll_interval: float | None = None
    """How often a process that is waiting has to ask the others whether they have news."""

    def __init__(self, rank: Rank) -> None:
        self.rank, self.size, self.local_rank = rank
        self.control = self.replicas = self.writers = Channel()

    async def join(self, call: str, devices: Sequence[str]) -> None:
        """Wait for every process to make this call, such as "fit"."""

    async def any_of(self, *flags: object) -> list[bool]:
        """For each flag, whether any process has raised it."""
        return self.control.any_of(*flags)

    async def all_gather(self, value: T) -> list[T]:
        return [value]

    def broadcast_model(self, model: nn.Module, device: torch.device) -> None:
        """Give every process rank 0's weights, and choose what will carry their sums."""

    def alone(self) -> AbstractContextManager[None]:
        """Wrap users' code that only this process runs, while training waits."""
        return nullcontext()

    def prepare_for_shards(self, device: torch.device) -> Any:
        """Have every process write checkpoints, and return the job's DeviceMesh, if it has one."""
        return None

    def weights_of_rank_0(self, own: Callable[[], Weights], base: Base | None) -> Weights | None:
        """Rank 0's weights, if this process has others, as it does between two averages."""
        return None

    def gather_differences(self, nest: Any) -> list[Any]:
        """On rank 0, how the nest of each other rank differs from its own."""
        return []


class JobCoordinator(Coordinator):
    needs_consensus = True
    poll_interval = 0.05
    _store: Any
    _mesh: Any = None

    def __init__(self, rank: Rank, supervisor: Supervisor) -> None:
        super().__init__(rank)
        self._rank, self._supervisor = rank, supervisor
        self._channels: list[JobChannel] = []
        self._watched: list[Executor] = []
        supervisor.rank = self.rank

    async def join(self, call: str, devices: Sequence[str]) -> None:
        turn = JoinOrder()
        self._supervisor.defer(turn.end)
        self._thread = self._supervisor.executor("coordinator")
        self._supervisor.defer(lambda: self._thread.submit(self._close))
        await self._thread.run(self._open, turn, call, devices)
        rescuer = self._supervisor.executor("rescue")
        self._supervisor.defer(self._watched.clear)
        self._watched.append(rescuer)
        self._supervisor.watch(self._rescue_if_aborted)

    async def any_of(self, *flags: object) -> list[bool]:
        return await self._thread.run(self.control.any_of, *flags)

    async def all_gather(self, value: T) -> list[T]:
        return await self._thread.run(self.control.all_gather, value)

    def broadcast_model(self, model: nn.Module, device: torch.device) -> None:
        named = (*model.named_parameters(), *model.named_buffers())
        own = {name: tensor.detach() for name, tensor in named if not is_lazy(tensor)}
        forms = {name: (list(t.shape), t.dtype, t.is_meta) for name, t in own.items()}
        first = self.control.broadcast(forms)
        theirs = {name: torch.empty(s, dtype=d, device="meta") for name, (s, d, _) in first.items()}
        faults = check_fits(own, theirs, dtypes=True) or [
            f"{name} is on the meta device in only one"
            for name in own
            if forms[name] != first[name]
        ]
        for rank, found in enumerate(self.control.all_gather(faults)):
            if found:
                raise ValueError(f"rank 0 has another model than rank {rank}: {'; '.join(found)}")
        large = [n for n in first if is_dense(own[n]) and own[n].nbytes >= LARGE]
        for name in large:  # One at a time, so that no process holds a second model.
            self.control.broadcast_tensor(copy := own[name].cpu().contiguous())
            if self.rank and copy is not own[name]:
                own[name].copy_(copy)
        rest = {name: t for name, t in own.items() if not (t.is_meta or name in large)}
        for name, value in self.control.broadcast(rest).items():
            if self.rank:
                own[name].copy_(value)
        if self._can_use_nccl(device):
            self._channels[1].use_nccl()

    def _can_use_nccl(self, device: torch.device) -> bool:
        """It refuses a GPU that two processes share."""
        gpus = self.control.all_gather(name_for_nccl(device))
        return all(gpus) and len(set(gpus)) == len(gpus)

    def alone(self) -> AbstractContextManager[None]:
        return default_group.hidden(self)

    def prepare_for_shards(self, device: torch.device) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        group: Any = dist.group.WORLD
        self._supervisor.claims.take([group], "a job can train one sharded model at a time")
        self.writers = JobChannel(self._supervisor, self._rank, self._store, "writers")
        self._channels.append(self.writers)
        # torch caches by a mesh's looks, and would hand this run's tensors an earlier run's group.
        name = self.control.broadcast(f"shards_{self._supervisor.name}")
        self._mesh = DeviceMesh.from_group(group, device.type, mesh_dim_names=(name,))
        return self._mesh

    def weights_of_rank_0(self, own: Callable[[], Weights], base: Base | None) -> Weights | None:
        weights = own()
        frozen = list(base.unchanged(weights)) if base else []
        alike = set.intersection(*map(set, self.control.all_gather(frozen)))
        weights = {name: value for name, value in weights.items() if name not in alike}
        own_digests = digests(weights)
        is_other = self.control.broadcast(own_digests) != own_digests
        if self.control.any_of(is_other)[0]:
            weights = self.control.broadcast(weights)
        return weights if is_other else None

    def gather_differences(self, nest: Any) -> list[Any]:
        own = digests(nest)
        thinned = leave_out_the_same(nest, own, self.control.broadcast(own))
        return self.control.all_gather(thinned if self.rank else None, only_at_first=True)[1:]

    def _open(self, turn: JoinOrder, call: str, devices: Sequence[str]) -> None:
        # gloo's threads inherit this. Its poller spins on a lock, and would do so for a whole time
        # slice if it could preempt the holder: 2 ms a collective on busy cores, in place of 0.6.
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        gives_up, place = self._supervisor.out_of_patience, (self.rank, self.size)
        store = self._store = rendezvous(self._rank, turn, call, gives_up)
        for name in ("control", "replicas"):
            self._channels.append(JobChannel(self._supervisor, self._rank, store, name))
        self.control, self.replicas = self._channels
        self._supervisor.explain = self._channels[0].explain
        with closing(open_device(devices[0], self.local_rank * len(devices))) as device:
            backends = "cpu:gloo,cuda:nccl" if self._can_use_nccl(device.where) else "gloo"
        own_store = dist.PrefixStore("default", store)
        default_group.join(self, backends, own_store, place, self.control.any_of, gives_up)
        turn.end()

    def _rescue_if_aborted(self) -> None:
        """Free a replica that waits in torch's own group or for NCCL, which heed no flag."""
        if self._supervisor.aborted and self._watched:
            with suppress(IndexError, StateError):  # Another thread was first, or the run is over.
                self._watched.pop().submit(self._rescue)

    def _rescue(self) -> None:
        self._channels[0].tell_of_a_failure()
        self._channels[1].abort_nccl()
        if (group := default_group.held_only_by(self)) is not None:
            break_off(group)

    def _close(self) -> None:
        let_go_of_the_group(self._mesh)
        self._supervisor.explain = unchanged
        self._store = self._mesh = None
        for channel in self._channels:
            channel.close()
        default_group.leave(self)


def name_for_nccl(device: torch.device) -> str | None:
    is_gpu = device.type == "cuda" and dist.is_nccl_available()
    return str(torch.cuda.get_device_properties(device).uuid) if is_gpu else None


def make_coordinator(rank: Rank, supervisor: Supervisor) -> Coordinator:
    return JobCoordinator(rank, supervisor) if rank.size > 1 else Coordinator(rank)
