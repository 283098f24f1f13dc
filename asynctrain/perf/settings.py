"""What to measure."""

import math
from dataclasses import dataclass

import torch

from ..errors import check_count
from ..runtime.devices import check_devices
from .networks import NETWORKS

CHOICES = {
    "type": ("float", "double"),
    "model": tuple(NETWORKS),
    "input_data": ("random", "constant"),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `asynctrain perf`. Names are taken in any letter case.

    `batch_size` is that of an iteration, which the replicas share. An epoch has as many whole
    batches as it takes to reach `records`. `sync` is the entry-point name of a sync plugin, and
    for several replicas it is "gradient_averaging" unless given.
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
        return torch.float64 if self.type == "double" else torch.float32

    @property
    def iterations_per_epoch(self) -> int:
        return math.ceil(self.records / self.batch_size)
