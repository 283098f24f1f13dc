"""Three ways to get the next logits of several requests, and finding which is right for a model."""

import math
import mmap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from asynctrain import NonFiniteError, get_logger

Prompts = dict[int, list[int]]
"""All the tokens that each request has so far, by its number."""

_ROOM = 32  # For how many further tokens a cache makes room at a time.
_SHORT = 1024  # Tokens. Each further class of lengths reaches four times as far.
_READ_AT_ONCE = 256  # Tokens, with their padding.


class Rows(Protocol):
    def advance(self, model: Any, wanted: Prompts) -> Tensor:
        """The logits for each request's next token. It forgets those that are no longer wanted."""


class Apart:
    """A pass for each request, with the model's own kind of cache or with none."""

    def __init__(self, use_cache: bool) -> None:
        self._use_cache = use_cache
        self._caches: dict[tuple[int, int], Any] = {}

    def advance(self, model: Any, wanted: Prompts) -> Tensor:
        before, self._caches, logits = self._caches, {}, []
        for number, ids in wanted.items():
            cache = before.pop((number, len(ids) - 1), None)
            new = torch.tensor([ids if cache is None else ids[-1:]], device=model.device)
            options = {} if cache is None else {"cache": cache}
            output = model(input_ids=new, use_cache=self._use_cache, **options)
            if self._use_cache:
                self._caches[number, len(ids)] = output.cache
            logits.append(output.logits[0, -1].clone())
        return torch.stack(logits)


class _Layer(DynamicLayer):
    """Its keys and values are views of a larger `room`, so a new token copies nothing else."""

    room: list[Tensor]

    def show(self, rows: int, start: int, end: int) -> None:
        self.keys, self.values = (each[:rows, :, start:end] for each in self.room)
        self._next, self.is_initialized = (rows, start, end + 1), True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        rows, start, end = self._next
        for whole, new in zip(self.room, (key_states, value_states), strict=True):
            whole[:rows, :, end - 1 : end] = new
        self.show(rows, start, end)
        return self.keys, self.values


class Together:
    """One pass for all. The rows of its cache end in one column, so a sliding window is right."""

    def __init__(self) -> None:
        self._layers: list[_Layer] = []
        self._rows: list[tuple[int, int]] = []
        """The request in each, and how many of its tokens are there."""
        self._end = 0

    def advance(self, model: Any, wanted: Prompts) -> list[Tensor]:
        for row, (number, length) in reversed(list(enumerate(self._rows))):
            if len(wanted.get(number, ())) != length + 1:
                self._remove(row)
        logits = self._step(model, wanted) if self._rows else {}
        newcomers: dict[tuple[int, ...], list[int]] = {}
        for number, ids in wanted.items():
            if number not in logits:
                newcomers.setdefault(tuple(ids), []).append(number)
        for prompts in _groups(sorted(newcomers, key=len, reverse=True)):
            cache = DynamicCache()
            read = _forward(model, prompts, list(map(len, prompts)), cache)
            self._make_room(len(wanted), len(prompts[0]), cache)
            for place, prompt in enumerate(prompts):
                self._add(newcomers[prompt], len(prompt), cache, place)
                logits |= dict.fromkeys(newcomers[prompt], read[place])
        return [logits[number] for number in wanted]

    def _step(self, model: Any, wanted: Prompts) -> dict[int, Tensor]:
        self._make_room(len(self._rows), 0, Cache(layers=[*self._layers]))
        for layer in self._layers:
            layer.show(len(self._rows), self._end - self._longest(), self._end)
        self._rows = [(number, length + 1) for number, length in self._rows]
        self._end += 1
        numbers, lengths = zip(*self._rows, strict=True)
        last = [wanted[number][-1:] for number in numbers]
        logits = _forward(model, last, list(lengths), Cache(layers=[*self._layers]))
        return dict(zip(numbers, logits, strict=True))

    def _longest(self) -> int:
        return max((length for _, length in self._rows), default=0)

    def _remove(self, row: int) -> None:
        last = self._rows.pop()
        if row < len(self._rows):
            self._rows[row] = last
            for whole in (each for layer in self._layers for each in layer.room):
                whole[row] = whole[len(self._rows)]

    def _make_room(self, rows: int, length: int, like: Any) -> None:
        """For so many rows in all, for a new one of that length, and for one more token."""
        if self._layers:
            held, _, width, _ = self._layers[0].room[0].shape
            if rows <= held and length <= self._end < width:
                return
        self._layers = self._layers or [_Layer() for _ in like.layers]  # type: ignore[no-untyped-call]
        live, kept, end = len(self._rows), self._longest(), max(self._longest(), length)
        for layer, sample in zip(self._layers, like.layers, strict=True):
            parts = (sample.keys, sample.values)
            room = [_zeros(p, (rows, p.shape[1], end + _ROOM, p.shape[3])) for p in parts]
            for new, old in zip(room, layer.room, strict=True) if live else ():
                new[:live, :, end - kept : end] = old[:live, :, self._end - kept : self._end]
            layer.room = room
            layer.show(live, end, end)
        self._end = end

    def _add(self, numbers: list[int], length: int, cache: Any, place: int) -> None:
        rows = slice(len(self._rows), len(self._rows) + len(numbers))
        for layer, read in zip(self._layers, cache.layers, strict=True):
            for whole, new in zip(layer.room, (read.keys, read.values), strict=True):
                whole[rows] = 0  # A mask would not hide a NaN that another request has left.
                whole[rows, :, self._end - length : self._end] = new[place, :, -length:]
        self._rows += [(number, length) for number in numbers]


