"""The gradients of one replica, sparse ones too."""

from itertools import chain
from operator import is_

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..models.members import Members


class Gradients:
    """Those of the parameters that `optimizers` hold and, given `members`, of the whole model's."""

    def __init__(self, members: Members | None, optimizers: list[Optimizer]) -> None:
        self.parameters: list[Tensor] = []
        self._members = members
        self._optimizers = optimizers
        self._of_the_model: list[Tensor] = []
        self._of_the_optimizers: list[Tensor] = []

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
            self.parameters = list(dict.fromkeys([*of_the_model, *held]))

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
        for parameter in set(self._of_the_model).difference(self._of_the_optimizers):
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
        return [g._values() if g.is_sparse else g for p in every if (g := p.grad) is not None]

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
