"""Sampling many requests at once, each of which joins and leaves between two tokens."""

import asyncio
import contextvars
import itertools
import math
import operator
import random
import secrets
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from asynctrain import Overloaded, Policy, StateError, get_logger

from ..checks import check_count
from .chat import encode_chat
from .decoding import Limits, advance, limits_of
from .sequences import Completion, Growing, Settings, Token

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]


_asked: WeakKeyDictionary[Policy, Counter[int]] = WeakKeyDictionary()


def next_seed(policy: Policy, *request: object) -> int:
    """Each kind of request has a count of its own, since concurrent turns arrive in any order."""
    if policy.seed is None:
        return secrets.randbits(62)
    counts, key = _asked.setdefault(policy, Counter()), zlib.crc32(ascii(request).encode())
    counts[key] += 1
    return random.Random(f"{policy.seed} {key} {counts[key]}").getrandbits(62)


class PromptTooLong(ValueError):
    """It leaves no room for a token in the model's context."""


class _Entry(NamedTuple):
    sequence: Growing
    policy: Policy
    outbox: asyncio.Queue[Token | Exception]


class Sampler:
    """Samples from the model of a `Policy`. Requests for one version share each forward pass.

    A request's tokens depend on its seed and the weights, and on its neighbours only by rounding.
    The model's generation config has no say, except in which tokens end a turn.

    Args:
        tokenizer: The model's tokenizer, from transformers.
        max_batch: How many completions of one version are sampled at a time.
        max_queue: How many more may wait. A request beyond that raises `Overloaded`.
        max_length: The most tokens of a prompt and its completion, if fewer than the model takes.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_batch: int = 64,
        max_queue: int = 1024,
        max_length: int | None = None,
    ) -> None:
        if not hasattr(tokenizer, "apply_chat_template"):
            raise TypeError(f"Sampler takes a tokenizer of transformers; got {type(tokenizer)}")
        self.tokenizer = tokenizer
        self._max_batch = check_count("max_batch", max_batch, 64)
        self._capacity = max_batch + check_count("max_queue", max_queue, 1024, least=0)
        self._max_length = check_count("max_length", max_length, 2048) if max_length else math.inf
        self._name, self._numbers, self._admitted = secrets.token_hex(8), itertools.count(), 0
        self._queues: dict[object, dict[int, _Entry]] = {}
        """By version, its unfinished completions. The first of them are the batch."""
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self._limits: tuple[object, Limits] | None = None

    async def generate(
        self,
        policy: Policy,
        prompt: Prompt,
        *,
        n: int = 1,
        max_tokens: int | None = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
    ) -> list[Completion]:
        """Sample `n` completions, which read their prompt once.

        Args:
            policy: What a play or an async score is given, or `run.policy()`.
            prompt: A text, a list of ids, or a list of chat messages.
            n: How many completions to make.
            max_tokens: The most tokens in each. The model's context limits them too.
            temperature: What the logits are divided by. With 0, the likeliest token is taken.
            top_p: Only the likeliest tokens are drawn from, whose chances add up to this.
            stop: Texts that end a completion.
            seed: By default it comes from `policy.seed`, the request, and how often that was made.

        Raises:
            ValueError: If an option is out of range, or the prompt is empty or too long.
            Overloaded: If the queue is full.
        """
        options: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "seed": seed}
        options |= {"n": n, "max_tokens": max_tokens, "stop": stop}
        async with self.stream(policy, prompt, **options) as tokens:
            done = {each.choice: each.completion async for each in tokens if each.completion}
        return [done[choice] for choice in range(n)]

    @asynccontextmanager
    async def stream(
        self,
        policy: Policy,
        prompt: Prompt,
        *,
        n: int = 1,
        max_tokens: int | None = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
        alternatives: int = 0,
    ) -> AsyncIterator[AsyncIterator[Token]]:
        """Like `generate`, but `async with` gives an async iterator over each `Token` as it comes.

        Entering raises any refusal, and leaving frees the request's place.

        Args:
            alternatives: How many of the likeliest tokens to give with each.
        """
        stops = [stop] if isinstance(stop, str) else list(stop)
        _check(policy, temperature, top_p, stops)
        most = math.inf if max_tokens is None else check_count("max_tokens", max_tokens, 256)
        if check_count("n", n, 8) > self._capacity:
            raise ValueError(f"n={n} is more than max_batch and max_queue together allow")
        if self._admitted + n > self._capacity:
            raise Overloaded(f"{self._admitted} completions are under way. Try again later")
        if seed is None:
            seed = next_seed(policy, prompt, n, max_tokens, temperature, top_p, stops)
        numbers = list(itertools.islice(self._numbers, n))
        self._admitted += n
        try:
            limits = await self._limits_of(policy)
            ids = await asyncio.to_thread(self._encode, prompt, limits)
            most = min(most, limits.context - len(ids))
            name, choosing = f"chatcmpl-{secrets.token_hex(12)}", (temperature, top_p, stops, seed)
            settings = Settings(
                name, policy.step, ids, most, *choosing, alternatives, limits.end_tokens
            )
            outbox: asyncio.Queue[Token | Exception] = asyncio.Queue()
            queue = self._queue_for(policy.version)
            for choice, number in enumerate(numbers):
                queue[number] = _Entry(Growing(self.tokenizer, settings, choice), policy, outbox)
            yield _Tokens(outbox, n)
        finally:
            self._admitted -= n
            queue = self._queues.get(policy.version, {})
            for number in numbers:
                queue.pop(number, None)
            if not queue and policy.version in self._queues:
                await self._free_the_cache(policy)  # While this policy is sure to be valid.

    async def _limits_of(self, policy: Policy) -> Limits:
        if self._limits is None or self._limits[0] != policy.version:
            found: Limits = (await policy.call(limits_of)).output
            ends = found.end_tokens | {self.tokenizer.eos_token_id}
            context = min(found.context, self._max_length)
            self._limits = policy.version, found._replace(context=context, end_tokens=ends)
        return self._limits[1]

    def _encode(self, prompt: Any, limits: Limits) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.tokenizer(prompt, verbose=False).input_ids
        elif len(prompt) and isinstance(prompt[0], Mapping):
            prompt = encode_chat(self.tokenizer, prompt).ids
        if len(prompt) >= limits.context:
            raise PromptTooLong(
                f"the prompt has {len(prompt)} tokens, and it and its completion may have "
                f"{limits.context} together. Shorten it"
            )
        ids = list(map(operator.index, prompt))
        if not ids or min(ids) < 0 or max(ids) >= limits.vocabulary:
            raise ValueError(f"a prompt needs a token or more, from 0 to {limits.vocabulary - 1}")
        return ids

    def _queue_for(self, version: object) -> dict[int, _Entry]:
        if version not in self._queues:
            queue = self._queues[version] = {}
            serving = self._serve(version, queue)
            self._tasks[version] = asyncio.create_task(serving, context=contextvars.Context())
        return self._queues[version]

    async def _serve(self, version: object, queue: dict[int, _Entry]) -> None:
        try:
            while batch := dict(itertools.islice(queue.items(), self._max_batch)):
                policy = next(iter(batch.values())).policy
                await self._advance(queue, batch)
                if not queue:
                    await self._free_the_cache(policy)
        finally:
            del self._queues[version], self._tasks[version]
            for entry in queue.values():
                entry.outbox.put_nowait(StateError("the sampler was interrupted"))

    async def _free_the_cache(self, policy: Policy) -> None:
        with suppress(Exception):  # Then it goes with its version.
            await policy.call(advance, self._name, {})

    async def _advance(self, queue: dict[int, _Entry], batch: dict[int, _Entry]) -> bool:
        """Give each its next token. Returns whether their pass has succeeded."""
        wanted = {number: entry.sequence.wanted() for number, entry in batch.items()}
        first = next(iter(batch.values()))
        try:
            tokens = (await first.policy.call(advance, self._name, wanted)).output
        except Exception as error:
            requests: dict[object, dict[int, _Entry]] = {}
            for number, entry in batch.items():
                requests.setdefault(entry.outbox, {})[number] = entry
            if len(requests) == 1:
                first.outbox.put_nowait(error)
                for number in batch:
                    queue.pop(number, None)
            # Each is tried alone, so that only the one at fault fails.
            elif all([await self._advance(queue, request) for request in requests.values()]):
                self._max_batch = len(batch) // 2
                get_logger().warning(
                    f"{len(batch)} completions failed together and not alone, so max_batch is "
                    f"{self._max_batch} from now on",
                    error=repr(error),
                )
            return False
        for (number, entry), chosen in zip(batch.items(), tokens, strict=True):
            try:
                token: Token | Exception = entry.sequence.add(chosen)
            except Exception as error:
                token = error
            if isinstance(token, Exception) or token.completion:
                queue.pop(number, None)
            entry.outbox.put_nowait(token)
        return True


class _Tokens(AsyncIterator[Token]):
    def __init__(self, outbox: asyncio.Queue[Token | Exception], unfinished: int) -> None:
        self._outbox, self._unfinished = outbox, unfinished

    async def __anext__(self) -> Token:
        if not self._unfinished:
            raise StopAsyncIteration
        if isinstance(token := await self._outbox.get(), Exception):
            raise token
        self._unfinished -= token.completion is not None
        return token


def _check(policy: object, temperature: float, top_p: float, stops: list[str]) -> None:
    if not isinstance(policy, Policy):
        raise TypeError(f"give a Policy, as from `async with run.policy()`; got {type(policy)}")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be 0 or more; got {temperature!r}")
    if not 0 <= top_p <= 1:
        raise ValueError(f"top_p must be from 0 to 1; got {top_p!r}")
    if not all(isinstance(each, str) and each for each in stops):
        raise ValueError(f"stop takes texts that are not empty; got {stops!r}")
