"""Tensors of which each process of a job holds some rows, as `fully_shard` leaves them."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn


def is_sharded(value: object) -> bool:
    """Whether it is a DTensor. Importing that class would take half a second."""
    return isinstance(value, Tensor) and hasattr(type(value), "device_mesh")


def is_sharded_model(model: nn.Module) -> bool:
    return is_sharded(next(model.parameters(), None))


def is_split_by_rows(tensor: Any) -> bool:
    return bool(tensor.placements[0].is_shard(0))


def local(tensor: Tensor) -> Tensor:
    """The part that is in this process, which shares the tensor's memory."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return cast(Tensor, cast(Any, tensor).to_local())


def whole(tensor: Tensor) -> Tensor:
    """All of it. For a sharded tensor, every process has to make this call."""
    return cast(Tensor, cast(Any, tensor.detach()).full_tensor()) if is_sharded(tensor) else tensor


def rows_of(rank: int, size: int, rows: int) -> slice:
    """Those of a tensor's `rows` that one of `size` processes holds, as `torch.chunk` cuts them."""
    each = -(-rows // size)
    return slice(min(rank * each, rows), min((rank + 1) * each, rows))


def from_rows(mesh: Any, own: Tensor, shape: Sequence[int]) -> Tensor:
    """The sharded tensor of that `shape`, of which this process holds the rows `own`."""
    from torch.distributed.tensor import DTensor, Shard

    form = torch.empty(*shape, device="meta")
    return DTensor.from_local(own, mesh, [Shard(0)], shape=form.shape, stride=form.stride())


def sharded_like(parameter: Any, value: Any) -> Any:
    """A whole tensor that belongs to a sharded parameter, in the form that it has beside that."""
    is_whole = isinstance(value, Tensor) and value.ndim and not is_sharded(value)
    if not (is_whole and is_sharded(parameter)):
        return value
    from torch.distributed.tensor import DTensor, Replicate

    mesh = parameter.device_mesh
    if (value.ndim, len(value)) != (parameter.ndim, len(parameter)):  # Such as Adafactor's columns.
        return DTensor.from_local(value.clone(), mesh, [Replicate()])
    own = value[rows_of(mesh.get_local_rank(), mesh.size(), len(value))]
    return from_rows(mesh, own.clone(memory_format=torch.contiguous_format), value.shape)
