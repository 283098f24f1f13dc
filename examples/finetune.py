"""Fine-tune distilgpt2 on a text. Ctrl-C stops it, and the same command goes on exactly.

To divide the model among processes: torchrun --nproc-per-node 2 finetune.py --shard
"""

import argparse
import asyncio
import math
import os
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader, DistributedSampler

from asynctrain import Loss, Orchestrator, Recipe, Validation, load_checkpoint
from asynctrain_plugins import Checkpointer, Progress, Sharding, StopOnSignal

try:
    from transformers import AutoModelForCausalLM, AutoTokenizer
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[transformers]"') from None


def read_paragraphs(path: Path | None) -> list[str]:
    """Without a file, the language reference that comes with Python."""
    try:
        text = path.read_text("utf-8-sig") if path else "\n\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path}: {error}. Give a text file saved as UTF-8.") from None
    paragraphs = (" ".join(each.split()) for each in re.split(r"\n\s*\n", text))
    distinct = list(dict.fromkeys(each for each in paragraphs if len(each) > 80))
    if len(distinct) < 10:
        raise SystemExit(f"{path} needs ten paragraphs of over 80 characters, between blank lines.")
    return distinct


def token_loss(model, batch) -> Loss:
    """Weighed by its tokens, so that accumulated batches of any lengths equal one large batch."""
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return Loss(model(**batch, labels=labels).loss, weight=batch["attention_mask"][:, 1:].sum())


def is_a_layer(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith(("Block", "DecoderLayer"))


async def main(text: Path | None, folder: Path, model: str, steps: int, shard: bool) -> None:
    rank, processes = (int(os.environ.get(*each)) for each in (("RANK", 0), ("WORLD_SIZE", 1)))
    if shard != (processes > 1):
        raise SystemExit("Use both or neither: torchrun --nproc-per-node 2 finetune.py --shard")
    tokenizer, paragraphs = AutoTokenizer.from_pretrained(model), read_paragraphs(text)
    tokenizer.pad_token = tokenizer.eos_token

    def pad(texts: list[str]):
        return tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")

    held_out = paragraphs[:: max(10, len(paragraphs) // 16)]
    rest = [each for each in paragraphs if each not in held_out]
    train = DataLoader(rest, 2, sampler=DistributedSampler(rest, processes, rank), collate_fn=pad)
    share = list(DataLoader(held_out, 4, collate_fn=pad))[rank::processes]
    validation = Validation(share, every=10)
    recipe = Recipe(
        model=lambda: AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), 5e-5),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps),
        loss=token_loss,
        clip_norm=1.0,
    )
    saved = folder / "checkpoints"
    plugins = [Checkpointer(saved, every=100), StopOnSignal(), Progress()]
    plugins += [Sharding(blocks=is_a_layer)] if shard else []
    orchestrator = Orchestrator(recipe, plugins=plugins, seed=0, distributed=shard)
    before = await orchestrator.evaluate(validation)
    result = await orchestrator.fit(
        train, validation, max_steps=steps, accumulate=2, resume_from=saved
    )
    if rank:
        return
    print(f"perplexity as pretrained: {math.exp(before['loss']):.2f}")
    for score in result.history:
        print(f"perplexity at step {score.step}: {math.exp(score.metrics['loss']):.2f}")
    if result.reason == "finished":
        whole = result.model
        if shard:  # This process holds only its own shards, and the checkpoint has all of them.
            whole = await asyncio.to_thread(recipe.model)
            await asyncio.to_thread(load_checkpoint, saved, whole)
        for part in (whole, tokenizer):
            await asyncio.to_thread(part.save_pretrained, folder / "model")
        print(f"load it with from_pretrained({str(folder / 'model')!r})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="by default, Python's own reference")
    parser.add_argument("--folder", type=Path, default=Path("finetune-checkpoints"))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--shard", action="store_true", help="among the processes of torchrun")
    asyncio.run(main(**vars(parser.parse_args())))
