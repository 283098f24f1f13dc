import lightning as L
import torch
from digits import distance, make_net, train, uri
from lightning.pytorch.loggers import MLFlowLogger
from torch.nn.functional import softplus


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = make_net(16, 64), make_net(64, 1)
        self.automatic_optimization = False

    def fakes(self, batch):
        return self.generator(torch.randn(len(batch[0]), 16, device=self.device))

    def critic_loss(self, batch):
        fakes = self.critic(self.fakes(batch).detach())
        return softplus(fakes).mean() + softplus(-self.critic(batch[0])).mean()

    def generator_loss(self, batch):
        return softplus(-self.critic(self.fakes(batch))).mean()

    def training_step(self, batch):
        losses = {"critic": self.critic_loss, "generator": self.generator_loss}
        for optimizer, (name, compute) in zip(self.optimizers(), losses.items(), strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss := compute(batch))
                optimizer.step()
            self.log(f"{name}/loss", loss)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 1e-3) for part in (self.critic, self.generator)]


L.seed_everything(0)
L.Trainer(max_epochs=20, logger=MLFlowLogger("gan", tracking_uri=uri)).fit(gan := Gan(), train)
print({"distance": distance(gan.generator)})
