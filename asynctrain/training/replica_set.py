"""The replicas of one process, as the rest of a run sees them while they are parked."""

import copy
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.files import Contents
from ..checkpoints.weights import load_weights, misfits, weights_of, without_the_base
from ..events.types import ReplicaEvent
from ..models.base import Base, is_left_out
from ..models.copying import copy_model
from ..models.forms import Forms, take_the_forms
from ..models.independence import CannotCopy
from ..models.losses import metric_objects
from ..models.memory import has_the_same_bits, is_dense, keep
from ..runtime.supervisor import Supervisor
from .loss_state import LossState
from .replica import Replica
from .reports import NO_SCORES, inherit, with_prefix


class ReplicaSet:
    """Make it on `thread`, which is replica 0's, and do there whatever touches a model.

    `loss` is the recipe's `update` function, if it has one.
    """

    def __init__(
        self, replicas: list[Replica], loss: Callable[..., Any], supervisor: Supervisor
    ) -> None:
        self.all, self.first = replicas, replicas[0]
        self.thread, self.track = self.first.worker.thread, self.first.worker.track
        self.shards = self.first.shards
        self.loss_state = LossState(loss, self.first.model, supervisor.warn_once)
        self.base = Base(self.first.model)
        self.forms = Forms(self.first.model)
        self.revision = 0
        """How many times a step has been given other weights from outside."""
        self._loss = loss
        self._supervisor = supervisor
        self._is_lent = False
        self._stand_in: nn.Module | None = None

    @property
    def step(self) -> int:
        return self.first.step

    @property
    def version(self) -> tuple[int, ...]:
        """Differs whenever any replica has been updated or revised."""
        return (self.revision, *self.first.steps)

    @property
    def counts(self) -> tuple[int, int]:
        """The `revision` and `changes` of a checkpoint."""
        return self.revision, sum(self.version)

    @property
    def samples(self) -> int:
        return sum(replica.passes.samples for replica in self.all)

    @property
    def model(self) -> nn.Module:
        """Replica 0's model as training left it. Ask `is_model_at_hand` first."""
        return self.first.model if self._stand_in is None else self._stand_in

    def is_model_at_hand(self) -> bool:
        return not self._is_lent or self._stand_in is not None

    def lend_the_model(self, with_a_stand_in: bool) -> None:
        """Replica 0's model is about to be scored. A stand-in serves snapshots and saves then."""
        self._is_lent = True
        if with_a_stand_in:
            with suppress(CannotCopy):
                self._stand_in = copy_model(self.first.model, "stand-in", self._loss).model
                self.loss_state.kept = keep(self.loss_state.state_dict())

    def take_the_model_back(self) -> None:
        self._is_lent, self._stand_in, self.loss_state.kept = False, None, None
        self._supervisor.changed.ring()

    async def emit(self, kind: type[ReplicaEvent]) -> None:
        await self._supervisor.together(*(partial(each.emit, kind) for each in self.all))

    def metric_objects(self) -> dict[str, Any]:
        """The loss's, by name, as patterns for scoring an epoch."""
        own, found = metric_objects(self._loss, self.first.model), dict[str, Any]()
        for name in self.first.optimizers:
            found |= with_prefix(name, own)
        for scores in filter(None, (replica.reports.epoch for replica in self.all)):
            found |= scores.totals.metrics
        return found

    def state_dict(self) -> list[dict[str, Any]]:
        first = self.first.state_dict(self._stand_in) | {"revision": self.revision}
        return [first, *(each.state_dict() for each in self.all[1:])]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for replica, state in zip(self.all, states, strict=True):
            replica.load_state_dict(state)
        self.revision = states[0]["revision"]

    def resized(
        self, ranks: list[list[dict[str, Any]]], rank: int, size: int
    ) -> list[dict[str, Any]]:
        """This process's state, from those of a job that had another number of processes.

        A new process starts as rank 0 was. Rank 0 keeps the counts of those that are gone.
        """
        if rank >= len(ranks):
            fresh = {"random": None, "samples": 0} | NO_SCORES
            return [state | copy.deepcopy(fresh) for state in ranks[0]]
        first, *rest = ranks[rank]
        gone = [state for states in ranks[size:] for state in states if not rank]
        samples = first["samples"] + sum(state["samples"] for state in gone)
        return [first | {"samples": samples, "inherited": inherit(first, gone)}, *rest]

    def fingerprint(self) -> str:
        return self.base.fingerprint(self.model)

    def without_the_base(self, collect: Callable[[], Contents]) -> Contents:
        self.base.prepare(self.model)
        contents = collect()
        files = {name: without_the_base(each, self.base) for name, each in contents.weights.items()}
        is_frozen = not all(each.requires_grad for each in self.model.parameters())
        if is_frozen and not any(map(is_left_out, files["model"].values())):
            self._supervisor.warn_once(
                'weights="trainable" leaves nothing out, since the frozen tensors have been '
                "trained, or may have been drawn at random while the model was built"
            )
        return contents._replace(weights=files)

    def weights(self) -> dict[str, dict[str, Any]]:
        models = [self.model, *(replica.model for replica in self.all[1:])]
        files = {file_name(index): weights_of(model) for index, model in enumerate(models)}
        for weights, model in zip(files.values(), models, strict=True):
            weights.update(self.forms.changes(model))
        if names := self.forms.new_parameters(self.model):
            self._supervisor.warn_once(
                f"{names[0]} has been added to the model during the run. To resume from its "
                "checkpoints, the recipe has to build the model as it is now"
            )
        return files

    def take_the_forms(self, files: dict[str, dict[str, Any]], undo: ExitStack) -> None:
        self.forms.go_on_from(files["model"])
        for index, replica in enumerate(self.all):
            take_the_forms(replica.model, files.get(file_name(index), files["model"]), undo)

    def load_weights(self, files: dict[str, dict[str, Any]]) -> None:
        for index, replica in enumerate(self.all):
            load_weights(replica.model, files[file_name(index)])

    def misfits(self, states: list[dict[str, Any]], files: dict[str, Any]) -> list[str]:
        """Why a checkpoint is not for these replicas."""
        if len(states) != len(self.all):
            return [f"it has {len(states)} replica(s), not {len(self.all)}"]
        return misfits(
            self.model, files[file_name(0)], dtypes=True
        ) or self.first.optimizers.misfits(states[0])


def file_name(index: int) -> str:
    return f"replica-{index}" if index else "model"


def mean_of(ranks: list[dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Rank 0's weights, or a mean where the processes had their own, as between two averages."""
    for file, weights in ranks[0].items():
        for name, first in weights.items():
            each = [files.get(file, weights).get(name, first) for files in ranks]
            if _is_inexact(first) and not all(has_the_same_bits(first, other) for other in each):
                weights[name] = torch.stack(each).mean(0)
    return ranks[0]


def _is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and is_dense(value) and value.is_floating_point()
