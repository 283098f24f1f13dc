"""What `update.backward` does: gradients gather here until they are applied."""

import math
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import StateError
from ..loss import LossFunction, Scored
from .lockstep import Lockstep, NotFinite, Retry
from .optimization import Optimization
from .optimizers import Optimizers
from .passes import Passes
from .recipe import Name
from .selective import backward_for
from .worker import UpdateInProgress


class Pending(NamedTuple):
    """What lies behind the gradients that an optimizer has not applied yet."""

    parts: list[Scored]
    weight: float
    total: float
    """The weight of all the replicas together, where they tell each other."""

    def plus(self, new: "Pending") -> "Pending":
        return Pending(self.parts + new.parts, self.weight + new.weight, self.total + new.total)


_NOTHING = Pending([], 0.0, 0.0)
_WEIGHT = attrgetter("weight")


class Accumulator:
    """With `averages`, a sync plugin is going to average the gradients by their `Pending.weight`.

    If it `is_custom`, a user's function reads the gradients, so there always are some. If the model
    `is_sharded`, they are those of all processes' batches, even where this one had none.
    """

    def __init__(
        self,
        passes: Passes,
        optimizers: Optimizers,
        lockstep: Lockstep,
        current: UpdateInProgress,
        *,
        averages: bool,
        is_custom: bool,
        is_sharded: bool,
    ) -> None:
        self.pending: dict[Name, Pending] = {}
        self._passes, self._optimizers, self._lockstep = passes, optimizers, lockstep
        self._averages, self._is_custom = averages, is_custom
        self._current = current
        self._weight_behind = attrgetter("total" if is_sharded else "weight")
        self._is_clear = False

    def begin_an_update(self) -> None:
        """A user's function keeps each optimizer's gradients until its next backward pass."""
        self.pending.clear()
        if not self._is_custom:
            self._optimizers.gradients.clear()
            self._is_clear = True

    def backward(
        self, call: str, loss: LossFunction, only: Optimization | None, batches: tuple[Any, ...]
    ) -> None:
        """Add the gradients of a mean loss to those of `only` one optimizer, or of all."""
        everything = self._optimizers.gradients
        chosen = [only] if only else list(self._optimizers.values())
        gradients = only.gradients if only else everything
        is_fresh, self._is_clear = self._is_clear, False
        earlier = self._set_aside(call, chosen) if self.pending else {}
        if not is_fresh:
            gradients.refresh()
            gradients.clear()
        scale = (
            min([each.loss_scale.value for each in chosen if each.loss_scale])
            if chosen[0].loss_scale
            else 1.0
        )
        if self._current.is_a_trial:
            scale = 1.0
        selective = partial(backward_for, gradients, everything) if only else None
        try:
            parts = self._passes.run(loss, batches, scale, gradients, selective, is_fresh)
        except BaseException:
            gradients.drop()
            _add(earlier)
            raise
        if self._current.screens and not self._current.is_committed:
            self._screen(chosen, gradients.values(), parts)
        weight = sum(map(_WEIGHT, parts), 0.0)
        total = sum(self._lockstep.meet(call, weight)) if self._lockstep.is_active else weight
        new = Pending(parts, weight, total)
        if self.pending:
            if self._averages:
                self._weigh(chosen, earlier, new)
            _add(earlier)
        for each in chosen:
            now = self.pending[each.name] = (
                self.pending[each.name].plus(new) if each.name in self.pending else new
            )
            if only is None and each.name is not None:
                each.gradients.refresh()
            if self._is_custom and not self._weight_behind(now):
                each.gradients.fill_with_zeros()

    def take(self, optimization: Optimization) -> Pending:
        """Call before the gradients are applied."""
        pending = self.pending.pop(optimization.name)
        if self._is_custom or optimization.name is not None:
            optimization.gradients.refresh()
        if self._is_custom and not self._weight_behind(pending):
            optimization.gradients.drop()  # With zeros, momentum would still move the weights.
        return pending

    def copy_shared(self, applying: Optimization) -> list[tuple[Tensor, Tensor]]:
        """Its gradients that another optimizer is yet to apply, and that clipping would alter."""
        waiting = {p for name in self.pending for p in self._optimizers[name].gradients.parameters}
        shared = waiting.intersection(applying.gradients.parameters)
        return [(p, p.grad.clone()) for p in shared if p.grad is not None]

    def _screen(
        self, chosen: list[Optimization], gradients: list[Tensor], parts: list[Scored]
    ) -> None:
        """Before any hook or sync sees them, which could not be undone."""
        if not self._passes.are_finite(gradients, parts):
            self._current.overflowed = [each.name for each in chosen]
            raise Retry(NotFinite("the loss or its gradients are not finite with this sample"))

    def _set_aside(self, call: str, chosen: list[Optimization]) -> dict[Tensor, Tensor]:
        """Take away the gradients that are to be added to, since the new ones get scaled."""
        for each in self._optimizers.values():
            each.gradients.refresh()
        for waiting in (self._optimizers[name] for name in self.pending):
            held = set(waiting.gradients.parameters)
            for each in chosen:
                are_both_added_to = waiting in chosen and each.name in self.pending
                if not (are_both_added_to or held.isdisjoint(each.gradients.parameters)):
                    raise StateError(
                        f"{each.name!r} and {waiting.name!r} hold the same parameter, and {call} "
                        f"would mix their gradients. Call update.apply({waiting.name!r}) first, "
                        "or give one update.backward(loss) the sum of both losses"
                    )
        adding = [o for o in chosen if self._weight_behind(self.pending.get(o.name, _NOTHING))]
        return {p: grad for each in adding for p, grad in each.gradients.take().items()}

    def _weigh(
        self, chosen: list[Optimization], earlier: dict[Tensor, Tensor], new: Pending
    ) -> None:
        """One average will serve two losses, of which this replica may have had unequal shares.

        So each is scaled from its own share to their joint one, and the average is exact.
        """
        factors: dict[Tensor, tuple[float, float]] = {}
        for each in chosen:
            old = self.pending.get(each.name, _NOTHING)
            if old.total and new.total and old.weight + new.weight:
                joint = (old.weight + new.weight) / (old.total + new.total)
                both = old.weight / old.total / joint, new.weight / new.total / joint
                each.gradients.refresh()
                factors |= dict.fromkeys(each.gradients.parameters, both)
        for parameter, both in factors.items():
            for gradient, factor in zip(
                (earlier.get(parameter), parameter.grad), both, strict=True
            ):
                if gradient is not None and not math.isclose(factor, 1, rel_tol=1e-14):
                    gradient.mul_(factor)


def _add(earlier: dict[Tensor, Tensor]) -> None:
    for parameter, old in earlier.items():
        if (new := parameter.grad) is None:
            parameter.grad = old
        else:
            parameter.grad = new + old if old.is_sparse else old.add_(new)
