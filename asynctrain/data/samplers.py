"""The objects inside a source that decide its order: samplers, datasets and their generators."""

import copy
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from ..errors import accepts
from ..runtime.generators import get_state, is_generator, set_state

_LINKS = (
    "sampler",
    "batch_sampler",
    "dataset",
    "datasets",
    "collate_fn",
    "transform",
    "transforms",
)
_DEPTH = 6

# For each object whose epoch a run has set: the epoch that it began with, and the last one given.
_told: weakref.WeakKeyDictionary[object, tuple[int, int]] = weakref.WeakKeyDictionary()


def parts_of(source: object) -> dict[str, Any]:
    """The source, and whatever it reads through, by paths such as "batch_sampler.sampler"."""
    return {path or "loader": part for path, part in _walk(source, "", _DEPTH)}


def _walk(part: object, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    yield path, part
    for name in _LINKS if depth else ():
        inner = (_ask(part, "__dict__") or {}).get(name)
        if isinstance(inner, list | tuple) and name.endswith("s"):
            for index, each in enumerate(inner):
                yield from _walk(each, f"{path}.{name}.{index}".lstrip("."), depth - 1)
        elif inner is not None:
            yield from _walk(inner, f"{path}.{name}".lstrip("."), depth - 1)


class EpochSetter:
    """Calls `set_epoch` on each part of a source that has it, or all epochs would be alike.

    A part whose `epoch` the user has set before the run counts on from there.
    """

    def __init__(self, source: object) -> None:
        self._source = source
        self._firsts: dict[int, int] = {}

    def __call__(self, epochs_done: int) -> None:
        parts = {id(part): part for part in parts_of(self._source).values() if _has_epochs(part)}
        for key, part in reversed(parts.items()):  # A wrapper has the last word on what it wraps.
            first = self._firsts.setdefault(key, _first_epoch(part))
            part.set_epoch(first + epochs_done)
            with suppress(TypeError):  # It cannot be hashed, or weakly referred to.
                _told[part] = (first, first + epochs_done)


def _ask(part: object, name: str) -> Any:
    """An attribute or None. A dataset's own `__getattr__` may raise anything for a strange name."""
    try:
        return getattr(part, name)
    except Exception:
        return None


def _has_epochs(part: object) -> bool:
    return callable(method := _ask(part, "set_epoch")) and accepts(method, 0)


def _first_epoch(part: object) -> int:
    epoch = _ask(part, "epoch")
    try:
        first, last = _told.get(part, (0, None))
    except TypeError:
        return 0
    return max(epoch, 0) if isinstance(epoch, int) and epoch != last else first


def save_parts(source: object) -> dict[str, Any]:
    """The parts' generators, epochs and state dicts, by their paths."""
    saved: dict[str, Any] = {}
    for path, part in parts_of(source).items():
        for name, generator in _generators_of(part).items():
            saved[f"{path}.{name}"] = get_state(generator)
        counts_epochs = _has_epochs(part) or "epoch" in (_ask(part, "__dict__") or ())
        if counts_epochs and isinstance(epoch := _ask(part, "epoch"), int):
            saved[f"{path}.epoch"] = epoch
        if _has_state(part, source):
            try:
                saved[f"{path}.state_dict()"] = copy.deepcopy(part.state_dict())
            except Exception as error:  # That is for a save to report, if there ever is one.
                saved[f"{path}.state_dict()"] = error.with_traceback(None)
    return saved


def restore_parts(
    source: object, saved: dict[str, Any], in_epoch: bool = True, state_dicts: bool = True
) -> None:
    """Undo whatever has happened to the parts since `save_parts`."""
    distinct = {id(part): (path, part) for path, part in reversed(parts_of(source).items())}
    for path, part in distinct.values():
        epoch = saved.get(f"{path}.epoch")
        if epoch is not None and epoch != getattr(part, "epoch", epoch):
            if not _has_epochs(part):
                part.epoch = epoch
            elif in_epoch:  # Otherwise it is about to be told of the next.
                part.set_epoch(epoch)
        if state_dicts and f"{path}.state_dict()" in saved and _has_state(part, source):
            part.load_state_dict(copy.deepcopy(saved[f"{path}.state_dict()"]))
        for name, generator in _generators_of(part).items():
            if f"{path}.{name}" in saved:
                set_state(generator, saved[f"{path}.{name}"])


def _has_state(part: object, source: object) -> bool:
    """A stream that has a state answers for its parts, and one that has none is only skipped."""
    is_indexed = isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset)
    methods = all(_ask(part, name) is not None for name in ("state_dict", "load_state_dict"))
    return is_indexed and methods and part is not source and not isinstance(part, nn.Module)


def _generators_of(part: object) -> dict[str, Any]:
    return {k: v for k, v in (_ask(part, "__dict__") or {}).items() if is_generator(v)}
