"""From chat messages to a prompt, and from a completion to its text and tool calls."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from jinja2 import TemplateError
from pydantic_core import from_json

from .sequences import Completion, certain_length

Message = Mapping[str, Any]

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_MARK = "asynctrain_mark"
_INSTRUCTIONS = (
    "You may call these tools:\n{}\n\nTo call one, write:\n"
    '<tool_call>\n{{"name": "its name", "arguments": {{...}}}}\n</tool_call>'
)


class Chat(NamedTuple):
    ids: list[int]
    tools: Sequence[Message]
    begun: str
    """The start of a tool call, which the prompt ends with if a call is required."""
    has_a_parser: bool = False
    """Whether the tokenizer is to read the calls."""


def encode_chat(
    tokenizer: Any,
    messages: Sequence[Message],
    tools: Sequence[Message] = (),
    call: str | None = None,
) -> Chat:
    """With `call`, the answer begins as a call of that tool, or of any if it is empty."""
    if not tokenizer.chat_template:
        raise ValueError("this tokenizer has no chat template; set its chat_template")
    try:
        text, begun = _render(tokenizer, list(map(_plain, messages)), tools, True), ""
        if call is not None:
            whole = _render(
                tokenizer, list(map(_plain, [*messages, _calling(_MARK)])), tools, False
            )
            opening = whole.rpartition(_MARK)[0] + call
            same = takewhile(lambda pair: pair[0] == pair[1], zip(text, opening, strict=False))
            text, begun = opening, opening[len(list(same)) :]
    except (TemplateError, TypeError, LookupError) as error:
        raise ValueError(f"the model's chat template refuses these messages: {error}") from None
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    has_a_parser = bool(tools and getattr(tokenizer, "response_template", None))
    return Chat(ids, tools, begun, has_a_parser and _knows_tools(tokenizer))


def _plain(message: Message) -> Message:
    """As templates expect it: its content is one text, and a call's arguments are a dict."""
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    role = "system" if message["role"] == "developer" else message["role"]
    plain = {**message, "role": role, "content": text}
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = list(map(_plain_call, calls))
    return plain


def _plain_call(call: Message) -> Message:
    name, given = call["function"]["name"], call["function"].get("arguments") or {}
    parsed = _json_in(given) if isinstance(given, str) else None
    arguments = given if parsed is None else parsed
    return {**call, "type": "function", "function": {"name": name, "arguments": arguments}}


def _render(tokenizer: Any, messages: list[Message], tools: Sequence[Message], asks: bool) -> str:
    uses_tools = tools or any(each["role"] == "tool" or "tool_calls" in each for each in messages)
    if uses_tools and not _knows_tools(tokenizer):
        messages, tools = _spelled_out(messages, tools), ()
    options = {"tools": list(tools) or None, "add_generation_prompt": asks, "tokenize": False}
    return str(tokenizer.apply_chat_template(messages, **options))


def _knows_tools(tokenizer: Any) -> bool:
    """Whether its template writes tools and their calls, in a form that can be read back."""
    tool = {"name": _MARK, "description": "", "parameters": {"type": "object", "properties": {}}}
    messages = [{"role": "user", "content": "?"}, _plain(_calling("called"))]
    options = {"tools": [{"type": "function", "function": tool}], "tokenize": False}
    try:
        text = tokenizer.apply_chat_template(messages, **options)
    except (TemplateError, TypeError, LookupError):
        return False
    if getattr(tokenizer, "response_template", None):
        return _MARK in text and "called" in text.rpartition("?")[2]
    return _MARK in text and {"name": "called", "arguments": {}} in _calls_in(text)


def _calling(name: str) -> Message:
    return {"role": "assistant", "tool_calls": [{"id": "0" * 9, "function": {"name": name}}]}


def _calls_in(text: str) -> list[Any]:
    return [_json_in(part.partition(_CLOSE)[0]) for part in text.split(_OPEN)[1:]]


def _spelled_out(messages: list[Message], tools: Sequence[Message]) -> list[Message]:
    """For a template that ignores tools, in the form that many open models have learned."""
    spelled = []
    for message in messages:
        role, text = message["role"], message["content"]
        for call in message.get("tool_calls", ()):
            text += f"{_OPEN}\n{json.dumps(call['function'], ensure_ascii=False)}\n{_CLOSE}"
        if role == "tool":
            role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
        spelled.append({"role": role, "content": text})
    if tools:
        listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
        own = [spelled.pop(0)["content"]] if spelled[0]["role"] == "system" else []
        text = "\n\n".join([*own, _INSTRUCTIONS.format(listed)])
        spelled.insert(0, {"role": "system", "content": text})
    return [*spelled]


def _json_in(text: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return None


class Reader:
    """Reads one completion. Text that may turn out to be a tool call is held back to the end."""

    def __init__(self, tokenizer: Any, chat: Chat) -> None:
        self._tokenizer, self._chat, self._held = tokenizer, chat, chat.begun
        self._has_a_parser = chat.has_a_parser

    def add(self, text: str) -> str:
        """Returns the content that has become certain."""
        self._held += text
        markers = [_OPEN] if self._chat.tools else []
        certain = 0 if self._has_a_parser else certain_length(self._held, markers)
        content, self._held = self._held[:certain], self._held[certain:]
        return content

    def finish(self, completion: Completion) -> tuple[str, list[dict[str, str]]]:
        """The rest of the content, and the calls. If any call is malformed, all of it is text."""
        content, calls = self._parse(completion) if self._chat.tools else ("", [])
        if not (calls and all(map(_is_a_call, calls))):
            return self._held, []
        return content, [
            {"name": each["name"], "arguments": json.dumps(each.get("arguments", {}))}
            for each in calls
        ]

    def _parse(self, completion: Completion) -> tuple[str, list[Any]]:
        if not self._has_a_parser:
            return "", _calls_in(self._held)
        options = {"prefix": completion.prompt, "tools": list(self._chat.tools)}
        try:
            message = self._tokenizer.parse_response(completion.tokens, **options)
            calls = [each["function"] for each in message.get("tool_calls") or ()]
        except Exception:  # A model that is still learning writes anything.
            return "", []
        return message.get("content") or "", calls


def _is_a_call(call: object) -> bool:
    if not isinstance(call, dict):
        return False
    return isinstance(call.get("name"), str) and isinstance(call.get("arguments", {}), dict)
