import lightning as L
import torch
import torch.nn.functional as F
from digits import clean, make_net, noisy, train, uri
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger
from torchmetrics.classification import MulticlassF1Score


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make_net()
        self.f1 = torch.nn.ModuleList([MulticlassF1Score(10), MulticlassF1Score(10)])

    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx):
        output, name = self.net(batch[0]), ["clean", "noisy"][dataloader_idx]
        self.f1[dataloader_idx].update(output, batch[1])
        scores = {f"{name}/loss": F.cross_entropy(output, batch[1])}
        self.log_dict(scores | {f"{name}/f1": self.f1[dataloader_idx]}, add_dataloader_idx=False)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]


L.seed_everything(0)
best = ModelCheckpoint("checkpoints", monitor="noisy/f1", mode="max", save_last=True)
logger = MLFlowLogger("digits", tracking_uri=uri)
trainer = L.Trainer(max_epochs=6, gradient_clip_val=1.0, callbacks=[best], logger=logger)
trainer.fit(Classifier(), train, [clean, noisy])
print({name: score.item() for name, score in trainer.callback_metrics.items()})
