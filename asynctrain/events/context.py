"""What a plugin's code is given to act on its run."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from os import PathLike
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..models.base import Weights
from ..models.snapshot import Snapshot
from ..storage import Location

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from ..checkpoints.folders import CheckpointFolder

T = TypeVar("T")


class Context(Protocol):
    """A member that is used where it does not apply raises StateError, which says where it does."""

    # Everywhere.

    @property
    def replicas(self) -> int:
        """How many replicas the run has, in all of its processes."""

    @property
    def rank(self) -> int:
        """This process's number in a distributed job, and otherwise 0."""

    @property
    def world_size(self) -> int:
        """How many processes the job has, and otherwise 1."""

    @property
    def log(self) -> "FilteringBoundLogger":
        """A logger with the run and plugin bound, and the event's replica and step."""

    @property
    def interrupted(self) -> bool:
        """Whether the run has been asked to pause or stop. Any thread may read it."""

    @property
    def learning_rate(self) -> float:
        """The first group's rate in the next update."""

    @property
    def learning_rates(self) -> Mapping[str | None, float]:
        """The same for each optimizer, by its name. A recipe's one optimizer has the name None."""

    def set_learning_rate(self, lr: float, *, optimizer: str | None = None) -> None:
        """Scale the schedule of every replica, so that the first group gets `lr` now.

        Args:
            lr: The new rate, which may be 0.
            optimizer: The name of the one to change. By default all are, and keep their ratios.

        Raises:
            StateError: If there is no optimizer yet, or the scheduled rate is 0 at this step.
            ValueError: If the recipe has no optimizer of that name.
        """

    async def lock_folder(self, folder: str | PathLike[str]) -> "CheckpointFolder":
        """Take `folder` for this run, from its start and not just from the first save.

        A plugin that has a hook on CheckpointDue counts as a `Checkpointer`. The run is then
        refused unless it descends from the folder's newest checkpoint.

        Returns:
            The folder, by which the plugin can list and delete checkpoints.

        Raises:
            CheckpointError: If another run has the folder, or it cannot be written to.
        """

    def stop(self, message: str = ...) -> None:
        """Ask the run to stop at the highest update begun."""

    def publish(self, event: object) -> None:
        """Send an event of your own type to the plugins and to `run.events()`.

        Raises:
            TypeError: If `event` is a type, or is one of the events that only the run sends.
            StateError: If thousands of published events are still waiting for their hooks.
        """

    def record(self, **scalars: float | Tensor) -> None:
        """Have every logger and tracker write these numbers.

        In a hook on PreUpdate or GradientsReady they join that update's metrics. Anywhere else they
        are sent at once, as a `Recorded` event.

        Raises:
            TypeError: If a value is not a number, or a tensor of one.
            ValueError: If a name is "loss", "lr" or "grad_norm".
        """

    async def run_sync(self, function: Callable[..., T], /, *args: Any) -> T:
        """Call `function` off the loop: on the replica's thread, where there is one."""

    # In hooks on asynctrain's events.

    @property
    def model(self) -> nn.Module:
        """The replica's live model, replica 0's on a run-wide event, or the one that was scored."""

    @property
    def steps(self) -> tuple[int, ...]:
        """How many updates each replica of this process has made.

        Independent replicas may train while replica 0, whose step is the run's, stays where it is.
        """

    # In hooks on ValidationEnded.

    @property
    def snapshot(self) -> Snapshot:
        """The weights that were scored, which you may keep or pin.

        If the model itself was scored, the first use of this copies it.
        """

    # In hooks on run-wide events, and on ValidationEnded.

    async def save(
        self,
        folder: str | PathLike[str],
        *,
        after_hooks: bool = False,
        weights: Weights = "all",
        metadata: Mapping[str, Any] | None = None,
    ) -> Location:
        """Copy the run's state now, write it in the background, and return where it will be.

        With `after_hooks` the copy is made once this event's other hooks have run too. On
        ValidationEnded, only the scored weights are saved. A write that fails ends the run.
        `weights="trainable"` leaves out the frozen base, and `metadata` is JSON of your own.
        """

    # In hooks on a replica's events.

    @property
    def replica(self) -> int:
        """The replica's number."""

    @property
    def optimizer(self) -> Optimizer:
        """The replica's live optimizer. Of several, that of GradientsReady, or else the first."""

    @property
    def optimizers(self) -> Mapping[str | None, Optimizer]:
        """All of the replica's live optimizers, by name."""

    @property
    def scheduler(self) -> LRScheduler | None:
        """The live scheduler of `optimizer`."""

    @property
    def has_stepped(self) -> bool:
        """On PostUpdate: whether any optimizer stepped, even if another was skipped."""

    @property
    def moved_by_hand(self) -> frozenset[str] | None:
        """The names of the parameters that the recipe's `update` function may have written to.

        That is all of them, but for those that have been frozen and untouched since this was first
        read. It is None if the recipe has no such function. A sync plugin has to exchange these,
        or a target network would differ from one replica to the next.
        """

    @property
    def schedule_step(self) -> int:
        """How far the schedule has come. Set it to a later step to catch up with other workers."""

    @schedule_step.setter
    def schedule_step(self, step: int) -> None: ...

    @property
    def batches(self) -> tuple[Any, ...]:
        """The batches of the update, on the device. Empty for a replica without data."""

    @property
    def state(self) -> dict[str, Any]:
        """This plugin's own state for this replica."""

    def skip_update(self) -> None:
        """Leave the model and the optimizer as they were.

        On PreUpdate it skips the whole update, and on GradientsReady that one optimizer's step.
        """

    def offload(self, function: Callable[..., T], /, *args: Any) -> Future[T]:
        """Call `function` on the replica's second thread, while its updates go on.

        Jobs run in order. The run waits for them after the lifespans have exited.
        """

    def before_last_backward(self, function: Callable[[float, float], object]) -> bool:
        """On TrainerStarted: let a sync plugin begin its exchange during the backward pass.

        `function(weight, factor)` is then called just before each update's last backward pass, and
        must not block. GradientsReady will have that weight, and the gradients that the pass leaves
        times that factor. An update whose last batch has no weight makes no call.

        Returns:
            False if it will never be called, since something else could change the gradients first:
            an update function, a closure, a second optimizer, or an earlier hook on GradientsReady.
        """

    def park_until(self, future: Future[Any]) -> None:
        """Begin no further update until `future` is done. The replica counts as parked."""

    # In plain hooks on a replica's events. A failure of the run wakes whoever waits in these.

    def wait_for(self, future: Future[T]) -> T:
        """Block the replica until `future` is done, and return its result."""

    def all_gather(self, value: T) -> list[T]:
        """In lock-step: wait for every replica's `value`, and return them in order.

        Raises:
            StateError: If the replicas are independent, or one of them does not make this call.
        """

    def all_reduce(self, tensor: Tensor) -> None:
        """In lock-step: replace a contiguous tensor by its sum over the replicas.

        Raises:
            StateError: If the replicas are independent, or one of them does not make this call.
            ValueError: If the replicas' tensors differ in shape or dtype.
        """

    def skip_together(self) -> None:
        """On GradientsReady, in every replica: if any of them skips this update, all do."""
