import asyncio
import copy
import gc
import random
from collections import Counter
from functools import partial
from typing import ClassVar

import pytest
import torch
from helpers import Boom, Scalar, messages, turns
from hypothesis import given
from hypothesis import strategies as st
from language import CONFIGS, END, adapted, make_base, make_tokenizer, policy_of, rated, recipe_of
from peft import PromptTuningConfig, get_peft_model

from asynctrain import NonFiniteError, Orchestrator, Overloaded, PostUpdate, Rollouts, StateError
from asynctrain.testing import Recorder
from asynctrain_plugins.llm import Completion, Sampler, caches, decoding, pack, token_log_probs
from asynctrain_plugins.llm.decoding import Chosen
from asynctrain_plugins.llm.sequences import Growing, Settings

TOKENIZER = make_tokenizer()


def by_a_whole_pass(model, completion):
    ids = torch.tensor([completion.prompt + completion.tokens])
    logits = model(input_ids=ids, use_cache=False).logits[0, -len(completion.tokens) - 1 : -1]
    return (logits / completion.temperature).log_softmax(1)[range(len(logits)), completion.tokens]


async def check(policy, completions):
    for each in completions:
        expected = (await policy.call(by_a_whole_pass, each)).output
        torch.testing.assert_close(torch.tensor(each.log_probs), expected, rtol=0, atol=1e-3)


def with_a_learned_prompt():
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return get_peft_model(make_base(), config)


MODELS = {kind: partial(adapted, kind) for kind in CONFIGS} | {"prompt": with_a_learned_prompt}


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", MODELS)
async def test_requests_come_and_go_and_each_gets_what_it_would_alone(kind, logs, monkeypatch):
    async def ask(number, late=0):
        for _ in range(late):
            await policy.call(id)
        own = random.Random(number)
        prompt = [own.randrange(2, 258) for _ in range(own.choice([1, 2, 7, 9, 30]))]
        options = {"temperature": own.choice([0, 0.4, 1.7]), "top_p": own.choice([1, 0.7])}
        most, n = own.choice([1, 4, 11]), own.choice([1, 2])
        return await sampler.generate(policy, prompt, n=n, max_tokens=most, seed=number, **options)

    monkeypatch.setattr(caches, "_ROOM", 3)
    monkeypatch.setattr(caches, "_SHORT", 12)
    sampler = Sampler(TOKENIZER, max_batch=5)
    async with policy_of(MODELS[kind]) as policy:
        together = await asyncio.gather(*(ask(number, number) for number in range(9)))
        for number, group in enumerate(together):
            assert [c.tokens for c in group] == [c.tokens for c in await ask(number)]
            await check(policy, group)
        batch = pack([each for group in together for each in group], [0] * sum(map(len, together)))
        now = (await policy.call(token_log_probs, batch)).output
    torch.testing.assert_close(now, batch["log_probs"], rtol=0, atol=1e-3)
    assert bool(messages(logs)) == (kind in ("convolutions", "prompt"))


@pytest.mark.parametrize(
    ("kind", "isolation"),
    [
        *((kind, "thread") for kind in CONFIGS),
        pytest.param("Qwen", "process", marks=pytest.mark.slow),
    ],
)
async def test_on_policy_the_loss_gets_the_log_probs_that_were_sampled(kind, isolation):
    async def episode(policy, prompt, temperature):
        ask = partial(sampler.generate, policy, max_tokens=5, temperature=temperature)
        (first,) = await ask(prompt)
        return [first, *await ask([*first.prompt, *first.tokens, 7]), *await ask("another")]

    async def play(policy):
        chat = [{"role": "user", "content": "Hello"}]
        episodes = await asyncio.gather(episode(policy, "a", 0.5), episode(policy, chat, 0))
        return pack(episodes, [1, -1])

    sampler, results = Sampler(TOKENIZER), []
    for _ in range(2 if kind == "Llama" else 1):
        options = {"plugins": [seen := Recorder(PostUpdate)], "seed": 0, "isolation": isolation}
        await Orchestrator(recipe_of(MODELS[kind]), **options).fit(Rollouts(play), max_steps=3)
        assert max(each.metrics["gap"] for each in seen.events) < 1e-3
        results.append([each.loss for each in seen.events])
    assert results[0] == pytest.approx(results[-1], abs=1e-4) and len(set(results[0])) == 3


async def test_default_seeds_do_not_depend_on_the_order_of_other_requests():
    async def play(policy, prompts):
        ask = partial(Sampler(TOKENIZER).generate, policy, max_tokens=6)
        results.append([(await ask(prompt))[0].tokens for prompt in prompts])

    results = []
    for prompts in ("aab", "baa"):
        await Orchestrator(recipe_of(MODELS["Llama"]), seed=0).fit(Rollouts(play, items=[prompts]))
    (first, second, other), again = results
    assert again == [other, first, second] and first != second


