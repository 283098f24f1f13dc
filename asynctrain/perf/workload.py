"""The work that is measured, which is the same for the orchestrator and for the plain loop."""

import math
from collections.abc import Set
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..criteria import supervised
from ..errors import check_count
from ..runtime.devices import check_devices
from ..training.recipe import Recipe
from .networks import NETWORKS, make_network

CHOICES = {
    "type": ("float", "double"),
    "model": tuple(NETWORKS),
    "input_data": ("random", "constant"),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What to measure. The fields are the flags of `asynctrain perf`.

    String values may be in any letter case.

    Args:
        batch_size: The records in one iteration, which are divided among the replicas.
        max_epoch: The number of epochs.
        type: "float" or "double", for the weights and the inputs.
        model: "inception_v1", "inception_v2", "vgg16" or "vgg19".
        input_data: "random" for uniform inputs, or "constant" for 0.01 everywhere.
        records: The records in one epoch, which are rounded up to whole batches.
        device: "auto", "cpu", or an accelerator such as "cuda:1" or "mps".
        replicas: The number of replicas in this process.
        sync: The entry-point name of a sync plugin. With several replicas, it defaults to
            "gradient_averaging".
        baseline: Whether to also time a plain PyTorch loop on the same work.
        tuned: Whether to first try channels-last, a fused optimizer, compilation and, on a GPU,
            CUDA graphs, and keep those that are faster.

    Raises:
        TypeError: A count is not an integer.
        ValueError: A count is below 1, a choice is unknown, or `replicas` does not divide
            `batch_size`.
    """

    batch_size: int = 128
    max_epoch: int = 5
    type: str = "float"
    model: str = "inception_v1"
    input_data: str = "random"
    records: int = 10_000
    device: str = "auto"
    replicas: int = 1
    sync: str | None = None
    baseline: bool = False
    tuned: bool = False

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_epoch", "records", "replicas"):
            object.__setattr__(self, name, check_count(name, getattr(self, name)))
        for name in (*CHOICES, "device"):
            object.__setattr__(self, name, str(getattr(self, name)).lower())
        if sync := self.sync or ("gradient_averaging" if self.replicas > 1 else None):
            object.__setattr__(self, "sync", sync.lower().replace("-", "_"))
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
        check_devices(self.device, self.replicas)
        if self.batch_size % self.replicas:
            raise ValueError(
                f"{self.replicas} replicas cannot share a batch of {self.batch_size} equally; make "
                f"the batch size a multiple of {self.replicas}"
            )

    @property
    def dtype(self) -> torch.dtype:
        """The torch dtype that `type` names."""
        return torch.float64 if self.type == "double" else torch.float32

    @property
    def iterations_per_epoch(self) -> int:
        """The number of whole batches needed to reach `records`."""
        return math.ceil(self.records / self.batch_size)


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
