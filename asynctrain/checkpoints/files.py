"""Writing a checkpoint so that it is whole or absent, and reading each process's part back."""

import pickle
from collections.abc import Callable, Container, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save, save_file
from torch import Tensor

from ..distributed.channel import Channel
from ..distributed.coordinator import Coordinator
from ..distributed.differences import SAME, fill_in_the_same
from ..errors import CheckpointError, StoreError
from ..models.memory import is_strided
from ..storage import Location, entries
from .drafts import Draft, Receipt
from .encoding import StateCopier, thaw
from .manifest import (
    EXTRAS,
    SET_ASIDE,
    SHARDS,
    STATE,
    VERSION,
    Checkpoint,
    NewerFormat,
    checkpoint_names,
    damaged,
    is_checkpoint,
    is_committed,
    make_manifest,
    read_manifest,
    verified,
)
from .shards import Piece, Share, make_index, read_shards, replace_marks, shard_name

T = TypeVar("T")

_SUFFIX = ".safetensors"
_WHOLE, _ALONE = Share(), Channel()


class Contents(NamedTuple):
    step: int
    epoch: int
    metrics: Mapping[str, float]
    weights: dict[str, dict[str, Any]]
    """State dicts by file name. "model" is replica 0's."""
    state: dict[str, Any] | None
    revision: int = 0
    changes: int = 0
    metadata: Mapping[str, Any] | None = None
    by_checkpointer: bool = False
    version: int = VERSION


def write(
    draft: Draft[Any], contents: Contents, pieces: dict[str, Piece], writers: Channel
) -> None:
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
        names = ("step", "epoch", "revision", "changes", "by_checkpointer")
        fields = {name: getattr(contents, name) for name in names} | dict(draft.origin)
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
    step, epoch, metrics = checkpoint.step, checkpoint.epoch, checkpoint.metrics
    return Contents(step, epoch, metrics, weights, state, version=checkpoint.version)


def read_newest(
    path: Location,
    warn: Callable[[str], object],
    read_one: Callable[[Checkpoint], Contents] = read,
    channel: Channel = _ALONE,
) -> tuple[Checkpoint, Contents] | None:
    """The checkpoint `path`, or the newest whole one in it. None means: start afresh.

    All the processes of `channel` come to the same checkpoint, or the same refusal.
    """
    faults: list[str] = []
    if _ask_the_first(channel, partial(is_checkpoint, path)):
        return _read_together(channel, partial(_read_resumable, path, read_one))
    found = newest_in(path, read_one, faults, channel)
    if found is None and faults:
        raise CheckpointError(
            f"{path} holds only damaged checkpoints; move them away to start afresh. The newest: "
            f"{faults[0]}"
        )
    if found is not None and not channel.rank:
        for fault in faults:
            warn(f"resuming from {found[0].path.name}, since {fault}")
    return found


def newest_in(
    folder: Location,
    read_one: Callable[[Checkpoint], T],
    faults: list[str],
    channel: Channel = _ALONE,
) -> tuple[Checkpoint, T] | None:
    """The newest resumable one that `read_one` accepts. The damage met is added to `faults`.

    One that is pruned while it is being read is no fault: there is a newer one by then.
    """
    passed_over: set[str] = set()
    while name := _ask_the_first(channel, partial(newest_name, folder, passed_over)):
        path = folder / name
        try:
            return _read_together(channel, partial(_read_resumable, path, read_one))
        except (NewerFormat, StoreError):
            raise
        except CheckpointError as error:
            if _ask_the_first(channel, partial(_is_still_there, path)):
                passed_over.add(name)
                faults.append(str(error))
    return None


def read_any(
    path: Location,
    warn: Callable[[str], object],
    read_one: Callable[[Checkpoint], Contents] = read,
    channel: Channel = _ALONE,
) -> tuple[Checkpoint, Contents]:
    """The checkpoint `path`, even one of weights alone, or the newest resumable one in it."""
    if _ask_the_first(channel, lambda: is_checkpoint(path) or not _exists(path)):
        return _read_together(channel, lambda: (found := read_manifest(path), read_one(found)))
    if (newest := read_newest(path, warn, read_one, channel)) is None:
        raise CheckpointError(f"{path} holds no step-... checkpoint; give the path of one")
    return newest


def _read_resumable(path: Location, read_one: Callable[[Checkpoint], T]) -> tuple[Checkpoint, T]:
    if not (checkpoint := read_manifest(path)).resumable:
        raise CheckpointError(
            f"the checkpoint {path} holds weights alone, so a run cannot resume from it. "
            "Resume from its folder, or load it into a model with load_checkpoint"
        )
    return checkpoint, read_one(checkpoint)