def completion(prompt, tokens):
    rest = {"text": "", "finish_reason": "stop", "step": 0, "id": "", "temperature": 0.5}
    return Completion(prompt=prompt, tokens=tokens, log_probs=[-t for t in tokens], **rest)


def test_turns_that_extend_one_another_share_a_row():
    first, sibling = completion([1], [2]), completion([1], [3])
    turns = [first, sibling, completion([1, 3, 4], [5]), completion([1, 3, 4], [6])]
    batch = {k: v.tolist() for k, v in pack([[], turns, first], [0, 0.5, 1]).items()}
    assert batch["input_ids"] == [[1, 2, 0, 0], [1, 3, 4, 5], [1, 3, 4, 6], [1, 2, 0, 0]]
    assert batch["log_probs"] == [[0, -2, 0, 0], [0, -3, 0, -5], [0, 0, 0, -6], [0, -2, 0, 0]]
    assert batch["mask"] == [[each < 0 for each in row] for row in batch["log_probs"]]
    assert batch["temperature"][1] == [1, 0.5, 1, 0.5] and batch["attention_mask"][0] == [
        1,
        1,
        0,
        0,
    ]
    assert (batch["rewards"], batch["episode"]) == ([0.5, 0.5, 0.5, 1], [1, 1, 1, 2])
    assert pack([[]], [0]) is None
    with pytest.raises(ValueError, match="one reward for each"):
        pack([turns], [0, 1])


@pytest.mark.parametrize("kind", ["GPT-2", "Llama", "OPT"])
def test_checkpointing_stays_on_without_dropout_and_prompts_get_no_logits(kind):
    batch = pack([completion([*range(2, 40)], [5, 6]), completion([3], [4])], [0, 0])
    plain, passes, rows = make_base(kind).eval(), [], []
    (model := copy.deepcopy(plain).train()).activation_checkpointing_enable()
    inner = next(m for m in model.modules() if "Attention" in type(m).__name__)
    inner.register_forward_pre_hook(lambda module, args: passes.append(module.training))
    model.lm_head.register_forward_hook(lambda module, args, output: rows.append(output.shape[1]))
    for each in (plain, model):
        token_log_probs(each, batch).sum().backward()
    assert passes == [False, False] and rows == [3] and all(m.training for m in model.modules())
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (plain, model)))


class Seen:
    """A list that the model's hook held would be a part of the model."""

    shapes: ClassVar = []


def noting_passes(then=id):
    def note(model, args, kwargs):
        Seen.shapes.append(tuple(kwargs["input_ids"].shape))
        then(kwargs["input_ids"])

    (model := make_base()).register_forward_pre_hook(note, with_kwargs=True)
    model.config.eos_token_id = model.generation_config.eos_token_id = None
    return model


async def test_completions_read_their_prompt_once_and_one_that_is_cancelled_leaves():
    sampler = Sampler(TOKENIZER)
    async with policy_of(noting_passes) as policy:
        await sampler.generate(policy, "a", max_tokens=1)
        Seen.shapes.clear()
        async with sampler.stream(policy, "abc", n=4, max_tokens=None, temperature=0) as tokens:
            await anext(tokens)
            await sampler.generate(policy, "ab", max_tokens=2, temperature=0)
            assert Seen.shapes[0] == (1, 3) and set(Seen.shapes[1:]) == {(4, 1), (1, 2), (5, 1)}
        assert not any(decoding._rows.values())
        Seen.shapes.clear()
        await sampler.generate(policy, "a", max_tokens=3, temperature=0)
        assert Seen.shapes == [(1, 1)] * 3


async def test_no_cache_outlives_its_weights():
    sampler, options = Sampler(TOKENIZER), {"max_tokens": 30, "temperature": 0.5}
    async with Orchestrator(recipe_of(MODELS["Llama"]), seed=0).open_run(inbox := rated()) as run:
        async with run.policy() as old:
            (first,) = await sampler.generate(old, "abc", seed=0, **options)
            await inbox.put_nowait((first, -1)).trained()
            async with run.policy() as new:
                asked = (sampler.generate(each, "abc", seed=0, **options) for each in (old, new))
                (again,), (later,) = await asyncio.gather(*asked)
                await check(new, [later])
        assert (again.tokens, again.step, later.step) == (first.tokens, 0, 1)
        assert later.log_probs[0] != first.log_probs[0]
    gc.collect()
    assert not decoding._rows


