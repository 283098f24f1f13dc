"""Train PyTorch models inside asyncio programs."""

from .batch import Batch
from .checkpoints.drafts import FolderLock
from .checkpoints.folders import CheckpointFolder
from .checkpoints.manifest import Checkpoint, list_checkpoints
from .checkpoints.weights import load_checkpoint
from .criteria import accuracy, supervised
from .data.arrays import Arrays
from .data.inbox import Inbox, Ticket
from .data.partitions.partitions import Partitions
from .data.partitions.shared import SharedState
from .engine.lifecycle import Result
from .errors import CheckpointError, NonFiniteError, Overloaded, StateError, StoreError, WorkerError
from .events.context import Context
from .events.plugin import Plugin, ShardPlan, hook, observer
from .events.plugin_set import load_plugin
from .events.types import (
    CheckpointDue,
    CheckpointSaved,
    DataReady,
    EpochEnded,
    EpochStarted,
    Event,
    GradientsReady,
    PartLoaded,
    PostUpdate,
    PreUpdate,
    Recorded,
    Revised,
    RunEnded,
    RunEnding,
    RunStarted,
    Span,
    StepEnded,
    TrainerEnded,
    TrainerStarted,
    ValidationEnded,
)
from .following import Follower, follow
from .loss import Loss
from .models.copying import Snapshot
from .models.copying import independent_copy as copy_model
from .models.members import Members
from .optim import DeltaGroup, DeltaOptimizer, Stage
from .orchestrator import Orchestrator
from .rollouts.players import Rollouts
from .run import Run
from .runtime.clock import Timings
from .runtime.logs import get_logger
from .serving.forward import Prediction
from .serving.predictor import Predictor
from .serving.server import Policy
from .signals import Election, Latch
from .storage import locate
from .trainer import Trainer
from .training.recipe import Recipe
from .training.update import Update
from .validation.scorer import Validation

__all__ = [
    "Arrays",
    "Batch",
    "Checkpoint",
    "CheckpointDue",
    "CheckpointError",
    "CheckpointFolder",
    "CheckpointSaved",
    "Context",
    "DataReady",
    "DeltaGroup",
    "DeltaOptimizer",
    "Election",
    "EpochEnded",
    "EpochStarted",
    "Event",
    "FolderLock",
    "Follower",
    "GradientsReady",
    "Inbox",
    "Latch",
    "Loss",
    "Members",
    "NonFiniteError",
    "Orchestrator",
    "Overloaded",
    "PartLoaded",
    "Partitions",
    "Plugin",
    "Policy",
    "PostUpdate",
    "PreUpdate",
    "Prediction",
    "Predictor",
    "Recipe",
    "Recorded",
    "Result",
    "Revised",
    "Rollouts",
    "Run",
    "RunEnded",
    "RunEnding",
    "RunStarted",
    "ShardPlan",
    "SharedState",
    "Snapshot",
    "Span",
    "Stage",
    "StateError",
    "StepEnded",
    "StoreError",
    "Ticket",
    "Timings",
    "Trainer",
    "TrainerEnded",
    "TrainerStarted",
    "Update",
    "Validation",
    "ValidationEnded",
    "WorkerError",
    "accuracy",
    "copy_model",
    "follow",
    "get_logger",
    "hook",
    "list_checkpoints",
    "load_checkpoint",
    "load_plugin",
    "locate",
    "observer",
    "supervised",
]
