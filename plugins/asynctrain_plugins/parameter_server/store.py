"""The server's weights, and the arithmetic of applying pushes to them."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..tensors import Layout, can_average, working_dtype
from .messages import Push

OuterOptimizer: TypeAlias = Callable[[list[nn.Parameter]], Optimizer]


class WeightStore:
    """The trainable parameters in one vector, `flat`, and the other tensors in `values`.

    `flat` is updated in place. The tensors in `values` are replaced and never modified, so they can
    be handed out without a copy.
    """

    def __init__(
        self, layout: Layout, flat: Tensor, values: dict[str, Tensor], outer: OuterOptimizer | None
    ) -> None:
        self.layout, self.flat, self.values = layout, flat, dict(values)
        self._parameters = [nn.Parameter(view) for view in layout.views(flat).values()]
        self._optimizer = outer and outer(self._parameters)
        if outer is not None and not isinstance(self._optimizer, Optimizer):
            raise TypeError(
                "the server's optimizer= must return an optimizer, as `lambda parameters: "
                f"torch.optim.SGD(parameters, lr=0.7)` does; got {self._optimizer!r}"
            )

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], outer: OuterOptimizer | None) -> "WeightStore":
        parameters, values = state["weights"]["parameters"], state["weights"]["buffers"]
        layout = Layout.of(parameters)
        flat = layout.flatten(parameters, working_dtype(parameters.values()))
        store = cls(layout, flat, {name: value.clone() for name, value in values.items()}, outer)
        if (saved := state.get("optimizer")) is not None:
            own = store._optimizer
            if own is None or saved["type"] != type(own).__name__:
                raise ValueError(
                    f"the server that was saved had an outer {saved['type']}; give this one the "
                    "same optimizer="
                )
            # A setting that the user has changed since the save overrides the saved value.
            before = saved.get("defaults", own.defaults)
            changed = {k: v for k, v in own.defaults.items() if k in before and before[k] != v}
            own.load_state_dict(copy.deepcopy(saved["state"]))
            for group in own.param_groups:
                group.update(changed)
        return store

    def state_dict(self) -> dict[str, Any]:
        """Return a copy, since another run may push while the state is being saved."""
        parameters = {name: view.clone() for name, view in self.layout.views(self.flat).items()}
        own = self._optimizer
        return {
            "weights": {"parameters": parameters, "buffers": dict(self.values)},
            "optimizer": own and _copied_state(own),
        }

    def copy_on_write(self) -> None:
        """Switch to a copy of `flat`, so that replicas can go on reading the old one."""
        self.flat = self.flat.clone()
        views = self.layout.views(self.flat).values()
        for parameter, view in zip(self._parameters, views, strict=True):
            parameter.data = view

    def apply(self, pushes: list[Push], share: float) -> None:
        """Apply `share` of the weighted mean of dense pushes. This overwrites the first push."""
        merged = {name: self._merge(name, pushes, share) for push in pushes for name in push.values}
        (change, weight), *others = [(p.dense, p.weight) for p in pushes if p.dense is not None]
        if others:
            change.mul_(weight)
            for other, its_weight in others:
                change.add_(other, alpha=its_weight)
            change.div_(sum(push.weight for push in pushes))
        if self._optimizer is None:
            self.flat.add_(change, alpha=share)
        else:
            gradients = self.layout.views(change.mul_(-share)).values()
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient
            self._optimizer.step()
            self._optimizer.zero_grad()
        self.values |= merged

    def _merge(self, name: str, pushes: list[Push], share: float) -> Tensor:
        """Return the new value of one tensor in `values`.

        It bypasses the outer optimizer, whose momentum could make a running variance negative.
        """
        old = self.values.get(name)
        mean, total = next(push.values[name] for push in pushes if name in push.values), 0.0
        if not can_average(mean):
            return mean
        for push in pushes:
            value = push.values.get(name, old)
            if value is not None and value.shape == mean.shape:
                total += push.weight
                mean = _lerp(mean, value, push.weight / total)
        return mean if old is None or old.shape != mean.shape else _lerp(old, mean, share)


def _lerp(start: Tensor, end: Tensor, fraction: float) -> Tensor:
    if fraction == 1:
        return end
    # lerp would turn two equal infinities into NaN.
    return start.where(start == end, torch.lerp(start, end, fraction))


def _copied_state(optimizer: Optimizer) -> dict[str, Any]:
    state = {"state": optimizer.state_dict(), "defaults": optimizer.defaults}
    return {"type": type(optimizer).__name__, **copy.deepcopy(state)}
