"""Writing a checkpoint so that it is whole or absent, and reading one back."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..distributed.channel import Channel
from ..distributed.differences import SAME
from ..errors import CheckpointError, StoreError
from ..storage import Location, entries
from .drafts import Draft, Receipt
from .encoding import thaw
from .manifest import (
    EXTRAS,
    SET_ASIDE,
    SHARDS,
    STATE,
    Checkpoint,
    NewerFormat,
    damaged,
    is_checkpoint,
    make_manifest,
    read_manifest,
    scan,
    verified,
)
from .shards import Piece, Share, make_index, read_shards, replace_marks, shard_name

T = TypeVar("T")

_SUFFIX = ".safetensors"
_WHOLE = Share()


class Contents(NamedTuple):
    step: int
    epoch: int
    metrics: Mapping[str, float]
    weights: dict[str, dict[str, Any]]
    """State dicts by file name. "model" is replica 0's."""
    state: dict[str, Any] | None
    revision: int = 0
    metadata: Mapping[str, Any] | None = None


def write(draft: Draft, contents: Contents, pieces: dict[str, Piece], writers: Channel) -> None:
    """All the `writers` call this. Each adds its `pieces`, and rank 0 adds the rest and commits."""
    is_first = not writers.rank

    def add() -> dict[str, Receipt]:
        own = {key: piece.rows.contiguous() for key, piece in pieces.items()}
        files = {shard_name(writers.rank): partial(save_file, own)} if pieces else {}
        if is_first:
            files |= _common_files(contents, make_index(pieces, writers.size) if pieces else None)
        return {name: draft.add(name, write_to) for name, write_to in files.items()}

    def commit(receipts: list[dict[str, Receipt]]) -> None:
        files = {name: receipt for each in receipts for name, receipt in each.items()}
        fields = {"step": contents.step, "epoch": contents.epoch, "revision": contents.revision}
        metadata = dict(contents.metadata or {})
        draft.commit(make_manifest(files, contents.metrics, **fields, metadata=metadata))

    try:
        together(writers, lambda: draft.begin() if is_first else None)
        receipts = together(writers, add)
        together(writers, lambda: commit(receipts) if is_first else None)
    finally:
        if is_first:
            draft.discard()


def together(channel: Channel, work: Callable[[], T]) -> list[T]:
    """What `work` has returned in each process. If it raises in any, this raises in all."""
    failure, result = None, None
    try:
        result = work()
    except Exception as error:
        failure = error
    fault = failure and (type(failure).__name__, str(failure))
    outcomes: list[Any] = channel.all_gather((fault, result))
    for rank, (fault, _) in enumerate(outcomes):
        if fault is not None:
            kinds = {kind.__name__: kind for kind in (NewerFormat, StoreError, CheckpointError)}
            if rank == channel.rank and failure is not None:
                raise failure
            raise kinds.get(fault[0], StoreError)(f"on rank {rank}, {fault[1]}")
    return [result for _, result in outcomes]


def _common_files(contents: Contents, index: str | None) -> dict[str, Any]:
    """A function that writes each, by its name."""
    files: dict[str, Callable[[Path], object]] = {}
    extras = {}
    for name, weights in contents.weights.items():
        dense = {key: value for key, value in weights.items() if _is_plain(value)}
        extras[name] = {key: value for key, value in weights.items() if key not in dense}
        files[name + _SUFFIX] = partial(_save_weights, dense)
    if contents.state is not None:
        files[STATE] = partial(_save_state, contents.state | {"extras": extras})
    elif any(extras.values()):
        files[EXTRAS] = partial(_save_state, extras)
    if index is not None:
        files[SHARDS] = lambda file: file.write_text(index, encoding="utf-8")
    return files


def _save_weights(weights: dict[str, Tensor], file: Path) -> None:
    save_file({key: each.contiguous() for key, each in weights.items()}, file, {"format": "pt"})


def _save_state(state: dict[str, Any], file: Path) -> None:
    with file.open("wb") as opened:  # Given a name, torch would hide the cause of a failure.
        torch.save(state, opened)


