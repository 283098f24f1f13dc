import json
import logging
import signal
from contextlib import asynccontextmanager
from functools import partial

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from language import TEMPLATE, make_base, make_tokenizer, policy_of, rated, recipe_of, reciting
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.routing import Mount

from asynctrain import Orchestrator, PreUpdate, follow
from asynctrain.testing import Gate
from asynctrain_plugins import Checkpointer
from asynctrain_plugins.llm import ChatEndpoint, Completion, Sampler, pack, token_log_probs
from asynctrain_plugins.llm.chat import Chat, Reader, encode_chat
from asynctrain_plugins.llm.protocol import Refusal, parse_request

TOKENIZER = make_tokenizer()
HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


@asynccontextmanager
async def talking_to(model, tokenizer=TOKENIZER, **options):
    endpoint = ChatEndpoint(Sampler(tokenizer, **options))
    async with (
        policy_of(model) as policy,
        endpoint.serve() as url,
        endpoint.episode(policy) as episode,
        openai.AsyncOpenAI(base_url=url, api_key=episode.api_key, max_retries=0) as client,
    ):
        client.policy, client.endpoint = policy, endpoint
        yield client, episode


async def streamed(client, **options):
    options = {"stream_options": {"include_usage": True}} | options
    chunks = [each async for each in await client.chat.completions.create(stream=True, **options)]
    return chunks, [choice for chunk in chunks for choice in chunk.choices]


async def test_an_answer_is_what_was_sampled_whether_it_is_streamed_or_not():
    options = HELLO | {"n": 2, "max_tokens": 20, "seed": 3, "logprobs": True, "top_logprobs": 2}
    options["extra_body"] = {"return_token_ids": True}
    handler = signal.getsignal(signal.SIGINT)
    async with talking_to(make_base) as (client, episode):
        answer = await client.chat.completions.create(**options)
        chunks, deltas = await streamed(client, **options)
        assert (await client.models.list()).data and signal.getsignal(signal.SIGINT) is handler
    first, second, *again = episode.completions
    assert first.id == answer.id != chunks[0].id and first.tokens != second.tokens
    assert answer.prompt_token_ids == chunks[0].prompt_token_ids == first.prompt
    assert answer.usage == chunks[-1].usage
    assert answer.usage.completion_tokens == len(first.tokens + second.tokens)
    for choice, own, twin in zip(answer.choices, (first, second), again, strict=True):
        pieces = [each for each in deltas if each.index == choice.index]
        assert choice.token_ids == own.tokens == twin.tokens == [p.token_ids[0] for p in pieces]
        assert choice.message.content == own.text == "".join(p.delta.content for p in pieces)
        assert own.text == TOKENIZER.decode(own.tokens, skip_special_tokens=True)
        assert choice.finish_reason == own.finish_reason == pieces[-1].finish_reason
        assert [each.logprob for each in choice.logprobs.content] == own.log_probs
        assert all(e.top_logprobs[0].logprob >= e.logprob for e in choice.logprobs.content)


async def test_a_stop_string_and_a_character_that_span_tokens_are_streamed_rightly():
    async with talking_to(reciting(TOKENIZER, lambda prompt: "5 €, EN😀 END more")) as (client, _):
        _, deltas = await streamed(client, stop=[" END"], **HELLO)
    assert list(filter(None, (d.delta.content for d in deltas))) == ["5", " €", ",", " EN😀"]
    assert deltas[-1].finish_reason == "stop"


def use_the_tool(prompt):
    return "It is sunny." if "<tool_response>\nsunny in Köln" in prompt else CALL


def weather(city: str) -> str:
    """Look the weather up."""
    return f"sunny in {city}"


