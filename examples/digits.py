"""Two replicas and a parameter server learn scikit-learn's handwritten digits."""

import asyncio

import torch
import torch.nn.functional as F
from torch import nn

from asynctrain import Arrays, Orchestrator, Recipe, Validation, accuracy, supervised
from asynctrain_plugins import ParameterServer, ParameterServerHook, Progress

try:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[examples]"') from None

RECIPE = Recipe(
    model=lambda: nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)),
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-2),
    scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.997),
    loss=supervised(F.cross_entropy, metrics={"accuracy": accuracy}),
)


def load() -> tuple[Arrays, Validation]:
    images, labels = load_digits(return_X_y=True)
    x, x_held, y, y_held = train_test_split(
        images.astype("float32") / 16, labels, test_size=0.25, stratify=labels, random_state=0
    )
    held_out = Validation(Arrays(x_held, y_held, batch_size=256), every=110)
    return Arrays(x, y, batch_size=32, shuffle=True), held_out


if __name__ == "__main__":
    torch.manual_seed(0)
    plugins = [ParameterServerHook(ParameterServer(), every=2), Progress()]
    result = asyncio.run(Orchestrator(RECIPE, replicas=2, plugins=plugins).fit(*load(), epochs=30))
    print(f"held-out accuracy: {result.metrics['accuracy']:.4f}")
