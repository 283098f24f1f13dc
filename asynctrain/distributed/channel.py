"""Collectives among the processes of a job, whose waits can be given up."""

import io
import pickle
import re
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..batch import describe, map_leaves
from ..errors import Aborted, WorkerError
from ..runtime.supervisor import Supervisor
from ..torch_compat import start_all_gather, start_reduce_scatter, timeout_of
from .rendezvous import Rank

T = TypeVar("T")

_PULSE = timedelta(seconds=0.1)
_CONNECTING = timedelta(seconds=20)
_BUCKET_BYTES = 25 * 2**20
_GRACES = 10
_BROKEN_CONNECTION = re.compile(r"^\[\S*gloo.transport.")
"""gloo's errors have no class of their own, and begin with the name of its source file."""


class Channel:
    """The collectives of a process that is alone, and so agrees with itself."""

    rank, size = 0, 1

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

    def broadcast_tensor(self, tensor: Tensor, root: int = 0) -> None:
        """Give a contiguous tensor the values that it has in the process `root`."""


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
        self._on_nccl: Any = None
        """The last collective that was started there."""
        # Kept here and not in variables, where an error's traceback would hold their sockets open.
        self._under_way: deque[Any] = deque()

    @property
    def is_open(self) -> bool:
        return self._gloo is not None

    def _patient(self, options: Any) -> Any:
        """The group's own timeout is short, since nothing can interrupt it while it connects."""
        options.timeout = self._timeout
        return options

    @cached_property
    def _timeout(self) -> timedelta:
        """That of the default group, to which the program may have given one of its own."""
        return timeout_of(dist.group.WORLD) or dist.default_pg_timeout

    def use_nccl(self) -> None:
        store = dist.PrefixStore(f"{self._name}-nccl", self._store)
        self._nccl = vars(dist)["ProcessGroupNCCL"](
            store,
            self.rank,
            self.size,
            self._timeout,  # It heeds no call's own timeout.
        )

    def any_of(self, *flags: object) -> list[bool]:
        votes = torch.tensor([bool(flag) for flag in flags], dtype=torch.int32, device="cpu")
        self.all_reduce(votes)
        return [count > 0 for count in votes.tolist()]

    def all_reduce(self, flat: Tensor) -> None:
        if self._goes_by_nccl(flat):
            self._start_on_nccl(lambda nccl: nccl.allreduce([flat]))
            self.finish()
            return
        buckets = flat.split(_BUCKET_BYTES // flat.element_size())
        options = self._patient(dist.AllreduceOptions())
        if not (flat.is_cpu or flat.is_cuda):  # gloo knows no other device.
            self.all_reduce(copy := flat.cpu())
            flat.copy_(copy)
            return
        self._under_way += [self._gloo.allreduce([bucket], options) for bucket in buckets]
        self._wait()

    def finish(self) -> None:
        """Wait for what has been started on NCCL, which would not notice that a peer has gone.

        The processes vote over gloo until all have finished, and gloo does notice.
        """
        work, self._on_nccl = self._on_nccl, None
        while work is not None:
            until = time.monotonic() + _PULSE.total_seconds()
            while not work.is_completed() and time.monotonic() < until:
                time.sleep(0)
            if not self.any_of(not work.is_completed())[0]:
                return

    def broadcast_tensor(self, tensor: Tensor, root: int = 0) -> None:
        if not (tensor.is_cpu or tensor.is_cuda):
            self.broadcast_tensor(copy := tensor.cpu(), root)
            tensor.copy_(copy)
        elif tensor.numel():
            options = self._patient(dist.BroadcastOptions())
            options.rootRank = root
            self._under_way.append(self._gloo.broadcast([_bytes_of(tensor)], options))
            self._wait()

    def all_gather_into(self, flat: Tensor, own: Tensor) -> None:
        """Fill `flat` with every process's `own`, in order. Under NCCL, it only starts that."""
        if self._goes_by_nccl(flat):
            self._start_on_nccl(lambda nccl: start_all_gather(nccl, flat, own))
            return
        for root, part in enumerate(flat.chunk(self.size)):  # gloo's own would copy all of it.
            self.broadcast_tensor(part.copy_(own) if root == self.rank else part, root)

    def reduce_scatter(self, own: Tensor, flat: Tensor) -> None:
        """Fill `own` with this process's stretch of the sum of `flat`, or start that."""
        if self._goes_by_nccl(flat):
            self._start_on_nccl(lambda nccl: start_reduce_scatter(nccl, own, flat))
            return
        # gloo's own is an all-reduce of a copy, which sends twice as much.
        parts, arrived = flat.chunk(self.size), torch.empty_like(own, device="cpu")
        own.copy_(parts[self.rank])
        for shift in range(1, self.size):
            to, source = (self.rank + shift) % self.size, (self.rank - shift) % self.size
            sizes = [[own.nbytes * (n == peer) for n in range(self.size)] for peer in (source, to)]
            tensors = _bytes_of(arrived), _bytes_of(parts[to].cpu())
            options = self._patient(dist.AllToAllOptions())
            self._under_way.append(self._gloo.alltoall_base(*tensors, *sizes, options))
            self._wait()
            own.add_(arrived.to(own.device))

    def all_gather(self, value: T, *, only_at_first: bool = False) -> list[T]:
        own, counts = _encode(value), torch.zeros(self.size, dtype=torch.int64, device="cpu")
        counts[self.rank] = len(own)
        self.all_reduce(counts)  # A message that is larger than expected would kill its receiver.
        sizes = counts.tolist()
        own = torch.nn.functional.pad(own, (0, max(sizes) - len(own)))
        rooms = [torch.empty_like(own) for _ in sizes if not (only_at_first and self.rank)]
        if only_at_first:
            options = self._patient(dist.GatherOptions())
            self._under_way.append(self._gloo.gather([rooms] if rooms else [], [own], options))
        else:
            options = self._patient(dist.distributed_c10d.AllgatherOptions())
            self._under_way.append(self._gloo.allgather([rooms], [own], options))
        self._wait()
        return [_decode(room[:size], value) for room, size in zip(rooms, sizes, strict=False)]

    def broadcast(self, value: T) -> T:
        data = _encode(None if self.rank else value)
        size = torch.tensor([0 if self.rank else len(data)], device="cpu")
        self.all_reduce(size)
        data = data.new_empty(int(size)) if self.rank else data
        self.broadcast_tensor(data)
        return _decode(data, value) if self.rank else value

    def tell_of_a_failure(self) -> None:
        if (failure := self._supervisor.failure) is not None and self.is_open:
            with suppress(RuntimeError):
                self._store.compare_set("failure", "", f"rank {self.rank} failed: {failure!r}")

    def explain(self, error: BaseException) -> BaseException:
        """gloo says only that a connection has broken, when a peer leaves torch's own group."""
        if type(error) is not RuntimeError or not _BROKEN_CONNECTION.search(str(error)):
            return error
        lost = self._lost()
        lost.__notes__ = list(getattr(error, "__notes__", ()))
        # Its traceback is kept as text, since the frames would hold the group's sockets open.
        error.__notes__ = ["".join(traceback.format_tb(error.__traceback__))]
        lost.__cause__ = error.with_traceback(None)
        return lost

    def abort_nccl(self) -> None:
        """End the kernels that wait for a peer, which would hold up every wait for the device."""
        if (nccl := self._nccl) is not None:
            self._nccl = None
            nccl.abort()

    def close(self) -> None:
        self.tell_of_a_failure()
        if self._supervisor.aborted:
            break_off(self._gloo)
        if self._nccl is not None:
            self._nccl.abort() if self._supervisor.aborted else self._nccl.shutdown()
        self._under_way.clear()
        self._gloo = self._nccl = self._store = None

    def _goes_by_nccl(self, tensor: Tensor) -> bool:
        return tensor.is_cuda and self._nccl is not None

    def _start_on_nccl(self, start: Callable[[Any], Any]) -> None:
        self._on_nccl = start(self._nccl)
        self._on_nccl.wait()  # That has this thread's stream wait, and not the thread.

    def _wait(self) -> None:
        began, works = time.monotonic(), self._under_way
        try:
            while works:
                if works[0].is_completed():
                    works.popleft().wait()
                    continue
                self._check_patience(began)
                with suppress(RuntimeError):
                    works[0].wait(_PULSE)
        except RuntimeError as error:
            raise self._lost() from error

    def _lost(self) -> WorkerError:
        why, store = "another one was killed or cancelled, or has stopped answering", self._store
        with suppress(RuntimeError):
            if store is not None and store.check(["failure"]):
                why = store.get("failure").decode()
        return WorkerError(f"rank {self.rank} lost the job's other processes: {why}")

    def _check_patience(self, began: float) -> None:
        """A cancelled run gives the others time for their step, and the last checkpoint."""
        supervisor = self._supervisor
        is_late = supervisor.hurried and time.monotonic() - began > _GRACES * supervisor.grace
        if supervisor.aborted or is_late:
            raise Aborted


def break_off(group: Any) -> None:
    """Close a gloo group's connections. Only a timeout ends a collective that is under way."""
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.zeros(1, device="cpu")], peer, 1).wait(timedelta(milliseconds=1))


def _bytes_of(tensor: Tensor) -> Tensor:
    """gloo knows only some dtypes."""
    return tensor.view(-1).view(torch.uint8)


def _encode(value: object) -> Tensor:
    torch.save(map_leaves(value, _to_the_host), file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def _to_the_host(leaf: object) -> object:
    return leaf.cpu() if isinstance(leaf, Tensor) else leaf


def _decode(data: Tensor, like: object) -> Any:
    try:
        return torch.load(io.BytesIO(data.numpy().data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise TypeError(
            f"{describe(like)} cannot be sent to another process without unpickling; use tensors, "
            "numbers, strings, and plain dicts, lists and tuples"
        ) from None
