"""Finding the other processes of a distributed job, through torch's store."""

import functools
import hashlib
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import ClassVar, NamedTuple

import torch.distributed as dist

from ..errors import Aborted, WorkerError
from . import default_group

_JOIN_SECONDS = 300
_RULE = "Every process has to make the same calls of fit, open_run and evaluate, in the same order"


class Rank(NamedTuple):
    """A process's place in its job, and among the job's processes on its machine."""

    number: int = 0
    size: int = 1
    local_number: int = 0

    def share(self, is_divided: bool = True) -> slice:
        """Which batches or parts are this process's. If they are not divided, rank 0 has all."""
        if self.size == 1:
            return slice(None)
        if is_divided:
            return slice(self.number, None, self.size)
        return slice(0, 0 if self.number else None)


def find_rank() -> Rank:
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if default_group.is_the_programs():
        rank, size = dist.get_rank(), dist.get_world_size()
    elif missing := [name for name in names if name not in os.environ]:
        raise ValueError(
            f"distributed=True needs a job to join, and {missing[0]} is not set. Start the script "
            "with `torchrun --nproc-per-node 2 script.py`, or call init_process_group first"
        )
    else:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return Rank(rank, size, int(os.environ.get("LOCAL_RANK", rank)))


class JoinOrder:
    """Runs meet the other processes one at a time, in the order in which they were begun."""

    _queue: ClassVar[deque["JoinOrder"]] = deque()

    def __init__(self) -> None:
        self._queue.append(self)

    @property
    def has_come(self) -> bool:
        return self._queue[0] is self

    def end(self) -> None:
        with suppress(ValueError):
            self._queue.remove(self)


def rendezvous(rank: Rank, turn: JoinOrder, call: str, give_up: Callable[[], bool]) -> "dist.Store":
    """Wait for every process to make this `call`, and return a part of the store for it alone.

    The store outlives runs and restarts, so its keys may be stale. Each process therefore signs a
    roll of fresh names, and the run's part is named after the roll that all have signed.
    """
    deadline = time.monotonic() + _JOIN_SECONDS

    def pause(awaited: str) -> None:
        if give_up():
            raise Aborted
        if time.monotonic() > deadline:
            raise WorkerError(f"rank {rank.number} waited {_JOIN_SECONDS} s for {awaited}. {_RULE}")
        time.sleep(0.005)

    while not turn.has_come:
        pause("an earlier run to begin")
    store = dist.PrefixStore("asynctrain", _connect(rank, pause))
    keys = [f"name/{each}" for each in range(rank.size)]
    store.set(keys[rank.number], f"{call} {secrets.token_hex(8)}")
    signed: dict[str, list[bytes]] = {}
    while True:
        if store.check(keys):
            names = store.multi_get(keys)
            signed[roll := hashlib.sha256(b"".join(names)).hexdigest()[:16]] = names
            store.set(f"{roll}/signed/{rank.number}", "")
        for roll, names in signed.items():
            if store.check([f"{roll}/signed/{each}" for each in range(rank.size)]):
                if len(calls := {name.split()[0].decode() for name in names}) > 1:
                    raise WorkerError(
                        f"the ranks have called {' and '.join(sorted(calls))}. {_RULE}"
                    )
                return dist.PrefixStore(roll, store)
        pause("the other processes")


def _connect(rank: Rank, pause: Callable[[str], None]) -> "dist.Store":
    if default_group.is_the_programs() and dist.group.WORLD is not None:
        return dist.group.WORLD.get_group_store()
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank.number == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return _host(host, port)
    while True:
        try:  # The store's own retries cannot be interrupted.
            socket.create_connection((host, port), 1).close()
        except OSError:
            pause(f"the job's store at {host}:{port}")
        else:
            return dist.TCPStore(host, port, timeout=timedelta(seconds=_JOIN_SECONDS))


@functools.cache
def _host(host: str, port: int) -> "dist.Store":
    """Where no torchrun keeps the store. It stays, as others may have begun their next run."""
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, multi_tenant=True)