def read(
    checkpoint: Checkpoint,
    share: Share = _WHOLE,
    is_wanted: Callable[[str], bool] = lambda key: True,
) -> Contents:
    """Of sharded tensors, only the rows of a `share`, and only the forms of the unwanted."""
    weights: dict[str, dict[str, Any]] = {}
    state, extras = None, {}
    try:
        for name in checkpoint.files:
            if name == SHARDS or name.startswith("shard-"):
                continue
            with verified(checkpoint, name) as file:
                if name.endswith(_SUFFIX):
                    weights[name.removesuffix(_SUFFIX)] = load_file(file)
                elif name == STATE:
                    extras = (state := _load(file, lazily=share.size > 1)).pop("extras")
                elif name == EXTRAS and not checkpoint.resumable:
                    extras = _load(file, lazily=False)
        for name, own in extras.items():
            weights[name] |= own
        if SHARDS in checkpoint.files:
            replace_marks((state or {}).get("ranks"), lambda key: SAME)
            replace_marks([weights, state], read_shards(checkpoint, share, is_wanted).__getitem__)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, LookupError) as error:
        if isinstance(error, CheckpointError):
            raise
        raise damaged(checkpoint.path, f"it cannot be loaded ({type(error).__name__})") from error
    return Contents(checkpoint.step, checkpoint.epoch, checkpoint.metrics, weights, state)


def read_newest(
    path: Location,
    warn: Callable[[str], object],
    read_one: Callable[[Checkpoint], Contents] = read,
    readers: Channel | None = None,
) -> tuple[Location, Contents] | None:
    """The checkpoint `path`, or the newest whole one in it. None means: start afresh.

    Several `readers` all come to the same checkpoint, or the same refusal.
    """
    channel, found, faults = readers or Channel(), list[Contents](), list[str]()

    def attempt(candidate: Location) -> None:
        checkpoint = read_manifest(candidate)
        if not checkpoint.resumable:
            raise CheckpointError(
                f"the checkpoint {candidate} holds weights alone, so a run cannot resume from it. "
                "Resume from its folder, or load it into a model with load_checkpoint"
            )
        found[:] = [read_one(checkpoint)]

    names = together(channel, lambda: None if channel.rank else _candidates(path, warn))[0]
    if names is None:
        together(channel, partial(attempt, path))
        return path, found[0]
    for name in names:
        try:
            together(channel, partial(attempt, path / name))
        except (NewerFormat, StoreError):
            raise
        except CheckpointError as error:
            faults.append(str(error))
            found.clear()
        else:
            for fault in () if channel.rank else faults:
                warn(f"resuming from {name}, since {fault}")
            return path / name, found[0]
    if faults:
        raise CheckpointError(
            f"{path} holds only damaged checkpoints; move them away to start afresh. The newest: "
            f"{faults[0]}"
        )
    return None


def _candidates(path: Location, warn: Callable[[str], object]) -> list[str] | None:
    """The names of a folder's resumable checkpoints, newest first, or None if it is itself one."""
    if is_checkpoint(path):
        return None
    is_lightnings = path.name in ("last", "best") or path.name.endswith((".ckpt", ".pt"))
    if is_lightnings and path.name not in entries(path.parent):
        warn(f"starting afresh, since there is no {path}; resume_from= takes a folder's path")
    return list(_resumable_names(path))


def _resumable_names(folder: Location) -> Iterator[str]:
    for each in reversed(scan(folder)):
        if each.name.startswith("step-") and SET_ASIDE not in entries(each):
            yield each.name


def read_any(
    path: Location,
    warn: Callable[[str], object],
    read_one: Callable[[Checkpoint], Contents] = read,
    readers: Channel | None = None,
) -> tuple[Location, Contents]:
    """The checkpoint `path`, even one of weights alone, or the newest resumable one in it."""
    channel, found = readers or Channel(), list[Contents]()
    if together(channel, lambda: is_checkpoint(path) or not _exists(path))[0]:
        together(channel, lambda: found.append(read_one(read_manifest(path))))
        return path, found[0]
    if (newest := read_newest(path, warn, read_one, readers)) is None:
        raise CheckpointError(f"{path} holds no step-... checkpoint; give the path of one")
    return newest


def is_a_weight(key: str) -> bool:
    """Whether a key in the shards is that of one of the model's own tensors."""
    return key.startswith("weights['model']")


def _exists(folder: Location) -> bool:
    return folder.is_dir() if isinstance(folder, Path) else bool(entries(folder))


def _load(file: Path, lazily: bool) -> Any:
    """`lazily` is for a process that is going to keep only its own rows of the large tensors."""
    return thaw(torch.load(file, map_location="cpu", weights_only=True, mmap=lazily))


def _is_plain(value: object) -> bool:
    """What safetensors holds. The rest of a state dict goes with the state."""
    return (
        isinstance(value, Tensor)
        and value.layout is torch.strided
        and not (value.is_complex() and value.dtype != torch.complex64)
    )
