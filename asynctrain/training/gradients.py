"""The gradients of one replica, sparse ones too, and the scale that keeps them alive in float16."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class Gradients:
    """Covers the model's parameters, in its order, and any others that the optimizer holds."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._model = model
        self._optimizer = optimizer
        self._parameters: list[Tensor] = []
        self._groups = -1

    def clear(self) -> None:
        groups = self._optimizer.param_groups
        if len(groups) != self._groups:  # A hook may add a group, as when it unfreezes a layer.
            self._groups = len(groups)
            held = (parameter for group in groups for parameter in group["params"])
            self._parameters = list(dict.fromkeys([*self._model.parameters(), *held]))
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
