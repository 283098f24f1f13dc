"""Moving weights between a replica's model and the form in which the server keeps them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy


@dataclass(frozen=True, eq=False)
class Weights:
    """One version of the server's weights, on the CPU. Nothing alters it once it is made."""

    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]


@dataclass(frozen=True)
class Push:
    """What a replica has learned from `weight` samples or tokens since it took up the weights."""

    weight: float
    changes: dict[str, Tensor]
    values: Weights
    """What is sent as it is: buffers, and parameters that were frozen until now."""

    def is_finite(self) -> bool:
        parameters = [*self.changes.values(), *self.values.parameters.values()]
        # A buffer may hold an infinity on purpose, as an attention mask does.
        return all(tensor.isfinite().all() for tensor in parameters) and not any(
            buffer.isnan().any() for buffer in self.values.buffers.values()
        )


def read_weights(model: nn.Module) -> Weights:
    for name, tensor in _tensors(model).items():
        if is_lazy(tensor) or tensor.layout is not torch.strided:
            raise ValueError(
                f"the parameter server cannot share {name}, which is lazy or sparse. For a lazy "
                "module, pass one batch through the model before training"
            )
    return read_push(model, Weights({}, {}), 0).values


def read_push(model: nn.Module, base: Weights, weight: float) -> Push:
    push = Push(weight, {}, Weights({}, {}))
    for name, tensor in _tensors(model).items():
        if not isinstance(tensor, nn.Parameter):
            push.values.buffers[name] = tensor.detach().to("cpu", copy=True)
        elif name in base.parameters:
            held = base.parameters[name].to(tensor.dtype)  # As the replica got it: rounded.
            push.changes[name] = _widened(tensor).sub_(held)
        elif tensor.requires_grad:
            push.values.parameters[name] = _widened(tensor)
    return push


@torch.no_grad()
def load_weights(model: nn.Module, weights: Weights) -> None:
    tensors = _tensors(model)
    for name, value in (weights.parameters | weights.buffers).items():
        tensors[name].copy_(value)


def differences(model: nn.Module, weights: Weights) -> list[str]:
    ours, theirs = _tensors(model), weights.parameters | weights.buffers
    faults = [f"{name} is only on the server" for name in theirs if name not in ours]
    for name, tensor in ours.items():
        if name in theirs and theirs[name].shape != tensor.shape:
            faults.append(f"{name} is {list(tensor.shape)}, not {list(theirs[name].shape)}")
    return faults


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers. Tied ones come once."""
    persistent = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    buffers = {name: b for name, b in model.named_buffers() if id(b) in persistent}
    return dict(model.named_parameters()) | buffers


def _widened(tensor: Tensor) -> Tensor:
    """A copy in at least float32, in which the mean of half-precision changes does not vanish."""
    return tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32), copy=True)
