"""Trains the agent of lookup_agent.py, which speaks only the OpenAI chat API, with GRPO and LoRA.

The agent has to search for the right thing, and then answer with its colour and nothing else.
Ctrl-C stops it, and the same command goes on. At the end it writes an adapter that peft opens.
"""

import argparse
import asyncio
import random
import re
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn

from asynctrain import Loss, Orchestrator, Policy, Recipe, Rollouts, Validation
from asynctrain_plugins import Checkpointer, Progress, StopOnSignal

try:
    import lookup_agent
    from openai import AsyncOpenAI
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from asynctrain_plugins.llm import ChatEndpoint, Sampler, pack, token_log_probs
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[examples,llm]"') from None

GROUP, CLIP, RATE = 8, 0.2, 1e-3
COLOURS = ["red", "green", "blue", "yellow", "black", "white", "purple", "brown", "pink", "orange"]
THINGS = """bike door chair lamp boat shirt kite table fence truck coat wallet sofa scarf bucket
tent phone kettle ladder helmet pillow bottle guitar carpet jacket basket candle towel wagon drum
mirror blanket folder hammer piano clock plate bench glove radio""".split()  # noqa: SIM905
DATABASE = {thing: random.Random(thing).choice(COLOURS) for thing in THINGS}
TASKS, HELD_OUT = THINGS[:32], THINGS[32:]


def reward(thing: str, answer: str) -> float:
    """The share of the answer's words that are the right colour, which counts once."""
    words = re.findall(r"\w+", answer.lower())
    return (DATABASE[thing] in words) / max(len(words), 1)


def adapted(name: str) -> nn.Module:
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return get_peft_model(base, LoraConfig(r=8, lora_alpha=32))


def grpo_loss(model: nn.Module, batch: dict[str, Tensor]) -> Loss:
    mask, advantages = batch["mask"], batch["advantages"][:, None]
    ratio = (token_log_probs(model, batch) - batch["log_probs"]).exp()
    gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return Loss(-gain[mask].mean(), mask.sum(), {"reward": batch["rewards"].mean()})


class Arena:
    def __init__(self, endpoint: ChatEndpoint, client: AsyncOpenAI) -> None:
        self.endpoint, self.client = endpoint, client

    async def attempt(self, policy: Policy, thing: str) -> tuple[list, float]:
        async with self.endpoint.episode(policy) as episode:
            client = self.client.with_options(api_key=episode.api_key)
            answer = await lookup_agent.answer(client, thing, DATABASE)
        return episode.completions, reward(thing, answer)

    async def play(self, policy: Policy, thing: str) -> dict[str, Tensor] | None:
        group = await asyncio.gather(*(self.attempt(policy, thing) for _ in range(GROUP)))
        episodes, rewards = zip(*group, strict=True)
        if len(set(rewards)) == 1:  # There is nothing to learn from it.
            return None
        batch, scores = pack(episodes, rewards), torch.tensor(rewards).float()
        return batch | {"advantages": ((scores - scores.mean()) / scores.std())[batch["episode"]]}

    async def score(self, policy: Policy, things: list[str]) -> dict[str, float]:
        attempts = await asyncio.gather(*(self.attempt(policy, thing) for thing in things * 4))
        return {"reward": fmean(score for _, score in attempts)}


async def main(folder: Path, model: str, epochs: int, seed: int) -> None:
    recipe = Recipe(
        model=partial(adapted, model),
        optimizer=lambda model: torch.optim.AdamW(
            [each for each in model.parameters() if each.requires_grad], RATE
        ),
        loss=grpo_loss,
        clip_norm=1.0,
    )
    saved = folder / "checkpoints"
    plugins = [Checkpointer(saved, every=5, weights="trainable"), StopOnSignal(), Progress()]
    orchestrator = Orchestrator(recipe, plugins=plugins, seed=seed)
    endpoint = ChatEndpoint(Sampler(AutoTokenizer.from_pretrained(model)))
    async with endpoint.serve() as url, AsyncOpenAI(base_url=url, api_key="none yet") as client:
        arena = Arena(endpoint, client)
        validation = Validation(HELD_OUT, score=arena.score)
        before = await orchestrator.evaluate(validation)
        print(f"held-out reward as pretrained: {before['reward']:.2f}", flush=True)
        rollouts = Rollouts(arena.play, items=TASKS, shuffle=True, workers=2, max_staleness=1)
        result = await orchestrator.fit(rollouts, validation, epochs=epochs, resume_from=saved)
    for score in result.history:
        print(f"held-out reward at step {score.step}: {score.metrics['reward']:.2f}")
    if result.reason == "finished":
        await asyncio.to_thread(result.model.save_pretrained, folder / "adapter")
        print(f"load it with PeftModel.from_pretrained(base, {str(folder / 'adapter')!r})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("agent-checkpoints"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    asyncio.run(main(**vars(parser.parse_args())))
