"""One completion as it grows: its tokens, its text, and where it ends."""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from asynctrain import NonFiniteError

from .decoding import Chosen, Wanted

_COLDEST = 1e-6  # Below this temperature, the logits might overflow.


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What a model has written for one prompt.

    Attributes:
        prompt: The ids that it was given.
        tokens: The ids that were sampled, including any that ended the turn or made a stop string.
        log_probs: One for each token: of the model's logits over `temperature`, before `top_p`.
        text: The tokens as text, without special ones, and up to any stop string.
        finish_reason: "length" if it ran out of tokens, and otherwise "stop".
        step: How many updates the weights had made.
        id: A name that no other completion has.
        temperature: That of the `log_probs`, which is 1 if the choice was greedy.
    """

    prompt: list[int] = field(repr=False)
    tokens: list[int] = field(repr=False)
    log_probs: list[float] = field(repr=False)
    text: str
    finish_reason: Literal["stop", "length"]
    step: int
    id: str
    temperature: float = 1.0


class Token(NamedTuple):
    """One token of a stream.

    Attributes:
        choice: Which of the request's `n` completions it belongs to, from 0.
        id: The token.
        log_prob: As in a `Completion`.
        alternatives: The likeliest tokens and their log-probabilities, if those were asked for.
        text: The text that has become certain with it. Half a character or stop string is not.
        completion: The whole, if this is its last token.
    """

    choice: int
    id: int
    log_prob: float
    alternatives: list[tuple[int, float]]
    text: str
    completion: Completion | None


class Settings(NamedTuple):
    """What the completions of one request have in common."""

    name: str
    step: int
    prompt: list[int]
    max_tokens: float
    temperature: float
    top_p: float
    stop: Sequence[str]
    seed: int
    alternatives: int
    end_tokens: Collection[int]


def certain_length(text: str, markers: Sequence[str]) -> int:
    """The length of the part that comes before any marker, whatever text may follow."""
    whole = [text.find(marker) for marker in markers if marker in text]
    begun = (
        start
        for marker in markers
        for start in range(max(len(text) - len(marker) + 1, 0), len(text))
        if marker.startswith(text[start:])
    )
    return min(whole or [*begun, len(text)])


class Growing:
    def __init__(self, tokenizer: Any, settings: Settings, choice: int) -> None:
        self._tokenizer, self._settings, self._choice = tokenizer, settings, choice
        self._ids, self._log_probs = list(settings.prompt), list[float]()
        is_greedy = settings.temperature < _COLDEST
        self._choosing = (1.0, 0.0) if is_greedy else (settings.temperature, settings.top_p)
        self._random = random.Random(f"{settings.seed} {choice}")
        self._draw = self._random.random()
        self._given, self._held = list[str](), ""
        # A token's text depends on the one before it, so that one is decoded again.
        self._context = self._decoded = len(self._ids)

    def wanted(self) -> Wanted:
        return Wanted(self._ids, *self._choosing, self._draw, self._settings.alternatives)

    def add(self, chosen: Chosen) -> Token:
        if not math.isfinite(chosen.log_prob):
            raise NonFiniteError("the model's logits are not finite")
        settings, self._draw = self._settings, self._random.random()
        self._ids.append(chosen.token)
        self._log_probs.append(chosen.log_prob)
        is_stop = chosen.token in settings.end_tokens
        is_last = is_stop or len(self._log_probs) >= settings.max_tokens
        self._held += self._decode(len(self._ids) - is_stop, is_last)
        has_marker = any(marker in self._held for marker in settings.stop)
        certain = None if is_last and not has_marker else certain_length(self._held, settings.stop)
        self._given.append(text := self._held[:certain])
        self._held = self._held[len(text) :]
        completion = self._complete(is_stop or has_marker) if is_last or has_marker else None
        return Token(self._choice, *chosen, text, completion)

    def _decode(self, end: int, is_last: bool) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        before, after = (
            self._tokenizer.decode(self._ids[self._context : place], **options)
            for place in (self._decoded, end)
        )
        if not is_last and (len(after) <= len(before) or after.endswith("\ufffd")):
            return ""
        self._context, self._decoded = self._decoded, end
        return str(after[len(before) :])

    def _complete(self, is_stop: bool) -> Completion:
        settings = self._settings
        return Completion(
            prompt=list(settings.prompt),
            tokens=self._ids[len(settings.prompt) :],
            log_probs=self._log_probs,
            text="".join(self._given),
            finish_reason="stop" if is_stop else "length",
            step=settings.step,
            id=f"{settings.name}-{self._choice}" if self._choice else settings.name,
            temperature=self._choosing[0],
        )
