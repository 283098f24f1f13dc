"""One checkpoint for a whole job, and each process's part of it, however many there are now."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..distributed.coordinator import Coordinator
from ..distributed.differences import fill_in_the_same
from ..storage import Location
from .encoding import StateCopier, thaw
from .files import Contents, read, read_newest
from .manifest import Checkpoint
from .shards import Share


class Saved(NamedTuple):
    checkpoint: Checkpoint
    ranks: list[Contents]
    """This process's own part or, if the job had another number of processes, all of theirs."""
    is_resized: bool


def add_other_ranks(coordinator: Coordinator, frozen: Contents) -> Contents:
    """On rank 0, add the other ranks' parts, less the tensors that equal rank 0's, as most do."""
    if frozen.state is None:
        return frozen
    others = coordinator.gather_differences({"weights": frozen.weights, "state": frozen.state})
    return frozen._replace(state=frozen.state | {"ranks": others}) if others else frozen


def read_own(
    coordinator: Coordinator, path: Location, warn: Callable[[str], object], share: Share | None
) -> Saved | None:
    """What this process needs of the checkpoint `path`, or of the newest whole one in it.

    The processes of a sharded job each read their `share`. Otherwise rank 0 alone reads, so that no
    disk need be shared.
    """
    channel, rank = coordinator.control, coordinator.rank
    if share is not None:
        found = read_newest(path, warn, partial(read, share=share), channel)
    else:
        found = None if rank else read_newest(path, warn)
    others = found[1].state.pop("ranks", []) if found and found[1].state else []
    is_resized = channel.broadcast(len(others) + 1 != coordinator.size)
    if share is None and coordinator.needs_consensus:
        found, others = _scatter(coordinator, found, others, is_resized)
    if found is None:
        return None
    parts = [None, *others] if is_resized else [others[rank - 1] if rank else None]
    return Saved(found[0], [_of_a_rank(found[1], part) for part in parts], is_resized)


def of_every_rank(contents: Contents) -> list[Contents]:
    others = contents.state.pop("ranks", []) if contents.state else []
    return [_of_a_rank(contents, part) for part in (None, *others)]


def _of_a_rank(first: Contents, differences: dict[str, Any] | None) -> Contents:
    return first._replace(**fill_in_the_same(differences or {}, first._asdict()))


def _scatter(
    coordinator: Coordinator,
    found: tuple[Checkpoint, Contents] | None,
    others: list[Any],
    to_all: bool,
) -> tuple[tuple[Checkpoint, Contents] | None, list[Any]]:
    """Give every process rank 0's part, and how its own differs or, `to_all`, how each does."""
    channel, rank = coordinator.control, coordinator.rank

    def send(part: Any) -> Any:
        sent = channel.broadcast(part and StateCopier().freeze(part))
        return thaw(sent) if rank else part

    first = send(found and {"checkpoint": vars(found[0]), **found[1]._asdict()})
    if first is None:
        return None, []
    kept = []
    for index in range(channel.broadcast(len(others))):
        part = send(None if rank else others.pop(0))
        kept.append(part if to_all or index + 1 == rank else None)
    return (Checkpoint(**first.pop("checkpoint")), Contents(**first)), kept
