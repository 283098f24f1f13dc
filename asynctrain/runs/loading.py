"""A run's share of its sources, and loading the `Partitions` among them before any is read."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ..data.arrays import Arrays, share_of
from ..data.feed import Feed, prepare
from ..data.partitions import Partitions
from ..data.preparation import Role, Site
from ..data.sources import Batches, Source
from ..runtime.rendezvous import Seat
from ..runtime.supervisor import Supervisor
from ..runtime.team import Team


def for_one_run(batches: Batches, role: Role, seat: Seat, is_divided: bool = True) -> Batches:
    """This process's share of Arrays or Partitions. If they are not divided, rank 0 has all."""
    share = slice(seat.rank, None, seat.size) if is_divided else slice(0 if seat.rank else None)
    if isinstance(batches, Arrays) and seat.size > 1:
        return share_of(batches, share, may_shuffle=role == "training")
    if isinstance(batches, Partitions):
        return Feed(replace(batches, parts=batches.parts[share]), role)
    return batches


async def load_partitions(
    sources: list[Source],
    supervisor: Supervisor,
    team: Team,
    wait: Callable[[Callable[[], bool]], Awaitable[object]],
    announce: Callable[[object], None] = lambda event: None,
) -> None:
    """Get those of `sources` that are Partitions ready to be read, unless `wait` gives up."""
    site = Site(supervisor, asyncio.get_running_loop(), announce)
    await prepare([source.feed for source in sources if source.feed], site, wait)
    for source in sources:
        if source.feed and all(await team.gather(source.feed.is_empty)):
            raise source.emptiness()
