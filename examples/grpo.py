"""GRPO teaches distilgpt2 to finish sentences cheerfully, by training a LoRA adapter.

It samples on snapshots and awaits a judge while it trains. Ctrl-C stops it, and the same command
goes on. At the end it writes an adapter that `PeftModel.from_pretrained` opens.
"""

import argparse
import asyncio
import re
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn

from asynctrain import Loss, Orchestrator, Policy, Recipe, Rollouts, Validation
from asynctrain_plugins import Checkpointer, Progress, StopOnSignal

try:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[transformers]"') from None

GROUP, TOKENS, CLIP, RATE = 8, 12, 0.2, 1e-3
THINGS = ["film", "book", "meal", "hotel", "concert", "lesson", "garden", "game", "trip", "song"]
PROMPTS = [f"I thought the {thing} was" for thing in THINGS]
HELD_OUT = [f"To be honest, this {thing} is" for thing in ("phone", "town", "play", "job")]
CHEERFUL = re.compile(
    r"\b(good|great|best|nice|fun|happy|love|lovely|beautiful|wonderful|amazing|awesome|excellent"
    r"|fantastic|perfect|cool|interesting|exciting|brilliant|delicious)\b"
)


def reward(text: str) -> float:
    """Different words count, so that repeating one gains nothing."""
    return len(set(CHEERFUL.findall(text.lower())))


async def judge(texts: list[str], delay: float) -> list[float]:
    await asyncio.sleep(delay)  # A call to a reward model, a test suite or a person would go here.
    return list(map(reward, texts))


def adapted(name: str) -> nn.Module:
    """Without dropout, so that a ratio of chances shows only how the weights have moved."""
    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **no_dropout)
    # A model's own settings, such as a repetition penalty, would sample from other chances.
    base.generation_config = GenerationConfig(eos_token_id=base.config.eos_token_id)
    lora = LoraConfig(r=8, lora_alpha=32, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(base, lora)


def sample(model: nn.Module, prompt: Tensor) -> tuple[Tensor, Tensor]:
    """A group of completions, after their prompt, and the log-probability of each new token."""
    prompts, end = prompt.to(model.device).expand(GROUP, -1), model.config.eos_token_id
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        top_k=0,
        max_new_tokens=TOKENS,
        pad_token_id=end,
        return_dict_in_generate=True,
        output_scores=True,
    )
    new = output.sequences[:, prompts.shape[1] :].T
    chosen = [
        s.log_softmax(1).gather(1, t[:, None]) for s, t in zip(output.scores, new, strict=True)
    ]
    return output.sequences.cpu(), torch.cat(chosen, 1).cpu()


def grpo_loss(model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Loss:
    tokens, log_chances, rewards = batch
    new = tokens[:, -log_chances.shape[1] :]
    logits = model(tokens[:, :-1], logits_to_keep=new.shape[1], use_cache=False).logits
    surprise = nn.functional.cross_entropy(logits.flatten(0, 1), new.flatten(), reduction="none")
    ratio = (-surprise.view_as(new) - log_chances).exp()
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
    gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    is_end = new == model.config.eos_token_id
    counts = is_end.cumsum(1) - is_end.long() == 0  # What follows the end is padding.
    return Loss(-gain[counts].mean(), weight=counts.sum(), metrics={"reward": rewards.mean()})


class Task:
    def __init__(self, name: str, delay: float) -> None:
        self.tokenizer, self.delay = AutoTokenizer.from_pretrained(name), delay
        self.prompts, self.held_out = (
            [self.tokenizer(text, return_tensors="pt").input_ids for text in texts]
            for texts in (PROMPTS, HELD_OUT * 2)
        )
        self.recipe = Recipe(
            model=partial(adapted, name),
            optimizer=lambda model: torch.optim.AdamW(
                [each for each in model.parameters() if each.requires_grad], RATE
            ),
            loss=grpo_loss,
            clip_norm=1.0,
        )

    def attempt(self, model: nn.Module, prompt: Tensor | None = None) -> tuple:
        if prompt is None:
            prompt = self.prompts[torch.randint(len(self.prompts), ())]
        tokens, log_chances = sample(model, prompt)
        return tokens, log_chances, self.tokenizer.batch_decode(tokens[:, prompt.shape[1] :])

    async def play(self, policy: Policy) -> tuple[Tensor, Tensor, Tensor]:
        tokens, log_chances, texts = (await policy.call(self.attempt)).output
        return tokens, log_chances, torch.tensor(await judge(texts, self.delay), dtype=torch.float)

    def score(self, model: nn.Module, prompts: list[Tensor]) -> dict[str, float]:
        texts = [text for prompt in prompts for text in self.attempt(model, prompt)[2]]
        return {"reward": fmean(map(reward, texts))}


async def main(folder: Path, model: str, steps: int, seed: int, delay: float) -> None:
    task, saved = Task(model, delay), folder / "checkpoints"
    plugins = [Checkpointer(saved, every=10, weights="trainable"), StopOnSignal(), Progress()]
    orchestrator = Orchestrator(task.recipe, plugins=plugins, seed=seed)
    validation = Validation(task.held_out, every=20, score=task.score)
    print(
        f"held-out reward as pretrained: {(await orchestrator.evaluate(validation))['reward']:.2f}"
    )
    rollouts = Rollouts(task.play, workers=4, max_staleness=1)
    result = await orchestrator.fit(
        rollouts, validation, accumulate=2, max_steps=steps, resume_from=saved
    )
    for score in result.history:
        print(f"held-out reward at step {score.step}: {score.metrics['reward']:.2f}")
    if result.reason == "finished":
        await asyncio.to_thread(result.model.save_pretrained, folder / "adapter")
        print(f"load it with PeftModel.from_pretrained(base, {str(folder / 'adapter')!r})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("grpo-checkpoints"))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--delay", type=float, default=0.2, help="seconds that the judge takes")
    asyncio.run(main(**vars(parser.parse_args())))
