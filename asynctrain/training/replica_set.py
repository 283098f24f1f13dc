"""The replicas of one process: how they are built, and what a run does while they are parked."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from ..checkpoints.weights import TRAINING, load_weights, mismatches, weights_of
from ..distributed.team import Team
from ..errors import CheckpointError, blaming
from ..events.bus import Bus
from ..events.plugin_set import PluginSet
from ..events.types import TrainerStarted
from ..models.base import Base, keep_out_of_the_base
from ..models.borrowing import Shown, shown_entries
from ..models.building import Building, DrawnTensors
from ..models.copying import copy_model, move_criteria, needing_a_copy, with_criteria_on
from ..models.forms import Forms, take_the_forms
from ..models.losses import metric_objects, stateful_parts
from ..models.members import check_has_values, claim_model, fingerprint_of, named_tensors
from ..models.memory import has_the_same_bits, is_dense, keep
from ..runtime.native import release_openmp_threads
from ..runtime.randomness import RandomStream, derive_seed
from ..sharding.building import shard
from ..sharding.shards import shards_of
from ..torch_compat import prepare_for_tracing
from . import optimizers
from .optimizers import Pace
from .recipe import Setup, make_model, training_function
from .replica import Replica
from .reports import NO_SCORES, inherit, with_prefix
from .retry import Intake, SampleRetry
from .schedule import Rates
from .sharded import ShardedReplica


class ReplicaSet:
    """`build` it on the loop. Whatever else touches a model is for `thread`, which is replica 0's.

    `wake` is called when a replica that a hook has parked may go on.
    """

    def __init__(
        self, setup: Setup, bus: Bus, team: Team, plugins: PluginSet, wake: Callable[[], None]
    ) -> None:
        is_sharded = plugins.shard_plan is not None and team.coordinator.needs_consensus
        kind = ShardedReplica if is_sharded else Replica
        self.all = [kind(setup.recipe, bus, team, n, wake) for n in range(len(setup.devices))]
        self.first, self.team = self.all[0], team
        self.thread, self.track = self.first.thread, self.first.track
        self.revision = 0
        """How many times a step has been given other weights from outside."""
        self._setup, self._plugins, self._supervisor = setup, plugins, bus.supervisor
        self._loss = training_function(setup.recipe)
        self._is_lent = False
        self._stand_in: nn.Module | None = None

    async def build(self, rates: Rates, pace: Pace, intake: Intake | None) -> None:
        """Replica 0 gets the recipe's model, and the others get copies of it."""
        setup, team, plugins, first = self._setup, self.team, self._plugins, self.first
        if plugins.shard_plan is not None:
            _check_for_shards(setup)
        team.in_lockstep, team.averages_gradients = plugins.in_lockstep, plugins.averages_gradients
        release_openmp_threads()  # The loop's own, which the host may have left from its data.
        for replica, device in zip(self.all, setup.devices, strict=True):
            await replica.thread.run(replica.open, device, setup.threads)
            self._supervisor.defer(partial(replica.thread.submit, replica.close))
            team.devices.append(replica.device)
        if (plugins.shard_plan or setup.recipe.compile) and not first.device.is_async:
            prepare_for_tracing()

        # Every copy is made before any optimizer, whose function may add hooks to its own model.
        streams = [await each.thread.run(self._open_the_streams, each) for each in self.all]
        await first.thread.run(self._make_the_model, streams[0])
        first_on = {first.device.where: first}
        for replica, stream in zip(self.all[1:], streams[1:], strict=True):
            # A copy shares the frozen base of the replica that it is made from, on one device.
            source = first_on.get(replica.device.where, first)
            await replica.thread.run(self._copy_the_model, source, replica, stream)
            first_on.setdefault(replica.device.where, replica)
        showers = [owner for owner in plugins.members if owner.shows_weights]

        def finish(replica: Replica, stream: RandomStream) -> None:
            with _users_code(replica, stream):
                replica.build(rates, None if team.in_lockstep else pace, bool(intake), showers)
                replica.retry = SampleRetry(intake, replica) if intake else None

        for replica, stream in zip(self.all, streams, strict=True):
            await replica.thread.run(finish, replica, stream)
        for name, rate in rates.items():
            rate.start([replica.bare_optimizers[name] for replica in self.all], team.in_lockstep)
        await self.thread.run(self._note_as_built)
        # A run that is torn down does not come to `end`.
        self._supervisor.defer(partial(self.thread.submit, first.take_the_shown))

    @property
    def step(self) -> int:
        return self.first.step

    @property
    def version(self) -> tuple[int, ...]:
        """Differs whenever any replica has been updated or revised."""
        return (self.revision, *self.team.steps)

    @property
    def samples(self) -> int:
        return sum(replica.samples for replica in self.all)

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
            with suppress(Exception):  # Whoever asks for the model then waits for it.
                self.loss_state.kept = keep(self.loss_state.state_dict())
                self._stand_in = copy_model(self.first.model, "stand-in", self._loss).model

    def take_the_model_back(self) -> None:
        self._is_lent, self._stand_in, self.loss_state.kept = False, None, None
        self._supervisor.changed.ring()

    def seed(self, seed: int) -> None:
        """For a job without a seed, whose processes may all have called `manual_seed` alike."""
        for replica in self.all:
            replica.random.seed(derive_seed(seed, "replica", replica.number) or 0)

    async def start(self) -> None:
        events = [TrainerStarted(replica=each.number, step=each.step) for each in self.all]
        pairs = zip(self.all, events, strict=True)
        await self._supervisor.together(*(partial(r.thread.run, r.emit, e) for r, e in pairs))

    async def end(self, reason: Literal["finished", "stopped"]) -> None:
        ends = (partial(each.thread.run, each.end, reason) for each in self.all)
        await self._supervisor.together(*ends)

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

    def fingerprint(self, shown: Shown) -> str:
        return self.base.fingerprint(self.model, shown if self.first.may_show_others else None)

    def weights(self) -> dict[str, dict[str, Any]]:
        """The file "model" has replica 0's shown weights, and TRAINING those that differ."""
        models = [self.model, *(replica.model for replica in self.all[1:])]
        files = {file_name(index): weights_of(model) for index, model in enumerate(models)}
        for weights, model in zip(files.values(), models, strict=True):
            weights.update(self.forms.changes(model))
        if shown := shown_entries(self.model, self.first.shown()):
            files[TRAINING] = {name: files["model"][name] for name in shown}
            files["model"].update(shown)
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

    def mismatches(self, states: list[dict[str, Any]], files: dict[str, Any]) -> list[str]:
        """Why a checkpoint is not for these replicas."""
        if len(states) != len(self.all):
            return [f"it has {len(states)} replica(s), not {len(self.all)}"]
        faults = mismatches(self.model, files[file_name(0)], dtypes=True)
        return faults or optimizers.mismatches(self.first.optimizers, states[0])

    # The stages of `build`, each on its replica's thread.

    def _open_the_streams(self, replica: Replica) -> RandomStream:
        """Returns the one that it is built with. Every process builds the same model."""
        setup, supervisor, number = self._setup, self._supervisor, replica.number
        where = (supervisor.name, f"replica {number}", supervisor.out_of_patience)
        seed = derive_seed(setup.seed, "replica", number) if number else setup.seed
        random = replica.random = RandomStream(seed, *where, replica.device.where)
        random.is_resident = True
        takes_turns = replica.device.is_async or setup.recipe.autocast
        if setup.seed is not None and replica.index == 1 and takes_turns:
            supervisor.log().warning(
                "with autocast or an accelerator, seeded replicas take turns at their forward and "
                "backward passes; leave out seed= to run them in parallel"
            )
        if number and not replica.index:
            return RandomStream(setup.seed, *where, replica.device.where)
        return random

    def _make_the_model(self, stream: RandomStream) -> None:
        recipe, first, plugins = self._setup.recipe, self.first, self._plugins
        coordinator, device = self.team.coordinator, first.device.where
        has_a_seed = self._setup.seed is not None
        with _users_code(first, stream):
            drawn = DrawnTensors(has_a_seed)
            with drawn.following():
                model = make_model(recipe, self._supervisor.out_of_patience)
            random_ones = drawn.names(model)
            if plugins.shard_plan is None:
                self._adopt(first, model)
                coordinator.broadcast_model(model, device)  # Before an optimizer can copy weights.
            else:
                claim_model(self._supervisor.claims, model, parts=False)
                with drawn.counting(), Building(self._supervisor.out_of_patience):
                    shard(model, plugins.shard_plan, coordinator, device, has_a_seed)
                first.model, random_ones = model, random_ones + drawn.names(model)
            keep_out_of_the_base(model, coordinator.control.broadcast(random_ones))
            move_criteria([self._loss, recipe.loss, recipe.validation_loss], model, device)
        first.function = self._loss

    def _copy_the_model(self, source: Replica, replica: Replica, stream: RandomStream) -> None:
        fix = "Change that, or use one replica in each process, with distributed=True"
        with _users_code(replica, stream):
            with needing_a_copy("each replica needs a copy of the model", fix):
                model, replica.function = copy_model(source.model, "replica", source.function)
            self._adopt(replica, model)
            if source.device.where != (device := replica.device.where):
                replica.function = with_criteria_on(device, replica.function, model)

    def _adopt(self, replica: Replica, model: nn.Module) -> None:
        check_has_values(model)
        claim_model(self._supervisor.claims, model)
        replica.model = model.to(replica.device.where)

    def _note_as_built(self) -> None:
        model = self.first.model
        self.shards, self.base, self.forms = shards_of(model), Base(model), Forms(model)
        self.loss_state = LossState(self._loss, model, self._supervisor.warn_once)


