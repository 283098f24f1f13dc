"""A predictable mistake gets an early error that shows the right call."""

import pytest
import torch
import torch.nn.functional as F
from helpers import server, stream
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, TensorDataset

from asynctrain import (
    Arrays,
    Orchestrator,
    Plugin,
    PostUpdate,
    RunEnded,
    Trainer,
    Validation,
    hook,
    observer,
    supervised,
)
from asynctrain.testing import tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, ParameterServer, ParameterServerHook

X, Y = tiny_data(1)[0]
SGD = torch.optim.SGD(nn.Linear(1, 1).parameters(), 1.0)
WRONG = (TypeError, ValueError)


class OneArgument(Plugin):
    @hook(PostUpdate)
    def after(self, event): ...


class Ported(Plugin):
    def on_train_epoch_end(self, trainer, module):
        pass

    def training_step(self, batch, batch_idx):
        pass


class BareLifespan(Plugin):
    async def lifespan(self, ctx):
        yield


def generator(event, ctx):
    yield


def with_plugins(*plugins, **options):
    return lambda: Orchestrator(tiny_recipe(), plugins=list(plugins), **options)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: tiny_recipe(loss=F.cross_entropy), r"loss=supervised\(F.cross_entropy\)"),
        (lambda: tiny_recipe(loss=nn.MSELoss()), r"loss=supervised\("),
        (lambda: tiny_recipe(validation_loss=F.mse_loss), r"validation_loss=supervised\("),
        (lambda: tiny_recipe(loss=lambda batch: 0), r"\(model, batch\)"),
        (lambda: tiny_recipe(optimizer=SGD), "optimizer=lambda model:"),
        (lambda: tiny_recipe(optimizer=torch.optim.Adam), "optimizer=lambda model:"),
        (lambda: tiny_recipe(scheduler=ReduceLROnPlateau), "needs a validation score"),
        (lambda: tiny_recipe(scheduler=StepLR(SGD, 1)), "scheduler=lambda optimizer:"),
        (lambda: tiny_recipe(model=nn.Linear), "model=lambda:"),
        (lambda: tiny_recipe(clip_norm=0), "clip_norm must be.*above 0"),
        (lambda: tiny_recipe(autocast="bf16"), "torch.bfloat16"),
        (lambda: tiny_recipe(autocast=torch.float16, skip_nonfinite=False), "loss scale"),
        (lambda: supervised(nn.MSELoss), r"nn.MSELoss\(\)"),
        (lambda: supervised(nn.MSELoss(reduction="sum")), 'reduction="mean"'),
        (lambda: supervised(F.mse_loss, metrics=[abs]), '"accuracy": accuracy'),
        (lambda: Arrays(X, Y[:3], batch_size=2), r"same number of rows.*\[8, 3\]"),
        (lambda: Arrays(X, [0] * 8, batch_size=2), r"torch.tensor\("),
        (lambda: Arrays(X, Y, batch_size=0), "batch_size must be.*at least 1"),
        (lambda: Validation(tiny_data(), every=0), "every must be"),
        (lambda: Trainer(nn.Linear(1, 1)), r"Recipe\(model="),
        (lambda: Orchestrator(tiny_recipe(), device="gpu"), '"cuda"'),
        (lambda: Orchestrator(tiny_recipe(), device=["cpu", "cpu"]), "replicas=2"),
        (lambda: Orchestrator(tiny_recipe(), seed=1.5), "seed must be a whole number"),
        (lambda: Orchestrator(tiny_recipe(), replicas=2), "needs a sync.*ParameterServerHook"),
        (lambda: Orchestrator(tiny_recipe(), plugins=server()), r"plugins=\["),
        (lambda: ParameterServerHook(ParameterServer), r"ParameterServer\(\)"),
        (lambda: server(every=0), "every=10"),
        (lambda: hook(generator), r"@hook\(PostUpdate\)"),
        (lambda: hook(PostUpdate, every=0), "every must be"),
        (lambda: hook(PostUpdate, timeout=1)(print), "async def"),
        (lambda: observer(RunEnded, replica=0), "no one replica"),
        (with_plugins(OneArgument()), r"OneArgument.after.*def after\(self, event, ctx\)"),
        (with_plugins(observer(PostUpdate)(lambda: 0)), r"\(event, ctx\)"),
        (with_plugins(hook(PostUpdate)(generator)), "drop `yield`"),
        (with_plugins(lambda event, ctx: None), "decorated with @hook"),
        (with_plugins(BareLifespan()), "@asynccontextmanager"),
        (with_plugins(Checkpointer), r"pass an instance.*Checkpointer\(folder\)"),
        (with_plugins(Ported()), "on_train_epoch_end would never be called"),
        (lambda: tiny_recipe(loss=Ported.training_step), "takes batch_idx"),
        (lambda: tiny_recipe(loss=Ported().training_step), "unbound"),
        (with_plugins(server(), server()), "keep one"),
        (with_plugins(*[Plugin()] * 2), "list it once"),
        (with_plugins(hook(PostUpdate, replica=1)(print)), "numbered 0 to 0"),
    ],
)
def test_refused_when_built(call, advice):
    with pytest.raises(WRONG, match=advice):
        call()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"train": []}, "training source is empty"),
        ({"train": Arrays(X[:0], Y[:0], batch_size=2)}, "training source is empty"),
        ({"train": (X, Y)}, r"Arrays\(x, y"),
        ({"train": X}, r"Arrays\(x, y"),
        ({"train": TensorDataset(X, Y)}, r"DataLoader\(dataset"),
        ({"train": stream}, "call it"),
        ({"train": "data.csv"}, "got str"),
        ({"train": iter(tiny_data()), "epochs": 2}, "used up after one pass"),
        ({"validation": []}, "validation source is empty"),
        ({"validation": iter(tiny_data()), "epochs": 2}, "used up after one pass"),
        ({"epochs": 0}, "epochs must be"),
        ({"max_steps": 1e3}, "max_steps must be a whole number"),
        ({"accumulate": 0}, "accumulate must be"),
        ({"prefetch": -1}, "prefetch must be.*at least 0"),
    ],
)
def test_refused_before_a_run_starts(arguments, advice):
    with pytest.raises(WRONG, match=advice):
        Orchestrator(tiny_recipe()).open_run(**{"train": tiny_data()} | arguments)


@pytest.mark.parametrize(
    ("changes", "options", "advice"),
    [
        ({"model": lambda: None}, {}, "must return an nn.Module"),
        ({"optimizer": lambda model: SGD}, {}, "none of the model's parameters"),
        ({"scheduler": lambda o: ReduceLROnPlateau(o)}, {}, "needs a validation score"),
        ({}, {"device": "cuda:99"}, "not on this machine"),
        ({}, {"plugins": ["progres"]}, "no plugin is named 'progres'.*'progress'"),
        ({}, {"plugins": [Plugin], "replicas": 2}, "needs a sync plugin"),
    ],
)
async def test_refused_before_the_block_is_entered(changes, options, advice):
    with pytest.raises(WRONG, match=advice):
        async with Orchestrator(tiny_recipe(**changes), **options).open_run(tiny_data()):
            pytest.fail("entered")


async def test_an_empty_loader_is_refused_before_any_update():
    empty = DataLoader(TensorDataset(X, Y), batch_size=9, drop_last=True)
    for sources in ((empty, None), (tiny_data(), empty)):
        with pytest.raises(ValueError, match=r"is empty.*drop_last"):
            async with Orchestrator(tiny_recipe()).open_run(*sources):
                pytest.fail("entered")
