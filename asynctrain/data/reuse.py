"""Finding out whether an async source yields each batch in memory of its own."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batch import copy_batch, map_tensors


class ReuseCheck:
    """An async source's batches are copied on a thread, which adds half to a small step's time.

    So copying stops once `window` batches, as many as a run holds at a time, lay side by side.
    """

    def __init__(self) -> None:
        self.has_own_memory = False
        self._held: list[Tensor] | None = []
        self._batches = 0

    def look_at(self, batch: Any, window: int) -> None:
        """On a worker thread. Holding the batches keeps their addresses from being given again."""
        if self._held is None:
            return
        self._held = held = self._held + _dense_tensors(batch)
        self._batches += 1
        if self._batches >= window:
            spans = sorted(map(_span, held))
            self.has_own_memory = all(end <= start for (_, end), (start, _) in pairwise(spans))
            self._held = None

    def forget(self) -> None:
        """Let go of the batches of a pass that has ended before the matter was settled."""
        if self._held is not None:
            self._held, self._batches = [], 0


def _dense_tensors(batch: Any) -> list[Tensor]:
    """Fields that overlap, such as tokens and the same tokens shifted, count as reuse."""
    found: list[Tensor] = []

    def note(array: Any) -> Any:
        is_reversed = isinstance(array, np.ndarray) and min(array.strides, default=0) < 0
        whole = map_tensors(array.base if is_reversed else array, only_read=True)
        if isinstance(whole, Tensor) and whole.layout is torch.strided and not whole.is_nested:
            found.extend([whole] if whole.numel() else [])
        return array

    copy_batch(batch, note)
    return found


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