@contextmanager
def _users_code(replica: Replica, stream: RandomStream) -> Iterator[None]:
    with blaming(f"the recipe, while replica {replica.number} was built"), stream.routed():
        yield


def _check_for_shards(setup: Setup) -> None:
    if len(setup.devices) > 1:
        raise ValueError(
            "Sharding divides the model among processes, each of which has one replica. Leave out "
            "replicas=, pass distributed=True, and start more processes with torchrun"
        )
    if setup.recipe.compile and setup.replicas > 1:
        raise ValueError("compile= does not work with Sharding; leave it out")


def file_name(index: int) -> str:
    return f"replica-{index}" if index else "model"


def mean_of(ranks: list[dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Rank 0's weights, or a mean where the processes had their own, as between two averages."""
    for file, weights in ranks[0].items():
        for name, first in weights.items():
            each = [files.get(file, weights).get(name, first) for files in ranks]
            is_inexact = is_dense(first) and first.is_floating_point()
            if is_inexact and not all(has_the_same_bits(first, other) for other in each):
                weights[name] = torch.stack(each).mean(0)
    return ranks[0]


class LossState:
    """The states of the loss and of the criteria and other modules that it holds."""

    def __init__(
        self, loss: Callable[..., Any], model: nn.Module, warn: Callable[[str], object]
    ) -> None:
        self.kept: dict[str, Any] | None = None
        """The state from before the loss was lent to validation, for as long as it is."""
        self._warn = warn
        self._parts = stateful_parts([loss], model)
        given = set(map(id, stateful_parts([loss], model, variables=False).values()))
        # A module that the loss merely refers to may be a large teacher, which never changes.
        self._unless_unchanged = {
            name: fingerprint_of(named_tensors(part).values())
            for name, part in self._parts.items()
            if isinstance(part, nn.Module) and id(part) not in given
        }

    def state_dict(self) -> dict[str, Any]:
        if self.kept is not None:
            return self.kept
        states = {}
        for name, part in self._parts.items():
            before = self._unless_unchanged.get(name)
            if before is None or before != fingerprint_of(named_tensors(part).values()):
                states[name] = part.state_dict()
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name, state in states.items():
            self._unless_unchanged.pop(name, None)
            if name not in self._parts:
                if state and not name.startswith("Layouts"):
                    self._warn(f"the saved state of {name} is not used: the loss has no such part")
                continue
            try:
                self._parts[name].load_state_dict(state)
            except Exception as error:
                raise CheckpointError(
                    f"the loss's {name} cannot load its saved state: {error}. Use the loss that "
                    "made the checkpoint, or start a new run from its weights with load_checkpoint"
                ) from error
