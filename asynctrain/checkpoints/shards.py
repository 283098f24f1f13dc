"""The rows that each process of a sharded job saves, and reading them for any other number."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from ..models.sharded import rows_of
from .manifest import SHARDS, Checkpoint, damaged, verified

IN_THE_SHARDS = "__asynctrain_shard__:"
"""In place of a sharded tensor, a checkpoint has this text and then its key in the shards."""


class Piece(NamedTuple):
    """One process's rows of a tensor of that `shape`."""

    rows: Tensor
    shape: list[int]


class Share(NamedTuple):
    """Which process is reading, and how it makes a tensor from its rows and the whole shape."""

    rank: int = 0
    size: int = 1
    wrap: Callable[[Tensor, list[int]], Tensor] = lambda rows, shape: rows


def shard_name(rank: int) -> str:
    return f"shard-{rank:05d}.safetensors"


def make_index(pieces: dict[str, Piece], processes: int) -> str:
    tensors = {
        key: {"shape": shape, "dtype": str(rows.dtype).removeprefix("torch.")}
        for key, (rows, shape) in pieces.items()
    }
    return json.dumps({"processes": processes, "tensors": tensors}, indent=1) + "\n"


def read_index(checkpoint: Checkpoint) -> tuple[int, dict[str, Tensor]]:
    """How many processes saved it, and a meta tensor of each whole one's form."""
    with verified(checkpoint, SHARDS) as file:
        index = json.loads(file.read_bytes())
    return index["processes"], {
        key: torch.empty(form["shape"], dtype=getattr(torch, form["dtype"]), device="meta")
        for key, form in index["tensors"].items()
    }


def read_shards(
    checkpoint: Checkpoint, share: Share, is_wanted: Callable[[str], bool]
) -> dict[str, Tensor]:
    """This process's rows of the tensors that are wanted, and the forms of the others.

    Between them, the readers verify every shard.
    """
    processes, every = read_index(checkpoint)
    forms = {key: form for key, form in every.items() if is_wanted(key)}
    own = {key: rows_of(share.rank, share.size, len(form)) for key, form in forms.items()}
    rooms = {key: torch.empty_like(forms[key][rows], device="cpu") for key, rows in own.items()}
    for writer in range(processes):
        overlaps = {
            key: overlap
            for key, rows in own.items()
            if (overlap := _overlap(rows, rows_of(writer, processes, len(forms[key]))))
        }
        if shard_name(writer) not in checkpoint.files:
            raise damaged(checkpoint.path, f"{shard_name(writer)} is not in its manifest")
        if overlaps or writer % share.size == share.rank:
            with verified(checkpoint, shard_name(writer)) as file:
                for key, (into, out_of) in overlaps.items():
                    # Opened for each, or all of the file that has been read would stay resident.
                    with safe_open(file, "pt") as shard:
                        rooms[key][into] = shard.get_tensor(key)[out_of]
    return every | {key: share.wrap(rooms[key], list(form.shape)) for key, form in forms.items()}


def replace_marks(nest: Any, tensor_for: Callable[[str], Any]) -> Any:
    if isinstance(nest, dict):
        for key, part in nest.items():
            nest[key] = replace_marks(part, tensor_for)
    elif type(nest) in (list, tuple):
        return type(nest)(replace_marks(part, tensor_for) for part in nest)
    elif isinstance(nest, str) and nest.startswith(IN_THE_SHARDS):
        return tensor_for(nest.removeprefix(IN_THE_SHARDS))
    return nest


def _overlap(reader: slice, writer: slice) -> tuple[slice, slice] | None:
    """The rows that both hold, as places among the reader's and among the writer's."""
    start, stop = max(reader.start, writer.start), min(reader.stop, writer.stop)
    if start >= stop:
        return None
    return (
        slice(start - reader.start, stop - reader.start),
        slice(start - writer.start, stop - writer.start),
    )
