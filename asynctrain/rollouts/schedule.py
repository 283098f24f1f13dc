"""When a rollout may start, and which ones an update takes, so that none grows too stale."""

from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Rollout:
    version: int
    batch: Any = None
    """None while it is being played."""


class Schedule:
    """A rollout of version v is due by update v + 1 + `max_staleness`.

    One starts only if it could be trained in time after all that started before it. An update takes
    the oldest finished ones, and passes a straggler only if that can still be trained in time.
    """

    def __init__(self, size: int, max_staleness: int, step: int, last_step: float) -> None:
        self.rollouts: list[Rollout] = []
        """Those that no update has taken, in the order in which they started."""
        self.step = step
        """The last update that has taken its `size` rollouts."""
        self._size, self._max_staleness, self._last_step = size, max_staleness, last_step

    def may_start(self, version: int) -> bool:
        return self._fits(len(self.rollouts), version, self.step)

    def start(self, version: int) -> Rollout:
        self.rollouts.append(rollout := Rollout(version))
        return rollout

    def next_round(self) -> list[Rollout] | None:
        """What the next update would take, or None if it has to wait."""
        chosen = [each for each in self.rollouts if each.batch is not None][: self._size]
        if len(chosen) < self._size:
            return None
        left = enumerate(self._without(chosen))
        return chosen if all(self._fits(i, r.version, self.step + 1) for i, r in left) else None

    def take(self, chosen: list[Rollout]) -> int:
        """Return the staleness of the oldest."""
        self.rollouts = self._without(chosen)
        self.step += 1
        return self.step - 1 - min(each.version for each in chosen)

    def _without(self, chosen: list[Rollout]) -> list[Rollout]:
        taken = set(chosen)
        return [each for each in self.rollouts if each not in taken]

    def _fits(self, ahead: int, version: int, step: int) -> bool:
        """Whether it is in time, if so many others are trained between update `step` and it."""
        due = min(version + 1 + self._max_staleness, self._last_step)
        return step + 1 + ahead // self._size <= due
