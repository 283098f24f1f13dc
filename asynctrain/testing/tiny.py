"""A real model and data, small enough for any number of tests."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..criteria import accuracy, supervised
from ..training.recipe import Recipe


def tiny_recipe(**changes: Any) -> Recipe:
    """Make a recipe for a tiny classifier with batch norm and dropout, trained with Adam.

    The model has 4 inputs, 8 hidden units and 3 classes. The loss is cross-entropy, and it reports
    the metric "accuracy".

    Args:
        **changes: Arguments of `Recipe`, which replace or add to the defaults.

    Returns:
        The recipe.
    """
    fields: dict[str, Any] = {
        "model": _model,
        "optimizer": lambda model: torch.optim.Adam(model.parameters(), lr=0.01),
        "loss": supervised(F.cross_entropy, metrics={"accuracy": accuracy}),
    }
    return Recipe(**fields | changes)


def tiny_data(
    batches: int = 8, *, batch_size: int = 8, seed: int = 0
) -> list[tuple[Tensor, Tensor]]:
    """Make batches that `tiny_recipe` can learn, without using the global random generator.

    Args:
        batches: The number of batches.
        batch_size: The number of rows in each.
        seed: The seed of the features.

    Returns:
        A list of `(features, labels)` pairs.
    """
    generator = torch.Generator().manual_seed(seed)
    features = [torch.randn(batch_size, 4, generator=generator) for _ in range(batches)]
    return [(x, x[:, :3].argmax(1)) for x in features]


def _model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3)
    )
