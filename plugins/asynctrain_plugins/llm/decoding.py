"""What a sampler calls on a snapshot. That may be in another process, so its cache stays here."""

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .caches import Rows, rows_for

_rows: WeakKeyDictionary[nn.Module, dict[str, Rows]] = WeakKeyDictionary()
"""By the model and the sampler's name, so that no cache outlives its weights."""


class Limits(NamedTuple):
    context: float
    vocabulary: int
    end_tokens: frozenset[int]


def limits_of(model: Any) -> Limits:
    if not (hasattr(model, "config") and hasattr(model, "get_input_embeddings")):
        raise TypeError(
            "a Sampler needs a causal language model of transformers, or a peft model of one; got "
            f"a {type(model).__name__}"
        )
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or math.inf
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Past this, every position is encoded in another way.
        context = rope["original_max_position_embeddings"]
    ends: set[int] = set()
    for settings in (config, getattr(model, "generation_config", None)):
        found = getattr(settings, "eos_token_id", None)
        ends.update([found] if isinstance(found, int) else found or ())
    return Limits(context, len(model.get_input_embeddings().weight), frozenset(ends))


class Wanted(NamedTuple):
    """The next token of one request."""

    ids: list[int]
    temperature: float
    top_p: float
    """With 0, the likeliest token is taken."""
    draw: float
    """A uniform random number, from the request's own generator."""
    alternatives: int


class Chosen(NamedTuple):
    token: int
    log_prob: float
    alternatives: list[tuple[int, float]]


def advance(model: nn.Module, sampler: str, wanted: dict[int, Wanted]) -> list[Chosen]:
    """If this raises, the cache is gone, and the next call reads its requests again."""
    rows = _rows.setdefault(model, {}).pop(sampler, None)
    if not wanted:
        return []
    rows = rows or rows_for(model)
    logits = rows.advance(model, {number: each.ids for number, each in wanted.items()})
    _rows[model][sampler] = rows
    return list(map(_choose, logits.float().cpu(), wanted.values()))


def _choose(logits: Tensor, wanted: Wanted) -> Chosen:
    log_probs = (logits / wanted.temperature).log_softmax(0)
    if wanted.top_p == 0:
        token = int(logits.argmax())
    else:
        chances = log_probs.exp()
        if wanted.top_p < 1:
            ordered = chances.sort(descending=True).values
            last = (ordered.cumsum(0) < wanted.top_p).sum().clamp(max=len(ordered) - 1)
            chances = chances * (chances >= ordered[last])
        sums = chances.cumsum(0, dtype=torch.float64)
        token = int(torch.searchsorted(sums, sums[-1] * wanted.draw, right=True)) % len(sums)
    alternatives = []
    if wanted.alternatives:
        best = log_probs.topk(min(wanted.alternatives, len(log_probs)))
        alternatives = list(zip(best.indices.tolist(), best.values.tolist(), strict=True))
    return Chosen(token, log_probs[token].item(), alternatives)
