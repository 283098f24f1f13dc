"""A place in the data, and how each kind of source gets back to it."""

import copy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .samplers import restore_parts, save_parts
from .sources import Source


@dataclass
class Bookmark:
    """An epoch is replayed from its opening up to `batches`, unless the source has a state."""

    batches: int = 0
    random: Tensor | None = None
    """The generator's state just before the source was opened."""
    samplers: dict[str, Any] = field(default_factory=dict)
    """What its samplers and datasets kept for themselves, just before it was opened."""
    state: Any = None
    """The source's own state_dict(), after the last batch that was dealt."""
    random_after: Tensor | None = None
    """The state of a seeded run's generator that goes with `state`."""
    last_batch: str | None = None
    """A digest of the last batch that was dealt, which a replay has to arrive at."""


def mark(source: Source) -> Bookmark:
    """The place of a source that is not being read."""
    samplers = {} if source.is_async else save_parts(source.batches)
    return Bookmark(samplers=samplers, state=state_of(source))


def state_of(source: Source) -> Any:
    stateful: Any = source.batches
    return copy.deepcopy(stateful.state_dict()) if source.has_state else None


def rewind(source: Source, bookmark: Bookmark, in_epoch: bool) -> None:
    restore_parts(source.batches, bookmark.samplers, in_epoch)
    source.was_rewound = True
    stateful: Any = source.batches
    if source.has_state and bookmark.state is not None:
        stateful.load_state_dict(copy.deepcopy(bookmark.state))


def why_inexact(source: Source) -> str | None:
    """What may keep a resumed run from seeing the batches of an unbroken one."""
    if source.is_indexed and getattr(source.batches, "persistent_workers", False):
        return (
            "its persistent workers keep random states of their own; set persistent_workers=False"
        )
    if source.is_indexed and not getattr(source.batches, "in_order", True):
        return "its batches come in no fixed order; set in_order=True"
    if not source.is_stream or source.has_state or source.is_one_shot:
        return None
    how = "it goes on from where it is" if source.is_async else "the epoch's batches are skipped"
    return f"it has no state_dict() and load_state_dict(), so {how}"