async def with_openai(client, stream):
    messages, completions = [*HELLO["messages"]], client.chat.completions
    while True:
        if stream:
            async with completions.stream(model="any", messages=messages, tools=strict()) as events:
                answer = await events.get_final_completion()
        else:
            answer = await completions.create(model="any", messages=messages, tools=TOOLS)
        messages.append(message := answer.choices[0].message)
        if answer.choices[0].finish_reason != "tool_calls":
            return message.content
        (call,) = message.tool_calls
        result = weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def strict():
    return [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]


async def with_openai_agents(client, stream):
    import agents

    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel("any", client)
    agent = agents.Agent("forecaster", model=model, tools=[agents.function_tool(weather)])
    if not stream:
        return (await agents.Runner.run(agent, "Hello")).final_output
    async for _ in (result := agents.Runner.run_streamed(agent, "Hello")).stream_events():
        pass
    return result.final_output


def pydantic_agent(client, **options):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return Agent(OpenAIChatModel("any", provider=OpenAIProvider(openai_client=client)), **options)


async def with_pydantic_ai(client, stream):
    agent = pydantic_agent(client, tools=[weather])
    if not stream:
        return (await agent.run("Hello")).output
    async with agent.run_stream("Hello") as result:
        return await result.get_output()


@pytest.mark.parametrize("agent", [with_openai, with_openai_agents, with_pydantic_ai])
@pytest.mark.sampled(3)
async def test_real_agents_call_tools(agent):
    async with talking_to(reciting(TOKENIZER, use_the_tool)) as (client, episode):
        assert [await agent(client, stream) for stream in (False, True)] == ["It is sunny."] * 2
    assert [each.text for each in episode.completions] == [CALL, "It is sunny."] * 2
    assert len(pack([episode.completions[:2]], [1])["input_ids"]) == 1


@pytest.mark.slow
async def test_a_required_call_gives_pydantic_ai_its_structured_output():
    class Place(BaseModel):
        city: str

    script = CALL.replace("weather", "final_result")
    async with talking_to(reciting(TOKENIZER, lambda prompt: script)) as (client, episode):
        assert (await pydantic_agent(client, output_type=Place).run("Hi")).output.city == "Köln"
    assert episode.completions[0].text.startswith('", "arguments"')


async def test_turns_with_tools_train_on_what_was_sampled():
    call = {"id": "1", "function": {"name": "weather", "arguments": "{broken"}, "type": "function"}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "rain"}]
    async with talking_to(make_base) as (client, episode):
        ask = partial(client.chat.completions.create, model="any", tools=TOOLS, max_tokens=6)
        await ask(messages=HELLO["messages"], tool_choice="required", temperature=0.6)
        await ask(messages=HELLO["messages"] + turns, tool_choice="none")
        batch = pack([episode.completions], [1])
        now = (await client.policy.call(token_log_probs, batch)).output
    required, without = (TOKENIZER.decode(each.prompt) for each in episode.completions)
    assert required.endswith('assistant\n<tool_call>\n{"name": "weather') and "city" in required
    assert "{broken" in without and "city" not in without
    assert (now - batch["log_probs"]).abs().max() < 1e-3


async def test_a_tokenizer_that_knows_tools_writes_and_reads_them_in_its_own_way():
    template = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}" + TEMPLATE.replace(
        "<|end|>",
        "{% for c in m.tool_calls %}@{{ c.function.name }}{{ c.function.arguments|tojson }};"
        "{% endfor %}<|end|>",
    )
    form = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"@(?P<name>\w+)(?=\{)", "close": ";", "repeats": True}
    fields = {"tool_calls": calls | {"content": "json", "transform": form}}
    (tokenizer := make_tokenizer(template)).response_template = {
        "start_anchor": "<|start|>assistant\n",
        "fields": fields | {"content": {"close": "<|end|>", "content": "text"}},
    }
    model = reciting(tokenizer, lambda prompt: '@weather{"city": "Köln"};')
    async with talking_to(model, tokenizer) as (client, episode):
        for choice in ("auto", "required"):
            answer = await client.chat.completions.create(tools=TOOLS, tool_choice=choice, **HELLO)
            (call,) = answer.choices[0].message.tool_calls
            assert weather(**json.loads(call.function.arguments)) == "sunny in Köln"
    assert tokenizer.decode(episode.completions[0].prompt).startswith("[weather]<|start|>user")


