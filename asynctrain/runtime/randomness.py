"""Random streams of a run's own, on top of torch's process-wide generators.

torch has no generator per thread. A seeded stream therefore swaps its state into the global
generators while it holds `_TURNS` alone; unseeded ones draw from them as they are, and share it.
"""

import hashlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from torch import Tensor

from ..errors import Aborted
from ..signals import ThreadBell


def derive_seed(seed: int | None, *labels: object) -> int | None:
    """A seed for one part of a run, unrelated to those of its other parts."""
    if seed is None:
        return None
    return int.from_bytes(hashlib.blake2b(repr((seed, *labels)).encode(), digest_size=7).digest())


class _Turns:
    """A first-come lock, held shared or alone, whose wait can be given up."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._holders: dict[object, bool] = {}
        self._queue: deque[tuple[object, bool, ThreadBell]] = deque()

    def acquire(self, holder: object, alone: bool, give_up: Callable[[], bool]) -> None:
        with self._mutex:
            if not self._queue and self._admits(alone):
                self._holders[holder] = alone
                return
            bell = ThreadBell()
            self._queue.append((holder, alone, bell))
        while holder not in self._holders:
            if give_up():
                self.release(holder)
                raise Aborted
            bell.wait(0.05)

    def release(self, holder: object) -> None:
        with self._mutex:
            if self._holders.pop(holder, None) is None:
                self._queue = deque(entry for entry in self._queue if entry[0] is not holder)
            while self._queue and self._admits(self._queue[0][1]):
                waiter, self._holders[waiter], bell = self._queue.popleft()
                bell.ring()

    def _admits(self, alone: bool) -> bool:
        return not self._holders or not (alone or any(self._holders.values()))


_TURNS = _Turns()


class RandomStream:
    """Enter it, on a worker thread, around code that may draw from torch's generators."""

    def __init__(
        self, seed: int | None, give_up: Callable[[], bool], device: torch.device | None = None
    ) -> None:
        self._give_up = give_up
        self._generators = [torch.default_generator]
        if device is not None and device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self.states: list[Tensor] | None = None
        if seed is not None:
            fresh = (torch.Generator(generator.device) for generator in self._generators)
            self.states = [generator.manual_seed(seed).get_state() for generator in fresh]
        self._alone = False
        self._displaced: list[Tensor] | None = None

    def __enter__(self) -> None:
        _TURNS.acquire(self, self._alone or self.states is not None, self._give_up)
        if self.states is not None:
            self._displaced = self._swap(self.states)

    def __exit__(self, *error: object) -> None:
        displaced, self._displaced = self._displaced, None
        if displaced is not None:
            self.states = self._swap(displaced)
        _TURNS.release(self)

    def abandon(self) -> None:
        """Take the turn from a thread that is stuck in it, or no other run could go on."""
        self.__exit__()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Like entering the stream, but with nobody else drawing, seeded or not."""
        before, self._alone = self._alone, True
        try:
            with self:
                yield
        finally:
            self._alone = before

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Like entering the stream, but hold it alone from the moment that a replay is prepared.

        Activation checkpointing saves the generator's state and rewinds to it in the backward
        pass. With another thread drawing, it would silently replay the wrong dropout mask.
        """
        saves_state, before = torch.get_rng_state.__code__, sys.getprofile()

        def watch(frame: FrameType, event: str, argument: object) -> None:
            if frame.f_code is saves_state:
                sys.setprofile(before)
                self._alone = True
                _TURNS.release(self)
                _TURNS.acquire(self, True, self._give_up)

        with self:
            if self.states is None:
                sys.setprofile(watch)
            try:
                yield
            finally:
                sys.setprofile(before)

    def _swap(self, states: list[Tensor]) -> list[Tensor]:
        displaced = [generator.get_state() for generator in self._generators]
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
        return displaced
