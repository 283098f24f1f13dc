"""How an update function and its passes take up a replica's random stream."""

from contextlib import AbstractContextManager
from time import perf_counter

from ..runtime.randomness import RandomStream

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
    """Wraps the passes of a seeded replica that has others beside it. Long ones take no lock."""

    def __init__(self, random: RandomStream) -> None:
        self._random = random
        self._began = self._took = 0.0

    def __enter__(self) -> None:
        self._random.enter(aside=self._random.may_go_aside and self._took >= _LONG)
        self._began = perf_counter()

    def __exit__(self, *error: object) -> None:
        self._took = perf_counter() - self._began
        self._random.__exit__(*error)
