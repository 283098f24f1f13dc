import asyncio

import torch
from digits import distance, make_net, train, uri
from torch.nn.functional import softplus

from asynctrain import Orchestrator, Recipe
from asynctrain_plugins import Checkpointer, MLflow, Progress


class Gan(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = make_net(16, 64), make_net(64, 1)

    def fakes(self, batch):
        return self.generator(torch.randn(len(batch[0]), 16, device=batch[0].device))

    def critic_loss(self, batch):
        fakes = self.critic(self.fakes(batch).detach())
        return softplus(fakes).mean() + softplus(-self.critic(batch[0])).mean()

    def generator_loss(self, batch):
        return softplus(-self.critic(self.fakes(batch))).mean()


def update(update):
    update.minimize(Gan.critic_loss, "critic")
    update.minimize(Gan.generator_loss, "generator")


parts = ("critic", "generator")
adams = {n: lambda gan, n=n: torch.optim.Adam(getattr(gan, n).parameters(), 1e-3) for n in parts}
plugins = [Checkpointer("checkpoints"), MLflow(uri, experiment="gan"), Progress()]
recipe = Recipe(model=Gan, optimizer=adams, update=update)
result = asyncio.run(Orchestrator(recipe, plugins=plugins, seed=0).fit(train, epochs=20))
print({"distance": distance(result.model.generator)})
