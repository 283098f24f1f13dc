"""Training methods that need an update function, each beside the loop that is written by hand."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import LBFGS, SGD, Adam
from torch.optim.lr_scheduler import StepLR

from asynctrain import Loss, Recipe


def mlp(inputs, outputs, *middle):
    return nn.Sequential(nn.Linear(inputs, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


def rows(*sizes, dtype=torch.float32):
    """Batches of two fields: four columns, and two."""
    generator = torch.Generator().manual_seed(1)
    return [
        tuple(torch.randn(size, width, generator=generator, dtype=dtype) for width in (4, 2))
        for size in sizes
    ]


def by_hand(recipe, one_step, batches, seed=0):
    """`one_step(model, descend, optimizers, batch, step)` is a whole update."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = recipe.model()
        makers = (
            recipe.optimizer if isinstance(recipe.optimizer, dict) else {None: recipe.optimizer}
        )
        optimizers = {name: make(model) for name, make in makers.items()}
        schedulers = {n: make(optimizers[n]) for n, make in (recipe.scheduler or {}).items()}

        def descend(name, loss):
            optimizers[name].zero_grad()
            getattr(loss, "value", loss).backward()
            if name in (recipe.clip_norm or {}):
                held = optimizers[name].param_groups[0]["params"]
                nn.utils.clip_grad_norm_(held, recipe.clip_norm[name])
            optimizers[name].step()
            if name in schedulers:
                schedulers[name].step()

        for step, batch in enumerate(batches, 1):
            one_step(model, descend, optimizers, batch, step)
    return model


def adam(*parts):
    return {
        part: lambda model, p=part: Adam(getattr(model, p).parameters(), 0.01) for part in parts
    }


class Gan(nn.Module):
    def __init__(self, is_random=True):
        super().__init__()
        self.is_random = is_random
        self.generator = mlp(2, 4, *[nn.BatchNorm1d(8)] * is_random)
        self.critic = mlp(4, 1, *[nn.Dropout(0.2)] * is_random)

    def fake(self, batch):
        return self.generator(torch.randn_like(batch[1]) if self.is_random else batch[1])


def critic_loss(model, batch):
    fake = model.fake(batch).detach()
    return F.softplus(-model.critic(batch[0])).mean() + F.softplus(model.critic(fake)).mean()


def generator_loss(model, batch):
    return F.softplus(-model.critic(model.fake(batch))).mean()


def penalised_loss(model, batch):
    real, fake = batch[0], model.fake(batch).detach()
    between = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
    (slope,) = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
    penalty = (slope.norm(dim=1) - 1).square().mean()
    return model.critic(fake).mean() - model.critic(real).mean() + 10 * penalty


def gan(loss=critic_loss, every=5, **changes):
    def update(update):
        update.minimize(loss, optimizer="critic")
        if update.step % every == 0:
            update.minimize(generator_loss, optimizer="generator")

    def one_step(model, descend, optimizers, batch, step):
        descend("critic", loss(model, batch))
        if step % every == 0:
            descend("generator", generator_loss(model, batch))

    fields = {
        "model": Gan,
        "optimizer": adam("critic", "generator"),
        "update": update,
        "scheduler": {"generator": lambda optimizer: StepLR(optimizer, 1, 0.5)},
        "clip_norm": {"critic": 0.1},
    }
    return Recipe(**fields | changes), one_step


def exact_gan(**changes):
    """It draws nothing and has no batch norm, so replicas can equal one large batch."""
    return gan(every=2, model=lambda: Gan(is_random=False).double(), **changes)[0]


def dcgan():
    """The generator's graph is made once, and outlives the critic's two passes and its step."""

    def judged(sign, samples=None):
        return lambda model, batch: F.softplus(
            sign * model.critic(batch[0] if samples is None else samples)
        ).mean()

    def update(update):
        fake = update.model.fake(update.batches[0])
        update.backward(judged(-1), "critic")
        update.backward(judged(1, fake), "critic")  # Not detached: only the critic gets gradients.
        update.apply("critic")
        update.minimize(judged(-1, fake), "generator")

    def one_step(model, descend, optimizers, batch, step):
        fake = model.fake(batch)
        optimizers["critic"].zero_grad()
        judged(-1)(model, batch).backward()
        judged(1, fake.detach())(model, batch).backward()
        optimizers["critic"].step()
        descend("generator", judged(-1, fake)(model, batch))

    return Recipe(model=Gan, optimizer=adam("critic", "generator"), update=update), one_step


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(4, 2), mlp(5, 1)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.temperature = nn.ParameterList([torch.zeros(())])

    def act(self, state):
        mean, spread = self.actor(state).split(1, 1)
        policy = torch.distributions.Normal(mean, spread.exp())
        action = policy.rsample()
        return torch.cat([state, action], 1), policy.log_prob(action)

    def forward(self, state):
        return self.actor(state)

    def follow(self):
        for target, online in zip(self.target.parameters(), self.critic.parameters(), strict=True):
            target.data.lerp_(online.data, 0.1)


