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
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from asynctrain_plugins.llm import Sampler, pack, token_log_probs
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[llm]"') from None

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
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    is_gpt2 = base.config.model_type == "gpt2"
    return get_peft_model(base, LoraConfig(r=8, lora_alpha=32, fan_in_fan_out=is_gpt2))


def grpo_loss(model: nn.Module, batch: dict[str, Tensor]) -> Loss:
    mask, rewards = batch["mask"], batch["rewards"]
    ratio = (token_log_probs(model, batch) - batch["log_probs"]).exp()
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
    gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return Loss(-gain[mask].mean(), weight=mask.sum(), metrics={"reward": rewards.mean()})


class Task:
    def __init__(self, name: str, delay: float) -> None:
        self.sampler, self.delay = Sampler(AutoTokenizer.from_pretrained(name)), delay
        self.recipe = Recipe(
            model=partial(adapted, name),
            optimizer=lambda model: torch.optim.AdamW(
                [each for each in model.parameters() if each.requires_grad], RATE
            ),
            loss=grpo_loss,
            clip_norm=1.0,
        )

    async def play(self, policy: Policy, prompt: str) -> dict[str, Tensor]:
        group = await self.sampler.generate(policy, prompt, n=GROUP, max_tokens=TOKENS)
        return pack(group, await judge([each.text for each in group], self.delay))

    async def score(self, policy: Policy, prompts: list[str]) -> dict[str, float]:
        sample = partial(self.sampler.generate, policy, n=2 * GROUP, max_tokens=TOKENS)
        groups = await asyncio.gather(*(sample(each, seed=0) for each in prompts))
        return {"reward": fmean(reward(each.text) for group in groups for each in group)}


async def main(folder: Path, model: str, steps: int, seed: int, delay: float) -> None:
    task, saved = Task(model, delay), folder / "checkpoints"
    plugins = [Checkpointer(saved, every=10, weights="trainable"), StopOnSignal(), Progress()]
    orchestrator = Orchestrator(task.recipe, plugins=plugins, seed=seed)
    validation = Validation(HELD_OUT, every=20, score=task.score)
    print(
        f"held-out reward as pretrained: {(await orchestrator.evaluate(validation))['reward']:.2f}"
    )
    rollouts = Rollouts(task.play, items=PROMPTS, shuffle=True, workers=4, max_staleness=1)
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
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a model's name or folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--delay", type=float, default=0.2, help="seconds that the judge takes")
    asyncio.run(main(**vars(parser.parse_args())))
