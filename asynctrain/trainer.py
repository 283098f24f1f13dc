"""One replica that is fed by hand."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

from torch import nn

from .data.source import Source
from .distributed.rendezvous import Rank
from .engine.plan import Plan
from .engine.restoring import edit
from .engine.session import Session
from .errors import Over, StateError, accepts, blame, is_async
from .events.context import Context
from .events.plugin_set import PluginEntry
from .events.types import PostUpdate
from .models.base import Weights, check_weights
from .models.borrowing import showing
from .models.copying import copy_model, needing_a_copy
from .models.members import check_fits
from .runtime.claims import refuse_if_claimed
from .runtime.devices import DeviceName, check_devices
from .runtime.executor import run_once
from .runtime.supervisor import GRACE
from .serving.served import Served
from .serving.server import Serving
from .signals import Latch
from .storage import Location, PathName, locate
from .training.recipe import Recipe, Setup, optimizer_names, steps_by_epoch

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

    _session: Session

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
        self._plan = Plan(Rank(), Source(None, "training"), None, None, None, 1, 0, resume_from)
        self._setup = Setup(recipe, check_devices(device, 1), threads, plugins, seed, grace)
        if any(steps_by_epoch(recipe, name) for name in optimizer_names(recipe)):
            raise ValueError(
                'a Trainer has no epochs, so scheduler_interval="epoch" would never step. Leave it '
                "out, or use an Orchestrator"
            )
        self._running = Latch()
        self._has_started = self._closing = False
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
        return self._running.is_open and not (self._closing or self._session.supervisor.stopping)

    @property
    def step(self) -> int:
        """How many updates it has made, skipped ones included."""
        return self._session.replicas.step if self._running.is_open else 0

    async def start(self) -> None:
        """Build the model and start the plugins. Returns once it is running.

        Raises:
            StateError: If it has been started before.
        """
        if self._has_started or self._closing:
            raise StateError("a Trainer starts only once; make a new Trainer(recipe)")
        self._session, self._has_started = Session(self._setup, self._plan, is_fed=True), True
        self._session.supervisor.defer(self._refuse_callers)
        self._session.supervisor.start(self._serve)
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
        with self._asking("feed") as session:
            update = partial(self._update, batches)
            return await session.ask(update, lambda: not session.replicas.first.awaited)

    async def drain(self) -> None:
        """Wait for the feeds that were made before this call."""
        with self._asking("drain") as session:
            await session.ask(session.bus.catch_up)

    async def get_model(self) -> nn.Module:
        """A copy of the model, taken between updates. It also works after `shutdown`.

        Raises:
            TypeError: If the model cannot be copied. The message says why.
            StateError: If the update function has failed half-way, and left no step's weights.
        """
        if self._running.is_open and not self.is_running and not self._session.bus.hooks.inside:
            await self._session.supervisor.changed.until(lambda: self._session.supervisor.ended)
            refuse_if_claimed(self._session.replicas.first.model)
            return await run_once(self._copy, self._session.replicas.first.model)

        def copy() -> Awaitable[nn.Module]:
            replicas = self._session.replicas
            return replicas.thread.run(self._copy, replicas.first.model)

        return await self._between_updates("get_model", copy)

    async def update_model(self, weights: nn.Module | Mapping[str, Any]) -> None:
        """Load a module's weights, or a state dict, between updates. The optimizer is kept.

        It counts as an edit, so plugins get `Revised`.

        Raises:
            ValueError: If they are for another model. No weight has changed then.
        """
        if not isinstance(weights, nn.Module | Mapping):
            raise TypeError(
                f"update_model takes a module or its state_dict(); got {type(weights).__name__}"
            )

        def load(ctx: Context) -> None:
            state = weights.state_dict() if isinstance(weights, nn.Module) else weights
            if faults := check_fits(ctx.model.state_dict(), state):
                raise ValueError(f"these weights are for another model: {'; '.join(faults)}")
            ctx.model.load_state_dict(state)

        call = "update_model"
        await self._between_updates(call, lambda: edit(self._session, load, f"trainer.{call}"))

    async def save(self, folder: PathName, *, weights: Weights = "all") -> Location:
        """Put a checkpoint in `folder` after the feeds made so far, and return its path.

        Later feeds wait only for the copy. A `Trainer` or a run can resume from it.

        Args:
            folder: Where to save.
            weights: "trainable" leaves out whatever is frozen and as it was when it was built.

        Raises:
            CheckpointError: If another run writes to `folder`, or some state cannot be saved.
        """
        check_weights(weights)
        path = locate(folder)
        with self._asking("save") as session:
            return await session.save(path, weights)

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
        self._session.replicas.first.check_whole()
        fix = "Keep that out of the model, or read ctx.model in a hook"
        shown = self._session.replicas.first.shown()
        with needing_a_copy("get_model makes a copy of the model", fix), showing(model, shown):
            return copy_model(model).model

    async def _serve(self) -> None:
        session = self._session
        await session.build()
        try:
            await session.start_the_replicas()
            self._running.count_down()
            is_shut_down = await session.rest(
                lambda: self._closing and not session.requests.waiting, ending=True
            )
            session.supervisor.stop("shut down")
            await session.end_the_replicas("finished" if is_shut_down else "stopped")
            await session.writer.drain()
            await session.bus.catch_up()
        except Exception as error:
            session.supervisor.fail(error)
        finally:
            session.close()

    def _server(self) -> Serving:
        if not self._running.is_open:
            raise StateError(f"serving needs a running trainer: {_START}")
        return self._session.serving

    def _refuse_in_a_hook(self, call: str) -> None:
        if self._has_started:
            self._session.bus.hooks.refuse_inside(f"trainer.{call}()")

    async def _update(self, batches: tuple[Any, ...]) -> PostUpdate:
        replica, has_handler = self._session.replicas.first, self._handler is not None

        def update() -> None:
            staged = [replica.device.stage(batch) for batch in batches]
            replica.gradients.refresh()
            replica.update(staged, epoch=1, may_be_undone=has_handler)
            replica.reports.settle()
            replica.track.switch(None)

        try:
            await replica.thread.run(update)
        except Exception as error:
            try:
                survivable = has_handler and await replica.thread.run(replica.undo)
                await self._tell_handler(error)
            except Exception as second:
                self._session.supervisor.fail(blame(second, "the trainer's exception handler"))
                raise second from error
            if not survivable:
                self._session.supervisor.fail(error)
            raise
        self._session.bus.delivery.flush()
        assert replica.reports.last is not None
        return replica.reports.last

    async def _tell_handler(self, error: Exception) -> None:
        if self._handler is None:
            return
        self._handling = True
        try:
            with self._session.bus.hooks.holding_up():
                if is_async(self._handler):
                    outcome = self._handler(self, error)
                else:
                    outcome = await self._session.replicas.thread.run(self._handler, self, error)
                if isinstance(outcome, Awaitable):
                    await outcome
        finally:
            self._handling = False

    async def _between_updates(self, call: str, work: Callable[[], Awaitable[T]]) -> T:
        if self._handling and self._session.bus.hooks.inside:  # It may roll the weights back.
            return await work()
        with self._asking(call) as session:
            return await session.ask(work)

    @contextmanager
    def _asking(self, call: str) -> Iterator[Session]:
        if not self._has_started:
            raise StateError(f"{call} needs a running trainer: {_START}")
        self._refuse_in_a_hook(call)
        supervisor = self._session.supervisor
        try:
            with suppress(Over):
                if not (self._closing or supervisor.stopping):
                    yield self._session
                    return
            supervisor.raise_the_failure()
            raise self._refusal()
        except Exception as error:
            supervisor.reported |= error is supervisor.failure
            raise

    async def _leave(self, error: BaseException | None) -> None:
        self._refuse_in_a_hook("shutdown")
        self._closing = True
        if self._has_started:
            self._session.supervisor.changed.ring()
            await self._session.supervisor.leave(error)
        else:
            self._running.fail(StateError("the trainer was shut down before it started"))

    def _refuse_callers(self) -> None:
        self._running.fail(self._refusal())
        self._session.requests.close()

    def _refusal(self) -> BaseException:
        supervisor = self._session.supervisor
        why = supervisor.stop_message if supervisor.stopping else "shut down"
        return supervisor.failure or StateError(f"the trainer has ended ({why}); make a new one")
