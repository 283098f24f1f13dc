"""How an update function and its passes take up a replica's random stream."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from time import perf_counter

import torch
from torch import Tensor

from ..runtime.randomness import RandomStream, hosts_cpu_state

_LONG = 0.001  # Seconds. Shorter passes would only hand the GIL back and forth.


class Draws:
    """Leave it before a sync or a hook: others wait for the generator while it is entered.

    Without a stream it does nothing. If it `probes`, it also finds code that rewinds the generator.
    """

    def __init__(self, random: RandomStream | None, probes: bool = False) -> None:
        self._random, self._probes = random, probes
        self._entered: AbstractContextManager[None] | None = None

    def enter(self) -> None:
        if (random := self._random) is not None:
            block = random.probing() if self._probes else random
            block.__enter__()
            self._entered = block

    def leave(self) -> None:
        block, self._entered = self._entered, None
        if block is not None:
            block.__exit__(None, None, None)


class SideBySide:
    """Wraps the passes of a seeded replica that has others beside it. Long ones take no lock.

    If the host's generator moves during such a pass, either the host has drawn from it, or the pass
    has by a way that cannot be routed. The next pass is probed to tell which.
    """

    def __init__(self, random: RandomStream, warn: Callable[[str, str], object]) -> None:
        self._random, self._warn = random, warn
        self._began = self._took = 0.0
        self._hosts_state: Tensor | None = None
        self._moves = 0
        self._probe: AbstractContextManager[None] | None = None

    def __enter__(self) -> None:
        if self._probe is not None:
            self._probe.__enter__()
        else:
            aside = self._random.may_go_aside and self._took >= _LONG
            self._hosts_state = hosts_cpu_state() if aside else None
            self._random.enter(aside=aside)
        self._began = perf_counter()

    def __exit__(self, *error: object) -> None:
        self._took = perf_counter() - self._began
        probe, self._probe = self._probe, None
        (probe or self._random).__exit__(None, None, None)
        if probe is not None and not self._random.may_go_aside:
            self._warn(
                "a thread or an extension has begun to draw from torch's generator during the "
                "passes, so seed= will not repeat this run. Give that code a torch.Generator of "
                "its own. The replicas take turns from now on",
                "unrouted draws",
            )
        before, self._hosts_state = self._hosts_state, None
        if before is not None and not torch.equal(before, hosts_cpu_state()):
            self._moves += 1
            if self._moves.bit_count() == 1:  # Ever more rarely, since a host may draw all along.
                self._probe = self._random.probing()
