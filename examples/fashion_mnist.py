"""Two replicas and a parameter server learn Fashion-MNIST (Zalando Research, MIT licence)."""

import argparse
import asyncio
import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asynctrain import Arrays, Orchestrator, Recipe, accuracy, supervised
from asynctrain_plugins import ParameterServer, ParameterServerHook, Progress

FOLDER = Path("/usr/share/datasets/fashion-mnist")
BATCH_SIZE, REPLICAS = 64, 2


def read_idx(path: Path) -> Tensor:
    """The format is two zeros, 8 for bytes, the number of dimensions, their sizes, the values."""
    try:
        raw = gzip.decompress(path.read_bytes())
        shape = struct.unpack_from(f">4x{raw[3]}I", raw)
        return torch.frombuffer(bytearray(raw[4 + 4 * len(shape) :]), dtype=torch.uint8).view(shape)
    except (OSError, EOFError, zlib.error, struct.error, LookupError, RuntimeError) as error:
        raise SystemExit(
            f"Cannot read {path}: {error}\nOn Debian or Ubuntu, run `sudo apt-get install "
            "dataset-fashion-mnist`. Elsewhere, pass --data the folder of its four .gz files."
        ) from None


def load(part: str, folder: Path = FOLDER) -> tuple[Tensor, Tensor]:
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz").unsqueeze(1)
    return (images / 255 - 0.286) / 0.353, read_idx(folder / f"{part}-labels-idx1-ubyte.gz").long()


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def cnn() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = [nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*block(1, 32), *block(32, 64), *head).to(memory_format=torch.channels_last)


async def main(model: str, epochs: int, folder: Path) -> None:
    train = Arrays(*load("train", folder), batch_size=BATCH_SIZE, shuffle=True)
    test = Arrays(*load("t10k", folder), batch_size=500)
    steps = epochs * math.ceil(len(train) / REPLICAS)
    recipe = Recipe(
        model={"mlp": mlp, "cnn": cnn}[model],
        optimizer=lambda model: torch.optim.AdamW(model.parameters()),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps),
        loss=supervised(F.cross_entropy, metrics={"accuracy": accuracy}),
    )
    plugins = [ParameterServerHook(ParameterServer(), every=5), Progress()]
    orchestrator = Orchestrator(recipe, replicas=REPLICAS, plugins=plugins)
    result = await orchestrator.fit(train, validation=test, epochs=epochs)
    print(f"test accuracy: {result.metrics['accuracy']:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["mlp", "cnn"], default="mlp")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--data", type=Path, default=FOLDER, help="the folder of the .gz files")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    asyncio.run(main(options.model, options.epochs, options.data))
