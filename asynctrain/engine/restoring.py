"""Giving a run other weights: by `resume_from`, by `run.restore` and by `run.edit`.

All of this is for use while every replica is parked. An edit that fails is undone, and whatever
else fails half-way fails the run.
"""

import copy
import secrets
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..checkpoints.files import Contents, Saved, of_every_rank, read_any, read_own, together
from ..checkpoints.manifest import Checkpoint
from ..checkpoints.migrations import migrate
from ..checkpoints.weights import as_trained, fitted, load_weights, mismatches
from ..errors import CheckpointError, StateError, blame
from ..events.context import Context
from ..events.plugin import Plugin
from ..events.plugin_set import Registered
from ..events.types import Revised
from ..models.borrowing import back_up, has_modes, start_from_here
from ..models.building import Building
from ..models.graph import Graph
from ..models.losses import held_by, own_state
from ..models.members import fingerprint_of, match_names
from ..models.memory import has_the_same_bits, is_dense, keep
from ..models.sharded import is_sharded, sharded_like
from ..runtime.claims import live_models
from ..runtime.executor import Executor
from ..runtime.randomness import RandomStream, derive_seed
from ..storage import Location, entries, give_up_when
from ..training import optimizers
from ..training.replica import Replica
from ..training.replica_set import ReplicaSet, file_name, mean_of

if TYPE_CHECKING:
    from .session import Session


def resume(session: "Session") -> Location | None:
    """Take the run's folders, and give each part its saved state, on replica 0's thread.

    The checkpoint is read first, so that a run that cannot use it displaces nobody. If the folder's
    owner has saved again by the time that it is displaced, that save is read instead.
    """
    replicas, coordinator, folders = session.replicas, session.coordinator, session.folders
    path, warn = session.plan.resume_from, session.supervisor.log().warning
    share = None if replicas.shards is None else replicas.shards.share

    def read() -> Saved | None:
        saved = read_own(coordinator, path, warn, share) if path else None
        return saved and _fit_for_a_resume(saved, replicas, undo)

    with ExitStack() as undo:
        saved = read()
        is_its_own = any(path == each.path for each in folders.reserved)
        if path and saved is None and not (is_its_own or coordinator.rank):
            _check_is_a_folders_name(path)
        take = partial(folders.take_the_reserved, saved.checkpoint if saved else None)
        if together(coordinator.control, take)[0]:
            del saved  # So that the two are never in memory together.
            undo.close()
            saved = read()
        if saved is not None:
            own: Any = saved.ranks[0]
            state = _resize(session, saved) if saved.is_resized else own.state
            weights = mean_of([e.weights for e in saved.ranks]) if saved.is_resized else own.weights
            session.saver.restore(state, weights)
        undo.pop_all()
    together(coordinator.control, partial(folders.start, saved.checkpoint if saved else None))
    if saved is None:
        return None
    session.supervisor.tell("resumed", step=replicas.step, path=str(saved.checkpoint.path))
    return saved.checkpoint.path


def _check_is_a_folders_name(path: Location) -> None:
    """Other libraries take these for the name of a checkpoint, which is then meant to exist."""
    is_a_checkpoints = path.name in ("last", "best") or path.name.endswith((".ckpt", ".pt"))
    if is_a_checkpoints and path.name not in entries(path.parent):
        raise CheckpointError(
            f"there is no {path}. resume_from= takes the path of a checkpoint, or of a folder of "
            "them. To start afresh with a folder of this name, create it"
        )


def _fit_for_a_resume(saved: Saved, replicas: ReplicaSet, undo: ExitStack) -> Saved:
    """With this model's own names, and with what was left out. Raises if it is not for this run."""
    model, ranks = replicas.model, list[Contents]()
    for contents in saved.ranks:
        contents = as_trained(migrate(contents, model, replicas.first.first_optimizer))
        state: Any = contents.state
        if not ranks:
            replicas.take_the_forms(contents.weights, undo)
        _fit_the_plugins(state, contents.weights["model"], model)
        versions = state["module_versions"]
        weights = {name: fitted(model, each, versions) for name, each in contents.weights.items()}
        if not ranks and (faults := replicas.mismatches(state["replicas"], weights)):
            raise CheckpointError(
                f"the checkpoint {saved.checkpoint.path} is for another model or set-up: "
                f"{'; '.join(faults)}. Use the recipe that made it, or load its model.safetensors "
                "and start a new run"
            )
        ranks.append(contents._replace(weights=weights))
    return saved._replace(ranks=ranks)


