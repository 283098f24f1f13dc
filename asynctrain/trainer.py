"""One replica that is fed by hand."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

from torch import nn

from .callables import accepts, is_async
from .checkpoints.collector import Collector, Stateful
from .checkpoints.folders import Folders
from .checkpoints.writer import Writer
from .distributed.coordinator import Coordinator
from .distributed.rendezvous import Rank
from .engine.resuming import resume
from .engine.saving import Outcome, Saver, once_written
from .errors import StateError, blame
from .events.bus import Bus
from .events.plugin_set import PluginSet
from .events.registry import PluginEntry
from .events.scope import Services
from .events.types import PostUpdate, TrainerEnded, TrainerStarted
from .models.base import Weights, check_weights
from .models.copying import copy_model
from .models.independence import CannotCopy
from .models.members import check_fits
from .runtime.claims import refuse_if_claimed
from .runtime.devices import DeviceName
from .runtime.executor import run_once
from .runtime.requests import Requests
from .runtime.supervisor import GRACE, Supervisor
from .serving.looks import Looks
from .serving.served import Served
from .serving.server import Server, Serving
from .serving.weights import LocalWeights
from .signals import Election, Latch
from .storage import Location, PathName, give_up_when, locate
from .training.building import build_replicas
from .training.rate import Rates
from .training.recipe import Recipe, optimizer_names, steps_by_epoch, training_function
from .training.replica_set import ReplicaSet
from .training.setup import Setup

T = TypeVar("T")

_START = "use `async with Trainer(recipe) as trainer`, or `await trainer.start()`"


class Trainer(Served):
    """Makes one update for each `feed`. Use it with `async with`, or `start` and `shutdown`.

    Args:
        recipe: The model, its optimizer and its loss.
        device: Where to train. "auto" takes a GPU if there is one.
        threads: How many torch threads to use. By default, as many as the host has.
        plugins: As for an `Orchestrator`. They get only a replica's events, and none of a run's.
        seed: Makes the same feeds give the same weights.
        grace: How many seconds a shutdown waits for an observer, or a cancelled async hook.
        resume_from: A checkpoint, or a folder of them, to go on from. An empty or absent
            folder starts afresh.

    Raises:
        TypeError: If an argument is of the wrong kind.
        ValueError: If an argument is out of range.
    """

    _bus: Bus
    _replicas: ReplicaSet
    _saver: Saver
    _own_server: Server
    _requests: Requests

    def __init__(
        self,
        recipe: Recipe,
        *,
        device: DeviceName = "auto",
        threads: int | None = None,
        plugins: Sequence[PluginEntry] = (),
        seed: int | None = None,
        grace: float = GRACE,
        resume_from: PathName | None = None,
    ) -> None:
        self._resume_from = None if resume_from is None else locate(resume_from)
        self._setup = Setup.checked(recipe, 1, device, threads, plugins, seed, grace, Rank())
        if any(steps_by_epoch(recipe, name) for name in optimizer_names(recipe)):
            raise ValueError(
                'a Trainer has no epochs, so scheduler_interval="epoch" would never step. Leave it '
                "out, or use an Orchestrator"
            )
        self._supervisor: Supervisor | None = None
        self._running = Latch()
        self._closing = False
        self._handler: Callable[[Trainer, Exception], object] | None = None
        self._handling = False

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._leave(error)

    @property
    def is_running(self) -> bool:
        """Whether it has started, and would take a feed."""
        stopping = self._closing or (self._supervisor is not None and self._supervisor.stopping)
        return self._running.is_open and not stopping

    @property
    def step(self) -> int:
        """How many updates it has made, skipped ones included."""
        return self._replicas.step if self._running.is_open else 0

    async def start(self) -> None:
        """Build the model and start the plugins. Returns once it is running.

        Raises:
            StateError: If it has been started before.
        """
        if self._supervisor is not None or self._closing:
            raise StateError("a Trainer starts only once; make a new Trainer(recipe)")
        supervisor = self._supervisor = Supervisor(self._setup.grace)
        self._requests = Requests(supervisor.changed.ring)
        supervisor.defer(self._refuse_callers)
        rates = Rates(optimizer_names(self._setup.recipe), replicas=1)
        steps = [0]
        services = Services(replicas=1, rank=Rank(), rates=rates, steps=steps.copy)
        self._bus = Bus(supervisor, services)
        supervisor.start(partial(self._serve, rates, steps))
        try:
            await self._running.wait()
        except BaseException as error:
            await self._leave(error)
            raise

    async def wait_till_running(self) -> None:
        """Wait for a `start` that another task makes, or raise what it failed with."""
        await self._running.wait()

    async def feed(self, *batches: Any) -> PostUpdate:
        """Make one update from `batches`. Feeds run in call order.

        A cancelled feed is withdrawn if it has not begun, and otherwise completes.

        Args:
            *batches: One batch, or several whose gradients are accumulated.

        Returns:
            The update's step, loss and metrics.

        Raises:
            StateError: If the trainer has not been started, or has ended.
            Exception: Whatever the loss, the optimizer or a hook raised.
        """
        if not batches:
            raise TypeError("feed takes at least one batch, as in `await trainer.feed((x, y))`")
        return await self._ask(
            "feed",
            partial(self._update, batches),
            lambda: not self._replicas.first.worker.is_parked(),
        )

    async def drain(self) -> None:
        """Wait for the feeds that were made before this call."""
        await self._ask("drain", lambda: self._bus.catch_up())

    async def get_model(self) -> nn.Module:
        """A copy of the model, taken between updates. It also works after `shutdown`.

        Raises:
            TypeError: If the model cannot be copied. The message says why.
            StateError: If the update function has failed half-way, and left no step's weights.
        """
        if self._running.is_open and not self.is_running and not self._bus.hooks.inside:
            await self._bus.supervisor.changed.until(lambda: self._bus.supervisor.ended)
            refuse_if_claimed(self._replicas.first.model)
            return await run_once(self._copy, self._replicas.first.model)
        return await self._between_updates("get_model", self._copy)

    async def update_model(self, weights: nn.Module | Mapping[str, Any]) -> None:
        """Load a module's weights, or a state dict, between updates. The optimizer is kept.

        Raises:
            ValueError: If they are for another model. No weight has changed then.
        """
        if not isinstance(weights, nn.Module | Mapping):
            raise TypeError(
                f"update_model takes a module or its state_dict(); got {type(weights).__name__}"
            )
        await self._between_updates("update_model", partial(self._load, weights))

    async def save(self, folder: PathName, *, weights: Weights = "all") -> Location:
        """Put a checkpoint in `folder` after the feeds made so far, and return its path.

        Later feeds wait only for the copy. A `Trainer` or a run can resume from it.

        Args:
            folder: Where to save.
            weights: "trainable" leaves out whatever is frozen and as it was when it was built.

        Raises:
            CheckpointError: If another run writes to `folder`, or some state cannot be saved.
        """
        outcome: Outcome = Election()
        check_weights(weights)
        path = locate(folder)
        await self._ask("save", lambda: self._saver.from_outside(path, weights, outcome))
        return await once_written(outcome)

    async def shutdown(self) -> None:
        """Finish the feeds already made, and end. Raises a failure that no caller has seen."""
        await self._leave(None)

    def set_exception_handler(
        self, handler: Callable[["Trainer", Exception], object] | None
    ) -> None:
        """Have `handler(trainer, error)`, plain or async, told of each failed update.

        With one, the trainer outlives a failure that comes before any weight has changed.

        Args:
            handler: The function, or None to have every failure end the trainer again.
        """
        if handler is not None and not (callable(handler) and accepts(handler, self, None)):
            raise TypeError(f"write the handler as `def handler(trainer, error)`; got {handler!r}")
        self._handler = handler

    def _copy(self, model: nn.Module) -> nn.Module:
        self._replicas.first.check_whole()
        try:
            return copy_model(model).model
        except CannotCopy as error:
            raise CannotCopy(
                f"get_model makes a copy of the model, and {error}. Keep that out of the model, or "
                "read ctx.model in a hook"
            ) from error

    async def _serve(self, rates: Rates, steps: list[int]) -> None:
        bus, supervisor = self._bus, self._bus.supervisor
        give_up_when(supervisor.out_of_patience)
        plugins = PluginSet(supervisor.claims, replicas=1, rank=0)
        await plugins.resolve(self._setup.plugins)
        await bus.start(plugins.members)
        alone, wake = Coordinator(Rank()), supervisor.changed.ring
        folders = Folders(supervisor, self._resume_from, writes=True)
        writer = Writer(bus, alone, folders)
        built = await build_replicas(self._setup, bus, alone, plugins, rates, steps, wake=wake)
        function = training_function(self._setup.recipe)
        replicas = self._replicas = await built[0].worker.thread.run(
            ReplicaSet, built, function, supervisor
        )
        parts: dict[str, Stateful] = {
            "plugins": plugins,
            "replicas": replicas,
            "loss": replicas.loss_state,
            "rate": rates,
        }
        collector = Collector(parts, [replicas], lambda: (replicas.step, 0, {}, *replicas.counts))
        await replicas.thread.run(resume, collector, replicas, None, alone, folders, supervisor)
        self._saver = Saver(collector, writer, replicas, bus, alone)
        looks = Looks(replicas, wake)
        self._own_server = Server(
            self._setup, supervisor, LocalWeights(replicas, looks, supervisor)
        )
        try:
            await replicas.emit(TrainerStarted)
            self._running.count_down()
            await self._serve_until_stopped(looks)
            supervisor.stop("shut down")
            if not supervisor.aborted:
                await replicas.emit(TrainerEnded)
                await writer.drain()
                await bus.catch_up()
        finally:
            if supervisor.failure is None:
                self._own_server.outdate()
            looks.close()

    async def _serve_until_stopped(self, looks: Looks) -> None:
        supervisor, requests = self._bus.supervisor, self._requests

        def is_over() -> bool:
            return supervisor.stopping or (self._closing and requests.is_empty)

        while not is_over():
            await supervisor.changed.until(lambda: requests or looks or is_over())
            if looks and not supervisor.stopping:
                await self._replicas.thread.run(looks.take)
            if requests and not supervisor.stopping:
                await requests.serve_one()

    def _server(self) -> Serving:
        if not self._running.is_open:
            raise StateError(f"serving needs a running trainer: {_START}")
        return self._own_server

    def _refuse_in_a_hook(self, call: str) -> None:
        if self._supervisor is not None:
            self._bus.hooks.refuse_inside(f"trainer.{call}()")

    def _load(self, weights: nn.Module | Mapping[str, Any], model: nn.Module) -> None:
        state = weights.state_dict() if isinstance(weights, nn.Module) else weights
        if faults := check_fits(model.state_dict(), state):
            raise ValueError(f"these weights are for another model: {'; '.join(faults)}")
        model.load_state_dict(state)
        self._replicas.revision += 1
        self._own_server.clear()

    async def _update(self, batches: tuple[Any, ...]) -> PostUpdate:
        replica, has_handler = self._replicas.first, self._handler is not None

        def update() -> None:
            staged = [replica.worker.device.stage(batch) for batch in batches]
            replica.look_again()
            replica.update(staged, epoch=1, may_be_undone=has_handler)
            replica.reports.settle()
            replica.worker.track.switch(None)

        try:
            await replica.worker.thread.run(update)
        except Exception as error:
            try:
                survivable = has_handler and await replica.worker.thread.run(replica.undo)
                await self._tell_handler(error)
            except Exception as second:
                self._bus.supervisor.fail(blame(second, "the trainer's exception handler"))
                raise second from error
            if not survivable:
                self._bus.supervisor.fail(error)
            raise
        self._bus.delivery.flush()
        assert replica.reports.last is not None
        return replica.reports.last

    async def _tell_handler(self, error: Exception) -> None:
        if self._handler is None:
            return
        self._handling = True
        try:
            with self._bus.hooks.holding_up():
                if is_async(self._handler):
                    outcome = self._handler(self, error)
                else:
                    outcome = await self._replicas.thread.run(self._handler, self, error)
                if isinstance(outcome, Awaitable):
                    await outcome
        finally:
            self._handling = False

    async def _between_updates(self, call: str, work: Callable[[nn.Module], T]) -> T:
        def on_thread() -> Awaitable[T]:
            return self._replicas.thread.run(work, self._replicas.first.model)

        if self._handling and self._bus.hooks.inside:  # The handler may roll the weights back.
            return await on_thread()
        return await self._ask(call, on_thread)

    async def _ask(
        self, call: str, work: Callable[[], Awaitable[T]], ready: Callable[[], bool] = lambda: True
    ) -> T:
        supervisor = self._supervisor
        if supervisor is None:
            raise StateError(f"{call} needs a running trainer: {_START}")
        self._bus.hooks.refuse_inside(f"trainer.{call}()")
        try:
            if self._closing or supervisor.stopping:
                raise _refusal(self._bus.supervisor)
            return await self._requests.ask(work, ready)
        except Exception as error:
            supervisor.reported |= error is supervisor.failure
            raise

    async def _leave(self, error: BaseException | None) -> None:
        if self._supervisor is None:
            self._closing = True
            self._running.fail(StateError("the trainer was shut down before it started"))
            return
        self._bus.hooks.refuse_inside("trainer.shutdown()")
        self._closing = True
        self._supervisor.changed.ring()
        await self._supervisor.leave(error)

    def _refuse_callers(self) -> None:
        self._running.fail(_refusal(self._bus.supervisor))
        self._requests.close(partial(_refusal, self._bus.supervisor))


def _refusal(supervisor: Supervisor) -> BaseException:
    why = supervisor.stop_message if supervisor.stopping else "shut down"
    return supervisor.failure or StateError(f"the trainer has ended ({why}); make a new one")
