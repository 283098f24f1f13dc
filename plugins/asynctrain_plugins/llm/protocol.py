"""The bodies of the OpenAI chat API: what a request may hold, and the form of each answer."""

import json
import secrets
import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from .chat import Chat, Reader
from .sequences import Completion, Token

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and OpenAI writes this.
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: Any = None
    ) -> None:
        kind = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
        error = {"message": message, "type": kind.get(status, "invalid_request_error")}
        self.status, self.body = status, {"error": error | {"param": param, "code": code}}


class _Open(BaseModel):
    """Clients send back what they were given, with fields of their own."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Text(_Open):
    type: Literal["text"]
    text: str


class _Function(_Open):
    name: str
    arguments: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(_Open):
    """A tool, a call of one, or the choice of one."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    name: str | None = None
    tool_calls: list[_Tool] | None = None
    tool_call_id: str | None = None


class _StreamOptions(_Open):
    include_usage: bool = False


class _Format(_Open):
    type: Literal["text"]


class ChatRequest(_Open):
    model_config = ConfigDict(extra="forbid")

    messages: Annotated[list[_Message], Field(min_length=1)]
    model: str = "asynctrain"
    n: Annotated[int, Field(ge=1, le=128)] = 1
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    seed: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: list[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    # These are taken with the value that changes nothing, or say nothing about the answer.
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    presence_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] = {}
    response_format: _Format | None = None
    store: Literal[False] = False
    metadata: dict[str, Any] = {}
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""

    def chat(self) -> tuple[list[Any], list[Any], str | None]:
        """The messages, the tools, and the call that is required, as `encode_chat` takes them."""
        messages, tools = (
            [each.model_dump(exclude_none=True) for each in part]
            for part in (self.messages, [] if self.tool_choice == "none" else self.tools)
        )
        choice, names = self.tool_choice, [each.function.name for each in self.tools]
        call = choice.function.name if isinstance(choice, _Tool) else {"required": ""}.get(choice)
        if call is not None and not (call in names if call else names):
            raise Refusal(
                400, "tool_choice asks for a tool that is not in tools", None, "tool_choice"
            )
        return messages, tools, names[0] if call == "" and len(names) == 1 else call


def parse_request(body: bytes) -> ChatRequest:
    try:
        fields = from_json(body, allow_inf_nan=False)
        if isinstance(fields, dict):
            fields = {name: value for name, value in fields.items() if value is not None}
        return ChatRequest.model_validate(fields)
    except ValidationError as error:
        fault = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        param, place = next(iter(fault["loc"]), None), ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            message = f"{place} is not supported; leave it out"
            raise Refusal(400, message, "unsupported_parameter", param) from None
        raise Refusal(400, f"{place or 'the body'}: {fault['msg']}", None, param) from None
    except ValueError as error:
        raise Refusal(400, f"the body is not JSON: {error}") from None


class Answer:
    """Turns tokens into the choices of a stream's chunks. A whole answer is those, joined."""

    def __init__(self, tokenizer: Any, request: ChatRequest, chat: Chat) -> None:
        self.id, self._created = f"chatcmpl-{secrets.token_hex(12)}", int(time.time())
        self._tokenizer, self._request, self._prompt = tokenizer, request, chat.ids
        self._readers = [Reader(tokenizer, chat) for _ in range(request.n)]
        self._deltas: list[list[dict[str, Any]]] = [[] for _ in range(request.n)]

    def add(self, token: Token) -> dict[str, Any]:
        """Returns its chunk."""
        reader, earlier = self._readers[token.choice], self._deltas[token.choice]
        is_first = not any(self._deltas)
        delta: dict[str, Any] = {"content": reader.add(token.text)}
        delta |= {} if earlier else {"role": "assistant"}
        choice = {"index": token.choice, "delta": delta, "logprobs": None, "finish_reason": None}
        if token.completion is not None:
            choice["finish_reason"] = self._finish(reader, token.completion, delta)
        if self._request.logprobs:
            best = [self._describe(*each) for each in token.alternatives]
            own = self._describe(token.id, token.log_prob) | {"top_logprobs": best}
            choice["logprobs"] = {"content": [own]}
        if self._request.return_token_ids:
            choice["token_ids"] = [token.id]
        earlier.append(choice)
        return self._body("chat.completion.chunk", [choice], has_prompt=is_first)

    def last_chunk(self) -> dict[str, Any]:
        return self._body("chat.completion.chunk", [], has_prompt=False) | self._usage()

    def whole(self) -> dict[str, Any]:
        choices = list(map(_joined, self._deltas))
        return self._body("chat.completion", choices, has_prompt=True) | self._usage()

    def _finish(self, reader: Reader, completion: Completion, delta: dict[str, Any]) -> str:
        rest, calls = reader.finish(completion)
        delta["content"] += rest
        if calls:
            delta["tool_calls"] = [
                {
                    "index": i,
                    "id": f"call_{secrets.token_hex(8)}",
                    "type": "function",
                    "function": c,
                }
                for i, c in enumerate(calls if self._request.parallel_tool_calls else calls[:1])
            ]
        return "tool_calls" if calls else completion.finish_reason

    def _describe(self, token: int, log_prob: float) -> dict[str, Any]:
        text = self._tokenizer.decode([token])
        whole = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(log_prob, _IMPOSSIBLE), "bytes": whole}

    def _body(self, kind: str, choices: list[Any], has_prompt: bool) -> dict[str, Any]:
        body = {"id": self.id, "object": kind, "created": self._created, "choices": choices}
        if has_prompt and self._request.return_token_ids:
            body["prompt_token_ids"] = self._prompt
        return body | {"model": self._request.model}

    def _usage(self) -> dict[str, Any]:
        read, written = len(self._prompt), sum(map(len, self._deltas))
        counts = {"prompt_tokens": read, "completion_tokens": written}
        return {"usage": counts | {"total_tokens": read + written}}


def _joined(deltas: list[dict[str, Any]]) -> dict[str, Any]:
    choice = deltas[-1].copy()
    text, calls = (
        "".join(d["delta"]["content"] for d in deltas),
        choice.pop("delta").get("tool_calls"),
    )
    choice["message"] = {"role": "assistant", "content": text or (None if calls else "")}
    if calls:
        choice["message"]["tool_calls"] = [{k: c[k] for k in c if k != "index"} for c in calls]
    if choice["logprobs"]:
        choice["logprobs"] = {"content": [each["logprobs"]["content"][0] for each in deltas]}
    if "token_ids" in choice:
        choice["token_ids"] = [each["token_ids"][0] for each in deltas]
    return choice


def event(body: object) -> bytes:
    """One server-sent event."""
    return f"data: {body if body == '[DONE]' else json.dumps(body)}\n\n".encode()
