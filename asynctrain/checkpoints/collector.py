"""Collecting the states of a run's parts into a checkpoint, and handing them back."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import nn

from ..errors import CheckpointError
from .encoding import check_savable
from .files import Contents
from .migrations import migrate
from .ranks import Saved


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class HasWeights(Protocol):
    """A part that keeps state dicts of the model, each in a file of its own."""

    def weights(self) -> dict[str, dict[str, Any]]: ...

    def load_weights(self, files: dict[str, dict[str, Any]], /) -> None: ...


Resize = Callable[[list[dict[str, Any]], list[dict[str, Any]]], tuple[dict[str, Any], Any]]
"""Makes this process's state and weights from those of a job that had another size."""


class Collector:
    """For a worker thread, while every replica is parked. It looks into no part's state.

    `parts` are restored in their order, by their keys in the checkpoint. `describe` gives the
    step, epoch, metrics and revision for the manifest.
    """

    def __init__(
        self,
        parts: Mapping[str, Stateful],
        models: list[HasWeights],
        describe: Callable[[], tuple[int, int, Mapping[str, float], int]],
    ) -> None:
        self._parts, self._models, self._describe = parts, models, describe

    def collect(
        self, elsewhere: Mapping[str, Any] | None = None, metadata: Mapping[str, Any] | None = None
    ) -> Contents:
        """`elsewhere` has, by the same keys, entries from the parts' twins in another process."""
        weights = {name: each for part in self._models for name, each in part.weights().items()}
        state = {key: part.state_dict() for key, part in self._parts.items()}
        for key, entries in (elsewhere or {}).items():
            state[key] |= entries
        state["module_versions"] = getattr(weights["model"], "_metadata", None)
        step, epoch, metrics, revision = self._describe()
        return Contents(step, epoch, metrics, weights, state, revision, metadata)

    def check_savable(self) -> None:
        """Raise now what the first save would."""
        contents = self.collect()
        check_savable(contents.weights, "weights")
        check_savable(contents.state, "state")

    def restore(
        self,
        saved: Saved,
        model: nn.Module,
        misfits: Callable[[dict[str, Any], dict[str, Any]], list[str]],
        resize: Resize,
    ) -> None:
        """The weights go last, so that whatever is refused leaves them as they were."""
        path, ranks = saved.path, [migrate(contents, model) for contents in saved.ranks]
        state, weights = ranks[0]
        if faults := misfits(state, weights):
            raise CheckpointError(
                f"the checkpoint {path} is for another model or set-up: {'; '.join(faults)}. Use "
                "the recipe that made it, or load its model.safetensors and start a new run"
            )
        if saved.is_resized:
            state, weights = resize([each for each, _ in ranks], [each for _, each in ranks])
        for key, part in self._parts.items():
            if key in state:  # A Trainer's checkpoint has no data and no validation.
                part.load_state_dict(state[key])
        for owner in self._models:
            owner.load_weights(weights)
