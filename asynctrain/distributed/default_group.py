"""torch's default process group, which streams, SyncBatchNorm and torchmetrics look for.

If the program has not made one, the runs of a job share one for as long as any of them lasts.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from ..errors import Aborted

_mutex = threading.Lock()
_users: set[object] = set()


def is_the_programs() -> bool:
    with _mutex:
        return dist.is_initialized() and not _users


def join(
    user: object,
    backends: str,
    store: "dist.Store",
    place: tuple[int, int],
    any_of: Callable[[object], list[bool]],
    gives_up: Callable[[], bool],
) -> None:
    """All processes call this together, one run at a time. `place` is the rank and the size."""
    with _mutex:
        if is_there := dist.is_initialized() or bool(_users):
            _users.update([user] if _users else [])
    if not any_of(not is_there)[0]:
        return
    leave(user)
    while _users:  # An earlier run has ended in another process, and so is about to end here.
        if gives_up():
            raise Aborted
        time.sleep(0.005)
    with _mutex:
        hook, (rank, size) = sys.excepthook, place
        dist.init_process_group(backends, store=store, rank=rank, world_size=size)
        sys.excepthook = hook  # torch would wrap it once more for each run.
        _users.add(user)


@contextmanager
def hidden(user: object) -> Iterator[None]:
    """For code that runs in one process alone, and would wait for ever for the others."""
    with _mutex:
        if (group := held_only_by(user)) is not None:
            dist.group.WORLD = None
    try:
        yield
    finally:
        if group is not None:
            dist.group.WORLD = group


def held_only_by(user: object) -> "dist.ProcessGroup | None":
    return dist.group.WORLD if _users == {user} else None


def leave(user: object) -> None:
    with _mutex:
        if _users == {user} and dist.is_initialized():
            dist.destroy_process_group()
        _users.discard(user)
