"""Sampling from a language model.

SmolLM2-135M-Instruct in float32, with LoRA of rank 8 on the queries and values, in a run that is
idle. Prompts have 40 tokens, and no token ends a turn. Equal requests ask for 64 tokens. Mixed ones
are 32 requests for 8 to 128 tokens, spread evenly on a logarithmic scale, that arrive at random in
the time of 128 lone tokens. `generate` takes up to 16 that are waiting, and the sampler has
`max_batch=16`. Memory is the rise of a new process's peak while 32 requests grow to 296 tokens.
"""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import peak_mb, report, resident_mb
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from asynctrain import Inbox, Orchestrator, Recipe
from asynctrain_plugins.llm import Sampler

MODEL, ROUNDS, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 3, 64
PROMPTS = torch.randint(100, 40_000, (32, 40), generator=torch.Generator().manual_seed(0))


def adapted():
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    base.config.eos_token_id = base.generation_config.eos_token_id = None
    return get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))


@asynccontextmanager
async def sampling(max_batch):
    (tokenizer := AutoTokenizer.from_pretrained(MODEL)).eos_token = None
    sampler = Sampler(tokenizer, max_batch=max_batch)
    recipe = Recipe(
        model=adapted, optimizer=lambda m: torch.optim.SGD(m.parameters()), loss=lambda m, b: None
    )
    async with Orchestrator(recipe, device="cpu").open_run(Inbox()) as run, run.policy() as policy:
        await sampler.generate(policy, PROMPTS[0].tolist(), max_tokens=2)
        yield policy, lambda n, most: sampler.generate(policy, PROMPTS[n].tolist(), max_tokens=most)


def generate(model, rows, most):
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": most, "pad_token_id": 0}
    model.generate(PROMPTS[rows], attention_mask=torch.ones_like(PROMPTS[rows]), **options)


async def seconds_of(work):
    began = time.perf_counter()
    await work()
    return time.perf_counter() - began


async def as_they_arrive(ask, arrivals, lengths):
    async def request(number):
        await asyncio.sleep(arrivals[number])
        await ask(number, lengths[number])

    await asyncio.gather(*map(request, range(len(lengths))))


async def in_static_batches(policy, arrivals, lengths):
    began, waiting = time.perf_counter(), list(range(len(lengths)))
    while waiting:
        await asyncio.sleep(began + arrivals[waiting[0]] - time.perf_counter())
        now = max(time.perf_counter() - began, arrivals[waiting[0]])
        rows = [number for number in waiting if arrivals[number] <= now][:16]
        await policy.call(generate, rows, max(lengths[number] for number in rows))
        waiting = waiting[len(rows) :]


async def speeds():
    rounds = []
    async with sampling(16) as (policy, ask):
        for seed in range(ROUNDS):
            alone = await seconds_of(partial(ask, 0, TOKENS))
            usual = await seconds_of(partial(policy.call, generate, [0], TOKENS))
            at_once = await seconds_of(partial(as_they_arrive, ask, [0] * 16, [TOKENS] * 16))
            draw = np.random.default_rng(seed)
            lengths = draw.permutation(np.geomspace(8, 128, 32).astype(int)).tolist()
            arrivals = np.sort(draw.uniform(0, 128 * alone / TOKENS, 32))
            ours = await seconds_of(partial(as_they_arrive, ask, arrivals, lengths))
            static = await seconds_of(partial(in_static_batches, policy, arrivals, lengths))
            rounds.append([TOKENS / alone, usual / alone, 16 * alone / at_once, static / ours])
    return np.array(rounds).T


async def memory():
    async with sampling(32) as (policy, ask):
        config = (await policy.call(lambda model: model.config)).output
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        idle = resident_mb()
        await as_they_arrive(ask, [0] * 32, [256] * 32)
        numbers = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        return peak_mb() - idle, 4 * numbers * 32 * 296 / 1e6


if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(asyncio.run(memory())))
elif __name__ == "__main__":
    alone, against_generate, at_once, mixed = asyncio.run(speeds())
    report("Tokens a second for one request alone", alone, form="{:.0f}")
    report("Against `generate`", against_generate, at_least=0.9)
    report("Against that rate: 16 requests at once", at_once, at_least=5, form="{:.1f}")
    report("Mixed requests, against static batches of `generate`", mixed, at_least=1.3)
    done = subprocess.run([sys.executable, __file__, "memory"], stdout=subprocess.PIPE, check=True)
    rise, cache = json.loads(done.stdout)
    report("The keys and values of 32 requests, in MB", [cache], form="{:.0f}")
    report("Against that: the sampler's memory beyond the model", [rise / cache], at_most=1.1)
