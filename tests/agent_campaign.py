"""Plays, an async score and live callers share one sampler, while the run is steered and ended."""

import asyncio
import random
import tempfile
from contextlib import suppress

import torch
from helpers import Boom, turns, weights
from language import adapted, make_tokenizer, policy_of, recipe_of

from asynctrain import (
    Orchestrator,
    PostUpdate,
    Rollouts,
    StateError,
    StepEnded,
    TrainerStarted,
    Validation,
    follow,
    hook,
)
from asynctrain.testing import Fail, no_leaks
from asynctrain_plugins import Checkpointer, GradientAveraging
from asynctrain_plugins.llm import Sampler, pack, token_log_probs

TOKENIZER, PLACES = make_tokenizer(), 32
ITEMS = [[2 + item] * (1 + item) for item in range(4)]


async def run_agent_campaign(seed):
    """Returns how many completions it has checked against the weights of their steps."""
    draw, states, completions, calls = random.Random(seed), {}, [], []
    kind, ending = draw.choice(["GPT-2", "Llama"]), draw.choice(["stop", "cancel", "fail"])
    sampler = Sampler(TOKENIZER, max_batch=3, max_queue=PLACES - 3)

    def make_model():
        return adapted(kind)

    @hook(TrainerStarted, StepEnded)
    def look(event, ctx):
        states.setdefault(event.step, weights(ctx.model))

    async def sample(policy, prompt):
        group = await sampler.generate(policy, prompt, n=2, max_tokens=4)
        assert {each.step for each in group} == {policy.step}
        completions.extend(group)
        return group

    async def play(policy, prompt):
        return pack(await sample(policy, prompt), [1.0, -1.0])

    async def judge(policy, prompts):
        return {"reward": len((await sample(policy, prompts[0]))[0].tokens)}

    async def ask(served):
        with suppress(StateError, Boom):
            async with served.policy() as policy:
                await sample(policy, draw.choice(ITEMS))

    async def steer(run, follower):
        await run.wait_for_step(1)
        for _ in range(8):
            served = follower if follower.checkpoint and draw.random() < 0.3 else run
            calls.append(asyncio.create_task(ask(served)))
            await turns(draw.randrange(20))
            action = draw.choice(["cancel", "wait", "pause", "advance", "edit"])
            if action == "cancel":
                calls[-1].cancel()
            elif action == "wait":
                await calls[-1]
            elif action == "pause":
                await run.pause()
                await calls[-1]
                await run.resume()
            elif action == "advance":
                await run.wait_for_step(run.step + 1)
            else:
                await run.edit(lambda ctx: None)
        if ending == "stop":
            run.stop()
        elif ending == "cancel":
            asyncio.current_task().cancel()
        await run.wait()

    async def own(folder, follower):
        replicas, staleness = draw.choice([1, 2]), draw.choice([0, 1, 2])
        plugins = [look, Checkpointer(folder, every=2), *[GradientAveraging] * (replicas - 1)]
        plugins += [Fail(PostUpdate, Boom(), step=draw.randint(2, 6))] * (ending == "fail")
        options = {"plugins": plugins, "replicas": replicas, "seed": seed, "threads": 1}
        rollouts = Rollouts(play, items=ITEMS, workers=1 + staleness, max_staleness=staleness)
        async with Orchestrator(recipe_of(make_model), **options).open_run(
            rollouts, Validation(ITEMS, every=2, score=judge), epochs=10**6
        ) as run:
            await steer(run, follower)

    with tempfile.TemporaryDirectory() as folder:
        async with no_leaks(), follow(folder, model=make_model, every=0.02) as follower:
            (outcome,) = await asyncio.gather(own(folder, follower), return_exceptions=True)
            expected = {"stop": type(None), "cancel": asyncio.CancelledError, "fail": Boom}[ending]
            if not isinstance(outcome, expected):
                raise AssertionError(f"it was to {ending}") from outcome
            for reply in await asyncio.gather(*calls, return_exceptions=True):
                assert isinstance(reply, asyncio.CancelledError | None), reply
    async with policy_of(make_model) as policy:  # The sampler has all of its places back.
        await sampler.generate(policy, ITEMS[0], n=PLACES, max_tokens=1)
    await asyncio.to_thread(check, make_model, states, completions)
    return len(completions)


@torch.no_grad()
def check(make_model, states, completions):
    model = make_model()
    for each in completions:
        model.load_state_dict(states[each.step])
        batch = pack([each], [0])
        torch.testing.assert_close(
            token_log_probs(model, batch), batch["log_probs"], rtol=0, atol=1e-3
        )