def newest_name(folder: Location, passed_over: Container[str], kind: str = "step") -> str | None:
    """A live run may commit one checkpoint and prune the one before while this is looking.

    So if it meets one that is not there, it looks again until it sees the same twice.
    """
    last_seen = None
    while True:
        absent, newest = [], None
        for name in reversed(checkpoint_names(folder)):
            if name.startswith(f"{kind}-") and name not in passed_over:
                if not is_committed(folder / name, inside := entries(folder / name)):
                    absent.append(name)
                elif SET_ASIDE not in inside:
                    newest = name
                    break
        if not absent or last_seen == (absent, newest):
            return newest
        last_seen = (absent, newest)


def _is_still_there(path: Location) -> bool:
    return is_committed(path, entries(path))


def _ask_the_first(channel: Channel, ask: Callable[[], T]) -> T | None:
    return together(channel, lambda: None if channel.rank else ask())[0]


def _read_together(channel: Channel, read_own: Callable[[], T]) -> T:
    """What this process has read, unless any has failed."""
    found: list[T] = []
    together(channel, lambda: found.append(read_own()))
    return found[0]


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
    return isinstance(value, Tensor) and is_strided(value) and _is_in_safetensors(value.dtype)


@cache
def _is_in_safetensors(dtype: torch.dtype) -> bool:
    try:
        save({"trial": torch.empty(2, dtype=dtype, device="cpu")})
    except (LookupError, SafetensorError):
        return False
    return True


class Saved(NamedTuple):
    checkpoint: Checkpoint
    ranks: list[Contents]
    """This process's own part or, if the job had another number of processes, all of theirs."""
    is_resized: bool


def add_other_ranks(coordinator: Coordinator, frozen: Contents) -> Contents:
    """On rank 0, add the other ranks' parts, less the tensors that equal rank 0's, as most do."""
    if frozen.state is None:
        return frozen
    others = coordinator.gather_differences({"weights": frozen.weights, "state": frozen.state})
    return frozen._replace(state=frozen.state | {"ranks": others}) if others else frozen


def read_own(
    coordinator: Coordinator, path: Location, warn: Callable[[str], object], share: Share | None
) -> Saved | None:
    """What this process needs of the checkpoint `path`, or of the newest whole one in it.

    The processes of a sharded job each read their `share`. Otherwise rank 0 alone reads, so that no
    disk need be shared.
    """
    channel, rank = coordinator.control, coordinator.rank
    if share is not None:
        found = read_newest(path, warn, partial(read, share=share), channel)
    else:
        found = None if rank else read_newest(path, warn)
    others = found[1].state.pop("ranks", []) if found and found[1].state else []
    is_resized = channel.broadcast(len(others) + 1 != coordinator.size)
    if share is None and coordinator.needs_consensus:
        found, others = _scatter(coordinator, found, others, is_resized)
    if found is None:
        return None
    parts = [None, *others] if is_resized else [others[rank - 1] if rank else None]
    return Saved(found[0], [_of_a_rank(found[1], part) for part in parts], is_resized)


def of_every_rank(contents: Contents) -> list[Contents]:
    others = contents.state.pop("ranks", []) if contents.state else []
    return [_of_a_rank(contents, part) for part in (None, *others)]


def _of_a_rank(first: Contents, differences: dict[str, Any] | None) -> Contents:
    return first._replace(**fill_in_the_same(differences or {}, first._asdict()))


def _scatter(
    coordinator: Coordinator,
    found: tuple[Checkpoint, Contents] | None,
    others: list[Any],
    to_all: bool,
) -> tuple[tuple[Checkpoint, Contents] | None, list[Any]]:
    """Give every process rank 0's part, and how its own differs or, `to_all`, how each does."""
    channel, rank = coordinator.control, coordinator.rank

    def send(part: Any) -> Any:
        sent = channel.broadcast(part and StateCopier().freeze(part))
        return thaw(sent) if rank else part

    first = send(found and {"checkpoint": vars(found[0]), **found[1]._asdict()})
    if first is None:
        return None, []
    kept = []
    for index in range(channel.broadcast(len(others))):
        part = send(None if rank else others.pop(0))
        kept.append(part if to_all or index + 1 == rank else None)
    return (Checkpoint(**first.pop("checkpoint")), Contents(**first)), kept
