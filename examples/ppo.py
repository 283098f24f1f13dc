"""PPO balances Gymnasium's CartPole-v1, with eight environments that play while it trains.

It stops at a mean return of 475 over 100 episodes, and writes a plot of the returns.
"""

import argparse
import asyncio
import math
import random
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn

from asynctrain import (
    Orchestrator,
    Policy,
    PostUpdate,
    Recipe,
    Result,
    Rollouts,
    Update,
    hook,
)

try:
    import gymnasium
    from matplotlib.figure import Figure
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[examples]"') from None

ENVIRONMENTS, STEPS, EPOCHS, UPDATES = 8, 32, 20, 800
GAMMA, LAMBDA, CLIP, RATE, GOAL = 0.98, 0.8, 0.2, 1e-3, 475


def mlp(outputs: int, gain: float) -> nn.Module:
    layers = [nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, each in zip(layers, (2**0.5, 2**0.5, gain), strict=True):
        nn.init.orthogonal_(layer.weight, each)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class ActorCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = mlp(2, 0.01), mlp(1, 1.0)

    def forward(self, states: Tensor) -> Tensor:
        """For each state: the log-probabilities of pushing left and right, and its value."""
        return torch.cat([self.actor(states).log_softmax(1), self.critic(states)], 1)


class Game:
    """One worker's environment, which goes on from one rollout to the next."""

    def __init__(self, seed: int, returns: list[float], delay: float) -> None:
        self.environment, self.random = gymnasium.make("CartPole-v1"), random.Random(seed)
        self.state, self.score = self.environment.reset(seed=seed)[0], 0.0
        self.returns, self.delay = returns, delay

    async def play(self, policy: Policy) -> tuple[np.ndarray, ...]:
        async def ask(state: np.ndarray) -> list[float]:
            return (await policy.predict(torch.from_numpy(state[None]))).output.tolist()[0]

        steps, now = [], await ask(self.state)
        for _ in range(STEPS):
            action = int(self.random.random() > math.exp(now[0]))
            if self.delay:  # A simulator or a tool in another process would be awaited here.
                await asyncio.sleep(self.delay)
            state, reward, has_fallen, is_cut_off, _ = self.environment.step(action)
            then, is_over = await ask(state), has_fallen or is_cut_off
            surprise = reward + GAMMA * then[2] * (not has_fallen) - now[2]
            steps.append((self.state, action, now[action], now[2], surprise, is_over))
            self.state, self.score, now = state, self.score + reward, then
            if is_over:
                self.returns.append(self.score)
                self.state, self.score = self.environment.reset()[0], 0.0
                now = await ask(self.state)
        states, actions, log_chances, values, advantages, ends = map(
            np.array, zip(*steps, strict=True)
        )
        for step in reversed(range(STEPS - 1)):  # Generalized advantage estimation.
            advantages[step] += GAMMA * LAMBDA * (not ends[step]) * advantages[step + 1]
        numbers = np.array([log_chances, advantages, values + advantages], np.float32)
        return states, actions, *numbers


def ppo_loss(model: ActorCritic, batch: tuple[Tensor, ...]) -> Tensor:
    """The ratio is to the version that played, so it also corrects for that being stale."""
    states, actions, log_chances, advantages, targets = batch
    output = model(states)
    ratio = (output.gather(1, actions[:, None])[:, 0] - log_chances).exp()
    gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return 0.5 * (output[:, 2] - targets).square().mean() - gain.mean()


def learn(update: Update) -> None:
    *rest, advantages, targets = map(torch.cat, zip(*update.batches, strict=True))
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        update.minimize(ppo_loss, batches=[(*rest, advantages, targets)])


RECIPE = Recipe(
    model=ActorCritic,
    optimizer=lambda model: torch.optim.Adam(model.parameters(), RATE, eps=1e-5),
    scheduler=lambda adam: torch.optim.lr_scheduler.LinearLR(adam, 1, 0, UPDATES * EPOCHS),
    update=learn,
    clip_norm=0.5,
)


async def train(
    seed: int, staleness: int, delay: float, updates: int
) -> tuple[Result, list[float]]:
    returns: list[float] = []
    games = [Game(100 * seed + number, returns, delay) for number in range(ENVIRONMENTS)]

    @hook(PostUpdate)
    def stop_when_solved(event, ctx) -> None:
        if len(returns) >= 100 and fmean(returns[-100:]) >= GOAL:
            ctx.stop("solved")

    async def play(policy: Policy) -> tuple[np.ndarray, ...]:
        return await games[policy.worker].play(policy)

    rollouts = Rollouts(play, workers=ENVIRONMENTS, max_staleness=staleness)
    orchestrator = Orchestrator(
        RECIPE, device="cpu", threads=1, seed=seed, plugins=[stop_when_solved]
    )
    return await orchestrator.fit(rollouts, accumulate=ENVIRONMENTS, max_steps=updates), returns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--staleness", type=int, default=1)
    parser.add_argument("--delay", type=float, default=0, help="seconds of waiting in each step")
    parser.add_argument("--updates", type=int, default=UPDATES, help="the most to make")
    parser.add_argument("--plot", default="ppo.png")
    options = vars(parser.parse_args())
    plot = options.pop("plot")
    result, returns = asyncio.run(train(**options))
    means = [fmean(returns[max(0, end - 100) : end]) for end in range(1, len(returns) + 1)]
    axes = Figure(layout="constrained").subplots()
    axes.plot(np.cumsum(returns), returns, ".", alpha=0.3, label="an episode")
    axes.plot(np.cumsum(returns), means, label="the mean of 100")
    axes.set(xlabel="steps in the environments", ylabel="return")
    axes.legend()
    axes.figure.savefig(plot)
    print(result.timings)
    print(f"{result.message} at update {result.steps}; wrote {plot}; mean return {max(means):.1f}")
