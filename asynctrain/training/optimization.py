"""A replica's optimizer, with its scheduler and the loss scale that float16 needs."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..models.members import Members
from ..runtime.randomness import RandomStream
from .gradients import Gradients
from .groups import Groups
from .recipe import Recipe, make_optimizer
from .schedule import Schedule
from .settings import infer_settings, override_warning, read_settings
from .stepping import Stepper


@dataclass
class LossScale:
    """GradScaler's rule, kept on the host: the finite check has already paid for the sync."""

    value: float = 65536.0
    good_updates: int = 0

    def update(self, finite: bool) -> None:
        self.good_updates = self.good_updates + 1 if finite else 0
        if not finite:
            self.value = max(self.value / 2, 2.0**-24)
        elif self.good_updates == 2000:
            self.value, self.good_updates = min(self.value * 2, 2.0**100), 0


class Optimization:
    """Turns gradients into new weights. `pace` is for the schedule of an independent replica."""

    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module,
        members: Members,
        random: RandomStream,
        pace: Callable[[], int] | None,
    ) -> None:
        self.optimizer, scheduler = make_optimizer(recipe, model)
        self.schedule = Schedule(scheduler, pace)
        self.gradients = Gradients(members, self.optimizer)
        self.loss_scale = LossScale() if recipe.autocast is torch.float16 else None
        self.nonfinite_series = 0
        """How many updates in a row have not been finite."""
        self._clip_norm = recipe.clip_norm
        self._groups = Groups(model, self.optimizer)
        scheduled = self.schedule.state_dict()["scheduler"]
        self._settings = read_settings(self.optimizer.param_groups, scheduled)
        self._step_optimizer = Stepper(self.optimizer)
        # torch's own optimizers draw no random numbers, so they need not wait for the generator.
        is_torchs = type(self.optimizer).__module__.startswith("torch.optim.")
        self._random = nullcontext() if is_torchs else random

    def step(self, at_the_right_rate: Callable[[Callable[[], object]], None]) -> None:
        """Clip the gradients, step the optimizer through `at_the_right_rate`, and then schedule."""
        if self._clip_norm is not None:
            self.gradients.clip(self._clip_norm)
        with self._random:
            at_the_right_rate(self._step_optimizer)
        self.schedule.advance()

    def note_finite(self, is_finite: bool) -> None:
        if self.loss_scale is not None:
            self.loss_scale.update(is_finite)
        self.nonfinite_series = 0 if is_finite else self.nonfinite_series + 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "form": self._form(),
            "nonfinite_series": self.nonfinite_series,
            "optimizer": self.optimizer.state_dict(),
            "groups": self._groups.state_dict(),
            "settings": self._settings,
            **self.schedule.state_dict(),
            "loss_scale": self.loss_scale and vars(self.loss_scale),
        }

    def misfits(self, state: dict[str, Any]) -> list[str]:
        """Why a saved state is not for this optimizer and scheduler."""
        theirs, ours = dict(state["form"]), self._form()
        if state["groups"]:  # Their names say more than their sizes.
            for form in (theirs, ours):
                form["optimizer"] = form["optimizer"].rpartition(" with groups")[0]
        faults = [f"its {k} is {theirs[k]}, not {ours[k]}" for k in ours if theirs[k] != ours[k]]
        return faults or (
            self._groups.misfits(state["groups"], state["optimizer"]) if state["groups"] else []
        )

    def load_state_dict(self, state: dict[str, Any]) -> str | None:
        """Returns a warning if the saved settings override the recipe's."""
        settings = state["settings"] or infer_settings(state, self.schedule.scheduler)
        warning = override_warning(settings, self._settings)
        self._settings |= settings
        if state["groups"]:
            self._groups.load_state_dict(state["groups"], state["optimizer"])
        else:
            self.optimizer.load_state_dict(state["optimizer"])
        self.schedule.load_state_dict(state)
        if self.loss_scale is not None and state["loss_scale"] is not None:
            self.loss_scale = LossScale(**state["loss_scale"])
        self.nonfinite_series = state["nonfinite_series"]
        return warning

    def _form(self) -> dict[str, str]:
        stages = getattr(self.optimizer, "defaults", {}).get("stages")
        kind = type(self.optimizer).__name__ + (f"({stages})" if stages else "")
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        scheduler = self.schedule.scheduler
        return {
            "optimizer": f"{kind} with groups of {sizes} parameters",
            "scheduler": type(scheduler).__name__ if scheduler else "absent",
        }
