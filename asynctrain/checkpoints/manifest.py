"""A checkpoint as its manifest describes it, and finding the checkpoints of a folder."""

import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

from ..errors import CheckpointError, StoreError
from ..storage import Location, PathName, Url, entries, fetched, locate
from .migrations import migrate_manifest

FORMAT, VERSION = "asynctrain-checkpoint", 4
MANIFEST, WEIGHTS, STATE = "manifest.json", "model.safetensors", "state.pt"
EXTRAS, SHARDS, SET_ASIDE = "extras.pt", "shards.json", "set-aside"
PARTIAL, ABANDONED = ".asynctrain-partial-", ".asynctrain-abandoned"
NAME = re.compile(r"(step|best)-(\d{8,})(?:\.(\d+))?")
FILE_NAME = re.compile(r"[a-z0-9-]{1,64}\.[a-z]{1,16}")
_MAX_BYTES = 2**20
_COUNTS = ("version", "step", "epoch", "revision", "changes")


class NewerFormat(CheckpointError):
    """Not damage: passing such a checkpoint over would silently lose its progress."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """What a manifest says. Its methods read and write files, so keep them off the loop.

    It can be used wherever a path can, such as in `resume_from=` and `load_checkpoint`.
    """

    path: Location
    """A `Path` or, on an fsspec store, a URL that has `name`, `parent` and `/` as a path does."""
    version: int
    step: int
    epoch: int
    resumable: bool
    """False for the weights alone, as a hook on ValidationEnded saves them."""
    metrics: Mapping[str, float]
    """The scores of those weights, or for a resumable checkpoint, the last scores before it."""
    files: Mapping[str, Mapping[str, Any]] = field(repr=False)
    revision: int = 0
    """How many edits and restores there had been."""
    is_set_aside: bool = False
    """Whether a run has gone on from an earlier one, so that this is used only if it is named."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """The JSON of your own that was saved with it."""
    run: str | None = None
    """The name of the run that wrote it, if the checkpoint says."""
    changes: int = 0
    """How many updates that run's replicas had made in all, plus its edits and restores."""
    lineage: Mapping[str, int] = field(default_factory=dict, repr=False)
    """The runs that came before that one, each with the `changes` that the next went on from."""
    by_checkpointer: bool = False
    """Whether a `Checkpointer` wrote it, and so may come to delete it."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def verify(self) -> None:
        """Raise CheckpointError unless every file is as it was written."""
        for name in self.files:
            with verified(self, name):
                pass

    def set_aside(self, aside: bool = True) -> None:
        """Keep it from being deleted, or taken as its folder's newest. False undoes that."""
        if aside:
            (self.path / SET_ASIDE).write_bytes(b"")
        else:
            (self.path / SET_ASIDE).unlink(missing_ok=True)

    def delete(self) -> bool:
        """Remove it, and return True, unless someone has put files of their own in it."""
        path, own = self.path, [MANIFEST, *self.files]
        inside = entries(path)
        own += [name for name in inside if name.startswith(PARTIAL)]  # A displaced run's marks.
        if not inside.keys() <= set(own) or (isinstance(path, Path) and path.is_symlink()):
            return False
        # Out of sight first, so that a crash leaves no half of a checkpoint behind.
        if isinstance(path, Url):
            for name in own:
                (path / name).unlink()
            path.rmdir()
        elif inside:
            shutil.rmtree(path.rename(path.with_name(PARTIAL + path.name)))
        return True


@contextmanager
def verified(checkpoint: Checkpoint, name: str) -> Iterator[Path]:
    """One of its files on this machine, once that has proved to be as it was written."""
    path = checkpoint.path
    try:
        expected = checkpoint.files[name]
        with fetched(path / name, expected["bytes"]) as file:
            if (size := file.stat().st_size) != expected["bytes"]:
                raise damaged(path, f"{name} has {size} bytes, not {expected['bytes']}")
            if describe_file(file) != expected:
                raise damaged(path, f"{name} has been altered")
            yield file
    except (FileNotFoundError, IsADirectoryError):
        raise damaged(path, f"{name} is missing") from None


def damaged(path: Location, why: str) -> CheckpointError:
    return CheckpointError(f"the checkpoint {path} is damaged: {why}. Use another, or a backup")


def list_checkpoints(folder: PathName) -> list[Checkpoint]:
    """Those in `folder` whose manifests can be read, oldest first. They are not verified.

    Returns:
        An empty list if the folder does not exist. This reads files, so keep it off the loop.
    """
    found = []
    for path in checkpoint_paths(as_given(folder)):
        if (checkpoint := unless_damaged(path, entries(path))) is not None:
            found.append(checkpoint)
    return found


def unless_damaged(path: Location, inside: Mapping[str, int | None]) -> Checkpoint | None:
    try:
        return read_manifest(path, inside)
    except StoreError:
        raise
    except CheckpointError:
        return None


def as_given(name: PathName) -> Location:
    """Like `locate`, but a relative path stays relative."""
    place = locate(name)
    return Path(name) if isinstance(place, Path) and place == Path(name).absolute() else place


