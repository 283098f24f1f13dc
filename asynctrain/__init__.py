"""Train PyTorch models inside asyncio programs."""

from .batch import Batch
from .criteria import supervised
from .data.arrays import Arrays
from .data.partitions import Partitions
from .data.shared import SharedState
from .errors import CheckpointError, NonFiniteError, StateError, WorkerError
from .events.context import Context
from .events.plugin import Plugin, hook, observer
from .events.registry import load_plugin
from .events.types import (
    CheckpointSaved,
    DataReady,
    EpochEnded,
    EpochStarted,
    Event,
    GradientsReady,
    PartLoaded,
    PostUpdate,
    PreUpdate,
    RunEnded,
    RunEnding,
    RunStarted,
    Span,
    StepEnded,
    TrainerEnded,
    TrainerStarted,
    ValidationEnded,
)
from .loss import Loss, accuracy
from .optim import DeltaGroup, DeltaOptimizer, Stage
from .runs.checkpoints.manifest import Checkpoint, list_checkpoints
from .runs.checkpoints.weights import load_checkpoint
from .runs.orchestrator import Orchestrator
from .runs.plan import Validation
from .runs.result import Result, Timings
from .runs.run import Run
from .runs.serving import Prediction, Snapshot
from .runtime.logs import get_logger
from .signals import Election, Latch
from .training.recipe import Recipe
from .training.trainer import Trainer

__all__ = [
    "Arrays",
    "Batch",
    "Checkpoint",
    "CheckpointError",
    "CheckpointSaved",
    "Context",
    "DataReady",
    "DeltaGroup",
    "DeltaOptimizer",
    "Election",
    "EpochEnded",
    "EpochStarted",
    "Event",
    "GradientsReady",
    "Latch",
    "Loss",
    "NonFiniteError",
    "Orchestrator",
    "PartLoaded",
    "Partitions",
    "Plugin",
    "PostUpdate",
    "PreUpdate",
    "Prediction",
    "Recipe",
    "Result",
    "Run",
    "RunEnded",
    "RunEnding",
    "RunStarted",
    "SharedState",
    "Snapshot",
    "Span",
    "Stage",
    "StateError",
    "StepEnded",
    "Timings",
    "Trainer",
    "TrainerEnded",
    "TrainerStarted",
    "Validation",
    "ValidationEnded",
    "WorkerError",
    "accuracy",
    "get_logger",
    "hook",
    "list_checkpoints",
    "load_checkpoint",
    "load_plugin",
    "observer",
    "supervised",
]
