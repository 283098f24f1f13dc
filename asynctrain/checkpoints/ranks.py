"""One checkpoint for a whole job. Rank 0 alone touches the disk, so none need be shared."""

from collections.abc import Callable
from pathlib import Path

from ..distributed.coordinator import Coordinator
from ..errors import CheckpointError
from .encoding import Freezer, thaw
from .files import Contents, read_newest


def add_other_ranks(coordinator: Coordinator, frozen: Contents) -> Contents:
    """On rank 0, add the other ranks' parts, less the tensors that equal rank 0's, as most do."""
    if frozen.state is None:
        return frozen
    others = coordinator.gather_differences({"weights": frozen.weights, "state": frozen.state})
    return frozen._replace(state=frozen.state | {"ranks": others}) if others else frozen


def read_own(
    coordinator: Coordinator, path: Path, warn: Callable[[str], object]
) -> tuple[Path, Contents] | None:
    """This process's part of the checkpoint `path`, or of the newest whole one in it."""
    found = None if coordinator.rank else read_newest(path, warn)
    others = found[1].state.pop("ranks", []) if found and found[1].state else []
    if found and len(others) + 1 != coordinator.size:
        raise CheckpointError(
            f"the checkpoint {found[0]} is of a job of {len(others) + 1} process(es), not "
            f"{coordinator.size}. Start as many, or load its model.safetensors and start a new run"
        )
    first = found and {"path": str(found[0]), **found[1]._asdict()}
    own = coordinator.scatter_differences(first, others, lambda part: Freezer().freeze(part))
    if own is None:
        return found
    fields = thaw(own)
    return Path(fields.pop("path")), Contents(**fields)
