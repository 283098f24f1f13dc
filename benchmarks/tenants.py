"""Tenants on one base.

Each tenant is a run with a LoRA adapter of rank 8 on `copy_model` of one frozen distilgpt2. All
train at once, on one torch thread each, for 5 updates of 16 tokens. Memory is what is resident
while they all are open, in a new process. The row is what eight take beyond one, for each further
tenant, against the base's weights.
"""

import asyncio
import hashlib
import json
import subprocess
import sys
from functools import partial

import torch
from common import report, resident_mb
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from asynctrain import Inbox, Loss, Orchestrator, Recipe, copy_model

ROUNDS = 3


def adapted(base):
    lora = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(copy_model(base), lora)


def digest(tensors):
    return hashlib.sha256(
        b"".join(t.detach().clone().numpy().tobytes() for t in tensors)
    ).hexdigest()


async def train(base, number):
    recipe = Recipe(
        model=partial(adapted, base),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), 1e-3),
        loss=lambda model, ids: Loss(model(ids, labels=ids).loss, len(ids)),
    )
    orchestrator = Orchestrator(recipe, device="cpu", threads=1, seed=number)
    run = await orchestrator.open_run(inbox := Inbox(batch_size=1))
    for step in range(5):
        await inbox.put_nowait(torch.arange(16) + 100 * number + step).trained()
    return run


async def measure(numbers):
    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False)
    runs = await asyncio.gather(*(train(base, number) for number in numbers))
    megabytes = resident_mb()
    await asyncio.gather(*(run.aclose() for run in runs))
    models = [(await run.wait()).model for run in runs]
    adapters = [digest(p for p in model.parameters() if p.requires_grad) for model in models]
    size = sum(each.nbytes for each in base.parameters()) / 1e6
    pretrained = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    assert digest(base.parameters()) == digest(pretrained.parameters())
    return megabytes, size, adapters


def in_a_new_process(*numbers):
    command = [sys.executable, __file__, *map(str, numbers)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(asyncio.run(measure(map(int, sys.argv[1:])))))
elif __name__ == "__main__":
    shares = []
    for number in range(ROUNDS):
        one, size, alone = in_a_new_process(number)
        eight, _, together = in_a_new_process(*range(8))
        assert alone[0] == together[number]
        shares.append((eight - one) / 7 / size)
    report("The base's weights, in MB", [size], form="{:.0f}")
    report("Against that: each further tenant", shares, at_most=0.15)
