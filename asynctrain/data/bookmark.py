"""A place in the data, and how each kind of source gets back to it."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .sources import Source


@dataclass
class Bookmark:
    """An epoch is replayed from its opening up to `batches`, unless the source has a state."""

    batches: int = 0
    random: Tensor | None = None
    """The generator's state just before the source was opened."""
    samplers: dict[str, Any] = field(default_factory=dict)
    """What a DataLoader and its samplers kept for themselves, just before it was opened."""
    state: Any = None
    """The source's own state_dict(), after the last batch that was dealt."""


def mark(source: Source) -> Bookmark:
    """The place of a source that is not being read."""
    samplers: dict[str, Any] = {}
    for name, part in _parts(source).items():
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            samplers[f"{name}.generator"] = generator.get_state()
        if hasattr(part, "set_epoch") and isinstance(getattr(part, "epoch", None), int):
            samplers[f"{name}.epoch"] = part.epoch
    return Bookmark(samplers=samplers, state=state_of(source))


def state_of(source: Source) -> Any:
    stateful: Any = source.batches
    return copy.deepcopy(stateful.state_dict()) if source.has_state else None


def rewind(source: Source, bookmark: Bookmark) -> None:
    for name, part in _parts(source).items():
        state, generator = bookmark.samplers.get(f"{name}.generator"), getattr(part, "generator", 0)
        if state is not None and isinstance(generator, torch.Generator):
            generator.set_state(state)
        if f"{name}.epoch" in bookmark.samplers and hasattr(part, "set_epoch"):
            part.set_epoch(bookmark.samplers[f"{name}.epoch"])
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


def _parts(source: Source) -> dict[str, Any]:
    loader = source.batches
    if not isinstance(loader, DataLoader):
        return {}
    return {
        "loader": loader,
        "sampler": loader.sampler,
        "batch_sampler": loader.batch_sampler,
        "batch_sampler.sampler": getattr(loader.batch_sampler, "sampler", None),
    }