def order_of(name: str) -> tuple[int, int, str]:
    """Checkpoints go by step, and then by the number after it. File times play no part."""
    parts = NAME.fullmatch(name)
    assert parts is not None
    return int(parts[2]), int(parts[3] or 0), name


def checkpoint_names(folder: Location) -> list[str]:
    """Whatever is named as a checkpoint, in order."""
    return sorted(filter(NAME.fullmatch, entries(folder)), key=order_of)


def checkpoint_paths(folder: Location) -> list[Location]:
    return [folder / name for name in checkpoint_names(folder)]


def is_committed(path: Location, inside: Mapping[str, object]) -> bool:
    """False for an upload that is unfinished, and for what has been pruned since it was listed."""
    if isinstance(path, Path):
        return bool(inside) or path.exists()
    return MANIFEST in inside and not _is_abandoned(path, inside)


def _is_abandoned(path: Location, inside: Mapping[str, object]) -> bool:
    """A stalled run's manifest may arrive after the rest of its upload has been cleared away."""
    is_alone = isinstance(path, Url) and inside.keys() - {SET_ASIDE} == {MANIFEST}
    return is_alone or ABANDONED in inside


def is_checkpoint(path: Location) -> bool:
    """Whether `path` is meant as one checkpoint, whole or not, and not as a folder of them."""
    if NAME.fullmatch(path.name) or (isinstance(path, Path) and path.is_file()):
        return True
    names = entries(path)
    return not any(map(NAME.fullmatch, names)) and bool(names.keys() & {MANIFEST, WEIGHTS, STATE})


def make_manifest(files: Mapping[str, Any], metrics: Mapping[str, float], **more: Any) -> str:
    fields = {
        "format": FORMAT,
        "version": VERSION,
        **more,
        "metrics": {
            name: value if math.isfinite(value) else None for name, value in metrics.items()
        },
        "files": dict(sorted(files.items())),
    }
    return json.dumps(fields | {"sha256": _hash_fields(fields)}, indent=2) + "\n"


def read_manifest(path: Location, inside: Mapping[str, int | None] | None = None) -> Checkpoint:
    inside = entries(path) if inside is None else inside
    if _is_abandoned(path, inside) or not (inside or (isinstance(path, Path) and path.is_dir())):
        raise CheckpointError(f"there is no checkpoint at {path}; a checkpoint is a folder")
    if (size := inside.get(MANIFEST)) is None:
        raise damaged(path, f"{MANIFEST} is missing")
    if size > _MAX_BYTES:
        raise damaged(path, f"{MANIFEST} is larger than {_MAX_BYTES} bytes")
    try:
        return parse_manifest(path, (path / MANIFEST).read_bytes(), SET_ASIDE in inside)
    except FileNotFoundError:
        raise damaged(path, f"{MANIFEST} is missing") from None


def parse_manifest(path: Location, text: bytes, is_set_aside: bool) -> Checkpoint:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"{MANIFEST} is not JSON ({error})") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise damaged(path, f"{MANIFEST} is not asynctrain's")
    if _is_count(version := fields.get("version")) and version > VERSION:
        raise NewerFormat(
            f"the checkpoint {path} has format version {version}, newer than the {VERSION} that "
            "this asynctrain reads; upgrade asynctrain"
        )
    is_as_written = fields.pop("sha256", None) == _hash_fields(fields)
    if not (is_as_written and _is_well_formed(fields := migrate_manifest(fields))):
        raise damaged(path, f"{MANIFEST} has been altered")
    return Checkpoint(
        path=path,
        resumable=STATE in fields["files"],
        is_set_aside=is_set_aside,
        metrics={k: math.nan if v is None else v for k, v in fields["metrics"].items()},
        lineage=dict(fields["lineage"]),
        **{
            name: fields[name] for name in (*_COUNTS, "files", "metadata", "run", "by_checkpointer")
        },
    )


def _is_well_formed(fields: dict[str, Any]) -> bool:
    metrics, files, lineage = fields.get("metrics"), fields.get("files"), fields.get("lineage")
    return (
        all(_is_count(fields.get(n)) for n in _COUNTS)
        and isinstance(fields.get("run", 0), str | None)
        and isinstance(fields.get("by_checkpointer"), bool)
        and isinstance(lineage, list)
        and all(isinstance(e, list) and list(map(type, e)) == [str, int] for e in lineage)
        and isinstance(fields.get("metadata"), dict)
        and isinstance(metrics, dict)
        and all(
            isinstance(value, float | None) or (type(value) is int and abs(value) < 1e308)
            for value in metrics.values()
        )
        and isinstance(files, dict)
        and WEIGHTS in files
        and all(
            FILE_NAME.fullmatch(name)
            and isinstance(entry, dict)
            and entry.keys() == {"bytes", "sha256"}
            and _is_count(entry["bytes"])
            for name, entry in files.items()
        )
    )


def _is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 2**63


def _hash_fields(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def describe_file(file: Path) -> dict[str, Any]:
    with file.open("rb") as opened:
        digest = hashlib.file_digest(opened, "sha256").hexdigest()
    return {"bytes": file.stat().st_size, "sha256": digest}
