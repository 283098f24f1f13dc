"""Writing a checkpoint so that it is whole or absent, and reading one back."""

import os
import pickle
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..errors import CheckpointError
from .encoding import thaw
from .manifest import (
    EXTRAS,
    MANIFEST,
    PARTIAL,
    SET_ASIDE,
    STATE,
    Checkpoint,
    NewerFormat,
    damaged,
    is_checkpoint,
    make_manifest,
    read_manifest,
    scan,
)

_SUFFIX = ".safetensors"


class Contents(NamedTuple):
    step: int
    epoch: int
    metrics: Mapping[str, float]
    weights: dict[str, dict[str, Any]]
    """State dicts by file name. "model" is replica 0's."""
    state: dict[str, Any] | None
    revision: int = 0


def write(path: Path, contents: Contents) -> None:
    partial = path.with_name(PARTIAL + path.name)
    partial.mkdir()
    try:
        extras = {}
        for name, weights in contents.weights.items():
            dense = {key: value.contiguous() for key, value in weights.items() if _is_plain(value)}
            extras[name] = {key: value for key, value in weights.items() if key not in dense}
            save_file(dense, partial / (name + _SUFFIX), metadata={"format": "pt"})
        if contents.state is not None:
            with (partial / STATE).open("wb") as file:
                torch.save(contents.state | {"extras": extras}, file)
        elif any(extras.values()):
            with (partial / EXTRAS).open("wb") as file:
                torch.save(extras, file)
        manifest = make_manifest(
            partial, contents.step, contents.epoch, contents.metrics, contents.revision
        )
        (partial / MANIFEST).write_text(manifest, encoding="utf-8")
        for written in list(partial.iterdir()):
            shutil.copymode(partial / MANIFEST, written)  # safetensors ignores the umask.
            _flush(written)
        _flush(partial)
        os.rename(partial, path)
        _flush(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def read(checkpoint: Checkpoint) -> Contents:
    checkpoint.verify()
    path, state = checkpoint.path, None
    try:
        weights: dict[str, dict[str, Any]] = {
            name.removesuffix(_SUFFIX): load_file(path / name)
            for name in checkpoint.files
            if name.endswith(_SUFFIX)
        }
        if checkpoint.resumable:
            state = _load(path / STATE)
        extras = _load(path / EXTRAS) if EXTRAS in checkpoint.files else {}
        for name, entries in (extras if state is None else state.pop("extras")).items():
            weights[name] |= entries
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, LookupError) as error:
        raise damaged(path, f"it cannot be loaded ({type(error).__name__})") from error
    return Contents(checkpoint.step, checkpoint.epoch, checkpoint.metrics, weights, state)


def read_newest(path: Path, warn: Callable[[str], object]) -> tuple[Path, Contents] | None:
    """The checkpoint `path`, or the newest whole one in it. None means: start afresh."""
    if path.is_file() or is_checkpoint(path):
        checkpoint = read_manifest(path)
        if not checkpoint.resumable:
            raise CheckpointError(
                f"the checkpoint {path} holds weights alone, so a run cannot resume from it. "
                "Resume from its folder, or load it into a model with load_checkpoint"
            )
        return path, read(checkpoint)
    if not path.exists() and (path.name in ("last", "best") or path.suffix in (".ckpt", ".pt")):
        warn(f"starting afresh, since there is no {path}; resume_from= takes a folder's path")
    faults: list[str] = []
    for candidate in reversed(scan(path)):
        try:
            if candidate.name.startswith("step-") and not (candidate / SET_ASIDE).exists():
                found = read_newest(candidate, warn)
                for fault in faults:
                    warn(f"resuming from {candidate.name}, since {fault}")
                return found
        except NewerFormat:
            raise
        except CheckpointError as error:
            faults.append(str(error))
    if faults:
        raise CheckpointError(
            f"{path} holds only damaged checkpoints; move them away to start afresh. The newest: "
            f"{faults[0]}"
        )
    return None


def read_any(path: Path, warn: Callable[[str], object]) -> tuple[Path, Contents]:
    """The checkpoint `path`, even one of weights alone, or the newest resumable one in it."""
    if not path.is_dir() or is_checkpoint(path):
        return path, read(read_manifest(path))
    if (found := read_newest(path, warn)) is None:
        raise CheckpointError(f"{path} holds no step-... checkpoint; give the path of one")
    return found


def _load(file: Path) -> Any:
    return thaw(torch.load(file, map_location="cpu", weights_only=True))


def _is_plain(value: object) -> bool:
    """What safetensors holds. The rest of a state dict goes with the state."""
    return (
        isinstance(value, Tensor)
        and value.layout is torch.strided
        and not (value.is_complex() and value.dtype != torch.complex64)
    )


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