@pytest.mark.parametrize("calls", ["", "{% for c in m.tool_calls %}[{{ c.function }}]{% endfor %}"])
def test_a_template_whose_calls_cannot_be_read_back_is_not_given_the_tools(calls):
    tokenizer = make_tokenizer("{{ tools or '' }}" + TEMPLATE.replace("<|end|>", calls + "<|end|>"))
    chats = [encode_chat(each, HELLO["messages"], TOOLS, "") for each in (tokenizer, TOKENIZER)]
    assert chats[0] == chats[1]


def said(text):
    return {"messages": [{"role": "user", "content": text}]}


REFUSED = [
    (b"{", 400, None),
    (b"[" * 10**5, 400, None),
    (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, None),
    (b"[]", 400, None),
    ({"messages": []}, 400, "messages"),
    (said([{"type": "image_url", "image_url": {"url": "x"}}]), 400, "messages"),
    (said("a" * 3000), 400, "messages"),
    (said("a" * 2**20), 413, None),
    ({"temperature": -1}, 400, "temperature"),
    ({"n": "2"}, 400, "n"),
    ({"n": 9}, 400, None),
    ({"frequency_penalty": 1}, 400, "frequency_penalty"),
    ({"response_format": {"type": "json_object"}}, 400, "response_format"),
    ({"top_k": 5}, 400, "top_k"),
    ({"tool_choice": "required"}, 400, "tool_choice"),
]


async def test_bad_requests_get_openais_errors_and_no_key_is_logged(logs, caplog):
    async def endless():
        while True:
            yield b" " * 2**16

    caplog.set_level(logging.DEBUG, "uvicorn")
    async with talking_to(make_base, max_batch=2, max_queue=0) as (client, episode):
        key = {"authorization": f"Bearer {episode.api_key}"}
        async with httpx.AsyncClient(base_url=str(client.base_url), headers=key) as http:
            for body, status, param in REFUSED:
                content = body if isinstance(body, bytes) else json.dumps(HELLO | body)
                answer = await http.post("chat/completions", content=content)
                assert (answer.status_code, answer.json()["error"]["param"]) == (status, param)
            assert "chat/completions" in (await http.post("responses")).json()["error"]["message"]
        with pytest.raises(openai.AuthenticationError):
            await client.with_options(api_key="sk-wrong").chat.completions.create(**HELLO)
        transport = httpx.ASGITransport(Starlette(routes=[Mount("/llm", client.endpoint)]))
        async with httpx.AsyncClient(
            transport=transport, base_url="http://own", headers=key
        ) as own:
            assert (
                await own.post("/llm/v1/chat/completions", content=endless())
            ).status_code == 413
        assert not episode.completions
        await client.chat.completions.create(max_tokens=1, presence_penalty=0, stop=None, **HELLO)
    assert len(episode.completions) == 1
    assert episode.api_key not in f"{logs} {caplog.text} {episode}"


async def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place():
    model = reciting(TOKENIZER, lambda prompt: "a" * 1900)
    async with talking_to(model, max_batch=1, max_queue=0) as (client, episode):
        async with await client.chat.completions.create(stream=True, **HELLO) as chunks:
            await anext(chunks)
            with pytest.raises(openai.RateLimitError):
                await client.chat.completions.create(**HELLO)
        while client.endpoint._sampler._admitted:
            await client.policy.call(id)
        await client.chat.completions.create(max_tokens=1, **HELLO)
        async with client.endpoint.episode(client.policy) as short:
            own = client.with_options(api_key=short.api_key)
            chunks = await own.chat.completions.create(stream=True, **HELLO)
        with pytest.raises(openai.APIError, match="episode has ended"):
            [each async for each in chunks]
        with pytest.raises(openai.AuthenticationError):
            await own.chat.completions.create(**HELLO)
    assert [each.text for each in episode.completions] == ["a"] and not short.completions