def _resize(session: "Session", saved: Saved) -> dict[str, Any]:
    """This process's state, from those of a job that had another number of processes."""
    replicas, progress = session.replicas, session.progress
    rank, size = session.coordinator.rank, session.coordinator.size
    states: list[Any] = [each.state for each in saved.ranks]
    state: dict[str, Any] = states[rank if rank < len(states) else 0].copy()
    state["replicas"] = replicas.resized([each["replicas"] for each in states], rank, size)
    if "data" in state and not session.is_fed:
        data = state["data"] = progress.resized([each["data"] for each in states], rank, size)
        change = progress.describe_the_change(data, len(states), size, len(replicas.all))
        session.supervisor.warn_for_the_job(
            f"the checkpoint is of {len(states)} process(es), and this run has {size}. {change}"
        )
    return state


def _fit_the_plugins(state: dict[str, Any], saved_names: Iterable[str], model: nn.Module) -> None:
    """Plugins keep tensors by the model's names and in its shards, and those may have changed."""
    names = match_names(saved_names, model.state_dict())
    if names := {old: new for old, new in names.items() if old != new}:
        for owner in (state, *state["replicas"]):
            owner["plugins"] = _rename(owner["plugins"], names)
    if sharded := {name: p for name, p in model.named_parameters() if is_sharded(p)}:
        for replica in state["replicas"]:
            replica["plugins"] = _shard(replica["plugins"], sharded)


