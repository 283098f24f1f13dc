"""What each replica and worker of a run spends its time on."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

COMPUTING, DATA, SYNC, VALIDATION, SAVING = "computing", "data", "sync", "validation", "saving"
WORKER, PLAYING, WAITING = "rollout worker", "playing", "waiting for the learner"


class Clock(dict[str, "Track"]):
    """A run's tracks by name, made when first used."""

    def __init__(self) -> None:
        self.listener: Callable[[str, str, float, float], None] | None = None
        """Told of each finished stretch: its track, its activity, its start and its length."""

    def __missing__(self, name: str) -> "Track":
        return self.setdefault(name, Track(name, self))


class Track:
    """Does one thing at a time, so no second is counted twice. One thread uses it at a time."""

    def __init__(self, name: str, clock: Clock) -> None:
        self.seconds: defaultdict[str | None, float] = defaultdict(float)
        self._name = name
        self.clock = clock
        self._activity: str | None = None
        self._since = perf_counter()

    def switch(self, activity: str | None) -> str | None:
        """Begin `activity`, or with None nothing in particular, and return the one before."""
        before, since, now = self._activity, self._since, perf_counter()
        self._activity, self._since = activity, now
        self.seconds[before] += now - since
        if before is not None and (listener := self.clock.listener) is not None:
            listener(self._name, before, since, now - since)
        return before

    @contextmanager
    def doing(self, activity: str | None) -> Iterator[None]:
        before = self.switch(activity)
        try:
            yield
        finally:
            self.switch(before)
