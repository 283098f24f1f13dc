"""A replica's optimizers: their gradients, their schedulers, and the loss scale of float16."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import is_
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..batch import copy_batch
from ..checkpoints.optimizer_state import Groups, load_exactly, override_warning, read_settings
from ..errors import accepts
from ..models.members import Members
from ..runtime.randomness import Draws
from ..torch_compat import Stepper, can_skip_by_itself, stored_values
from .recipe import Name, make_scheduler, setting_for, steps_by_epoch
from .schedule import Rate, Schedule

if TYPE_CHECKING:
    from .replica import Replica

Pace: TypeAlias = Callable[[list[int], list[int]], int]
"""Where a schedule is, from each replica's count of updates and of steps of its optimizer."""


class Gradients:
    """Those of the parameters that `optimizers` hold and, given `members`, of the whole model's."""

    def __init__(self, members: Members | None, optimizers: list[Optimizer]) -> None:
        self.parameters: list[Tensor] = []
        self._members = members
        self._optimizers = optimizers
        self._of_the_model: dict[str, Tensor] = {}
        self._of_the_optimizers: list[Tensor] = []
        self.on_a_change: Callable[[], None] | None = None

    def refresh(self) -> None:
        """Call after users' code has run: it may have replaced a layer, or added a group."""
        of_the_model = self._of_the_model
        if self._members is not None:
            self._members.refresh()
            of_the_model = self._members.parameters
        groups = [group["params"] for each in self._optimizers for group in each.param_groups]
        held, known = list(chain.from_iterable(groups)), self._of_the_optimizers
        is_same = len(held) == len(known) and all(map(is_, held, known))
        if not is_same or of_the_model is not self._of_the_model:
            self._of_the_model, self._of_the_optimizers = of_the_model, held
            self.parameters = list(dict.fromkeys([*of_the_model.values(), *held]))
            if self.on_a_change is not None:
                self.on_a_change()

    def clear(self) -> None:
        """What `optimizer.zero_grad()` does, for the rest of the parameters too."""
        for optimizer in self._optimizers:
            if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
                break
        else:
            self.drop()  # The same, in a fifth of the time.
            return
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        for parameter in set(self._of_the_model.values()).difference(self._of_the_optimizers):
            parameter.grad = None

    def take(self) -> dict[Tensor, Tensor]:
        """Take the gradients away from their parameters, and return them by parameter."""
        taken = {p: p.grad for p in self.parameters if p.grad is not None}
        self.drop()
        return taken

    def fill_with_zeros(self) -> None:
        for parameter in self.parameters:
            if parameter.requires_grad and parameter.grad is None and not is_lazy(parameter):
                parameter.grad = torch.zeros_like(parameter)

    def drop(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def values(self) -> list[Tensor]:
        """Dense tensors that are the gradients, or their stored values, to change in place."""
        every = self.parameters
        return [stored_values(g) if g.is_sparse else g for p in every if (g := p.grad) is not None]

    def move_to_new_memory(self) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

    def scale(self, factor: float) -> None:
        if values := self.values():
            torch._foreach_mul_(values, factor)

    def norm(self) -> Tensor | None:
        """With `clip`, the arithmetic of clip_grad_norm_, which refuses sparse gradients."""
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        return self.total_norm(values) if (values := self.values()) else None

    def clip(self, max_norm: float, norm: Tensor) -> None:
        torch._foreach_mul_(self.values(), torch.clamp(max_norm / (norm + 1e-6), max=1.0))

    def total_norm(self, values: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(values)

    def backward_for_these(self, everything: "Gradients", value: Tensor) -> None:
        """Add to these gradients, and leave the rest of `everything` as it is."""
        self.refresh()
        if not _has_custom_functions(value):
            if inputs := [p for p in self.parameters if p.requires_grad and not is_lazy(p)]:
                value.backward(inputs=inputs)
            return
        everything.refresh()
        others = {p: p.grad for p in set(everything.parameters).difference(self.parameters)}
        for parameter in others:
            parameter.grad = None
        try:
            value.backward()
        finally:
            for parameter, gradient in others.items():
                parameter.grad = gradient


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
    """Turns gradients into new weights, for one optimizer of a `replica`, which it does not keep.

    If the replicas are independent, `pace` says where the schedule is.
    """

    def __init__(
        self, replica: "Replica", name: Name, gradients: Gradients, rate: Rate, pace: Pace | None
    ) -> None:
        recipe, optimizer = replica.recipe, replica.bare_optimizers[name]
        self.name, self.optimizer, self.gradients = name, optimizer, gradients
        place = pace and partial(_pace_of, pace, replica.team.steps, rate.applies, replica.index)
        self.schedule = Schedule(
            make_scheduler(recipe, name, optimizer), place, steps_by_epoch(recipe, name)
        )
        self.loss_scale = LossScale() if recipe.autocast is torch.float16 else None
        self.nonfinite_series = 0
        """How many of its steps in a row have not been finite."""
        self.needs_a_closure = not accepts(type(optimizer).step, optimizer)
        self.rate, self._replica = rate, replica.index
        self.norm: Tensor | None = None
        """That of the gradients that are about to be applied, if they are to be clipped."""
        self.clip_norm: float | None = setting_for(recipe.clip_norm, name)
        self._groups = Groups(replica.model, optimizer)
        scheduled = self.schedule.state_dict()["scheduler"]
        self._settings = read_settings(optimizer.param_groups, scheduled)
        self._step_optimizer = Stepper(optimizer)
        # torch's own optimizers draw no random numbers, so they need not wait for the generator.
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        self._random = None if is_torchs else replica.random

    def can_skip_on_the_device(self) -> bool:
        """A scheduler or a loss scale has to know of a skip before the next step."""
        schedule = self.schedule
        is_constant = (schedule.scheduler is None or schedule.by_epoch) and schedule.pace is None
        return is_constant and self.loss_scale is None and can_skip_by_itself(self.optimizer)

    def step_unless(self, is_nonfinite: Tensor) -> None:
        vars(self.optimizer)["found_inf"] = is_nonfinite.float()
        try:
            self.step()
        finally:
            del vars(self.optimizer)["found_inf"]

    def step(self) -> None:
        """Clip the gradients, step the optimizer at the rate that is in force, and schedule."""
        if self.norm is not None:
            self._clip()
        if self._random is None:
            self.rate.step(self._replica, self._step_optimizer)
        else:
            with self._random:
                self.rate.step(self._replica, self._step_optimizer)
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
            self.rate.step(self._replica, partial(optimizer.step, closure))
        except BaseException:
            for parameter, before in zip(held, weights, strict=True):
                parameter.detach().copy_(before)
            load_exactly(optimizer, state)
            raise
        finally:
            draws.leave()
        self.schedule.advance()

    def about(self, text: str) -> str:
        return text if self.name is None else f"for {self.name!r}, {text}"

    def __str__(self) -> str:
        return "the optimizer" + ("" if self.name is None else f" {self.name!r}")

    def state_dict(self) -> dict[str, Any]:
        self.rate.note_new_groups(self._replica)
        return {
            "form": self._form(),
            "nonfinite_series": self.nonfinite_series,
            "applies": self.rate.applies[self._replica],
            "optimizer": self.optimizer.state_dict(),
            "groups": self._groups.state_dict(),
            "settings": self._settings,
            **self.schedule.state_dict(),
            "loss_scale": self.loss_scale and vars(self.loss_scale),
        }

    def mismatches(self, state: dict[str, Any], is_a_rollback: bool) -> list[str]:
        """In a rollback the groups and the scheduler may differ, since they stay as they are."""
        theirs, ours = dict(state["form"]), self._form()
        if "param_groups" in state["optimizer"] or not is_a_rollback:  # It is matched by name.
            for form in (theirs, ours):
                form["optimizer"] = form["optimizer"].rpartition(" with groups")[0]
        parts = ["optimizer"] if is_a_rollback else ours
        faults = [f"its {k} is {theirs[k]}, not {ours[k]}" for k in parts if theirs[k] != ours[k]]
        if faults or is_a_rollback:
            return faults
        return self._groups.mismatches(state["groups"], state["optimizer"])

    def load_state_dict(self, state: dict[str, Any]) -> str | None:
        """Returns a warning if the saved settings override the recipe's."""
        warning = override_warning(state["settings"], self._settings)
        self._settings |= state["settings"]
        self._groups.load_state_dict(state["groups"], state["optimizer"])
        self.schedule.load_state_dict(state)
        if self.loss_scale is not None and state["loss_scale"] is not None:
            self.loss_scale = LossScale(**state["loss_scale"])
        self.nonfinite_series = state["nonfinite_series"]
        self.rate.applies[self._replica] = state["applies"]
        return warning and self.about(warning)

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


def saved_by_name(state: dict[str, Any]) -> dict[Name, Any]:
    """Each optimizer's part of a replica's saved state."""
    return state.get("optimizers") or {None: state}


def mismatches(
    optimizers: Mapping[Name, Optimization], state: dict[str, Any], is_a_rollback: bool = False
) -> list[str]:
    """Why a replica's saved state is not for these optimizers and their schedulers."""
    if (states := saved_by_name(state)).keys() != optimizers.keys():
        return [f"it has {_describe(states)}, not {_describe(optimizers)}"]
    return [
        each.about(fault)
        for name, each in optimizers.items()
        for fault in each.mismatches(states[name], is_a_rollback)
    ]


def _describe(names: Mapping[Name, object]) -> str:
    return "one optimizer without a name" if None in names else f"the optimizers {list(names)}"


def _has_custom_functions(value: Tensor) -> bool:
    """Such a function may hide parameters from the graph, as a reentrant checkpoint does.

    `backward(inputs=...)` would pass it by, and silently give those parameters no gradient.
    """
    waiting, seen = [value.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            if isinstance(node, BackwardCFunction):
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


def _pace_of(pace: Pace, steps: list[int], applies: list[int], updating: int) -> int:
    return pace([step + (index == updating) for index, step in enumerate(steps)], list(applies))
