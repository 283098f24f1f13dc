import asyncio
import re
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset

from asynctrain import Loss, PostUpdate, Recipe, TrainerEnded, hook, list_checkpoints
from asynctrain.testing import tiny_data
from asynctrain_plugins import ParameterServer, ParameterServerHook

ROOT = Path(__file__).parent.parent


class Boom(Exception):
    pass


class Scalar(nn.Module):
    """One weight, from 0. Under `scalar_recipe` its gradient is the mean of the batch."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.w * x


class Augmented(Dataset):
    """Draws random numbers for each row."""

    def __init__(self, rows=32):
        self.x, self.y = tiny_data(1, batch_size=rows)[0]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(4), self.y[index]


def mean_loss(model, batch):
    return Loss(model(batch).mean(), batch.numel())


def scalar_recipe(**changes):
    fields = {
        "model": Scalar,
        "optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=1.0),
        "loss": mean_loss,
    }
    return Recipe(**fields | changes)


def values(*numbers):
    return [torch.tensor([float(number)]) for number in numbers]


def stop_at(step):
    return hook(PostUpdate, replica=0)(lambda event, ctx: event.step == step and ctx.stop())


def join_feeders():
    """A DataLoader does not wait for the threads of its queues."""
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":
            thread.join()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".asynctrain.lock")


async def checkpoints_in(folder):
    return await asyncio.to_thread(list_checkpoints, folder)


def server(every=1, compression=None, **options):
    return ParameterServerHook(ParameterServer(**options), every=every, compression=compression)


def at_the_end(into):
    return hook(TrainerEnded)(lambda e, ctx: into.update({e.replica: (e.step, weights(ctx.model))}))


def tally_recipe(size=64, **changes):
    """`tallies(i)` lowers weight i by 1 and no other, so the weights show what was counted."""

    def make():
        model = nn.Linear(size, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def loss(model, batch):
        return Loss(model.weight[0, batch].mean(), len(batch))

    return scalar_recipe(**{"model": make, "loss": loss} | changes)


def tallies(*indices):
    return [torch.tensor([index]) for index in indices]


def counted(model):
    return (model.weight[0] < -1e-4).nonzero().flatten().tolist()


def plain_loop(recipe, batches, seed=0, epochs=1, accumulate=1):
    """The loop that a user would write by hand."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = recipe.model()
        optimizer = recipe.optimizer(model)
        scheduler = recipe.scheduler and recipe.scheduler(optimizer)
        scaler = torch.amp.GradScaler("cpu", enabled=recipe.autocast is torch.float16)
        for _ in range(epochs):
            for start in range(0, len(batches), accumulate):
                optimizer.zero_grad()
                for batch in batches[start : start + accumulate]:
                    with torch.autocast("cpu", recipe.autocast, recipe.autocast is not None):
                        loss = recipe.loss(model, batch)
                    scaler.scale(getattr(loss, "value", loss) / accumulate).backward()
                scaler.unscale_(optimizer)
                if recipe.clip_norm:
                    nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm)
                scaler.step(optimizer)
                scaler.update()
                if scheduler:
                    scheduler.step()
    return model


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same(one, other, tolerance=0.0):
    one, other = (m.state_dict() if isinstance(m, nn.Module) else m for m in (one, other))
    torch.testing.assert_close(one, other, rtol=0, atol=tolerance)


def notes(caught):
    return "\n".join(caught.value.__notes__)


def messages(logs, level="warning"):
    return [entry["event"] for entry in logs if entry["log_level"] == level]


async def stream(batches, then=None):
    for batch in batches:
        yield batch
    if then is not None:
        await then()


async def forever():
    await asyncio.Event().wait()


async def idle_until_cancelled(waiting, cleaned):
    """Its clean-up awaits, so a second cancellation would cut it short."""
    try:
        waiting.count_down()
        await forever()
    finally:
        await asyncio.sleep(0)
        cleaned.count_down()


async def turns(count=50):
    """Let everything that is ready on the loop run."""
    for _ in range(count):
        await asyncio.sleep(0)


def python(*arguments, source=None, timeout=110, **options):
    command = [sys.executable, *(["-c", textwrap.dedent(source)] if source else []), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def hear_ctrl_c():
    """For a child process. A shell's background job ignores SIGINT, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def last_number(done, pattern=r"\d\.\d+"):
    assert done.returncode == 0, done.stderr
    return float(re.findall(pattern, done.stdout)[-1])
