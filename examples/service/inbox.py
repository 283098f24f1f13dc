"""The bounded queue between the route that takes samples and the run that learns from them."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

import numpy as np

BATCH_SIZE = 32


class Inbox:
    def __init__(self, capacity: int) -> None:
        self.accepted = 0
        self._capacity = capacity
        self._samples: deque[tuple[list[float], int]] = deque()
        self._changed = asyncio.Event()
        self._closed = False

    def __len__(self) -> int:
        return len(self._samples)

    def offer(self, samples: list[tuple[list[float], int]]) -> bool:
        """Take all of them, or none if they do not fit."""
        if len(self) + len(samples) > self._capacity:
            return False
        self._samples += samples
        self.accepted += len(samples)
        self._changed.set()
        return True

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def batches(self) -> AsyncIterator[tuple[np.ndarray, np.ndarray]]:
        """Whatever is waiting, up to a full batch: a lone sample is learned at once."""
        while self._samples or not self._closed:
            if not self._samples:
                self._changed.clear()
                await self._changed.wait()
                continue
            taken = [self._samples.popleft() for _ in range(min(len(self), BATCH_SIZE))]
            pixels, labels = zip(*taken, strict=True)
            yield np.array(pixels, np.float32) / 16, np.array(labels, np.int64)
