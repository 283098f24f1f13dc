"""What a plugin's code is given to act on its run."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..distributed.rendezvous import Rank
from ..errors import Aborted, StateError, check_count
from ..loss import as_scalars
from ..models.base import Weights, check_weights
from ..models.copying import Snapshot
from ..runtime.clock import Track
from ..runtime.executor import Executor
from ..runtime.randomness import EventStream, derive_seed
from ..storage import Location, PathName
from .types import CheckpointDue, GradientsReady, PreUpdate, Recorded

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from ..checkpoints.folders import CheckpointFolder
    from ..training.optimizers import Optimization
    from ..training.replica import Replica
    from .bus import Bus
    from .plugin_set import Handler, Registered

T = TypeVar("T")

_MAX_METADATA = 100_000


class SaveOptions(NamedTuple):
    weights: Weights = "all"
    metadata: dict[str, Any] | None = None
    by_checkpointer: bool = False
    """Whether its plugin keeps the run's checkpoints, and not merely copies of them."""
    is_fatal: bool = True
    """Whether the run fails if the write does."""
    is_awaited: bool = False
    """Whether someone outside the run is waiting for the write."""


class RateControl(Protocol):
    def current(self, replica: int = 0) -> Mapping[str | None, float]: ...

    def set(self, lr: float, optimizer: str | None, replica: int | None = None) -> None: ...


class Services(NamedTuple):
    """What a run does for its plugins, by way of their contexts."""

    replicas: int
    rank: Rank
    rates: RateControl
    steps: Callable[[], Sequence[int]]
    """Each replica's count of updates. The parent of an isolated run knows only replica 0's."""
    lock_folder: Callable[[PathName, bool], Awaitable["CheckpointFolder"]] | None = None
    forward: Callable[[object], object] = bool
    """Takes a published event to the hooks that are in another process."""
    seed: int | None = None


class Place(NamedTuple):
    """The thread that a plugin's plain code runs on, and what is at hand there."""

    bus: "Bus"
    thread: Executor
    model: nn.Module | None = None
    save: Callable[[PathName, SaveOptions, bool], Awaitable[Location]] | None = None
    snapshot: Callable[[], Snapshot] | None = None
    replica: "Replica | None" = None


