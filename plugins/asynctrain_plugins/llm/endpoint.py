"""The OpenAI chat API over a sampler, for the episodes of training and for live traffic."""

import asyncio
import hmac
import random
import secrets
import socket
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import anyio
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from asynctrain import Follower, Overloaded, Policy, Run, StateError, get_logger

from .chat import encode_chat
from .protocol import Answer, ChatRequest, Refusal, event, parse_request
from .recent import Recent
from .sampler import PromptTooLong, Sampler, next_seed
from .sequences import Completion

_MAX_BODY, _KEPT = 2**20, 4096
_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


@dataclass(frozen=True)
class Episode:
    """Made by `ChatEndpoint.episode`.

    Attributes:
        api_key: What the agent is to send as its key.
        completions: Those of the requests that have been answered, in the order of their ends.
    """

    api_key: str = field(repr=False)
    completions: list[Completion]


class _Account(NamedTuple):
    """What a key gives."""

    policy: Callable[[], AbstractAsyncContextManager[Policy]]
    record: Callable[[Completion], object]
    seeds: random.Random
    requests: set[anyio.CancelScope]


class ChatEndpoint:
    """An ASGI application with `POST /v1/chat/completions` and `GET /v1/models`.

    Mount it in an application of yours, or let it `serve` itself.

    Args:
        sampler: What samples its answers.
        run: A run or a follower, whose recent weights answer live traffic.
        api_key: The key that live traffic has to bear.
        max_lag: How many updates old those weights may be before a request waits for newer ones.

    Raises:
        ValueError: If only one of `run` and `api_key` is given.
    """

    def __init__(
        self,
        sampler: Sampler,
        *,
        run: Run | Follower | None = None,
        api_key: str | None = None,
        max_lag: int = 10,
    ) -> None:
        if (run is None) != (not api_key):
            raise ValueError("live traffic needs both run= and an api_key= that is not empty")
        self._sampler, self._accounts = sampler, dict[bytes, _Account]()
        self._answered: OrderedDict[str, Completion] = OrderedDict()
        self._recent = None if run is None else Recent(run, max_lag)
        if self._recent is not None and api_key:
            account = _Account(self._recent.policy, self._remember, random.Random(), set())
            self._accounts[_digest(api_key)] = account
        routes = [
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/models", self._models),
        ]
        handlers: Any = {HTTPException: _refuse, Refusal: _refuse}
        self._app = Starlette(routes=routes, exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    @asynccontextmanager
    async def episode(self, policy: Policy) -> AsyncIterator[Episode]:
        """Make a key for the block. Requests that bear it are answered by `policy`, and recorded.

        Their seeds come from `policy.seed`.
        """
        episode = Episode(f"sk-{secrets.token_urlsafe(24)}", [])
        seeds = random.Random(next_seed(policy))
        account = _Account(lambda: nullcontext(policy), episode.completions.append, seeds, set())
        self._accounts[key := _digest(episode.api_key)] = account
        try:
            yield episode
        finally:
            for request in self._accounts.pop(key).requests:
                request.cancel()

    def completion(self, id: str) -> Completion:
        """One of the last 4,096 answers to live traffic, by the `id` of its response.

        For a choice after the first, add its index, as in `f"{id}-1"`.

        Raises:
            KeyError: If there is no such answer, or it is too old.
        """
        return self._answered[id]

    @asynccontextmanager
    async def serve(self, host: str = "127.0.0.1", port: int = 0) -> AsyncIterator[str]:
        """Serve on this event loop for the block, and give the URL, which ends in `/v1`.

        Args:
            host: Where to listen. Nothing is encrypted, so beyond loopback use a proxy with TLS.
            port: With 0, a free one is taken.
        """
        options: Any = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        config = uvicorn.Config(self, timeout_graceful_shutdown=2, **options)
        await asyncio.to_thread(config.load)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with await asyncio.to_thread(socket.create_server, (host, port), family=family) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            port, server = listener.getsockname()[1], _Server(config)
            serving = asyncio.create_task(server.serve([listener]))
            try:
                if self._recent is not None:
                    self._recent.renew()
                yield f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
            finally:
                with anyio.CancelScope(shield=True):
                    await self._stop(server, serving)

    async def _stop(self, server: uvicorn.Server, serving: asyncio.Task[None]) -> None:
        while not (server.started or serving.done()):
            await asyncio.sleep(0.01)
        server.should_exit = True
        for account in self._accounts.values():
            for request in account.requests:
                request.cancel()
        await asyncio.shield(serving)
        if self._recent is not None:
            await self._recent.close()

    def _remember(self, completion: Completion) -> None:
        self._answered[completion.id] = completion
        if len(self._answered) > _KEPT:
            self._answered.popitem(last=False)

    def _account_of(self, request: Request) -> _Account:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or (account := self._accounts.get(_digest(key))) is None:
            raise Refusal(
                401, "the API key is unknown, or its episode has ended", "invalid_api_key"
            )
        return account

    async def _models(self, request: Request) -> Response:
        self._account_of(request)
        model = {"id": "asynctrain", "object": "model", "created": 0, "owned_by": "asynctrain"}
        return JSONResponse({"object": "list", "data": [model]})

    async def _chat(self, request: Request) -> Any:
        return partial(self._respond, request, self._account_of(request))

    async def _respond(
        self, request: Request, account: _Account, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """The work is cancelled when its client leaves, its episode ends or the server stops."""
        stream = _Stream(send)
        outcome: Any = Refusal(503, "the request's episode has ended, or the server is stopping")
        async with anyio.create_task_group() as group:
            account.requests.add(group.cancel_scope)
            try:
                body = await _body_of(request)
                self._account_of(request)  # Its episode may have ended meanwhile.
                group.start_soon(_cancel_on_a_disconnect, receive, group.cancel_scope)
                outcome = await self._answer(body, account, stream)
            except Exception as error:
                outcome = _as_a_refusal(error)
            finally:
                account.requests.discard(group.cancel_scope)
                group.cancel_scope.cancel()
        if stream.has_begun:
            await stream.send(outcome.body if isinstance(outcome, Refusal) else "[DONE]", False)
        elif isinstance(outcome, Refusal):
            await JSONResponse(outcome.body, outcome.status)(scope, receive, send)
        else:
            await (await asyncio.to_thread(JSONResponse, outcome))(scope, receive, send)

    async def _answer(self, body: bytes, account: _Account, stream: "_Stream") -> dict[str, Any]:
        tokenizer, seed = self._sampler.tokenizer, account.seeds.getrandbits(62)
        asked: ChatRequest = await asyncio.to_thread(parse_request, body)
        chat = await asyncio.to_thread(lambda: encode_chat(tokenizer, *asked.chat()))
        answer = Answer(tokenizer, asked, chat)
        options = asked.model_dump(include={"n", "temperature", "top_p", "stop"})
        options["max_tokens"] = asked.max_completion_tokens or asked.max_tokens
        options["alternatives"] = asked.top_logprobs
        options["seed"] = seed if asked.seed is None else asked.seed
        completions = {}
        async with (
            account.policy() as policy,
            self._sampler.stream(policy, chat.ids, **options) as tokens,
        ):
            async for token in tokens:
                chunk = answer.add(token)
                if token.completion is not None:
                    name = f"{answer.id}-{token.choice}" if token.choice else answer.id
                    completions[token.choice] = replace(token.completion, id=name)
                # Before the client hears of the end, since it may leave its episode at once.
                for choice in sorted(completions) if len(completions) == asked.n else ():
                    account.record(completions[choice])
                if asked.stream:
                    await stream.send(chunk)
        if asked.stream and asked.stream_options.include_usage:
            await stream.send(answer.last_chunk())
        return {} if asked.stream else answer.whole()


class _Stream:
    def __init__(self, send: Send) -> None:
        self._send, self.has_begun = send, False

    async def send(self, body: object, has_more: bool = True) -> None:
        if not self.has_begun:
            self.has_begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM})
        await self._send({"type": "http.response.body", "body": event(body), "more_body": has_more})


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()  # They are the host's.


def _digest(key: str) -> bytes:
    """Keys are looked up by this, so that the time of a look-up says nothing about them."""
    return hmac.digest(b"asynctrain", key.strip().encode(), "sha256")


async def _body_of(request: Request) -> bytes:
    too_large = Refusal(413, f"the body has more than {_MAX_BODY} bytes", "request_too_large")
    if int(request.headers.get("content-length", 0)) > _MAX_BODY:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        if len(body) + len(part) > _MAX_BODY:
            raise too_large
        body += part
    return bytes(body)


async def _cancel_on_a_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


def _as_a_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, PromptTooLong):
        return Refusal(400, str(error), "context_length_exceeded", "messages")
    if isinstance(error, Overloaded):
        return Refusal(429, str(error), "rate_limit_exceeded")
    if isinstance(error, ValueError | ClientDisconnect):
        return Refusal(400, str(error))
    get_logger().error("a chat request failed", error=repr(error))
    return Refusal(503 if isinstance(error, StateError) else 500, f"sampling raised {error!r}")


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}; use POST /v1/chat/completions")
    return JSONResponse(error.body, error.status)