async def test_tokens_are_drawn_by_the_models_own_chances():
    sampler = Sampler(TOKENIZER, max_batch=2000, max_queue=0)
    async with policy_of(make_base) as policy:
        ask = partial(sampler.generate, policy, [5], n=2000, max_tokens=1, temperature=0.5, seed=0)
        logits = (
            await policy.predict({"input_ids": torch.tensor([[5]]), "use_cache": False})
        ).output
        chances, order = (logits.logits[0, 0] / 0.5).softmax(0).sort(descending=True)
        for top_p, kept in ((1, 258), (chances[:3].sum().item() - 1e-3, 3)):
            counts = Counter(each.tokens[0] for each in await ask(top_p=top_p))
            assert set(counts) <= set(order[:kept].tolist())
            for token, chance in zip(order[:3], chances / chances[:kept].sum(), strict=False):
                assert counts[token.item()] / 2000 == pytest.approx(chance.item(), abs=0.04)


@given(
    st.text("ab é€😀", max_size=12),
    st.lists(st.text("ab é€😀", min_size=1, max_size=3), max_size=2),
)
def test_text_is_whole_characters_and_ends_before_a_stop_string(text, stops):
    growing = Growing(TOKENIZER, Settings("", 0, [5], 99, 1, 1, stops, 0, 0, {END}), 0)
    pieces, ids = [], iter([*TOKENIZER.encode(text), END])
    while not (pieces and pieces[-1].completion):
        pieces.append(growing.add(Chosen(next(ids), 0, [])))
    read = next((text[:n] for n in range(len(text)) if any(s in text[:n] for s in stops)), text)
    expected = read[: min((read.find(s) for s in stops if s in read), default=None)]
    assert "".join(each.text for each in pieces) == pieces[-1].completion.text == expected


async def test_a_bad_request_is_refused_and_the_others_go_on():
    sampler = Sampler(TOKENIZER, max_batch=2, max_queue=1)
    refused = {
        "may have 32 together": {"prompt": "a" * 32},
        "needs a token": {"prompt": ""},
        "from 0 to 257": {"prompt": [258]},
        "temperature": {"temperature": float("nan")},
        "top_p": {"top_p": 2},
        "stop": {"stop": [""]},
        "n=4": {"n": 4},
    }
    async with policy_of(lambda: make_base("GPT-2", context=32)) as policy:
        async with sampler.stream(policy, "a" * 29, n=2, temperature=0) as tokens:
            for error, options in refused.items():
                with pytest.raises(ValueError, match=error):
                    await sampler.generate(policy, **{"prompt": "a"} | options)
            with pytest.raises(Overloaded):
                await sampler.generate(policy, "a", n=2)
            ended = [each.completion async for each in tokens if each.completion]
        assert [(len(c.tokens), c.finish_reason) for c in ended] == [(3, "length")] * 2
    with pytest.raises(StateError, match="has ended"):
        await sampler.generate(policy, "a")
    async with policy_of(Scalar) as policy:
        with pytest.raises(TypeError, match="causal language model"):
            await sampler.generate(policy, "a")


async def test_a_request_that_breaks_the_model_fails_alone():
    def trip(ids):
        if ids.shape[1] == 20:
            raise Boom

    def build():
        (model := noting_passes(trip)).get_input_embeddings().weight.data[9] = torch.nan
        return model

    sampler = Sampler(TOKENIZER)
    async with policy_of(build) as policy:
        ask = partial(sampler.generate, policy, max_tokens=8, temperature=0)
        asked = [ask([5, 6]), ask([9, 9]), ask([5] * 20), ask([7])]
        good, poisoned, broken, last = await asyncio.gather(*asked, return_exceptions=True)
        await check(policy, good + last)
        await turns()
    assert isinstance(poisoned, NonFiniteError) and isinstance(broken, Boom)


async def test_a_batch_that_does_not_fit_is_halved(logs):
    def run_out(ids):
        if len(ids) > 2:
            raise torch.OutOfMemoryError

    sampler = Sampler(TOKENIZER)
    async with policy_of(partial(noting_passes, run_out)) as policy:
        ask = partial(sampler.generate, policy, max_tokens=30, temperature=0)
        await check(policy, [each for (each,) in await asyncio.gather(*map(ask, "abcd"))])
    assert len(messages(logs)) == 1 and "failed together and not alone" in messages(logs)[0]


def test_a_run_that_is_sampling_when_its_loop_ends_stops_cleanly():
    async def play(policy):
        async with Sampler(TOKENIZER).stream(policy, "a", max_tokens=None, temperature=0) as tokens:
            async for _ in tokens:
                is_sampling.set()

    async def main():
        run = await Orchestrator(recipe_of(noting_passes)).open_run(Rollouts(play))
        await is_sampling.wait()
        return run

    is_sampling = asyncio.Event()
    assert asyncio.run(main()).state == "stopped"
