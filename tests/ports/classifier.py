import asyncio

import torch
import torch.nn.functional as F
from digits import clean, make_net, noisy, train, uri
from torchmetrics.classification import MulticlassF1Score

from asynctrain import Orchestrator, Recipe, Validation, supervised
from asynctrain_plugins import Checkpointer, MLflow, Progress

recipe = Recipe(
    model=make_net,
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.01),
    scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
    scheduler_interval="epoch",
    loss=supervised(F.cross_entropy, metrics={"f1": MulticlassF1Score(10)}),
    clip_norm=1.0,
)
best = Checkpointer("checkpoints", best="noisy/f1")
plugins = [best, MLflow(uri, experiment="digits"), Progress()]
sets = {"clean": Validation(clean, check=2), "noisy": Validation(noisy, check=2)}
result = asyncio.run(Orchestrator(recipe, plugins=plugins, seed=0).fit(train, sets, epochs=6))
print(result.metrics)
