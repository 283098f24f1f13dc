"""Compressed syncs.

Fashion-MNIST, as described under [replicas](replicas.md), where every strategy is
compared. A round is a seed.
"""

import argparse
import asyncio
import sys
import time
from functools import partial
from pathlib import Path
from statistics import mean, median, stdev

import numpy as np
import torch
import torch.nn.functional as F
from common import report
from matplotlib.figure import Figure

from asynctrain import Arrays, Orchestrator, Recipe, accuracy, supervised
from asynctrain_plugins import (
    GradientAveraging,
    ParameterAveraging,
    ParameterServer,
    ParameterServerHook,
    Quantize,
    Threshold,
    TopK,
)

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from fashion_mnist import load, mlp

EPOCHS, BATCH_SIZE = 6, 64


def server(every=1, compression=None, **options):
    return ParameterServerHook(ParameterServer(**options), every=every, compression=compression)


def nesterov(parameters):
    return torch.optim.SGD(parameters, lr=0.7, momentum=0.9, nesterov=True)


DENSE, TOPK, RARE = "Server", "Server, every=10, TopK(0.01)", "Server, every=300, Quantize(4)"
STRATEGIES = {
    "GradientAveraging": GradientAveraging,
    "ParameterAveraging, every=10": lambda: ParameterAveraging(every=10),
    DENSE: server,
    "Server, every=10": lambda: server(10),
    "Server, every=10, staleness=2": lambda: server(10, staleness=2),
    "Server, every=10, Quantize(8)": lambda: server(10, Quantize(8)),
    TOPK: lambda: server(10, TopK(0.01)),
    "Server, every=10, Threshold()": lambda: server(10, Threshold()),
    "Server, every=100, DiLoCo": lambda: server(100, optimizer=nesterov),
    "Server, every=100, Quantize(4)": lambda: server(100, Quantize(4)),
    RARE: lambda: server(300, Quantize(4)),
}


def measure(make, seed, train, test):
    """Test accuracy, bytes in both directions, and seconds."""
    torch.manual_seed(seed)  # The weights and the order. With seed=, replicas would take turns.
    steps, sync = EPOCHS * -(-len(train) // 2), make()
    recipe = Recipe(
        model=mlp,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), 1e-3),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps),
        loss=supervised(F.cross_entropy, metrics={"accuracy": accuracy}),
    )
    orchestrator = Orchestrator(recipe, replicas=2, device="cpu", threads=1, plugins=[sync])
    started = time.perf_counter()
    result = asyncio.run(orchestrator.fit(train, epochs=EPOCHS))
    seconds = time.perf_counter() - started
    score = asyncio.run(orchestrator.evaluate(test, model=result.model))["accuracy"]
    if isinstance(sync, ParameterServerHook):
        return score, sync.server.stats.bytes_pushed + sync.server.stats.bytes_pulled, seconds
    size = sum(parameter.nbytes for parameter in result.model.parameters())
    return score, 2 * 2 * size * -(-steps // getattr(sync, "every", 1)), seconds


def draw(rows, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_bytes, by_time = figure.subplots(1, 2, sharey=True)
    for number, (name, (score, spread, size, seconds)) in enumerate(rows.items()):
        style = {"fmt": "osD^v<>PXph"[number], "capsize": 3}
        by_bytes.errorbar(size / 1e6, score, spread, label=name, **style)
        by_time.errorbar(seconds, score, spread, **style)
    by_bytes.set(xscale="log", xlabel="MB, both directions", ylabel="Test accuracy")
    by_time.set(xlabel="Seconds")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90)


def main(seeds, plot):
    train = Arrays(*load("train"), batch_size=BATCH_SIZE, shuffle=True)
    test = Arrays(*load("t10k"), batch_size=1000)
    runs = {name: [] for name in STRATEGIES}
    for seed in range(seeds):
        for name, make in STRATEGIES.items():
            runs[name].append(measure(make, seed, train, test))
    rows = {}
    for name, each in runs.items():
        scores, sizes, times = zip(*each, strict=True)
        rows[name] = (mean(scores), stdev(scores), mean(sizes), median(times))
    say = partial(print, file=sys.stderr)
    say("| Strategy | Accuracy | MB | Times fewer bytes | Seconds |\n|---|---|---|---|---|")
    for name, (score, spread, size, seconds) in rows.items():
        cells = f"{score:.4f} ± {spread:.4f} | {size / 1e6:,.1f} | {rows[DENSE][2] / size:,.0f}"
        say(f"| {name} | {cells} | {seconds:.1f} |")
    if plot:
        draw(rows, plot)
    dense, topk, rare = (np.array(runs[name]).T for name in (DENSE, TOPK, RARE))
    report("Accuracy with `every=10` and `TopK(0.01)`", topk[0], at_least=0.855, form="{:.3f}")
    report("Times fewer bytes than dense syncs", dense[1] / topk[1], at_least=200, form="{:,.0f}")
    name = "Accuracy lost with `every=300` and `Quantize(4)`"
    report(name, dense[0] - rare[0], at_most=0.005, form="{:.4f}")
    report("Times fewer bytes than dense syncs", dense[1] / rare[1], at_least=1000, form="{:,.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 11))
    parser.add_argument("--plot", type=Path, help="where to write it, such as docs/strategies.png")
    main(**vars(parser.parse_args()))
