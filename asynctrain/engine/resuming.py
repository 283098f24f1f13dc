"""Going on from a checkpoint, also with another number of processes than it was saved by."""

from functools import partial
from typing import Any

from ..checkpoints.collector import Collector
from ..checkpoints.ranks import read_own
from ..data.progress import DataProgress
from ..distributed.coordinator import Coordinator
from ..runtime.supervisor import Supervisor
from ..storage import Location
from ..training.replica_set import ReplicaSet, mean_of


def resume(
    collector: Collector,
    replicas: ReplicaSet,
    progress: DataProgress | None,
    coordinator: Coordinator,
    path: Location | None,
    supervisor: Supervisor,
) -> Location | None:
    """Give each part its saved state, on replica 0's thread. Returns the checkpoint, if any."""
    share = None if replicas.shards is None else replicas.shards.share
    if not (saved := path and read_own(coordinator, path, supervisor.log().warning, share)):
        return None
    collector.restore(
        saved,
        replicas.model,
        lambda state, files: replicas.misfits(state["replicas"], files),
        partial(_resize, replicas, progress, coordinator, supervisor),
    )
    supervisor.tell("resumed", step=replicas.step, path=str(saved.path))
    return saved.path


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
