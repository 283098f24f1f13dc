"""Having code draw from a replica's random stream, in between the calls that it makes to us."""

from contextlib import AbstractContextManager

from ..runtime.randomness import RandomStream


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
