"""An honest client and a hostile one share a run's predictor and its inbox."""

import asyncio
import math
import random
from collections import Counter

import numpy as np
import torch
from helpers import turns
from torch import nn

from asynctrain import Inbox, Orchestrator, StepEnded, hook
from asynctrain.testing import tiny_data, tiny_recipe
from asynctrain_plugins import GradientAveraging

ROWS = [row for x, y in tiny_data(12) for row in zip(x, y, strict=True)]
WARM = 24  # Until a model has seen a few samples, it cannot tell which are far too large.


class Sequence(nn.Sequential):
    """In eval mode, each row also sees the one before it, as in a sequence-first model."""

    def forward(self, x):
        scores = super().forward(x)
        return scores if self.training else scores.cumsum(0)


def hostile_features(draw):
    extreme = draw.choice([math.nan, math.inf, -math.inf, 1e38, -1e25, 1e12])
    return draw.choice(
        [
            torch.full((4,), extreme),
            [extreme, 0, 0, 0],
            [10**30, 0, 0, 0],
            torch.ones(draw.choice([0, 3, 5, 10**5])),
            torch.ones(2, 2, 3),
            torch.ones(4, dtype=torch.complex64),
            np.array(list("abcd")),
            [1.0, [2.0], 3.0, 4.0],
            {"rows": [1.0] * 4},
            "1, 2, 3, 4",
            None,
        ]
    )


def hostile_sample(draw):
    x, y = draw.choice(ROWS)
    labels = [99, -1, 0.5, "1", None, [0, 1], 10**30]
    return draw.choice(
        [(hostile_features(draw), y), (x, draw.choice(labels)), (x,), (x, y, y), x, None]
    )


async def run_hostile_campaign(seed, isolation="thread"):
    draw, counts = random.Random(seed), Counter()
    replicas, kind = draw.choice([1, 1, 2]), draw.choice([nn.Sequential, nn.Sequential, Sequence])
    plain = tiny_recipe()
    changes = {"model": lambda: kind(*plain.model())}
    if draw.random() < 0.5:
        changes["update"] = lambda update: update.minimize(plain.loss)
    recipe, weights, answers = tiny_recipe(**changes), {}, []

    @hook(StepEnded)
    def publish(event, ctx):
        ctx.publish({event.step: {k: v.clone() for k, v in ctx.model.state_dict().items()}})

    async def honest():
        tickets = []
        for x, y in ROWS[WARM:]:
            tickets.append(await inbox.put(draw.choice([(x, y), [x.tolist(), y.item()]])))
            answers.append((x[None], await predictor(x[None])))
        steps = asyncio.gather(*(ticket.trained() for ticket in tickets))
        while not steps.done():  # Under batch norm, the last needs another beside it.
            await inbox.put(ROWS[0])
            await turns()
        return await steps

    async def hostile():
        for _ in ROWS:
            features = hostile_features(draw)
            rows = features[None] if isinstance(features, torch.Tensor) else features
            calls = [predictor(rows), predictor(torch.randn(draw.choice([1, 3, 99]), 4)), learn()]
            tasks = list(map(asyncio.ensure_future, calls))
            try:
                await turns(draw.randrange(4))
                if draw.random() < 0.3:
                    counts["cancelled"] += draw.choice(tasks).cancel()
                await asyncio.wait(tasks[:2])
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def learn():
        refused.append(await inbox.put(hostile_sample(draw)))

    async def listen(events):
        async for each in events:
            weights.update(each)

    inbox, refused = Inbox(batch_size=4, max_wait=0.002, capacity=16), []
    plugins = [publish, GradientAveraging()]
    options = {"seed": seed, "replicas": replicas, "plugins": plugins, "isolation": isolation}
    async with Orchestrator(recipe, device="cpu", **options).open_run(inbox) as run:
        listening = asyncio.create_task(listen(run.events(dict)))
        predictor = run.predictor(max_lag=draw.choice([0, 3]), max_wait=draw.choice([None, 0.002]))
        warming = [await inbox.put(row) for row in ROWS[:WARM]]
        await warming[WARM - 2].trained()
        attacking = asyncio.create_task(hostile())
        try:
            counts["trained"] = len(await honest())
        finally:
            attacking.cancel()
            await asyncio.gather(attacking, return_exceptions=True)
        inbox.close()
        result = await run.wait()
        await listening
    outcomes = await asyncio.gather(*(each.trained() for each in refused), return_exceptions=True)
    assert all(isinstance(each, Exception) for each in outcomes), "a hostile sample was trained"
    assert all(each.abs().max() < 1000 for each in result.model.state_dict().values())
    model = recipe.model().eval()
    for x, answer in answers:
        model.load_state_dict(weights[answer.step])
        torch.testing.assert_close(answer.output, model(x).detach(), rtol=1e-4, atol=1e-5)
        assert answer.output.untyped_storage().nbytes() == answer.output.nbytes
    return counts + Counter(refused=len(refused), answered=len(answers))
