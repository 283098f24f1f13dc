"""A whole job.

Two epochs of Fashion-MNIST (Zalando Research) with a 784-256-10 MLP under Adam at batch 128. Every
100 steps the 10,000 test images are scored, in batches of 1,000, and the model and optimizer are
saved. The usual loop reads DataLoaders over a `TensorDataset`; the hand-tuned one slices tensors.
Both use `torch.save`, while a `Checkpointer` also hashes and flushes. asynctrain, Ignite and
Lightning read `Arrays`. All must reach 0.8 accuracy. They have torch's default threads or, to
leave a core to spare, one each. The bare thread uses none of asynctrain: the hand-tuned loop hands
it a copy of the model and of the optimizer's state, and trains on while it validates and saves.
"""

import asyncio
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from common import interleave, report
from peers import ignite_fit, lightning_fit
from torch.utils.data import DataLoader, TensorDataset

from asynctrain import Arrays, Orchestrator, Recipe, Validation, accuracy, supervised
from asynctrain_plugins import Checkpointer

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from fashion_mnist import load, mlp

EPOCHS, EVERY, ROUNDS = 2, 100, 11
TRAIN, TEST = load("train"), load("t10k")
RECIPE = Recipe(
    model=mlp,
    optimizer=lambda model: torch.optim.Adam(model.parameters()),
    loss=supervised(F.cross_entropy),
    validation_loss=supervised(F.cross_entropy, metrics={"accuracy": accuracy}),
)


@torch.no_grad()
def validate_and_save(model, optimizer_state, step, test, folder):
    model.eval()
    loss = hits = 0
    for x, y in test():
        output = model(x)
        loss += F.cross_entropy(output, y, reduction="sum")
        hits += (output.argmax(1) == y).sum()
    model.train()
    state = {"model": model.state_dict(), "optimizer": optimizer_state, "loss": loss}
    torch.save(state, Path(folder, f"{step}.pt"))
    Path(folder, f"{step - 2 * EVERY}.pt").unlink(missing_ok=True)
    return hits / len(TEST[1])


def by_hand(train, test, folder, pool=None):
    model, step, pending = mlp(), 0, []
    optimizer = RECIPE.optimizer(model)
    for _ in range(EPOCHS):
        for x, y in train():
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            step += 1
            if step % EVERY == 0 and pool is None:
                validate_and_save(model, optimizer.state_dict(), step, test, folder)
            elif step % EVERY == 0:
                copies = deepcopy((model, optimizer.state_dict()))
                pending.append(pool.submit(validate_and_save, *copies, step, test, folder))
    for future in pending:
        future.result()
    return validate_and_save(model, optimizer.state_dict(), step, test, folder)


def usual(folder):
    train = DataLoader(TensorDataset(*TRAIN), 128, shuffle=True)
    test = DataLoader(TensorDataset(*TEST), 1000)
    return by_hand(lambda: train, lambda: test, folder)


def hand_tuned(folder, pool=None):
    def train():
        for rows in torch.randperm(len(TRAIN[1])).split(128):
            yield TRAIN[0].index_select(0, rows), TRAIN[1].index_select(0, rows)

    def test():
        return zip(*(each.split(1000) for each in TEST), strict=True)

    return by_hand(train, test, folder, pool)


def bare(folder):
    with ThreadPoolExecutor(1) as pool:
        return hand_tuned(folder, pool)


def arrays():
    return Arrays(*TRAIN, batch_size=128, shuffle=True), Arrays(*TEST, batch_size=1000)


def ours(folder):
    train, test = arrays()
    orchestrator = Orchestrator(RECIPE, device="cpu", plugins=[Checkpointer(folder, every=EVERY)])
    result = asyncio.run(orchestrator.fit(train, Validation(test, every=EVERY), epochs=EPOCHS))
    assert len(result.history) == result.steps // EVERY + 1
    return result.metrics["accuracy"]


def peer(fit, folder):
    train, test = arrays()
    return fit(RECIPE, train, epochs=EPOCHS, test=test, every=EVERY, folder=folder)


def checked(job):
    with tempfile.TemporaryDirectory() as folder:
        assert job(folder) >= 0.8


if __name__ == "__main__":
    peers = {"Ignite": partial(peer, ignite_fit), "Lightning": partial(peer, lightning_fit)}
    jobs = {"usual": usual, "tuned": hand_tuned, "ours": ours, "bare": bare, **peers}
    times = interleave({name: partial(checked, job) for name, job in jobs.items()}, ROUNDS)
    report("The hand-tuned loop, in seconds", times["tuned"])
    report("asynctrain against its time", times["ours"] / times["tuned"], at_most=1.05)
    report("A bare thread against its time", times["bare"] / times["tuned"])
    for name in peers:
        report(f"{name} against its time", times[name] / times["tuned"])
    report("asynctrain against Ignite's time", times["ours"] / times["Ignite"], at_most=1)
    report("asynctrain against the usual loop's time", times["ours"] / times["usual"], at_most=0.7)
    torch.set_num_threads(1)
    jobs = {name: partial(checked, jobs[name]) for name in ("tuned", "ours", "bare", "Ignite")}
    times = interleave(jobs, ROUNDS)
    report("With a core to spare: the hand-tuned loop, in seconds", times["tuned"])
    report("asynctrain against its time", times["ours"] / times["tuned"], at_most=0.85)
    report("A bare thread against its time", times["bare"] / times["tuned"])
    report("Ignite against its time", times["Ignite"] / times["tuned"])
