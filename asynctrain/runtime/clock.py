"""What each replica and worker of a run spends its time on."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Where the `total` seconds of a run went, as its first replica spent them. Print it."""

    total: float
    starting: float
    """Building the plugins and replicas, and resuming. torch's first optimizer takes seconds."""
    computing: float
    """In updates, less their hooks."""
    data: float
    """Waiting for batches, or cutting them."""
    sync: float
    """In the sync plugin's hooks, and waiting for other replicas."""
    validation: float
    """Held up by validation: copying the model, and waiting for scores."""
    saving: float
    """Held up by checkpoints: copying the state, and waiting for the disk."""
    other: float
    """Pausing, serving snapshots, and passing between the loop and the thread."""
    hooks: dict[str, float]
    """By name. For one that ran in several places, the most that a replica or worker spent."""
    background: dict[str, float]
    """How long the workers took over "validation" and "saving", whether training waited or not.

    With `Rollouts`, also a worker's mean time "playing" and "waiting for the learner".
    """

    def __str__(self) -> str:
        rows = {name: getattr(self, name) for name in ("starting", *_PARTS)}
        rows |= {f"hook {name}": seconds for name, seconds in self.hooks.items()}
        rows |= {"other": self.other}
        rows |= {f"({name}, by its worker)": s for name, s in self.background.items() if s}
        rows, width = rows | {"total": self.total}, max(map(len, rows))
        return "\n".join(
            f"{name:<{width}} {seconds:9.3f} s {seconds / self.total:6.1%}"
            for name, seconds in rows.items()
        )


_PARTS = (COMPUTING, DATA, SYNC, VALIDATION, SAVING)


def read_timings(clock: Clock, first: Track, starting: float, total: float) -> Timings:
    hooks: dict[str, float] = {}
    for track in list(clock.values()):
        for name, seconds in list(track.seconds.items()):
            if name is not None and name.startswith("hook "):
                hooks[name[5:]] = max(seconds, hooks.get(name[5:], 0.0))
    workers = [track for name, track in list(clock.items()) if name.startswith(WORKER)]
    rollouts = {
        name: sum(track.seconds[name] for track in workers) / len(workers)
        for name in ((PLAYING, WAITING) if workers else ())
    }
    return Timings(
        total=total,
        starting=starting,
        **{part: first.seconds[part] for part in _PARTS},
        other=total - starting - sum(seconds for name, seconds in first.seconds.items() if name),
        hooks=hooks,
        background={
            VALIDATION: clock["validation"].seconds[VALIDATION],
            SAVING: clock["checkpoints"].seconds[SAVING],
            **rollouts,
        },
    )
