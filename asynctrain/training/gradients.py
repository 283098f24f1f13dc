"""The gradients of one replica, sparse ones too."""

from itertools import chain
from operator import is_

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..models.members import Members


class Gradients:
    """Covers the model's parameters, in its order, and any others that the optimizer holds."""

    def __init__(self, members: Members, optimizer: Optimizer) -> None:
        self._members = members
        self._optimizer = optimizer
        self._parameters: list[Tensor] = []
        self._of_the_model: list[Tensor] = []
        self._of_the_optimizer: list[Tensor] = []

    def refresh(self) -> None:
        """Call after users' code has run: it may have replaced a layer, or added a group."""
        self._members.refresh()
        held = list(
            chain.from_iterable([group["params"] for group in self._optimizer.param_groups])
        )
        known = self._of_the_optimizer
        is_same = len(held) == len(known) and all(map(is_, held, known))
        if not is_same or self._members.parameters is not self._of_the_model:
            self._of_the_model, self._of_the_optimizer = self._members.parameters, held
            self._parameters = list(dict.fromkeys([*self._of_the_model, *held]))

    def clear(self) -> None:
        """What `optimizer.zero_grad()` does, for the rest of the model's parameters too."""
        optimizer = self._optimizer
        if getattr(optimizer.zero_grad, "__func__", None) is Optimizer.zero_grad:
            self.drop()  # The same, in a fifth of the time.
            return
        optimizer.zero_grad()
        for parameter in set(self._of_the_model).difference(self._of_the_optimizer):
            parameter.grad = None

    def drop(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def values(self) -> list[Tensor]:
        """Dense tensors that are the gradients, or their stored values, to change in place."""
        every = self._parameters
        return [g._values() if g.is_sparse else g for p in every if (g := p.grad) is not None]

    def move_to_new_memory(self) -> None:
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

    def scale(self, factor: float) -> None:
        if factor != 1 and (values := self.values()):
            torch._foreach_mul_(values, factor)

    def clip(self, max_norm: float) -> None:
        """The arithmetic of clip_grad_norm_, which refuses sparse gradients."""
        for parameter in self._parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        if values := self.values():
            norm = nn.utils.get_total_norm(values)
            torch._foreach_mul_(values, torch.clamp(max_norm / (norm + 1e-6), max=1.0))
