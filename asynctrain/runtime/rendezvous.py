"""Finding the other processes of a distributed job, through torch's store."""

import functools
import hashlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from ..errors import Aborted, WorkerError

_JOIN_SECONDS = 300
_one_at_a_time = threading.Lock()


class Seat(NamedTuple):
    """A process's place in its job, and among the job's processes on its machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0


def find_seat() -> Seat:
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    elif missing := [name for name in names if name not in os.environ]:
        raise ValueError(
            f"distributed=True needs a job to join, and {missing[0]} is not set. Start the script "
            "with `torchrun --nproc-per-node 2 script.py`, or call init_process_group first"
        )
    else:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return Seat(rank, size, int(os.environ.get("LOCAL_RANK", rank)))


def meet(seat: Seat, give_up: Callable[[], bool]) -> "dist.Store":
    """Wait for every process, and return a part of the store that is this run's alone.

    The store outlives runs and restarts, so its keys may be stale. Each process therefore signs a
    roll of fresh names, and the run's part is named after the roll that all have signed.
    """
    deadline = time.monotonic() + _JOIN_SECONDS

    def pause(awaited: str) -> None:
        if give_up():
            raise Aborted
        if time.monotonic() > deadline:
            raise WorkerError(
                f"rank {seat.rank} waited {_JOIN_SECONDS} s for {awaited}. Every process has to "
                "make the same calls of fit, open_run and evaluate, in the same order"
            )
        time.sleep(0.01)

    with _one_at_a_time:
        store = dist.PrefixStore("asynctrain", _connect(seat, pause))
        names = [f"name/{rank}" for rank in range(seat.size)]
        store.set(names[seat.rank], secrets.token_hex(8))
        while True:
            if store.check(names):
                roll = hashlib.sha256(b"".join(store.multi_get(names))).hexdigest()[:16]
                signatures = [f"{roll}/signed/{rank}" for rank in range(seat.size)]
                store.set(signatures[seat.rank], "")
                if store.check(signatures):
                    return dist.PrefixStore(roll, store)
            pause("the other processes")


def _connect(seat: Seat, pause: Callable[[str], None]) -> "dist.Store":
    if dist.is_initialized() and dist.group.WORLD is not None:
        return dist.group.WORLD.get_group_store()
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if seat.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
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
