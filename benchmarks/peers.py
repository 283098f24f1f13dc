"""Ignite and Lightning on a recipe's model and optimizer, set up for speed as their docs advise."""

import logging
import warnings
from collections import UserList

import lightning
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint
from ignite.metrics import Accuracy, Loss
from lightning.pytorch.callbacks import ModelCheckpoint

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


def ignite_fit(recipe, train, *, epochs=1, test=None, every=None, folder=None):
    """Returns the last accuracy, if there is a `test`."""
    model = recipe.model()
    optimizer = recipe.optimizer(model)
    trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
    metrics = {"accuracy": Accuracy(), "loss": Loss(F.cross_entropy)}
    evaluator = create_supervised_evaluator(model, metrics)
    if test is not None:
        state = {"model": model, "optimizer": optimizer, "trainer": trainer}
        for handler in (lambda: evaluator.run(test), Checkpoint(state, folder, n_saved=2)):
            trainer.add_event_handler(Events.ITERATION_COMPLETED(every=every), handler)
    trainer.run(train, max_epochs=epochs)
    return evaluator.state.metrics.get("accuracy")


class Classifier(lightning.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        self.model, self.make_optimizer = recipe.model(), recipe.optimizer

    def training_step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch):
        output, labels = self.model(batch[0]), batch[1]
        accuracy = (output.argmax(1) == labels).float().mean()
        self.log_dict({"loss": F.cross_entropy(output, labels), "accuracy": accuracy})

    def configure_optimizers(self):
        return self.make_optimizer(self.model)


def lightning_fit(recipe, train, *, epochs=1, test=None, every=None, folder=None):
    options = {"barebones": True}
    if test is not None:
        options = {
            "callbacks": [ModelCheckpoint(folder, every_n_train_steps=every)],
            "val_check_interval": every,
            "check_val_every_n_epoch": None,
            "num_sanity_val_steps": 0,
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **options)
    train = UserList(train) if isinstance(train, list) else train  # A list means several sources.
    trainer.fit(Classifier(recipe), train, test)
    return trainer.callback_metrics.get("accuracy")
