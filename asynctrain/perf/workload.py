"""The work that is measured, which is the same for the orchestrator and for the plain loop."""

from collections.abc import Set

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..criteria import supervised
from ..training.recipe import Recipe
from .networks import make_network
from .settings import Settings

CHANNELS_LAST, FUSED = "channels-last", "a fused optimizer"
COMPILED, GRAPHS = "compilation", "CUDA graphs"


def make_recipe(settings: Settings, tuning: Set[str] = frozenset()) -> Recipe:
    def model() -> nn.Module:
        network = make_network(settings.model).to(settings.dtype)
        return network.to(memory_format=_layout(tuning))  # type: ignore[call-overload,no-any-return]

    fused = FUSED in tuning or None
    return Recipe(
        model=model,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=1e-3, fused=fused),
        loss=supervised(F.nll_loss),
        compile="reduce-overhead" if GRAPHS in tuning else COMPILED in tuning,
    )


def make_batch(
    settings: Settings, rows: int, where: torch.device, tuning: Set[str] = frozenset()
) -> tuple[Tensor, Tensor]:
    """Make images on `where`, and labels on the CPU, where the loss counts them."""
    shape = (rows, 3, 224, 224)
    images = torch.empty(shape, dtype=settings.dtype, device=where, memory_format=_layout(tuning))
    images = images.uniform_() if settings.input_data == "random" else images.fill_(0.01)
    return images, torch.zeros(rows, dtype=torch.int64, device="cpu")


def _layout(tuning: Set[str]) -> torch.memory_format:
    return torch.channels_last if CHANNELS_LAST in tuning else torch.contiguous_format