class ByLength:
    """A cache is as wide as its longest row, so very long rows are kept apart from short ones."""

    def __init__(self) -> None:
        self._classes: dict[int, Together] = {}

    def advance(self, model: Any, wanted: Prompts) -> Tensor:
        groups: dict[int, Prompts] = {}
        for number, ids in wanted.items():
            groups.setdefault(((len(ids) // _SHORT).bit_length() + 1) // 2, {})[number] = ids
        self._classes = {size: self._classes.get(size) or Together() for size in groups}
        logits: dict[int, Tensor] = {}
        for size, group in groups.items():
            logits.update(zip(group, self._classes[size].advance(model, group), strict=True))
        return torch.stack([logits[number] for number in wanted])


def _zeros(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """On a CPU it has pages of its own, since the C library would keep each outgrown cache."""
    if not like.is_cpu:
        return like.new_zeros(shape)
    pages = mmap.mmap(-1, math.prod(shape) * like.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


def _groups(longest_first: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    """Prompts that are read in one pass. None has more padding than half of its length."""
    while longest_first:
        width = len(longest_first[0])
        most = longest_first[: max(1, _READ_AT_ONCE // width)]
        yield (group := [each for each in most if 3 * len(each) >= 2 * width])
        longest_first = longest_first[len(group) :]


def _forward(model: Any, new: list[Any], lengths: list[int], cache: Cache) -> Tensor:
    """Each row is padded on the left, and will have so many tokens once it has the `new` ones."""
    width, device = max(map(len, new)), model.device
    ids = torch.tensor([[row[0]] * (width - len(row)) + list(row) for row in new], device=device)
    columns = torch.arange(-max(lengths), 0, device=device)
    positions = columns + torch.tensor(lengths, device=device)[:, None]
    output = model(
        input_ids=ids,
        attention_mask=(positions >= 0).long(),
        position_ids=positions[:, -width:].clamp(min=0),
        cache=cache,
        use_cache=True,
        logits_to_keep=1,
    )
    logits: Tensor = output.logits[:, -1]
    return logits


_ways: dict[object, Callable[[], Rows]] = {}


def rows_for(model: Any) -> Rows:
    """The quickest way that gives the logits of a whole pass. Each kind of model is tried once."""
    kind = (tuple(map(type, model.modules())), model.config.to_json_string(use_diff=False))
    if kind not in _ways:
        ways: list[Callable[[], Rows]] = [ByLength] if _has_plain_layers(model) else []
        ways.append(partial(Apart, use_cache=True))
        found = next((way for way in ways if _is_right(model, way())), None)
        _ways[kind] = found or partial(Apart, use_cache=False)
        if found is not ByLength:
            get_logger().warning(
                f"the cache of a {type(model).__name__} cannot be batched, so each request gets "
                "passes of its own"
            )
    return _ways[kind]()


def _has_plain_layers(model: Any) -> bool:
    """A short trial would not show what padding does to chunks of attention."""
    config = model.config.get_text_config()
    kinds = set(map(type, DynamicCache(config=config).layers))
    is_chunked = getattr(config, "attention_chunk_size", None)
    return kinds <= {DynamicLayer, DynamicSlidingWindowLayer} and not is_chunked


def _is_right(model: Any, rows: Rows) -> bool:
    middle = len(model.get_input_embeddings().weight) // 2  # Special tokens magnify rounding.
    whole = {0: [middle + n for n in (0, 1, 2, 1)], 1: [middle + n for n in (2, 0, 1, 0, 2)]}
    expected = Apart(use_cache=False).advance(model, whole)
    if not expected.isfinite().all():
        raise NonFiniteError("the model's logits are not finite")
    try:
        rows.advance(model, {number: ids[:-1] for number, ids in whole.items()})
        gap = (rows.advance(model, whole) - expected).abs().max()
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False
    is_exact = expected.is_cpu and expected.dtype.itemsize >= 4 and model.dtype.itemsize >= 4
    return bool(gap <= (1e-3 if is_exact else 0.05) * expected.abs().max())
