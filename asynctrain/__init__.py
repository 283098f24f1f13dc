"""Train PyTorch models inside asyncio programs."""

from .batch import Batch
from .criteria import supervised
from .data.arrays import Arrays
from .errors import NonFiniteError, StateError
from .events.context import Context
from .events.plugin import Plugin, hook, observer
from .events.registry import load_plugin
from .events.types import (
    EpochEnded,
    EpochStarted,
    Event,
    GradientsReady,
    PostUpdate,
    PreUpdate,
    RunEnded,
    RunEnding,
    RunStarted,
    StepEnded,
    TrainerEnded,
    TrainerStarted,
    ValidationEnded,
)
from .loss import Loss, accuracy
from .runs.orchestrator import Orchestrator
from .runs.plan import Validation
from .runs.result import Result
from .runs.run import Run
from .signals import Election, Latch
from .training.recipe import Recipe
from .training.trainer import Trainer

__all__ = [
    "Arrays",
    "Batch",
    "Context",
    "Election",
    "EpochEnded",
    "EpochStarted",
    "Event",
    "GradientsReady",
    "Latch",
    "Loss",
    "NonFiniteError",
    "Orchestrator",
    "Plugin",
    "PostUpdate",
    "PreUpdate",
    "Recipe",
    "Result",
    "Run",
    "RunEnded",
    "RunEnding",
    "RunStarted",
    "StateError",
    "StepEnded",
    "Trainer",
    "TrainerEnded",
    "TrainerStarted",
    "Validation",
    "ValidationEnded",
    "accuracy",
    "hook",
    "load_plugin",
    "observer",
    "supervised",
]
