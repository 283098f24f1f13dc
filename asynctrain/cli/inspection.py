"""`asynctrain inspect`."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from ..checkpoints.files import read
from ..checkpoints.manifest import (
    SHARDS,
    as_given,
    checkpoint_paths,
    is_checkpoint,
    is_committed,
    read_manifest,
)
from ..checkpoints.shards import read_index
from ..errors import CheckpointError
from ..models.base import is_left_out
from ..storage import Location, entries
from . import say


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="asynctrain inspect",
        description="Exits with 1 if any checkpoint is unusable, or there is none.",
    )
    parser.add_argument("path", help="a checkpoint, or a folder of them, as a path or a URL")
    try:
        path = as_given(parser.parse_args(arguments).path)
        inside = (each for each in checkpoint_paths(path) if is_committed(each, entries(each)))
        paths = [path] if is_checkpoint(path) else list(inside)
    except (CheckpointError, OSError, ValueError) as error:
        say(str(error), error=True)
        return 1
    if not paths:
        why = (
            "does not exist"
            if isinstance(path, Path) and not path.exists()
            else "holds no checkpoints"
        )
        say(f"{path} {why}; give a checkpoint, or the folder that they are saved in", error=True)
    status = 0 if paths else 1
    for each in paths:
        try:
            for line in list(_describe(each)):
                say(line)
        except (CheckpointError, OSError) as error:
            say(str(error), error=True)
            status = 1
    return status


def _describe(path: Location) -> Iterator[str]:
    checkpoint = read_manifest(path)
    contents = read(checkpoint, is_wanted=lambda key: False)  # It may not fit in this machine.
    tensors = [value for value in contents.weights["model"].values() if isinstance(value, Tensor)]
    dtypes = sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors})
    size = sum(file["bytes"] for file in checkpoint.files.values())
    kind = "resumable" if checkpoint.resumable else "weights only"
    kind += ", set aside" * checkpoint.is_set_aside
    fields = {
        "step": f"{checkpoint.step}, in epoch {checkpoint.epoch}",
        "weights": f"{sum(map(Tensor.numel, tensors)):,} values in {len(tensors)} tensors, "
        + " and ".join(dtypes),
        "metrics": ", ".join(f"{name} {value:.6g}" for name, value in checkpoint.metrics.items()),
    }
    if checkpoint.run is not None:
        by = "its Checkpointer" if checkpoint.by_checkpointer else "a save by hand"
        fields["run"] = f"{checkpoint.run}, after {len(checkpoint.lineage)} earlier; from {by}"
    if SHARDS in checkpoint.files:
        fields["shards"] = f"{read_index(checkpoint)[0]}, one from each process"
    if checkpoint.metadata:
        fields["metadata"] = json.dumps(checkpoint.metadata)
    if left_out := sum(map(is_left_out, contents.weights["model"].values())):
        fields["base"] = f"{left_out} frozen tensors are left out, and only their hashes kept"
    if (state := contents.state) is not None:
        if history := state.get("validation", {}).get("history"):  # A Trainer has none.
            fields["metrics"] += f", as scored at step {history[-1]['step']}"
        first = state["replicas"][0]
        replicas = str(len(state["replicas"]))
        if others := state.get("ranks"):
            replicas += f" in each of {1 + len(others)} processes"
        fields |= {"replicas": replicas, **first.get("form", {})}
        fields["plugins"] = ", ".join(sorted({*state["plugins"], *first["plugins"]}))
    yield f"{path}: whole, {kind}, format version {checkpoint.version}, {size:,} bytes"
    yield from (f"  {name:<10} {text or 'none'}" for name, text in fields.items())
