"""One of a replica's optimizers, with its scheduler and the loss scale that float16 needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..batch import copy_batch
from ..callables import accepts
from ..checkpoints.settings import override_warning, read_settings
from ..runtime.randomness import RandomStream
from .draws import Draws
from .gradients import Gradients
from .groups import Groups, load_exactly
from .rate import Rate
from .recipe import Name, Recipe, make_scheduler, setting_for, steps_by_epoch
from .schedule import Schedule
from .stepping import Stepper


class Shared(NamedTuple):
    """What the replicas of a process share for one optimizer, and which `replica` this is."""

    replica: int
    rate: Rate
    applies: list[int]
    """How often each has applied gradients with it, skipped times included."""
    pace: Callable[[], int] | None
    """Where the schedule is, if the replicas are independent."""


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
    """Turns gradients into new weights."""

    def __init__(
        self,
        recipe: Recipe,
        name: Name,
        model: nn.Module,
        optimizer: Optimizer,
        gradients: Gradients,
        random: RandomStream,
        shared: Shared,
    ) -> None:
        self.name, self.optimizer, self.gradients = name, optimizer, gradients
        self.schedule = Schedule(
            make_scheduler(recipe, name, optimizer), shared.pace, steps_by_epoch(recipe, name)
        )
        self.loss_scale = LossScale() if recipe.autocast is torch.float16 else None
        self.nonfinite_series = 0
        """How many of its steps in a row have not been finite."""
        self.needs_a_closure = not accepts(type(optimizer).step, optimizer)
        self.shared = shared
        self.norm: Tensor | None = None
        """That of the gradients that are about to be applied, if they are to be clipped."""
        self.clip_norm: float | None = setting_for(recipe.clip_norm, name)
        self._groups = Groups(model, optimizer)
        scheduled = self.schedule.state_dict()["scheduler"]
        self._settings = read_settings(optimizer.param_groups, scheduled)
        self._step_optimizer = Stepper(optimizer)
        # torch's own optimizers draw no random numbers, so they need not wait for the generator.
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        self._random = None if is_torchs else random

    def step(self) -> None:
        """Clip the gradients, step the optimizer at the rate that is in force, and schedule."""
        if self.norm is not None:
            self._clip()
        if self._random is None:
            self.shared.rate.step(self.shared.replica, self._step_optimizer)
        else:
            with self._random:
                self.shared.rate.step(self.shared.replica, self._step_optimizer)
        self.schedule.advance()

    def step_with(self, evaluate: Callable[[], float]) -> None:
        """The same for an optimizer that has the loss and gradients computed as often as it likes.

        If `evaluate` raises, the parameters and the optimizer's state are put back as they were.
        """
        draws, optimizer = Draws(self._random), self.optimizer

        def closure() -> Tensor:
            draws.leave()
            loss = evaluate()
            self._clip()
            draws.enter()
            return torch.tensor(loss, dtype=torch.float64, device="cpu")

        held = [p for group in optimizer.param_groups for p in group["params"] if not is_lazy(p)]
        weights = [parameter.detach().clone() for parameter in held]
        state = copy_batch(optimizer.state_dict())
        try:
            draws.enter()
            self.shared.rate.step(self.shared.replica, partial(optimizer.step, closure))
        except BaseException:
            for parameter, before in zip(held, weights, strict=True):
                parameter.detach().copy_(before)
            load_exactly(optimizer, state)
            raise
        finally:
            draws.leave()
        self.schedule.advance()

    def note_finite(self, is_finite: bool) -> None:
        if self.loss_scale is not None:
            self.loss_scale.update(is_finite)
        self.nonfinite_series = 0 if is_finite else self.nonfinite_series + 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "form": self._form(),
            "nonfinite_series": self.nonfinite_series,
            "applies": self.shared.applies[self.shared.replica],
            "optimizer": self.optimizer.state_dict(),
            "groups": self._groups.state_dict(),
            "settings": self._settings,
            **self.schedule.state_dict(),
            "loss_scale": self.loss_scale and vars(self.loss_scale),
        }

    def misfits(self, state: dict[str, Any]) -> list[str]:
        """Why a saved state is not for this optimizer and scheduler."""
        theirs, ours = dict(state["form"]), self._form()
        for form in (theirs, ours):  # The names in the groups say more than their sizes.
            form["optimizer"] = form["optimizer"].rpartition(" with groups")[0]
        faults = [f"its {k} is {theirs[k]}, not {ours[k]}" for k in ours if theirs[k] != ours[k]]
        return faults or self._groups.misfits(state["groups"], state["optimizer"])

    def load_state_dict(self, state: dict[str, Any]) -> str | None:
        """Returns a warning if the saved settings override the recipe's."""
        warning = override_warning(state["settings"], self._settings)
        self._settings |= state["settings"]
        self._groups.load_state_dict(state["groups"], state["optimizer"])
        self.schedule.load_state_dict(state)
        if self.loss_scale is not None and state["loss_scale"] is not None:
            self.loss_scale = LossScale(**state["loss_scale"])
        self.nonfinite_series = state["nonfinite_series"]
        self.shared.applies[self.shared.replica] = state["applies"]
        return warning

    def why_no_rollback(self, state: dict[str, Any]) -> list[str]:
        theirs, ours = (form["optimizer"] for form in (state["form"], self._form()))
        if "param_groups" in state["optimizer"]:  # It is matched by name.
            theirs, ours = (form.rpartition(" with groups")[0] for form in (theirs, ours))
        return [] if theirs == ours else [f"its optimizer is {theirs}, not {ours}"]

    def roll_back(self, state: dict[str, Any] | None) -> None:
        """Take up a saved optimizer's state, or none, and keep the rates where they are."""
        optimizer = self.optimizer
        rates: list[dict[str, Any]] = [
            {k: g[k] for k in ("lr", "initial_lr") if k in g} for g in optimizer.param_groups
        ]
        if state is None:
            optimizer.state.clear()
        elif "param_groups" in state["optimizer"]:
            self._groups.roll_back(state["groups"], state["optimizer"])
        else:
            load_exactly(optimizer, state["optimizer"])
        for group, own in zip(optimizer.param_groups, rates, strict=True):
            group.update(own)
        self.nonfinite_series = 0

    def _clip(self) -> None:
        if self.clip_norm is not None and self.norm is not None:
            self.gradients.clip(self.clip_norm, self.norm)

    def _form(self) -> dict[str, str]:
        stages = getattr(self.optimizer, "defaults", {}).get("stages")
        kind = type(self.optimizer).__name__ + (f"({stages})" if stages else "")
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        scheduler, by_epoch = self.schedule.scheduler, " by epoch" * self.schedule.by_epoch
        return {
            "optimizer": f"{kind} with groups of {sizes} parameters",
            "scheduler": type(scheduler).__name__ + by_epoch if scheduler else "absent",
        }
