"""A served server's checkpoint: one file, which is replaced whole or not at all."""

import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from asynctrain import CheckpointError, FolderLock

_FORMAT, _VERSION = "asynctrain-server", 1


class Archive:
    """Holds the kernel's lock on the folder until it is closed."""

    def __init__(self, folder: Path) -> None:
        try:
            self._lock = FolderLock(folder)
        except CheckpointError:
            raise CheckpointError(
                f"another server or run is writing to {folder}; give each a folder of its own"
            ) from None
        self.path = folder / "server.pt"

    def read(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            with zipfile.ZipFile(self.path) as zipped:
                is_whole = zipped.testzip() is None  # torch.load checks no sums.
            saved = is_whole and torch.load(self.path, map_location="cpu", weights_only=True)
        except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, ValueError):
            saved = None
        if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
            raise CheckpointError(
                f"{self.path} is damaged, or is not a server's. Put a backup in its place, or move "
                "it away to start afresh"
            )
        if saved["version"] > _VERSION:
            raise CheckpointError(
                f"{self.path} has format version {saved['version']}, newer than the {_VERSION} "
                "that this asynctrain reads; upgrade asynctrain"
            )
        return dict(saved["state"])

    def write(self, state: dict[str, Any]) -> None:
        partial = self.path.with_name(".server.pt.partial")
        try:
            with partial.open("wb") as file:
                torch.save({"format": _FORMAT, "version": _VERSION, "state": state}, file)
                file.flush()
                os.fsync(file.fileno())
            try:
                torch.load(partial, weights_only=True, mmap=True)
            except pickle.UnpicklingError:
                raise CheckpointError(
                    "the outer optimizer's state could not be loaded without unpickling; give it "
                    "plain Python numbers as settings"
                ) from None
            partial.replace(self.path)
            if os.name != "nt":  # Windows has no way to flush a folder.
                folder = os.open(self.path.parent, os.O_RDONLY)
                try:
                    os.fsync(folder)
                finally:
                    os.close(folder)
        finally:
            partial.unlink(missing_ok=True)

    def close(self) -> None:
        self._lock.release()
