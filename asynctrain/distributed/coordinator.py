"""All that the processes of a job do together, and its twin for a process that is alone."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parameter import is_lazy

from ..models.members import check_fits
from ..runtime.randomness import derive_seed
from ..runtime.supervisor import Supervisor
from .channel import Channel, JobChannel
from .differences import digests, fill_in_the_same, leave_out_the_same
from .rendezvous import JoinOrder, Rank, rendezvous

T = TypeVar("T")


class Coordinator:
    """Answers for a run that has one process, mostly by doing nothing.

    The async methods are for the loop, and the others for a worker thread. `control` carries the
    run's own decisions, and `replicas` carries what hooks exchange.
    """

    needs_consensus = False
    """Whether steps, saves, scores and changes of rate have to wait for other processes."""
    poll_interval: float | None = None
    """How often a process that is waiting has to ask the others whether they have news."""

    def __init__(self, rank: Rank) -> None:
        self.rank, self.size, self.local_rank = rank
        self.control = self.replicas = Channel()

    async def join(self, call: str) -> None:
        """Wait for every process to make this call, such as "fit"."""

    async def any_of(self, *flags: object) -> list[bool]:
        """For each flag, whether any process has raised it."""
        return self.control.any_of(*flags)

    async def all_gather(self, value: T) -> list[T]:
        return [value]

    def all_agree(self, compute: Callable[[], object]) -> bool:
        """Whether `compute` gives the same in every process."""
        return True

    def shared_seed(self, seed: int | None, draw: Callable[[], int | None]) -> int | None:
        """What all processes shuffle the data that they divide by. `draw` makes one up."""
        return None

    def data_seed(self, seed: int | None, shared: int | None) -> int | None:
        """The seed of this process's data, which is the `shared` one if there is one."""
        return seed

    def broadcast_model(self, model: nn.Module, device: torch.device) -> None:
        """Give every process rank 0's weights, and choose what will carry their sums."""

    def weights_of_rank_0(
        self,
        own: Callable[[], dict[str, Any]],
        in_the_base: Callable[[dict[str, Any]], Iterable[str]],
    ) -> dict[str, Any] | None:
        """Rank 0's weights, if this process has others, as it does between two averages."""
        return None

    def gather_differences(self, nest: Any) -> list[Any]:
        """On rank 0, how the nest of each other rank differs from its own."""
        return []

    def scatter_differences(self, first: Any, others: list[Any], pack: Callable[[Any], Any]) -> Any:
        """Undo `gather_differences`: give each other rank its nest, packed. Rank 0 gets None."""
        return None


class JobCoordinator(Coordinator):
    needs_consensus = True
    poll_interval = 0.05

    def __init__(self, rank: Rank, supervisor: Supervisor) -> None:
        super().__init__(rank)
        self._rank, self._supervisor = rank, supervisor
        self._channels: list[JobChannel] = []
        supervisor.rank = self.rank

    async def join(self, call: str) -> None:
        turn = JoinOrder()
        self._supervisor.defer(turn.end)
        self._thread = self._supervisor.executor("coordinator")
        self._supervisor.defer(lambda: self._thread.submit(self._close))
        await self._thread.run(self._open, turn, call)

    async def any_of(self, *flags: object) -> list[bool]:
        return await self._thread.run(self.control.any_of, *flags)

    async def all_gather(self, value: T) -> list[T]:
        return await self._thread.run(self.control.all_gather, value)

    def all_agree(self, compute: Callable[[], object]) -> bool:
        first, *others = self.control.all_gather(compute())
        return all(other == first for other in others)

    def shared_seed(self, seed: int | None, draw: Callable[[], int | None]) -> int | None:
        return self.control.broadcast(draw() if seed is None else seed)

    def data_seed(self, seed: int | None, shared: int | None) -> int | None:
        return derive_seed(seed, "rank", self.rank) if shared is None else shared

    def broadcast_model(self, model: nn.Module, device: torch.device) -> None:
        named = (*model.named_parameters(), *model.named_buffers())
        own = {name: tensor.detach() for name, tensor in named if not is_lazy(tensor)}
        first = self.control.broadcast(own)
        if faults := check_fits(own, first, dtypes=True):
            raise ValueError(f"rank 0 has another model than rank {self.rank}: {'; '.join(faults)}")
        for name, tensor in own.items() if self.rank else ():
            tensor.copy_(first[name])
        # NCCL refuses a GPU that two processes share.
        is_gpu = device.type == "cuda" and dist.is_nccl_available()
        gpus = self.control.all_gather(
            is_gpu and str(torch.cuda.get_device_properties(device).uuid)
        )
        if all(gpus) and len(set(gpus)) == len(gpus):
            self._channels[1].use_nccl()

    def weights_of_rank_0(
        self,
        own: Callable[[], dict[str, Any]],
        in_the_base: Callable[[dict[str, Any]], Iterable[str]],
    ) -> dict[str, Any] | None:
        weights = own()
        alike = set.intersection(*map(set, self.control.all_gather(list(in_the_base(weights)))))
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

    def scatter_differences(self, first: Any, others: list[Any], pack: Callable[[Any], Any]) -> Any:
        own = None
        if (first := self.control.broadcast(first and pack(first))) is not None:
            for rank in range(1, self.size):
                part = self.control.broadcast(None if self.rank else pack(others.pop(0)))
                own = first | fill_in_the_same(part, first) if rank == self.rank else own
        return own

    def _open(self, turn: JoinOrder, call: str) -> None:
        # gloo's threads inherit this. Its poller spins on a lock, and would do so for a whole time
        # slice if it could preempt the holder: 2 ms a collective on busy cores, in place of 0.6.
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        store = rendezvous(self._rank, turn, call, self._supervisor.out_of_patience)
        for name in ("control", "replicas"):
            self._channels.append(JobChannel(self._supervisor, self._rank, store, name))
        self.control, self.replicas = self._channels
        turn.end()

    def _close(self) -> None:
        for channel in self._channels:
            channel.close()


def make_coordinator(rank: Rank, supervisor: Supervisor) -> Coordinator:
    return JobCoordinator(rank, supervisor) if rank.size > 1 else Coordinator(rank)
