"""Collectives among the processes of a job, whose waits can be given up."""

import io
import pickle
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..batch import describe
from ..errors import Aborted, WorkerError
from ..runtime.supervisor import Supervisor
from .rendezvous import Rank

T = TypeVar("T")

_PULSE = timedelta(seconds=0.1)
_CONNECTING = timedelta(seconds=20)
_BUCKET_BYTES = 25 * 2**20
_GRACES = 10


class Channel:
    """The collectives of a process that is alone, and so agrees with itself."""

    def any_of(self, *flags: object) -> list[bool]:
        """For each flag, whether any process has raised it."""
        return [bool(flag) for flag in flags]

    def all_reduce(self, flat: Tensor) -> None:
        """Replace `flat` by its sum over the processes."""

    def all_gather(self, value: T, *, only_at_first: bool = False) -> list[T]:
        """Every process's value. Those that have crossed are copies, with tensors on the CPU."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's value, or a copy of it."""
        return value


class JobChannel(Channel):
    """Process groups of a run's own. One thread uses it at a time, and all ranks in one order."""

    def __init__(self, supervisor: Supervisor, rank: Rank, store: "dist.Store", name: str) -> None:
        self.rank, self.size = rank.number, rank.size
        self._supervisor = supervisor
        self._store: Any = store
        self._name = name
        self._gloo: Any = dist.ProcessGroupGloo(
            dist.PrefixStore(name, store), rank.number, rank.size, _CONNECTING
        )
        self._nccl: Any = None
        # Kept here and not in variables, where an error's traceback would hold their sockets open.
        self._under_way: deque[Any] = deque()

    def use_nccl(self) -> None:
        store = dist.PrefixStore(f"{self._name}-nccl", self._store)
        self._nccl = vars(dist)["ProcessGroupNCCL"](store, self.rank, self.size)

    def any_of(self, *flags: object) -> list[bool]:
        votes = torch.tensor([bool(flag) for flag in flags], dtype=torch.int32, device="cpu")
        self.all_reduce(votes)
        return [count > 0 for count in votes.tolist()]

    def all_reduce(self, flat: Tensor) -> None:
        group = self._nccl if flat.is_cuda and self._nccl is not None else self._gloo
        buckets = flat.split(_BUCKET_BYTES // flat.element_size())
        options = _patient(dist.AllreduceOptions())
        self._under_way += [group.allreduce([bucket], options) for bucket in buckets]
        is_nccl = group is self._nccl
        del group
        self._wait(is_nccl)

    def all_gather(self, value: T, *, only_at_first: bool = False) -> list[T]:
        own, counts = _encode(value), torch.zeros(self.size, dtype=torch.int64, device="cpu")
        counts[self.rank] = len(own)
        self.all_reduce(counts)  # A message that is larger than expected would kill its receiver.
        sizes = counts.tolist()
        own = torch.nn.functional.pad(own, (0, max(sizes) - len(own)))
        rooms = [torch.empty_like(own) for _ in sizes if not (only_at_first and self.rank)]
        if only_at_first:
            options = _patient(dist.GatherOptions())
            self._under_way.append(self._gloo.gather([rooms] if rooms else [], [own], options))
        else:
            options = _patient(dist.distributed_c10d.AllgatherOptions())
            self._under_way.append(self._gloo.allgather([rooms], [own], options))
        self._wait()
        return [_decode(room[:size], value) for room, size in zip(rooms, sizes, strict=False)]

    def broadcast(self, value: T) -> T:
        data = _encode(None if self.rank else value)
        size = torch.tensor([0 if self.rank else len(data)], device="cpu")
        self.all_reduce(size)
        data = data.new_empty(int(size)) if self.rank else data
        self._under_way.append(self._gloo.broadcast([data], _patient(dist.BroadcastOptions())))
        self._wait()
        return _decode(data, value) if self.rank else value

    def close(self) -> None:
        if (failure := self._supervisor.failure) is not None:
            with suppress(RuntimeError):
                self._store.compare_set("failure", "", f"rank {self.rank} failed: {failure!r}")
        if self._supervisor.aborted:
            # Nothing but a timeout ends a collective that is under way.
            for peer in set(range(self.size)) - {self.rank}:
                with suppress(RuntimeError):
                    nothing = [torch.zeros(1, device="cpu")]
                    self._gloo.recv(nothing, peer, 1).wait(timedelta(milliseconds=1))
        if self._nccl is not None:
            self._nccl.abort() if self._supervisor.aborted else self._nccl.shutdown()
        self._under_way.clear()
        self._gloo = self._nccl = self._store = None

    def _wait(self, is_nccl: bool = False) -> None:
        began, works = time.monotonic(), self._under_way
        try:
            while works:
                if works[0].is_completed():
                    works.popleft().wait()
                    continue
                self._check_patience(began)
                with suppress(RuntimeError):  # For NCCL, a timed wait would end the group.
                    time.sleep(0) if is_nccl else works[0].wait(_PULSE)
        except RuntimeError as error:
            why = "another one was killed or cancelled, or has stopped answering"
            with suppress(RuntimeError):
                why = self._store.get("failure").decode() if self._store.check(["failure"]) else why
            raise WorkerError(f"rank {self.rank} lost the job's other processes: {why}") from error

    def _check_patience(self, began: float) -> None:
        """A cancelled run gives the others time for their step, and the last checkpoint."""
        supervisor = self._supervisor
        is_late = supervisor.hurried and time.monotonic() - began > _GRACES * supervisor.grace
        if supervisor.aborted or is_late:
            raise Aborted


def _patient(options: Any) -> Any:
    """The group's own timeout is short, since nothing can interrupt it while it connects."""
    options.timeout = dist.default_pg_timeout
    return options


def _encode(value: object) -> Tensor:
    torch.save(value, file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def _decode(data: Tensor, like: object) -> Any:
    try:
        return torch.load(io.BytesIO(data.numpy().data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise TypeError(
            f"{describe(like)} cannot be sent to another process without unpickling; use tensors, "
            "numbers, strings, and plain dicts, lists and tuples"
        ) from None
