"""How a recipe is to be run: the checked options of an `Orchestrator` or a `Trainer`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ..distributed.rendezvous import Rank
from ..errors import check_count, check_positive, check_seed
from ..events.registry import PluginEntry, check_plugins
from ..runtime.devices import DeviceName, check_devices
from .recipe import Recipe, check_recipe


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    devices: list[str]
    """One for each replica of this process."""
    threads: int | None
    plugins: tuple[PluginEntry, ...]
    seed: int | None
    grace: float
    rank: Rank

    @classmethod
    def checked(
        cls,
        recipe: Recipe,
        replicas: int,
        device: DeviceName | Sequence[DeviceName],
        threads: int | None,
        plugins: Sequence[PluginEntry],
        seed: int | None,
        grace: float,
        rank: Rank,
    ) -> Self:
        replicas = check_count("replicas", replicas)
        return cls(
            check_recipe(recipe),
            check_devices(device, replicas, spread=rank.size > 1),
            None if threads is None else check_count("threads", threads),
            check_plugins(plugins, replicas * rank.size),
            check_seed(seed),
            check_positive("grace", grace),
            rank,
        )

    @property
    def replicas(self) -> int:
        """In all the processes."""
        return len(self.devices) * self.rank.size
