"""The tensors of a model that sync plugins exchange, and their places in one flat vector."""

import math
from collections.abc import Iterable, Mapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from asynctrain import Context, Members, PostUpdate


def as_real(tensor: Tensor) -> Tensor:
    """Return a detached view of the tensor, in which each complex number is a pair of reals."""
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def is_trained(parameter: Tensor) -> bool:
    """Return whether the parameter is trainable or has a gradient.

    The gradient matters because a loss may freeze a parameter again after using it.
    """
    return parameter.requires_grad or parameter.grad is not None


def weight_behind(event: PostUpdate, ctx: Context) -> float:
    """Return how much an update's change to the weights is to count in an average.

    An update function may have changed them although it skipped a step, or used no optimizer.
    """
    if ctx.moved_by_hand is None:
        return event.weight if ctx.has_stepped else 0.0
    return event.weight or float(len(ctx.batches))


def can_average(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def working_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    """Return the dtype to merge in: at least float32, so that small changes are not lost."""
    is_double = any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors)
    return torch.float64 if is_double else torch.float32


class Layout:
    """The positions of named tensors that are laid end to end in one flat vector."""

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.shapes = {name: list(shape) for name, shape in shapes.items()}
        self._sizes = [math.prod(shape) for shape in shapes.values()]
        self.size = sum(self._sizes)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Layout":
        return cls({name: as_real(tensor).shape for name, tensor in tensors.items()})

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Return a view of `flat` for each name, in that tensor's shape."""
        pieces = zip(self.shapes.items(), flat.split(self._sizes), strict=True)
        return {name: piece.view(shape) for (name, shape), piece in pieces}

    def flatten(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        """Copy `tensors` into a new flat vector on the CPU."""
        flat = torch.empty(self.size, dtype=dtype, device="cpu")
        for name, view in self.views(flat).items():
            view.copy_(as_real(tensors[name]))
        return flat


class ModelTensors:
    """A replica's parameters and persistent buffers, by name. Tied parameters appear once."""

    def __init__(self, ctx: Context, plugin: str) -> None:
        self._ctx, self._plugin = ctx, plugin
        self._seen_parameters: set[Tensor] = set()
        self._members = Members(ctx.model)
        self._scan()
        _ = ctx.moved_by_hand  # The run watches for writes from the first time that it is asked.
        self.dtype = working_dtype(self.parameters.values())
        self.device = next(ctx.model.parameters()).device

    def refresh(self) -> list[str]:
        """Pick up changes to the model, and return the names of any new parameters.

        Call this in every update, since a hook may have unfrozen, added or replaced a layer.
        """
        before, structure = self.parameters, self._list_structure()
        if len(structure) != len(self._structure) or not all(map(is_, structure, self._structure)):
            self._scan()
        moved = (self.frozen and self._ctx.moved_by_hand) or ()
        for name in [n for n in self.frozen if n in moved or is_trained(self.parameters[n])]:
            self.frozen.remove(name)
        if self.parameters is before:
            return []
        return [name for name, p in self.parameters.items() if before.get(name) is not p]

    def trained(self) -> dict[str, Tensor]:
        """Return the parameters that are trainable, have been before, or were moved by hand."""
        return {name: p for name, p in self.parameters.items() if name not in self.frozen}

    def buffers(self) -> dict[str, Tensor]:
        found = {name: getattr(module, key) for name, (module, key) in self._buffer_owners.items()}
        return {name: buffer for name, buffer in found.items() if buffer is not None}

    @torch.no_grad()
    def load(self, name: str, value: Tensor) -> None:
        """Set the parameter or buffer `name` to a copy of `value`."""
        own = (
            self.parameters[name]
            if name in self.parameters
            else getattr(*self._buffer_owners[name])
        )
        if own is not None and own.shape == value.shape:
            own.data.copy_(value)  # An update function may hold a graph that refers to it.
        else:
            # Some buffers, such as a quantization observer's, get their size from the first batch.
            setattr(*self._buffer_owners[name], value.to(self.device, copy=True))

    def unfilled_buffers(self) -> list[str]:
        return sorted(self._buffer_owners.keys() - self.buffers().keys())

    def has_nan_buffer(self) -> bool:
        """Return whether a buffer has a NaN. Infinities are allowed, since masks may hold them."""
        return any(b.isnan().any() for b in self.buffers().values() if can_average(b))

    def _list_structure(self) -> list[object]:
        """List the objects whose identity shows whether the model or optimizer has changed."""
        self._members.refresh()
        structure: list[object] = [self._members.parameters]
        for group in self._groups():
            structure += group["params"]
        return structure

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._ctx.optimizers.values() for group in each.param_groups]

    def _scan(self) -> None:
        model, groups = self._ctx.model, self._groups()
        self._structure = self._list_structure()
        self._seen_parameters.update(model.parameters())
        self.parameters: dict[str, Tensor] = self._members.parameters.copy()
        self._buffer_owners: dict[str, tuple[nn.Module, str]] = {
            name: (module, key)
            for name, (module, key) in self._members.buffers.items()
            # Sparse buffers count as constants.
            if (buffer := getattr(module, key)) is None or buffer.layout is torch.strided
        }
        # The list is checkpointed, so that a parameter that was trained and then frozen again is
        # still exchanged after a resume.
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
        if strays := [p for p in held if p not in self._seen_parameters]:
            raise ValueError(
                f"{self._plugin} cannot share a tensor of shape {list(strays[0].shape)} that the "
                "optimizer trains and the model does not hold. Make it a parameter of the model"
            )


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Return whether every entry is finite.

    Checking only the minimum and maximum avoids allocating a mask as large as the tensors.
    """
    return all(math.isfinite(end) for t in tensors if t.numel() for end in as_real(t).aminmax())
