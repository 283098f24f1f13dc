"""Loading the `Partitions` among a run's sources, before any of them is read."""

import asyncio
from collections.abc import Awaitable, Callable

from ..data.feed import Feed, prepare
from ..data.partitions import Partitions
from ..data.preparation import Role, Site
from ..data.sources import Batches, Source
from ..runtime.supervisor import Supervisor
from .isolation.caller import Caller


def for_one_run(batches: Batches, role: Role) -> Batches:
    return Feed(batches, role) if isinstance(batches, Partitions) else batches


async def load_partitions(
    sources: list[Source],
    supervisor: Supervisor,
    wait: Callable[[Callable[[], bool]], Awaitable[object]],
    announce: Callable[[object], None] = lambda event: None,
) -> None:
    """Get those of `sources` that are Partitions ready to be read, unless `wait` gives up."""
    site = Site(supervisor, asyncio.get_running_loop(), announce, Caller)
    await prepare([source.feed for source in sources if source.feed], site, wait)
    for source in sources:
        if source.feed and source.feed.is_empty:
            raise source.emptiness()
