"""Which rows of which parts an epoch has trained on, whichever processes had those parts."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Trained: TypeAlias = dict[int, Any]
"""By a part's number among all the parts: None for all of it, or its `rows` and a bit for each."""


def finished(trained: Trained, number: int) -> bool:
    return number in trained and trained[number] is None


def as_mask(trained: Trained, spans: dict[int, slice], length: int) -> Tensor | None:
    """The trained rows of a dataset in which the parts lie at `spans`, if there are any."""
    mask = None
    for number in spans.keys() & trained.keys():
        mask = torch.zeros(length, dtype=torch.bool) if mask is None else mask
        part = mask[spans[number]]
        if (entry := trained[number]) is None:
            part.fill_(True)
        elif entry["rows"] == len(part):  # If not, these are other rows.
            part.copy_(torch.from_numpy(np.unpackbits(entry["bits"].numpy(), count=len(part))))
    return mask


def add(
    before: Trained, whole: Iterable[int], spans: dict[int, slice], length: int, rows: Tensor
) -> Trained:
    """With the `whole` parts too, and those `rows` of a dataset in which parts lie at `spans`."""
    mask = as_mask(before, spans, length)
    mask = torch.zeros(length, dtype=torch.bool) if mask is None else mask
    mask[rows] = True
    parts = {number: _pack(mask[span]) for number, span in spans.items()}
    return before | parts | dict.fromkeys(whole)


def merge(shares: Sequence[Trained]) -> Trained:
    """Only the process that has a part adds to its entry, so that one's has the most rows."""
    numbers = {number for share in shares for number in share}
    return {n: max((share[n] for share in shares if n in share), key=_count) for n in numbers}


def _count(entry: Any) -> float:
    return np.inf if entry is None else int(np.unpackbits(entry["bits"].numpy()).sum())


def _pack(mask: Tensor) -> Any:
    if mask.all():
        return None
    return {"rows": len(mask), "bits": torch.from_numpy(np.packbits(mask.numpy()))}