async def test_live_traffic_is_answered_during_an_update_and_its_ratings_train(tmp_path):
    async def ask(client):
        answer = await client.chat.completions.create(max_tokens=3, **HELLO)
        return endpoints[client].completion(answer.id)

    @asynccontextmanager
    async def client_of(served):
        endpoint = ChatEndpoint(Sampler(TOKENIZER), run=served, api_key="key")
        async with (
            endpoint.serve() as url,
            openai.AsyncOpenAI(base_url=url, api_key="key") as client,
        ):
            endpoints[client] = endpoint
            yield client

    endpoints, gate = {}, Gate(PreUpdate, step=2)
    orchestrator = Orchestrator(recipe_of(make_base), plugins=[gate, Checkpointer(tmp_path)])
    async with orchestrator.open_run(inbox := rated()) as run, client_of(run) as client:
        first = await ask(client)
        await inbox.put_nowait((first, 1)).trained()
        ticket = inbox.put_nowait((first, 1))
        await gate.reached()
        assert (await ask(client)).step < 2
        gate.open()
        await ticket.saved()
        while (await ask(client)).step < 2:
            pass
        await run.edit(lambda ctx: ctx.model.lm_head.weight.data.zero_())
        assert len({round(each, 3) for each in (await ask(client)).log_probs}) == 1
        async with follow(tmp_path, model=make_base) as served, client_of(served) as other:
            assert (await ask(other)).step == 2
    with pytest.raises(ValueError, match="api_key="):
        ChatEndpoint(Sampler(TOKENIZER), run=run)


WORDS = (
    "messages role content user tool assistant tool_calls function name arguments type text tools"
)
NAMES = st.sampled_from([*WORDS.split(), "tool_choice", "required", "stop", "n", "{}", "[", ""])
JSON = st.recursive(
    NAMES | st.none() | st.booleans() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
)
FUNCTION = st.fixed_dictionaries(
    {"function": st.fixed_dictionaries({"name": NAMES}, optional={"arguments": NAMES})}
)
MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant", "tool"])},
    optional={"content": NAMES | JSON, "tool_calls": st.lists(FUNCTION, max_size=2)},
)
OPTIONS = {"tools": st.lists(FUNCTION, max_size=2), "tool_choice": NAMES | FUNCTION}


@settings(max_examples=200)
@given(JSON | st.fixed_dictionaries({"messages": st.lists(MESSAGE, max_size=3)}, optional=OPTIONS))
def test_any_body_gives_a_prompt_or_a_refusal(body):
    try:
        assert encode_chat(TOKENIZER, *parse_request(json.dumps(body).encode()).chat()).ids
    except Refusal as refusal:
        assert refusal.status == 400 and json.dumps(refusal.body)


PARTS = ["<tool_call>", "</tool_call>", "<tool", '{"name": "f"}', '{"name": 1}', "[", "a", CALL]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PARTS), max_size=5).map("".join), st.integers(1, 9))
def test_any_text_is_read_alike_in_any_pieces_and_none_is_lost(text, size):
    def read(size):
        reader = Reader(TOKENIZER, Chat([], TOOLS, ""))
        content = "".join(reader.add(text[n : n + size]) for n in range(0, len(text), size))
        empty = {"prompt": [], "tokens": [], "log_probs": [], "step": 0, "id": ""}
        rest, calls = reader.finish(Completion(text=text, finish_reason="stop", **empty))
        return content + rest, calls

    content, calls = read(size)
    assert (content, calls) == read(999)
    assert content == (text.partition("<tool_call>")[0] if calls else text)
    assert len(calls) in (0, text.count("<tool_call>"))
