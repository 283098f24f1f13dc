"""A replica's place in the learning-rate schedule."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler


class Schedule:
    """Moves one step for each applied update or, given a `pace`, to wherever that says.

    Independent replicas have a pace: by their own counts, a fast one would run off the end of
    the schedule while a slow one was still warming up.
    """

    def __init__(self, scheduler: LRScheduler | None) -> None:
        self.scheduler = scheduler
        self.pace: Callable[[], int] | None = None
        self.step = 0
        self._head_start = 0

    def advance(self) -> None:
        if self.pace is None and self.scheduler is None:
            self.step += 1
        else:
            self._move_to(self.step + 1 if self.pace is None else self._head_start + self.pace())

    def jump_to(self, step: int) -> None:
        if step > self.step:
            self._head_start += step - self.step
            if self.scheduler is not None:  # Or it would warn that no update has been made yet.
                vars(self.scheduler.optimizer)["_opt_called"] = True
            self._move_to(step)

    def state_dict(self) -> dict[str, Any]:
        own = {} if self.scheduler is None else self.scheduler.state_dict()
        return {
            # The recipe makes a scheduler's functions again.
            "scheduler": {name: value for name, value in own.items() if not callable(value)},
            "schedule": [self.step, self._head_start],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        self.step, self._head_start = state.get("schedule", (state["step"], 0))

    def _move_to(self, step: int) -> None:
        if self.scheduler is not None:
            # OneCycleLR raises past its end, which is no fault of a replica that follows others.
            follows = self._head_start or self.pace
            last = getattr(self.scheduler, "total_steps", math.inf) - 1 if follows else math.inf
            for _ in range(self.step, int(min(step, last))):
                self.scheduler.step()
            for group in self.scheduler.optimizer.param_groups if follows else ():
                if group["lr"] < 0:  # A linear decay, past its end.
                    group["lr"] *= 0
        self.step = max(self.step, step)
