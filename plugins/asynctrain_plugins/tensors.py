"""The tensors of a model that sync plugins exchange, and their places in one flat vector."""

import math
from collections.abc import Iterable, Mapping, Sequence
from operator import is_

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from asynctrain import Context


def real(tensor: Tensor) -> Tensor:
    """The same memory without a graph, and a complex number as a pair."""
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def is_trained(parameter: Tensor) -> bool:
    """A loss may freeze a parameter again once it has had its part in the forward pass."""
    return parameter.requires_grad or parameter.grad is not None


def can_average(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def working_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    """At least float32, in which a mean of half-precision changes does not vanish."""
    is_double = any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors)
    return torch.float64 if is_double else torch.float32


class Layout:
    """Named real tensors, laid end to end."""

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.shapes = {name: list(shape) for name, shape in shapes.items()}
        self._sizes = [math.prod(shape) for shape in shapes.values()]
        self.size = sum(self._sizes)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Layout":
        return cls({name: real(tensor).shape for name, tensor in tensors.items()})

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = zip(self.shapes.items(), flat.split(self._sizes), strict=True)
        return {name: piece.view(shape) for (name, shape), piece in pieces}

    def flatten(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        """A copy on the CPU."""
        flat = torch.empty(self.size, dtype=dtype, device="cpu")
        for name, view in self.views(flat).items():
            view.copy_(real(tensors[name]))
        return flat


class ModelTensors:
    """A replica's parameters, of which tied ones come once, and its persistent buffers."""

    def __init__(self, ctx: Context, plugin: str) -> None:
        self._ctx, self._plugin = ctx, plugin
        self._ever_inside: set[Tensor] = set()
        self._scan()
        self.dtype = working_dtype(self.parameters.values())
        self.device = next(ctx.model.parameters()).device

    def follow(self) -> list[str]:
        """Call in each update: a hook may have unfrozen a layer, added one or replaced one.

        Returns the names of the parameters that are new.
        """
        before, members = self.parameters, self._list_members()
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            self._scan()
        for name in [name for name in self.frozen if is_trained(self.parameters[name])]:
            self.frozen.remove(name)
        if self.parameters is before:
            return []
        return [name for name, p in self.parameters.items() if before.get(name) is not p]

    def trained(self) -> dict[str, Tensor]:
        """The parameters that are trainable, or have been."""
        return {name: p for name, p in self.parameters.items() if name not in self.frozen}

    def buffers(self) -> dict[str, Tensor]:
        found = {name: getattr(module, key) for name, (module, key) in self._slots.items()}
        return {name: buffer for name, buffer in found.items() if buffer is not None}

    @torch.no_grad()
    def load(self, name: str, value: Tensor) -> None:
        own = self.parameters[name] if name in self.parameters else getattr(*self._slots[name])
        if own is not None and own.shape == value.shape:
            own.copy_(value)
        else:  # Some buffers, as of quantization observers, get their size from the first batch.
            setattr(*self._slots[name], value.to(self.device, copy=True))

    def has_nan_buffer(self) -> bool:
        """An infinity may be there on purpose, as in an attention mask."""
        return any(b.isnan().any() for b in self.buffers().values() if can_average(b))

    def _list_members(self) -> list[object]:
        members: list[object] = []
        for module in self._ctx.model.modules():
            members += (module, *module._parameters.values(), *module._buffers.keys())
        for group in self._ctx.optimizer.param_groups:
            members += group["params"]
        return members

    def _scan(self) -> None:
        model, groups = self._ctx.model, self._ctx.optimizer.param_groups
        self._members = self._list_members()
        self._ever_inside.update(model.parameters())
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self._slots: dict[str, tuple[nn.Module, str]] = {
            f"{prefix}.{key}".lstrip("."): (module, key)
            for prefix, module in model.named_modules()
            for key, buffer in module._buffers.items()
            if key not in module._non_persistent_buffers_set
            and (buffer is None or buffer.layout is torch.strided)  # A sparse one is a constant.
        }
        # What is known to have been trained outlasts a resume, though it be frozen again.
        was_frozen = self._ctx.state.get("frozen", self.parameters)
        self.frozen: list[str] = [
            name
            for name in was_frozen
            if name in self.parameters and not self.parameters[name].requires_grad
        ]
        self._ctx.state["frozen"] = self.frozen
        for name, tensor in (self.parameters | self.buffers()).items():
            if is_lazy(tensor) or (tensor.requires_grad and tensor.layout is not torch.strided):
                raise ValueError(
                    f"{self._plugin} cannot share {name}, which is lazy or stored sparse. For a "
                    "lazy module, pass one batch through the model before training"
                )
        held = (p for group in groups for p in group["params"] if p.numel())
        for stray in (p for p in held if p not in self._ever_inside):
            raise ValueError(
                f"{self._plugin} cannot share a tensor of shape {list(stray.shape)} that the "
                "optimizer trains and the model does not hold. Make it a parameter of the model"
            )


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """The extremes show any NaN or infinity, without a mask as large as the tensors."""
    return all(math.isfinite(end) for t in tensors if t.numel() for end in real(t).aminmax())