class Context:
    """A member that is used where it does not apply raises StateError, which says where it does."""

    def __init__(self, owner: "Registered", place: Place) -> None:
        self._owner, self._place = owner, place
        self._supervisor, self._services = place.bus.supervisor, place.bus.services
        self._event: object = None
        self._handler: Handler | None = None
        self._random: EventStream | None = None
        """What its hooks draw from, in a seeded run."""

    # Everywhere.

    @property
    def replicas(self) -> int:
        """How many replicas the run has, in all of its processes."""
        return self._services.replicas

    @property
    def rank(self) -> int:
        """This process's number in a distributed job, and otherwise 0."""
        return self._services.rank.number

    @property
    def world_size(self) -> int:
        """How many processes the job has, and otherwise 1."""
        return self._services.rank.size

    @property
    def log(self) -> "FilteringBoundLogger":
        """A logger with the run and plugin bound, and the event's replica and step."""
        return self._supervisor.log(plugin=self._owner.name, **place_of(self._event))

    @property
    def interrupted(self) -> bool:
        """Whether the run has been asked to pause or stop. Any thread may read it."""
        return self._supervisor.stopping or self._supervisor.pausing

    @property
    def stopping(self) -> bool:
        """Whether the run has been asked to stop. Any thread may read it."""
        return self._supervisor.stopping

    @property
    def learning_rate(self) -> float:
        """The first group's rate in the next update."""
        return next(iter(self.learning_rates.values()))

    @property
    def learning_rates(self) -> Mapping[str | None, float]:
        """The same for each optimizer, by its name. A recipe's one optimizer has the name None."""
        replica = self._place.replica
        return self._services.rates.current(replica.index if replica else 0)

    def set_learning_rate(self, lr: float, *, optimizer: str | None = None) -> None:
        """Scale the schedule of every replica, so that the first group gets `lr` now.

        Args:
            lr: The new rate, which may be 0.
            optimizer: The name of the one to change. By default all are, and keep their ratios.

        Raises:
            StateError: If there is no optimizer yet, or the scheduled rate is 0 at this step.
            ValueError: If the recipe has no optimizer of that name.
        """
        replica = self._place.replica
        self._services.rates.set(lr, optimizer, replica.index if replica else None)

    async def lock_folder(self, folder: str | PathLike[str]) -> "CheckpointFolder":
        """Take `folder` for this run, from its start and not just from the first save.

        A plugin that has a hook on CheckpointDue counts as a `Checkpointer`. The run is then
        refused unless it descends from the folder's newest checkpoint.

        Returns:
            The folder, by which the plugin can list and delete checkpoints.

        Raises:
            CheckpointError: If another run has the folder, or it cannot be written to.
        """
        if self._services.lock_folder is None:
            raise StateError(
                f"{self._owner.name} cannot save here: checkpoints are made by an Orchestrator, "
                "and when it is isolated, only for plugins that have hooks"
            )
        return await self._services.lock_folder(folder, self._keeps_checkpoints())

    def stop(self, message: str = "") -> None:
        """Ask the run to stop at the highest update begun."""
        self._supervisor.stop(message or f"stopped by {self._owner.name}")

    def publish(self, event: object) -> None:
        """Send an event of your own type to the plugins and to `run.events()`.

        Raises:
            TypeError: If `event` is a type, or is one of the events that only the run sends.
            StateError: If thousands of published events are still waiting for their hooks.
        """
        self._place.bus.publish(event)

    def record(self, **scalars: float | Tensor) -> None:
        """Have every logger and tracker write these numbers.

        In a hook on PreUpdate or GradientsReady they join that update's metrics. Anywhere else they
        are sent at once, as a `Recorded` event.

        Raises:
            TypeError: If a value is not a number, or a tensor of one.
            ValueError: If a name is "loss", "lr" or "grad_norm".
        """
        checked = as_scalars(scalars)
        if isinstance(self._event, PreUpdate | GradientsReady) and self._place.replica:
            self._place.replica.recorded |= checked
            return
        where = {"step": self._services.steps()[0], "replica": 0} | place_of(self._event)
        self._place.bus.send(Recorded(metrics={k: float(v) for k, v in checked.items()}, **where))

    async def run_sync(self, function: Callable[..., T], /, *args: Any) -> T:
        """Call `function` off the loop: on the replica's thread, where there is one."""

        def call() -> T:
            with nullcontext() if self._random is None else self._random.routed():
                return function(*args)

        return await self._place.thread.run(call)

    # In hooks on asynctrain's events.

    @property
    def model(self) -> nn.Module:
        """The replica's live model, replica 0's on a run-wide event, or the one that was scored."""
        if self._place.model is None:
            raise StateError(
                "ctx.model is for hooks on asynctrain's events, which training waits for; here "
                "the weights may be in mid-update. Use @hook in place of @observer"
            )
        return self._place.model

    @property
    def steps(self) -> tuple[int, ...]:
        """How many updates each replica of this process has made.

        Independent replicas may train while replica 0, whose step is the run's, stays where it is.
        """
        if self._place.model is None:
            raise StateError(
                "ctx.steps is for hooks on asynctrain's events, which training waits for. Use "
                "@hook in place of @observer, or read event.step"
            )
        return tuple(self._services.steps())

    # In hooks on ValidationEnded.

    @property
    def snapshot(self) -> Snapshot:
        """The weights that were scored, which you may keep or pin.

        If the model itself was scored, the first use of this copies it.
        """
        if self._place.snapshot is None:
            raise StateError(
                "ctx.snapshot is only for a @hook on ValidationEnded. Elsewhere, use ctx.model in "
                "a hook, or `await run.snapshot()` outside one"
            )
        return self._place.snapshot()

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
        check_weights(weights)
        own = None if metadata is None else _as_json(metadata)
        if self._place.save is None:
            raise StateError(
                "ctx.save needs every replica parked: use it in a @hook on RunStarted, "
                "EpochStarted, StepEnded, EpochEnded, CheckpointDue or RunEnding, or on "
                "ValidationEnded"
            )
        options = SaveOptions(weights, own, self._keeps_checkpoints())
        return await self._place.save(folder, options, after_hooks)

    # In hooks on a replica's events.

    @property
    def replica(self) -> int:
        """The replica's number."""
        return self._replica("replica").number

    @property
    def optimizer(self) -> Optimizer:
        """The replica's live optimizer. Of several, that of GradientsReady, or else the first."""
        return self._in_question("optimizer").optimizer

    @property
    def optimizers(self) -> Mapping[str | None, Optimizer]:
        """All of the replica's live optimizers, by name."""
        return self._replica("optimizers").bare_optimizers

    @property
    def scheduler(self) -> LRScheduler | None:
        """The live scheduler of `optimizer`."""
        return self._in_question("scheduler").schedule.scheduler

    @property
    def has_stepped(self) -> bool:
        """On PostUpdate: whether any optimizer stepped, even if another was skipped."""
        return self._replica("has_stepped").has_stepped

    @property
    def moved_by_hand(self) -> frozenset[str] | None:
        """The names of the parameters that the recipe's `update` function may have written to.

        That is all of them, but for those that have been frozen and untouched since this was first
        read. It is None if the recipe has no such function. A sync plugin has to exchange these,
        or a target network would differ from one replica to the next.
        """
        writes = self._replica("moved_by_hand").writes
        return None if writes is None else frozenset(writes.written())

    @property
    def schedule_step(self) -> int:
        """How far the schedule has come. Set it to a later step to catch up with other workers."""
        return self._in_question("schedule_step").schedule.step

    @schedule_step.setter
    def schedule_step(self, step: int) -> None:
        chosen, every = (
            self._in_question("schedule_step"),
            self._replica("schedule_step").optimizers,
        )
        others = [n for n, each in every.items() if each is not chosen and each.schedule.scheduler]
        if check_count("schedule_step", step, least=0) > chosen.schedule.step and others:
            self._supervisor.warn_once(
                f"only the schedule of {chosen.name!r} catches up with the other workers. Those of "
                f"{others} go on from where they are, since each counts its own optimizer's steps"
            )
        chosen.schedule.jump_to(step)

    @property
    def batches(self) -> tuple[Any, ...]:
        """The batches of the update, on the device. Empty for a replica without data."""
        return self._replica("batches").batches

    @property
    def state(self) -> dict[str, Any]:
        """This plugin's own state for this replica."""
        return self._replica("state").plugin_states.setdefault(self._owner.key, {})

    def skip_update(self) -> None:
        """Leave the model and the optimizer as they were.

        On PreUpdate it skips the whole update, and on GradientsReady that one optimizer's step.
        """
        replica = self._replica("skip_update")
        if not isinstance(self._event, PreUpdate | GradientsReady):
            raise StateError(
                f"there is no update left to skip on {type(self._event).__name__}; call "
                "ctx.skip_update() in a hook on PreUpdate or GradientsReady"
            )
        replica.is_skipped = True

    def offload(self, function: Callable[..., T], /, *args: Any) -> Future[T]:
        """Call `function` on the replica's second thread, while its updates go on.

        Jobs run in order. The run waits for them after the lifespans have exited.
        """
        return self._replica("offload").offload(self._owner.name, partial(function, *args))

    def before_last_backward(self, function: Callable[[float, float], object]) -> bool:
        """On TrainerStarted: let a sync plugin begin its exchange during the backward pass.

        `function(weight, factor)` is then called just before each update's last backward pass, and
        must not block. GradientsReady will have that weight, and the gradients that the pass leaves
        times that factor. An update whose last batch has no weight makes no call.

        Returns:
            False if it will never be called, since something else could change the gradients first:
            an update function, a closure, a second optimizer, or an earlier hook on GradientsReady.
        """
        replica = self._replica("before_last_backward")
        first = [owner for owner, _ in self._place.bus.hooks.on(GradientsReady)][:1]
        is_default = not replica.is_custom and list(replica.optimizers) == [None]
        if not is_default or replica.first_optimizer.needs_a_closure or first != [self._owner]:
            return False
        replica.before_last_backward = function
        return True

    def park_until(self, future: Future[Any]) -> None:
        """Begin no further update until `future` is done. The replica counts as parked."""
        self._replica("park_until").park_until(future)

    # In plain hooks on a replica's events. A failure of the run wakes whoever waits in these.

    def wait_for(self, future: Future[T]) -> T:
        """Block the replica until `future` is done, and return its result."""
        self._blocking("wait_for")
        while not wait([future], timeout=0.05).done:
            if self._supervisor.out_of_patience():
                raise Aborted
        return future.result()

    def all_gather(self, value: T) -> list[T]:
        """In lock-step: wait for every replica's `value`, and return them in order.

        Raises:
            StateError: If the replicas are independent, or one of them does not make this call.
        """
        replica = self._in_lockstep("all_gather")
        return replica.team.all_gather(replica.index, value)

    def all_reduce(self, tensor: Tensor) -> None:
        """In lock-step: replace a contiguous tensor by its sum over the replicas.

        Raises:
            StateError: If the replicas are independent, or one of them does not make this call.
            ValueError: If the replicas' tensors differ in shape or dtype.
        """
        replica = self._in_lockstep("all_reduce")
        if tensor.layout is not torch.strided or not tensor.is_contiguous():
            raise ValueError("ctx.all_reduce takes a dense tensor that is contiguous")
        replica.team.all_reduce(replica.index, tensor.detach().view(-1))

    def skip_together(self) -> None:
        """On GradientsReady, in every replica: if any of them skips this update, all do."""
        replica = self._in_lockstep("skip_together")
        if not isinstance(self._event, GradientsReady):
            raise StateError("call ctx.skip_together() in a hook on GradientsReady")
        replica.skips_together = True

    def _keeps_checkpoints(self) -> bool:
        return self._owner.has_a_hook_on(CheckpointDue)

    def _replica(self, member: str) -> "Replica":
        if self._place.replica is None:
            raise StateError(
                f"ctx.{member} is only for a @hook on a replica's event: PreUpdate, "
                "GradientsReady, PostUpdate, TrainerStarted or TrainerEnded"
            )
        return self._place.replica

    def _in_question(self, member: str) -> "Optimization":
        replica = self._replica(member)
        if isinstance(self._event, GradientsReady):
            return replica.optimizers[self._event.optimizer]
        return replica.first_optimizer

    def _blocking(self, member: str) -> "Replica":
        replica = self._replica(member)
        if self._handler is None or self._handler.is_async:
            raise StateError(f"ctx.{member} blocks its thread; make the hook a plain `def`")
        return replica

    def _in_lockstep(self, member: str) -> "Replica":
        replica = self._blocking(member)
        if self.world_size > 1 and self._handler and self._handler.interest.replica is not None:
            raise StateError(f"every replica must call ctx.{member}, so drop this hook's replica=")
        if not replica.team.in_lockstep:
            raise StateError(
                f"ctx.{member} needs replicas that take every step together, and these are "
                "independent. Use a lock-step sync plugin, such as a server with staleness=0"
            )
        return replica


