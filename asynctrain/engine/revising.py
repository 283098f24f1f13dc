"""Giving one step other weights: `run.edit` and `run.restore`."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..checkpoints.collector import fit_the_plugins
from ..checkpoints.files import Contents
from ..checkpoints.manifest import Checkpoint
from ..checkpoints.migrations import migrate
from ..checkpoints.ranks import of_every_rank
from ..checkpoints.weights import fitted, misfits
from ..errors import CheckpointError, StateError, blame
from ..events.bus import Bus
from ..events.context import Context
from ..events.plugin_set import PluginSet
from ..events.types import Revised
from ..runtime.randomness import RandomStream, derive_seed
from ..serving.server import Server
from ..training.replica import Replica
from ..training.replica_set import ReplicaSet, file_name, mean_of
from ..training.rollback import (
    describe_all,
    describe_tensors,
    roll_back,
    untrained_parameters,
    why_no_rollback,
)
from ..training.setup import Setup


class Reviser:
    """For use while every replica is parked. Whatever fails half-way fails the run."""

    def __init__(
        self, setup: Setup, replicas: ReplicaSet, bus: Bus, plugins: PluginSet, server: Server
    ) -> None:
        self._setup, self._replicas, self._bus = setup, replicas, bus
        self._plugins, self._server, self._supervisor = plugins, server, bus.supervisor

    def check(self, call: str) -> None:
        if self._setup.rank.size > 1:
            raise StateError(
                f"run.{call}() would change only this process of the job. With distributed=True, "
                "change the model in a hook, or stop the job and start it with resume_from="
            )
        if call == "restore" and (name := self._plugins.sync_without_a_hook_on(Revised)):
            raise StateError(
                f"{name} would undo a restore, since it has no hook on Revised. For a "
                "RemoteServer, restart the server from an earlier checkpoint of its own"
            )

    async def edit(self, function: Callable[[Context], object]) -> None:
        """Every replica draws the same random numbers, so that new layers start out equal."""
        replicas, seed = self._replicas, self._setup.seed
        seed = derive_seed(seed, "edit", replicas.step, replicas.revision) or secrets.randbits(56)
        changed = set[str]()
        for replica in replicas.all:
            thread = replica.worker.thread
            before = await thread.run(describe_all, replica)
            try:
                changed |= await thread.run(self._edit_one, replica, function, seed)
            except Exception as cause:
                error = blame(
                    cause, f"run.edit (replica {replica.worker.number}, step {replica.step})"
                )
                if replica is replicas.first and await thread.run(describe_all, replica) == before:
                    _note(error, "the edit had changed nothing, so the run goes on")
                else:
                    _note(error, "the edit had been made in part, so the run cannot go on")
                    self._supervisor.fail(error)
                raise error  # noqa: B904
        if changed and (name := self._plugins.sync_without_a_hook_on(Revised)):
            self._supervisor.warn_once(
                f"{name} has no hook on Revised, so it takes the edit for training's progress, and "
                "may scale or undo it"
            )
        await self._announce(restored=False, changed=frozenset(changed))

    async def restore(self, checkpoint: Checkpoint, contents: Contents) -> None:
        replicas, path = self._replicas, checkpoint.path
        saved, tell_the_sync = await replicas.thread.run(self._fit, checkpoint, contents)
        try:
            for replica, (weights, state) in zip(replicas.all, saved, strict=True):
                await replica.worker.thread.run(roll_back, replica, weights, state)
            await replicas.thread.run(tell_the_sync)
        except Exception as error:
            self._supervisor.fail(blame(error, f"run.restore, while it loaded {path}"))
            raise
        await self._announce(restored=True, changed=frozenset())

    def _edit_one(
        self, replica: Replica, function: Callable[[Context], object], seed: int
    ) -> set[str]:
        supervisor, model, device = self._supervisor, replica.model, replica.worker.device.where
        known, before = set(model.parameters()), describe_tensors(model)
        with RandomStream(
            seed, supervisor.name, "an edit", supervisor.out_of_patience, device
        ).aside():
            returned = function(replica.context_for_an_edit())
        if hasattr(returned, "__await__"):
            getattr(returned, "close", bool)()
            raise TypeError("the function given to run.edit must not be async: it runs on a thread")
        if names := untrained_parameters(replica, known):
            supervisor.warn_once(
                f"run.edit has added {names[0]}, which no optimizer holds, so it will not be "
                "trained. Call ctx.optimizer.add_param_group in the edit"
            )
        return {name for name, _ in before ^ describe_tensors(model)}

    def _fit(
        self, checkpoint: Checkpoint, contents: Contents
    ) -> tuple[list[tuple[Any, Any]], Callable[[], object]]:
        """Each replica's weights and state, and a call that gives the sync plugin its own."""
        replicas, first = self._replicas, self._replicas.first
        ranks = [migrate(e, first.model, first.optimizers.first) for e in of_every_rank(contents)]
        state, files = ranks[0].state, ranks[0].weights
        states: list[Any] = [None] if state is None else state["replicas"]
        with ExitStack() as undo:
            replicas.take_the_forms(files, undo)
            versions = state and state["module_versions"]
            weights = [
                fitted(first.model, each.weights[file_name(index)], versions)
                for each in ranks
                for index in range(len(states))
            ]
            faults = misfits(first.model, weights[0], dtypes=True)
            if faults := faults or why_no_rollback(first, states[0]):
                raise CheckpointError(
                    f"the checkpoint {checkpoint.path} is for another model or optimizer: "
                    f"{'; '.join(faults)}. No weight has changed"
                )
            undo.pop_all()
        key, sync = self._plugins.sync_that_restores() or ("", None)
        is_alike = len(weights) == len(states) == len(replicas.all)
        if state and sync and is_alike and all(key in each["plugins"] for each in states):
            fit_the_plugins(state, files["model"], first.model)
            own = (state["plugins"].get(key, {}), [each["plugins"][key] for each in states])
            return list(zip(weights, states, strict=True)), partial(sync.restore, *own)
        mean = mean_of([{"model": each} for each in weights])["model"]
        return [(mean, states[0])] * len(replicas.all), bool

    async def _announce(self, **fields: Any) -> None:
        replicas = self._replicas
        replicas.revision += 1
        self._server.clear()
        try:
            for replica in replicas.all:
                await replica.emit(partial(Revised, revision=replicas.revision, **fields))
        except Exception as error:
            self._supervisor.fail(error)
            raise


def _note(error: BaseException, text: str) -> None:
    vars(error).setdefault("__notes__", []).append(f"asynctrain: {text}")
