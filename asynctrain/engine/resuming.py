"""Going on from a checkpoint, also with another number of processes than it was saved by."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from ..checkpoints.collector import Collector, fit_the_plugins
from ..checkpoints.files import Contents, together
from ..checkpoints.folders import Folders
from ..checkpoints.manifest import Checkpoint
from ..checkpoints.migrations import migrate
from ..checkpoints.ranks import Saved, read_own
from ..checkpoints.weights import fitted
from ..data.progress import DataProgress
from ..distributed.coordinator import Coordinator
from ..errors import CheckpointError
from ..runtime.supervisor import Supervisor
from ..storage import Location
from ..training.replica_set import ReplicaSet, mean_of


def resume(
    collector: Collector,
    replicas: ReplicaSet,
    progress: DataProgress | None,
    coordinator: Coordinator,
    folders: Folders,
    supervisor: Supervisor,
) -> Location | None:
    """Take the run's folders, and give each part its saved state, on replica 0's thread.

    The checkpoint is read first, so that a run that cannot use it displaces nobody. If the folder's
    owner has saved again by the time that it is displaced, that save is read instead.
    """
    path = folders.lineage.resume_from
    share = None if replicas.shards is None else replicas.shards.share

    def read() -> Saved | None:
        saved = read_own(coordinator, path, supervisor.log().warning, share) if path else None
        return saved and _fit(saved, replicas, undo)

    with ExitStack() as undo:
        saved = read()
        take = partial(folders.take_the_reserved, _checkpoint_of(saved))
        if together(coordinator.control, take)[0]:
            del saved  # So that the two are never in memory together.
            undo.close()
            saved = read()
        if saved is not None:
            states: list[Any] = [each.state for each in saved.ranks]
            weights = [each.weights for each in saved.ranks]
            if saved.is_resized:
                collector.restore(
                    *_resize(replicas, progress, coordinator, supervisor, states, weights)
                )
            else:
                collector.restore(states[0], weights[0])
        undo.pop_all()
    together(coordinator.control, partial(folders.start, _checkpoint_of(saved)))
    if saved is None:
        return None
    supervisor.tell("resumed", step=replicas.step, path=str(saved.checkpoint.path))
    return saved.checkpoint.path


def _checkpoint_of(saved: Saved | None) -> Checkpoint | None:
    return None if saved is None else saved.checkpoint


def _fit(saved: Saved, replicas: ReplicaSet, undo: ExitStack) -> Saved:
    """With this model's own names, and with what was left out. Raises if it is not for this run."""
    model, ranks = replicas.model, list[Contents]()
    for contents in saved.ranks:
        contents = migrate(contents, model, replicas.first.optimizers.first)
        state: Any = contents.state
        if not ranks:
            replicas.take_the_forms(contents.weights, undo)
        fit_the_plugins(state, contents.weights["model"], model)
        versions = state["module_versions"]
        weights = {name: fitted(model, each, versions) for name, each in contents.weights.items()}
        if not ranks and (faults := replicas.misfits(state["replicas"], weights)):
            raise CheckpointError(
                f"the checkpoint {saved.checkpoint.path} is for another model or set-up: "
                f"{'; '.join(faults)}. Use the recipe that made it, or load its model.safetensors "
                "and start a new run"
            )
        ranks.append(contents._replace(weights=weights))
    return saved._replace(ranks=ranks)


def _resize(
    replicas: ReplicaSet,
    progress: DataProgress | None,
    coordinator: Coordinator,
    supervisor: Supervisor,
    states: list[dict[str, Any]],
    weights: list[dict[str, Any]],
) -> tuple[dict[str, Any], dict[str, Any]]:
    rank, size = coordinator.rank, coordinator.size
    own = states[rank if rank < len(states) else 0]
    state = own.copy()
    state["replicas"] = replicas.resized([each["replicas"] for each in states], rank, size)
    if progress is not None and "data" in state:
        state["data"] = progress.resized([each["data"] for each in states], rank, size)
        if not rank:
            change = progress.describe_the_change(
                state["data"], len(states), size, len(replicas.all)
            )
            supervisor.log().warning(
                f"the checkpoint is of {len(states)} process(es), and this run has {size}. {change}"
            )
    return state, mean_of(weights)
