"""PPO on CartPole.

The time until the last 100 episodes have a mean return of 475, for `examples/ppo.py` and for
Stable-Baselines3's PPO with the same networks and settings, eight environments and one torch
thread. Each round has another seed. The waiting is `asyncio.sleep` for asynctrain and `time.sleep`
for Stable-Baselines3. Its default vector environment is then cut off at 2.5 times asynctrain's
time, so that ratio is an upper bound. Starting its subprocesses is not counted.
"""

import asyncio
import math
import sys
import time
from functools import partial
from pathlib import Path
from statistics import fmean

import gymnasium
import numpy as np
import torch
from common import report
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import ppo

DELAY = 0.005


class Waiting(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(DELAY)
        return super().step(action)


def make_environment(waits):
    environment = gymnasium.make("CartPole-v1")
    return Monitor(Waiting(environment) if waits else environment)


class Stop(BaseCallback):
    def __init__(self, deadline):
        super().__init__()
        self.deadline, self.is_solved = deadline, False

    def _on_rollout_end(self):
        returns = [episode["r"] for episode in self.model.ep_info_buffer]
        self.is_solved = len(returns) == 100 and fmean(returns) >= ppo.GOAL

    def _on_step(self):
        return not self.is_solved and time.perf_counter() < self.deadline


def theirs(seed, vector=DummyVecEnv, waits=False, limit=math.inf):
    environments = vector([partial(make_environment, waits)] * ppo.ENVIRONMENTS)
    environments.reset()
    began, rows = time.perf_counter(), ppo.ENVIRONMENTS * ppo.STEPS
    settings = {"n_steps": ppo.STEPS, "batch_size": rows, "n_epochs": ppo.EPOCHS}
    settings |= {"gamma": ppo.GAMMA, "gae_lambda": ppo.LAMBDA, "clip_range": ppo.CLIP}
    model = PPO(
        "MlpPolicy", environments, lambda left: left * ppo.RATE, **settings, seed=seed, device="cpu"
    )
    model.learn(ppo.UPDATES * rows, stop := Stop(began + limit))
    seconds = time.perf_counter() - began
    environments.close()
    assert stop.is_solved or seconds > limit
    return seconds


def ours(seed, staleness, delay=0.0):
    began = time.perf_counter()
    result, _ = asyncio.run(ppo.train(seed, staleness, delay, ppo.UPDATES))
    assert result.message == "solved"
    return time.perf_counter() - began


if __name__ == "__main__":
    torch.set_num_threads(1)
    asyncio.run(ppo.train(0, 0, 0.0, 2))  # The first optimizer spends seconds on imports.
    peer, *own = np.array([(theirs(n), ours(n, 0), ours(n, 1)) for n in range(3)]).T
    report("Stable-Baselines3, in seconds", peer, form="{:.1f}")
    report("Against its time: asynctrain with `max_staleness=0`", own[0] / peer, at_most=1)
    report("Against its time: the same with 1", own[1] / peer, at_most=1)
    pairs = [(ours(n, 1, DELAY), theirs(n, SubprocVecEnv, waits=True)) for n in range(2)]
    own, peer = np.array(pairs).T
    report("With 5 ms of waiting in each step, `max_staleness=1`, in seconds", own, form="{:.1f}")
    report("Against Stable-Baselines3 with subprocesses", own / peer, at_most=1)
    default = theirs(0, waits=True, limit=2.5 * own[0])
    report("Against its default vector environment, at most", [own[0] / default], at_most=0.5)
