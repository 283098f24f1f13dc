"""The learning rate: a replica's place in its schedule, and the changes of `set_learning_rate`."""

import copy
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..distributed.channel import Channel
from ..errors import CheckpointError, StateError, check_positive
from ..torch_compat import mark_as_stepped
from .recipe import Name, check_name

NO_OPTIMIZER = "there is no optimizer yet; use a hook on RunStarted or TrainerStarted"

# What stands in a scheduler's saved state for an object that it holds.
_INNER, _REMADE = "__state_dict__", "__made_by_the_recipe__"
_ADDED_UNDER = "asynctrain_added_under"  # In a group: the change that was in force before it.
_BY_GROUP = ("base_lrs", "lr_lambdas", "max_lrs", "base_momentums", "max_momentums")


class Schedule:
    """Moves one step for each applied update or, given a `pace`, to wherever that says.

    Independent replicas have a pace: by their own counts, a fast one would run off the end of
    the schedule while a slow one was still warming up. A scheduler that goes `by_epoch` is moved
    only by `end_an_epoch`.
    """

    def __init__(
        self, scheduler: LRScheduler | None, pace: Callable[[], int] | None, by_epoch: bool
    ) -> None:
        self.by_epoch = by_epoch
        self.scheduler = scheduler
        self.pace = pace
        self.step = 0
        self._head_start = self._groups = 0

    def advance(self) -> None:
        if self.pace is None and self.scheduler is None:
            self.step += 1
        else:
            self._move_to(self.step + 1 if self.pace is None else self._head_start + self.pace())

    def end_an_epoch(self) -> None:
        if self.by_epoch and self.scheduler is not None:
            _admit_new_groups(self.scheduler)
            mark_as_stepped(self.scheduler.optimizer)  # This replica may have had no data.
            self.scheduler.step()

    def jump_to(self, step: int) -> None:
        if step > self.step:
            self._head_start += step - self.step
            if self.scheduler is not None:  # Or it would warn that no update has been made yet.
                mark_as_stepped(self.scheduler.optimizer)
            self._move_to(step)

    def state_dict(self) -> dict[str, Any]:
        own = {} if self.scheduler is None else _capture(self.scheduler, ())[_INNER]
        return {"scheduler": own, "schedule": [self.step, self._head_start]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scheduler is not None:
            _restore({_INNER: state["scheduler"]}, self.scheduler)
        self.step, self._head_start = state["schedule"]

    def _move_to(self, step: int) -> None:
        if self.scheduler is not None and not self.by_epoch:
            if self._groups != (groups := len(self.scheduler.optimizer.param_groups)):
                self._groups = groups
                _admit_new_groups(self.scheduler)
            # OneCycleLR raises past its end, which is no fault of a replica that follows others.
            follows = self._head_start or self.pace
            last = getattr(self.scheduler, "total_steps", math.inf) - 1 if follows else math.inf
            for _ in range(self.step, int(min(step, last))):
                self.scheduler.step()
            for group in self.scheduler.optimizer.param_groups if follows else ():
                if group["lr"] < 0:  # A linear decay, past its end.
                    group["lr"] *= 0
        self.step = max(self.step, step)


class Change(NamedTuple):
    """The multiplier is `wanted / scheduled`. Kept apart, they give `wanted` back exactly."""

    wanted: float
    scheduled: float
    update: int = 0

    def applied_to(self, lr: Any) -> Any:
        return self.wanted * (lr / self.scheduled)


class Rate:
    """One optimizer's multiplier, in every replica of a process. No scheduler ever sees it.

    Replicas in lock-step take it up at the same update, and others each at their next. With
    `needs_a_vote`, as among processes, a change waits for the next vote.
    """

    def __init__(self, replicas: int, needs_a_vote: bool = False) -> None:
        self._in_lockstep, self._needs_a_vote = True, needs_a_vote
        self._optimizers: list[Optimizer] = []
        self._mutex = threading.Lock()
        self._next = [0] * replicas
        self._due: list[dict[int, Change]] = [{} for _ in range(replicas)]
        self._in_force: list[Change | None] = [None] * replicas
        self._hidden: list[list[Any] | None] = [None] * replicas
        self._asked: dict[None, Change] = {}
        self._groups = [0] * replicas
        self.applies = [0] * replicas
        """How often each replica has applied gradients with it, skipped times included."""

    def start(self, optimizers: list[Optimizer], in_lockstep: bool) -> None:
        """Plugins have contexts before there are optimizers. Until this call, they are told so."""
        self._optimizers, self._in_lockstep = optimizers, in_lockstep

    def state_dict(self) -> list[float] | None:
        change = self.latest()
        return None if change is None else [change.wanted, change.scheduled]

    def load_state_dict(self, state: list[float] | None) -> None:
        if state is not None:
            for replica in range(len(self._next)):
                self.note_new_groups(replica)
            self._in_force = [Change(state[0], state[1], -1)] * len(self._next)

    def current(self, replica: int = 0) -> float:
        """The rate of the first group in the next update."""
        return self._under(self.latest(replica), replica)

    def latest(self, replica: int = 0) -> Change | None:
        due = self._due[replica].get(self._next[replica])
        return self._asked.get(None) or due or self._in_force[replica]

    def change_to(self, lr: float, replica: int) -> Change:
        """The change that would give the first group `lr` now."""
        scheduled = self._scheduled(replica)
        if math.isnan(scheduled):
            raise StateError(
                "the optimizer has no learning rate to set. In a DeltaOptimizer, add a "
                "LearningRate stage"
            )
        if not scheduled > 0:
            raise StateError(
                f"the rate is set as a multiple of the scheduled one, which is {scheduled} now, "
                "as at the start of a warm-up. Set it after the next update"
            )
        return Change(lr, scheduled)

    def make(self, change: Change, replica: int | None) -> None:
        """From the next update of `replica`, or else the first that no replica has reached."""
        if replica is None or self._needs_a_vote:
            self.ask(change)
            return
        with self._mutex:
            self._asked.clear()
            self._schedule(change._replace(update=self._next[replica]))

    def ask(self, change: Change) -> None:
        self._asked[None] = change  # No lock, since the loop calls this.

    @property
    def proposal(self) -> Change | None:
        return self._asked.get(None)

    def adopt(self, outcome: Change, proposal: Change | None) -> None:
        """Make the change that a vote has settled on, where this process had made `proposal`."""
        with self._mutex:  # What was proposed meanwhile is kept for the next vote.
            if (latest := self._asked.pop(None, None)) is not proposal and latest is not None:
                self._asked.setdefault(None, latest)
            self._schedule(outcome._replace(update=self._next[0]))

    def advance(self, replica: int) -> float:
        """Call once in each update, before `step`. Returns the first group's rate in it."""
        if self._groups[replica] != len(self._optimizers[replica].param_groups):
            self.note_new_groups(replica)
        with self._mutex:
            update = self._next[replica]
            is_asked = self._asked and not self._needs_a_vote
            if is_asked and (update == max(self._next) or not self._in_lockstep):
                self._schedule(self._asked.pop(None)._replace(update=update))
            self._next[replica] += 1
            change = self._due[replica].pop(update, self._in_force[replica])
            self._in_force[replica] = change
        return self._under(change, replica)

    def note_new_groups(self, replica: int) -> None:
        """A group keeps the rate that it was added with. Only later changes scale it."""
        groups, change = self._optimizers[replica].param_groups, self._in_force[replica]
        if change is not None:
            for group in groups[self._groups[replica] :]:
                group[_ADDED_UNDER] = [change.wanted, change.scheduled]
        self._groups[replica] = len(groups)

    def step(self, replica: int, step_optimizer: Callable[[], object]) -> None:
        change = self._in_force[replica]
        if change is None:
            step_optimizer()
            return
        groups = self._optimizers[replica].param_groups
        scheduled = self._hidden[replica] = [group["lr"] for group in groups]
        try:
            for group in groups:
                wanted, then = group.get(_ADDED_UNDER, (None, None))
                if (wanted, then) != change[:2]:
                    since = group["lr"] * (then / wanted) if wanted else group["lr"]
                    group["lr"] = change.applied_to(since)
            step_optimizer()
        finally:
            for group, lr in zip(groups, scheduled, strict=True):
                group["lr"] = lr
            self._hidden[replica] = None

    def _schedule(self, change: Change) -> None:
        for replica, in_force in enumerate(self._in_force):
            if not self._in_lockstep:
                self._due[replica][self._next[replica]] = change
            elif change.update >= self._next[replica]:
                self._due[replica][change.update] = change
            elif in_force is None or change.update > in_force.update:  # It has gone past.
                self._in_force[replica] = change

    def _under(self, change: Change | None, replica: int) -> float:
        scheduled = self._scheduled(replica)
        return scheduled if change is None else float(change.applied_to(scheduled))

    def _scheduled(self, replica: int) -> float:
        if not self._optimizers:
            raise StateError(NO_OPTIMIZER)
        group = self._optimizers[replica].param_groups[0]
        lr, hidden = group.get("lr"), self._hidden[replica]
        lr = lr if hidden is None else hidden[0]
        return math.nan if lr is None else float(lr)


class Rates(dict[Name, Rate]):
    """A `Rate` for each of a recipe's optimizers, by name."""

    def __init__(self, names: list[Name], replicas: int, needs_a_vote: bool = False) -> None:
        super().__init__({name: Rate(replicas, needs_a_vote) for name in names})

    def current(self, replica: int = 0) -> Mapping[Name, float]:
        return {name: rate.current(replica) for name, rate in self.items()}

    def set(self, lr: float, optimizer: Name, replica: int | None = None) -> None:
        """Without a name, the first optimizer gets `lr`, and the others keep their ratio to it."""
        chosen, *others = [self[name] for name in check_name(optimizer, self)]
        where = replica or 0
        lr = check_positive("lr", lr, or_zero=True)
        change, before = chosen.change_to(lr, where), chosen.current(where)
        chosen.make(change, replica)
        for other in others:
            own, now = other.latest(where) or Change(1.0, 1.0), other.current(where)
            if math.isnan(now):  # It has no rate.
                continue
            if not before:
                in_ratio = change
            elif now > 0:
                in_ratio = other.change_to(lr * (now / before), where)
            else:  # Its schedule is at 0 for now, as at the start of a warm-up.
                in_ratio = Change(own.wanted * lr / before, own.scheduled)
            other.make(in_ratio, replica)

    def vote(self, channel: Channel, *flags: object) -> list[bool]:
        """`channel.any_of(*flags)`, which also carries changes, so all make them at one step."""
        own = [rate.proposal for rate in self.values()]
        is_proposed, *outcome = channel.any_of(any(own), *flags)
        if is_proposed:
            everyone = channel.all_gather([each and tuple(each) for each in own])
            for rate, proposal, *all_proposals in zip(self.values(), own, *everyone, strict=True):
                if first := next(filter(None, all_proposals), None):
                    rate.adopt(Change(*first), proposal)
        return outcome

    def state_dict(self) -> Any:
        states = {name: rate.state_dict() for name, rate in self.items()}
        return states.get(None, states)

    def load_state_dict(self, state: Any) -> None:
        for name, rate in self.items():
            rate.load_state_dict(state if name is None else state[name])


def _admit_new_groups(scheduler: LRScheduler) -> None:
    """torch's schedulers know only the groups that they were made with. Others follow the first."""
    optimizer = scheduler.optimizer
    first, *others = optimizer.param_groups
    for group in others if "initial_lr" in first else ():
        if "initial_lr" not in group:
            group["initial_lr"] = copy.copy(group["lr"])
            if "max_lr" in first:  # OneCycleLR has put rates of its own in the recipe's place.
                scale = group["lr"] / (optimizer.defaults["lr"] or 1)
                scale = group["max_lr"] / first["max_lr"] if "max_lr" in group else scale
                group["initial_lr"] = first["initial_lr"] * scale
                for key in ("max_lr", "min_lr"):
                    group.setdefault(key, first[key] * scale)
            for key in first.keys() & {"base_momentum", "max_momentum"}:
                group.setdefault(key, first[key])
    for name, values in vars(scheduler).items():
        if isinstance(values, list) and values:
            for inner in (each for each in values if isinstance(each, LRScheduler)):
                _admit_new_groups(inner)
            if name in _BY_GROUP:
                new = optimizer.param_groups[len(values) :]
                values += [
                    g.get("initial_lr", g["lr"]) if name == "base_lrs" else values[0] for g in new
                ]


def _capture(value: Any, within: tuple[object, ...]) -> Any:
    """A scheduler's state is all of its attributes, such as other schedulers and functions."""
    if isinstance(value, Optimizer | nn.Module) or any(value is outer for outer in within):
        return {_REMADE: True}
    if all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict")):
        return {_INNER: _capture(value.state_dict(), (*within, value))}
    if type(value) is dict:
        return {key: _capture(part, within) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_capture(part, within) for part in value)
    return {_REMADE: True} if callable(value) else value


def _restore(saved: Any, own: Any) -> Any:
    """The state that was captured, with the objects that are in the same places in `own`."""
    if type(saved) in (list, tuple):
        parts = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
        return type(saved)(_restore(part, parts.get(index)) for index, part in enumerate(saved))
    if type(saved) is not dict:
        return saved
    if _REMADE in saved:
        return own
    if _INNER not in saved:
        parts = own if isinstance(own, dict) else {}
        return {key: _restore(part, parts.get(key)) for key, part in saved.items()}
    if not hasattr(own, "load_state_dict"):
        raise CheckpointError(
            "the saved scheduler held another scheduler that the recipe's does not. Have the "
            "recipe build it with all of its parts"
        )
    own.load_state_dict(_restore(saved[_INNER], own.state_dict()))
    return own
