"""The newest snapshot, and taking a newer one when that is too old."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ..models.copying import copy_model
from ..models.mirror import Mirror
from ..models.snapshot import Snapshot
from ..training.recipe import training_function
from .forward import Forward
from .looks import Live, Look


@dataclass(eq=False)
class Entry:
    snapshot: Snapshot
    mirror: Mirror | None = None
    """It is dropped as soon as users' code has seen the model, which is then never written to."""
    is_current: bool = True
    """False once a hook may have given its step other weights."""


class Store:
    """Keeps the snapshot before the newest too, if its memory can be used for the next."""

    def __init__(self, forward: Forward, look: Callable[[Look[Any]], Awaitable[Any]]) -> None:
        self.latest: Entry | None = None
        self.in_use: Entry | None = None
        self._spare: Entry | None = None
        self._forward, self._look = forward, look
        self._taking = asyncio.Lock()

    async def newest(self, oldest: int, is_private: bool) -> Entry:
        """One of step `oldest` or later. Unless it `is_private`, users' code is going to see it."""
        if (entry := self._fresh(oldest)) is None:
            async with self._taking:  # Those who have queued will find the first one's copy.
                entry = self._fresh(oldest) or await self._look(
                    lambda live: self.take(live, is_private)
                )
        if not is_private:
            entry.mirror = None
        return entry

    def outdate(self) -> None:
        if self.latest is not None:
            self.latest.is_current = False

    def clear(self) -> None:
        self.latest = self._spare = None

    def _fresh(self, oldest: int) -> Entry | None:
        entry = self.latest
        return entry if entry and entry.is_current and entry.snapshot.step >= oldest else None

    def take(self, live: Live, is_private: bool = False) -> Entry:
        """A look that makes a new snapshot the latest."""
        spare, self._spare = self._spare, None
        mirror = None if spare is None or spare is self.in_use else spare.mirror
        if spare is not None and mirror is not None and mirror.refresh(live.model):
            model = spare.snapshot.model
        else:
            del spare, mirror  # Before its successor takes memory.
            function = training_function(self._forward.setup.recipe)
            model = copy_model(live.model, "snapshot", function).model
            self._forward.enter_eval_mode(model, live.step)
            mirror = Mirror.of(live.model, model) if is_private else None
        entry = Entry(Snapshot(model=model, step=live.step, revision=live.revision), mirror)
        before, self.latest = self.latest, entry
        self._spare = before if before and before.mirror else None
        return entry
