"""A checkpoint as its manifest describes it, and finding the checkpoints of a folder."""

import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias, TypeGuard

from ..errors import CheckpointError

PathName: TypeAlias = str | os.PathLike[str]

FORMAT, VERSION = "asynctrain-checkpoint", 2
MANIFEST, WEIGHTS, STATE = "manifest.json", "model.safetensors", "state.pt"
EXTRAS, SET_ASIDE = "extras.pt", "set-aside"
PARTIAL = ".asynctrain-partial-"
NAME = re.compile(r"(step|best)-(\d{8,})(?:\.(\d+))?")
_MAX_BYTES = 2**20


class NewerFormat(CheckpointError):
    """Not damage: passing such a checkpoint over would silently lose its progress."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """What a manifest says. Its methods read and write files, so keep them off the loop.

    It can be used wherever a path can, such as in `resume_from=` and `load_checkpoint`.
    """

    path: Path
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

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def verify(self) -> None:
        """Raise CheckpointError unless every file is as it was written."""
        for name, expected in self.files.items():
            file = self.path / name
            if not file.is_file():
                raise damaged(self.path, f"{name} is missing")
            if (size := file.stat().st_size) != expected["bytes"]:
                raise damaged(self.path, f"{name} has {size} bytes, not {expected['bytes']}")
            if _hash_file(file) != expected["sha256"]:
                raise damaged(self.path, f"{name} has been altered")

    def set_aside(self, aside: bool = True) -> None:
        """Keep it from being deleted, or taken as its folder's newest. False undoes that."""
        if aside:
            (self.path / SET_ASIDE).touch()
        else:
            (self.path / SET_ASIDE).unlink(missing_ok=True)

    def delete(self) -> bool:
        """Remove it, and return True, unless someone has put files of their own in it."""
        if self.path.is_symlink() or not set(os.listdir(self.path)) <= {MANIFEST, *self.files}:
            return False
        # Out of sight first, so that a crash leaves no half of a checkpoint behind.
        shutil.rmtree(self.path.rename(self.path.with_name(PARTIAL + self.path.name)))
        return True


def damaged(path: Path, why: str) -> CheckpointError:
    return CheckpointError(f"the checkpoint {path} is damaged: {why}. Use another, or a backup")


def list_checkpoints(folder: PathName) -> list[Checkpoint]:
    """Those in `folder` whose manifests can be read, oldest first. They are not verified.

    Returns:
        An empty list if the folder does not exist. This reads files, so keep it off the loop.
    """
    found = []
    for path in scan(Path(folder)):
        with suppress(CheckpointError):
            found.append(read_manifest(path))
    return found


def scan(folder: Path) -> list[Path]:
    """Whatever is named as a checkpoint, by step and then revision. File times play no part."""
    names = [NAME.fullmatch(name) for name in os.listdir(folder)] if folder.is_dir() else []
    ordered = sorted((int(name[2]), int(name[3] or 0), name[0]) for name in names if name)
    return [folder / name for _, _, name in ordered]


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is meant as one checkpoint, whole or not, and not as a folder of them."""
    holds_parts = not scan(path) and any((path / n).exists() for n in (MANIFEST, WEIGHTS, STATE))
    return holds_parts or bool(NAME.fullmatch(path.name))


def make_manifest(
    folder: Path, step: int, epoch: int, metrics: Mapping[str, float], revision: int
) -> str:
    fields = {
        "format": FORMAT,
        "version": VERSION,
        "step": step,
        "epoch": epoch,
        "revision": revision,
        "metrics": {
            name: value if math.isfinite(value) else None for name, value in metrics.items()
        },
        "files": {
            file.name: {"bytes": file.stat().st_size, "sha256": _hash_file(file)}
            for file in sorted(folder.iterdir())
        },
    }
    return json.dumps(fields | {"sha256": _hash_fields(fields)}, indent=2) + "\n"


def read_manifest(path: Path) -> Checkpoint:
    file = path / MANIFEST
    if not path.is_dir():
        raise CheckpointError(f"there is no checkpoint at {path}; a checkpoint is a folder")
    if not file.is_file():
        raise damaged(path, f"{MANIFEST} is missing")
    if file.stat().st_size > _MAX_BYTES:
        raise damaged(path, f"{MANIFEST} is larger than {_MAX_BYTES} bytes")
    try:
        fields = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"{MANIFEST} is not JSON ({error})") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise damaged(path, f"{MANIFEST} is not asynctrain's")
    if _is_count(version := fields.get("version")) and version > VERSION:
        raise NewerFormat(
            f"the checkpoint {path} has format version {version}, newer than the {VERSION} that "
            "this asynctrain reads; upgrade asynctrain"
        )
    if fields.pop("sha256", None) != _hash_fields(fields) or not _is_well_formed(fields):
        raise damaged(path, f"{MANIFEST} has been altered")
    return Checkpoint(
        path=path,
        version=fields["version"],
        step=fields["step"],
        epoch=fields["epoch"],
        resumable=STATE in fields["files"],
        metrics={k: math.nan if v is None else v for k, v in fields["metrics"].items()},
        files=fields["files"],
        revision=fields.get("revision", 0),
        is_set_aside=(path / SET_ASIDE).exists(),
    )


def _is_well_formed(fields: dict[str, Any]) -> bool:
    metrics, files = fields.get("metrics"), fields.get("files")
    return (
        all(_is_count(fields.get(name)) for name in ("version", "step", "epoch"))
        and _is_count(fields.get("revision", 0))
        and isinstance(metrics, dict)
        and all(
            isinstance(value, float | None) or (type(value) is int and abs(value) < 1e308)
            for value in metrics.values()
        )
        and isinstance(files, dict)
        and WEIGHTS in files
        and all(
            re.fullmatch(r"[a-z0-9-]{1,64}\.[a-z]{1,16}", name)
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


def _hash_file(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