class Scope(dict["Registered", Context]):
    """Each plugin's context for one `place`, made when it is first needed."""

    def __init__(self, place: Place, track: Track) -> None:
        self.place, self.track = place, track

    def __missing__(self, owner: "Registered") -> Context:
        ctx, (bus, _, model, *_, replica) = Context(owner, self.place), self.place
        services, supervisor = bus.services, bus.supervisor
        labels = ("hook", owner.key, services.rank.number, replica and replica.index)
        if (seed := derive_seed(services.seed, *labels)) is not None:
            device = torch.device("cpu") if model is None else next(model.parameters()).device
            where = (supervisor.name, owner.name, supervisor.out_of_patience, device)
            ctx._random = EventStream(seed, *where)
        return self.setdefault(owner, ctx)


def place_of(event: object) -> dict[str, Any]:
    return {name: getattr(event, name) for name in ("replica", "step") if hasattr(event, name)}


def _as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, as it will be read back."""
    try:
        text = json.dumps(dict(metadata), allow_nan=False, indent=2)
    except (TypeError, ValueError) as error:
        raise TypeError(f"metadata must be a dict that JSON can hold: {error}") from None
    if len(text) > _MAX_METADATA:
        raise ValueError(
            f"metadata is {len(text):,} bytes of JSON, and {_MAX_METADATA:,} is the most"
        )
    return dict(json.loads(text))
