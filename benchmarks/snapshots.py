"""What snapshots of a model with a frozen base cost in memory.

distilgpt2 from `from_pretrained`, with peft's LoRA of rank 8, on batches of 2 by 16 tokens. After
five updates, the process's resident memory is read. Three snapshots of three different
steps are then taken and held, each answers a prompt, and the memory is read again. Free memory
is given back to the system before each reading.
"""

import asyncio
import ctypes
import gc
import time

import torch
from common import report, resident_mb
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from asynctrain import Orchestrator, Recipe


def adapted():
    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return get_peft_model(base, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))


def settled_mb():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident_mb()


async def main():
    recipe = Recipe(
        model=adapted,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3),
        loss=lambda model, tokens: model(tokens, labels=tokens).loss,
    )
    tokens, queue = torch.randint(50_000, (2, 16)), asyncio.Queue()

    async def batches():
        while True:
            yield await queue.get()

    async with Orchestrator(recipe, device="cpu").open_run(batches()) as run:

        async def train(steps):
            goal = run.step + steps
            for _ in range(steps):
                queue.put_nowait(tokens)
            await run.wait_for_step(goal)

        await train(5)
        before, held, seconds = settled_mb(), [], []
        for _ in range(3):
            began = time.perf_counter()
            held.append(await run.snapshot())
            seconds.append(time.perf_counter() - began)
            await run.predict(tokens)
            await train(1)
        added = settled_mb() - before
    assert len({snapshot.step for snapshot in held}) == 3
    base = sum(p.nbytes for p in held[0].model.parameters() if not p.requires_grad) / 1e6
    report("The frozen base, in MB", [base], form="{:.0f}")
    report(
        "Against that: what three live snapshots add", [added / base], at_most=0.1, form="{:.3f}"
    )
    report(
        "The first snapshot, which moves the base out of its file, in ms",
        [seconds[0] * 1e3],
        form="{:.0f}",
    )
    report("A later snapshot, in ms", [min(seconds[1:]) * 1e3], form="{:.0f}")


if __name__ == "__main__":
    asyncio.run(main())