def _rename(state: Any, names: dict[str, str]) -> Any:
    if type(state) is dict:
        return {_rename(key, names): _rename(value, names) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(_rename(each, names) for each in state)
    return names.get(state, state) if isinstance(state, str) else state


def _shard(state: Any, parameters: dict[str, Any]) -> Any:
    """A plugin's whole tensor that has a parameter's name and shape is sharded as that is."""
    if type(state) is not dict:
        return state
    return {
        key: sharded_like(parameters[key], part)
        if key in parameters and getattr(part, "shape", None) == parameters[key].shape
        else _shard(part, parameters)
        for key, part in state.items()
    }


def check_a_revision(session: "Session", call: str) -> None:
    if session.setup.rank.size > 1:
        raise StateError(
            f"run.{call}() would change only this process of the job. With distributed=True, "
            "change the model in a hook, or stop the job and start it with resume_from="
        )
    if call == "restore" and (sync := session.plugins.sync) and not sync.has_a_hook_on(Revised):
        raise StateError(
            f"{sync.name} would undo a restore, since it has no hook on Revised. For a "
            "RemoteServer, restart the server from an earlier checkpoint of its own"
        )


async def read_off_the_loop(
    path: Location, warn: Callable[[str], object]
) -> tuple[Checkpoint, Contents]:
    """Once its caller has been cancelled, it does not wait for a silent store."""
    thread = Executor("asynctrain-restore")

    def read() -> tuple[Checkpoint, Contents]:
        give_up_when(lambda: thread.closed)
        return read_any(path, warn)

    try:
        return await thread.run(read)
    finally:
        await thread.close()


async def restore(session: "Session", checkpoint: Checkpoint, contents: Contents) -> None:
    replicas = session.replicas
    saved, tell_the_sync = await replicas.thread.run(
        _fit_for_a_restore, session, checkpoint, contents
    )
    try:
        for replica, (weights, state) in zip(replicas.all, saved, strict=True):
            await replica.thread.run(_roll_back, replica, weights, state)
        await replicas.thread.run(tell_the_sync)
    except Exception as error:
        session.supervisor.fail(blame(error, f"run.restore, while it loaded {checkpoint.path}"))
        raise
    await announce(session, restored=True, changed=frozenset())


def _fit_for_a_restore(
    session: "Session", checkpoint: Checkpoint, contents: Contents
) -> tuple[list[tuple[Any, Any]], Callable[[], object]]:
    """Each replica's weights and state, and a call that gives the sync plugin its own."""
    replicas, first = session.replicas, session.replicas.first
    ranks = [migrate(each, first.model, first.first_optimizer) for each in of_every_rank(contents)]
    ranks = list(map(as_trained, ranks))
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
        faults = mismatches(first.model, weights[0], dtypes=True)
        if state and not faults:
            faults = optimizers.mismatches(first.optimizers, states[0], is_a_rollback=True)
        if faults:
            raise CheckpointError(
                f"the checkpoint {checkpoint.path} is for another model or optimizer: "
                f"{'; '.join(faults)}. No weight has changed"
            )
        undo.pop_all()
    owner = session.plugins.sync
    if state and owner and len(weights) == len(states) == len(replicas.all):
        sync: Any = owner.entry
        if type(sync).restore is not Plugin.restore and all(
            owner.key in s["plugins"] for s in states
        ):
            _fit_the_plugins(state, files["model"], first.model)
            own = (state["plugins"].get(owner.key, {}), [s["plugins"][owner.key] for s in states])
            return list(zip(weights, states, strict=True)), partial(sync.restore, *own)
    mean = mean_of([{"model": each} for each in weights])["model"]
    return [(mean, states[0])] * len(replicas.all), bool


def _roll_back(replica: Replica, weights: dict[str, Any], state: dict[str, Any] | None) -> None:
    """Without a `state`, the optimizers start afresh. The schedules go on in either case."""
    for name, optimization in replica.optimizers.items():
        optimization.roll_back(state and copy.deepcopy(optimizers.saved_by_name(state)[name]))
    load_weights(replica.model, weights)


async def edit(session: "Session", function: Callable[[Context], object], call: str) -> None:
    """Every replica draws the same random numbers, so that new layers start out equal."""
    replicas, changed, sync = session.replicas, set[str](), session.plugins.sync
    seed = derive_seed(session.setup.seed, "edit", *session.position()) or secrets.randbits(56)
    undo = await replicas.thread.run(_back_up, session)
    try:
        for replica in replicas.all:
            changed |= await replica.thread.run(_edit_one, replica, function, seed)
        follows_edits = sync is None or sync.has_a_hook_on(Revised)
        if changed and sync and not (follows_edits or session.plugins.averages_gradients):
            raise StateError(
                f"{sync.name} would take the weights of {call} for training's progress, and may "
                "scale or undo them, since it has no hook on Revised. For a RemoteServer, start a "
                "new server with those weights"
            )
    except Exception as cause:
        error = blame(cause, f"{call} (replica {replica.number}, step {replica.step})")
        try:
            await replicas.thread.run(undo.close)
        except Exception as second:
            session.supervisor.fail(blame(second, f"the undoing of {call}"))
            raise
        error.add_note("asynctrain: the edit has been undone, and the run goes on")
        raise error  # noqa: B904
    await replicas.thread.run(undo.pop_all)  # The copies are freed there.
    await announce(session, restored=False, changed=frozenset(changed))


def _back_up(session: "Session") -> ExitStack:
    """Of all that the replicas' models, optimizers and losses hold, but for other runs' models."""
    roots, in_the_loss = list[Any]([session.rates]), list[Any]()
    for replica in session.replicas.all:
        roots += [replica.model, replica.update_state, *own_state(replica.function, replica.model)]
        roots += [(each.optimizer, each.schedule.scheduler) for each in replica.optimizers.values()]
        in_the_loss += held_by([replica.function], replica.model).nodes.values()
    others = set(map(id, live_models())) - set(map(id, roots))
    graph = Graph(roots, lambda node: id(node) not in others)
    settings = [n for n in in_the_loss if id(n) not in graph.nodes and not isinstance(n, Tensor)]
    back_up([*graph.nodes.values(), *settings], undo := ExitStack())
    return undo


def _edit_one(replica: Replica, function: Callable[[Context], object], seed: int) -> set[str]:
    """Returns the names of the tensors that it has changed, added or removed."""
    supervisor, model, device = replica.supervisor, replica.model, replica.device.where
    known, before = set(model.parameters()), _describe_tensors(model)
    ctx = Context(Registered("run.edit", Plugin(), [], key="run.edit"), replica.scope.place)
    random = RandomStream(seed, supervisor.name, "an edit", supervisor.out_of_patience, device)
    with Building(supervisor.out_of_patience), random.routed():
        returned = function(ctx)
    if hasattr(returned, "__await__"):
        getattr(returned, "close", bool)()
        raise TypeError("the function given to run.edit must not be async: it runs on a thread")
    groups = [group for each in replica.bare_optimizers.values() for group in each.param_groups]
    held = known.union(*(group["params"] for group in groups))
    if names := [n for n, p in model.named_parameters() if p.requires_grad and p not in held]:
        raise ValueError(
            f"the edit has added {names[0]}, which no optimizer holds, so it would not be trained. "
            "Call ctx.optimizer.add_param_group in the edit, or set requires_grad to False"
        )
    replica.gradients.refresh()  # That refuses what another replica has too.
    after = _describe_tensors(model)
    changed = {name for name in before | after if not _is_same(before.get(name), after.get(name))}
    for optimizer in filter(has_modes, replica.bare_optimizers.values()):
        for parameter in (p for name, p in model.named_parameters() if name in changed):
            start_from_here(optimizer, parameter)
    return changed


def _describe_tensors(model: nn.Module) -> dict[str, Tensor | str]:
    """Each parameter and buffer as it is now, or else something that differs if its values do."""
    return {
        name: keep(tensor.detach()) if is_dense(tensor) else fingerprint_of([tensor])
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
    }


def _is_same(one: Tensor | str | None, other: Tensor | str | None) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return has_the_same_bits(one, other)
    return type(one) is type(other) and one == other


async def announce(session: "Session", **fields: Any) -> None:
    replicas = session.replicas
    replicas.revision += 1
    session.serving.clear()
    try:
        for each in replicas.all:
            event = Revised(
                replica=each.number, step=each.step, revision=replicas.revision, **fields
            )
            await each.thread.run(each.emit, event)
    except Exception as error:
        session.supervisor.fail(error)
        raise