def bellman_loss(model, batch):
    state, (action, reward) = batch[0], batch[1].split(1, 1)
    with torch.no_grad():
        following, log_p = model.act(state.roll(1, 1))
        wanted = reward + 0.9 * (model.target(following) - model.temperature[0].exp() * log_p)
    return F.mse_loss(model.critic(torch.cat([state, action], 1)), wanted)


def actor_loss(model, batch):
    chosen, log_p = model.act(batch[0])
    return (model.temperature[0].exp() * log_p - model.critic(chosen)).mean()


def temperature_loss(model, batch):
    return -(model.temperature[0] * (model.act(batch[0])[1].detach() - 1)).mean()


def sac(**changes):
    """It replays one of the batches that it has kept."""
    losses = {"critic": bellman_loss, "actor": actor_loss, "temperature": temperature_loss}

    def sample(replay, batch):
        replay.append(batch)
        return replay[torch.randint(len(replay), ()).item()]

    def update(update):
        batch = sample(update.state.setdefault("replay", []), update.batches[0])
        for name, loss in losses.items():
            update.minimize(loss, name, [batch])
        update.model.follow()

    def one_step(model, descend, optimizers, batch, step):
        batch = sample(vars(model).setdefault("replay", []), batch)
        for name, loss in losses.items():
            descend(name, loss(model, batch))
        model.follow()

    return Recipe(
        **{"model": Agent, "optimizer": adam(*losses), "update": update} | changes
    ), one_step


def ppo():
    def log_p(model, state, action):
        return -(model(state) - action).square().sum(1)

    def loss(model, batch):
        state, action, old = batch
        ratio, advantage = (log_p(model, state, action) - old).exp(), state[:, 0]
        value = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        return Loss(value, len(state), {"ratio": ratio.mean()})

    def minibatches(model, batch):
        with torch.no_grad():
            fields = (*batch, log_p(model, *batch))
        for _ in range(3):
            for chosen in torch.randperm(len(batch[0])).chunk(2):
                yield tuple(field[chosen] for field in fields)

    def update(update):
        for minibatch in minibatches(update.model, update.batches[0]):
            update.minimize(loss, batches=[minibatch])

    def one_step(model, descend, optimizers, batch, step):
        for minibatch in minibatches(model, batch):
            descend(None, loss(model, minibatch))

    return regression(update=update, optimizer=lambda m: Adam(m.parameters(), 0.001)), one_step


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def regression(**changes):
    fields = {
        "model": lambda: mlp(4, 2),
        "optimizer": lambda model: SGD(model.parameters(), 0.05, momentum=0.9),
        "loss": squared_error,
    }
    return Recipe(**fields | changes)


def sam():
    def two_passes(model, backward):
        backward()
        parameters = list(model.parameters())
        norm = torch.stack([parameter.grad.norm() for parameter in parameters]).norm()
        climbs = [0.05 * parameter.grad / (norm + 1e-12) for parameter in parameters]
        for parameter, climb in zip(parameters, climbs, strict=True):
            parameter.data.add_(climb)
        model.zero_grad()
        backward()
        for parameter, climb in zip(parameters, climbs, strict=True):
            parameter.data.sub_(climb)

    def update(update):
        two_passes(update.model, lambda: update.backward(squared_error))
        update.apply()

    def one_step(model, descend, optimizers, batch, step):
        model.zero_grad()
        two_passes(model, lambda: squared_error(model, batch).backward())
        optimizers[None].step()

    return regression(update=update), one_step


def lbfgs(**changes):
    def one_step(model, descend, optimizers, batch, step):
        def closure():
            model.zero_grad()
            (loss := squared_error(model, batch)).backward()
            return loss

        optimizers[None].step(closure)

    def optimizer(model):
        return LBFGS(model.parameters(), max_iter=3, max_eval=8, line_search_fn="strong_wolfe")

    return regression(optimizer=optimizer, **changes), one_step


def exact_lbfgs():
    return lbfgs(model=lambda: mlp(4, 2).double())[0]


ALGORITHMS = {
    "GAN": gan,
    "WGAN-GP": lambda: gan(penalised_loss),
    "DCGAN": dcgan,
    "SAC": sac,
    "PPO": ppo,
    "SAM": sam,
    "L-BFGS": lbfgs,
}

UNEVEN = rows(3, 9, 1, 2, 7, 4, 5, dtype=torch.float64)
"""Dealt to two replicas, of which the second runs out of data."""
LARGE = [tuple(map(torch.cat, zip(*UNEVEN[n : n + 2], strict=True))) for n in range(0, 7, 2)]
