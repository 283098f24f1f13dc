"""The handle on a live run."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from .engine.lifecycle import Phase, Result
from .engine.session import Session
from .errors import Over, StateError, check_count, check_positive, is_plain
from .events.context import Context
from .events.delivery import EventStream
from .events.plugin import check_kinds
from .events.types import PostUpdate
from .models.base import Weights, check_weights
from .serving.served import Handle
from .serving.server import Serving
from .storage import Location, PathName, locate

if TYPE_CHECKING:
    from .isolation.host import IsolatedRun

T = TypeVar("T")

State = Literal["running", "paused", "stopping", "finished", "stopped", "failed"]


class Run(Handle):
    """Made by `Orchestrator.open_run`. Cancelling one of its calls affects that caller alone.

    Its async methods raise the run's failure if it has failed, except that the last whole snapshot
    is still served. They raise `StateError` inside a hook, where they would wait for the training
    that is waiting for the hook.
    """

    def __init__(self, session: "Session | IsolatedRun") -> None:
        self._session, self._supervisor, self._bus = session, session.supervisor, session.bus

    def __repr__(self) -> str:
        numbers = "".join(f", {name}={value:.4g}" for name, value in self.metrics.items())
        return f"<Run {self.state} at step {self.step}{numbers}>"

    @property
    def metrics(self) -> dict[str, float]:
        """The newest numbers, under such names as "train/loss" and "validation/accuracy"."""
        return self._session.metrics()

    @property
    def step(self) -> int:
        """How many updates replica 0 has made."""
        return self._session.position()[0]

    @property
    def revision(self) -> int:
        """How many edits and restores there have been, each of which gave a step other weights."""
        return self._session.position()[1]

    @property
    def state(self) -> State:
        """One of "running", "paused", "stopping", "finished", "stopped" and "failed"."""
        supervisor = self._supervisor
        if supervisor.failure is not None:
            return "failed"
        if supervisor.ended:
            return "finished" if self._session.is_finished else "stopped"
        if supervisor.stopping:
            return "stopping"
        return "paused" if self._session.is_paused() else "running"

    @overload
    def events(self, kind: type[T], /) -> EventStream[T]: ...
    @overload
    def events(self, *kinds: type) -> EventStream[Any]: ...
    def events(self, *kinds: type) -> EventStream[Any]:
        """Subscribe now to events of these types, or to all. Iterate with `async for`.

        Args:
            *kinds: Event types, such as `PostUpdate`.

        Returns:
            An async iterator that ends with the run, or raises its failure. If it is read too
            slowly, it loses update events, and training does not wait.
        """
        kinds = kinds or (object,)
        check_kinds(kinds, "run.events(PostUpdate, ValidationEnded)")
        return self._bus.delivery.subscribe(kinds)

    async def wait_for_step(self, step: int) -> None:
        """Wait until `self.step` is at least `step`.

        Raises:
            StateError: If the run ends short of that step.
        """
        check_count("step", step, least=0)
        self._bus.hooks.refuse_inside("run.wait_for_step()")
        updates = self.events(PostUpdate)
        try:
            while self.step < step:
                if await anext(updates, None) is None and self.step < step:
                    raise StateError(f"the run ended at step {self.step}, before step {step}")
        finally:
            await updates.aclose()

    async def pause(self) -> None:
        """Return once every replica rests at the highest step begun, or the run has ended."""
        self._check("pause")
        with suppress(Over):
            await self._session.pause()

    async def resume(self) -> None:
        """Let a paused run go on. It does nothing to a run that is not paused."""
        self._check("resume")
        self._session.resume()

    async def set_learning_rate(self, lr: float, *, optimizer: str | None = None) -> None:
        """Scale the schedule so that the first group gets `lr` now. Groups keep their ratio.

        Args:
            lr: The new rate, which may be 0.
            optimizer: The name of the one to change. By default all are, and keep their ratios.

        Raises:
            StateError: If training is over, or the scheduled rate is 0 at this step.
            ValueError: If the recipe has no optimizer of that name.
        """
        rate = check_positive("lr", lr, or_zero=True)
        await self._control(
            "set_learning_rate", lambda: self._session.set_learning_rate(rate, optimizer)
        )

    async def save(self, folder: PathName, *, weights: Weights = "all") -> Location:
        """Put a checkpoint in `folder`, and return its path once it is on disk.

        Training waits only for the copy. If the write fails, this raises and the run goes on.

        Args:
            folder: Where to save.
            weights: "trainable" leaves out whatever is frozen and as it was when it was built.

        Raises:
            CheckpointError: If another run writes to `folder`, or some state cannot be saved.
            StateError: If training is over.
        """
        check_weights(weights)
        return await self._control("save", lambda: self._session.save(locate(folder), weights))

    async def edit(self, function: Callable[[Context], object]) -> None:
        """Call `function(ctx)` for each replica, on its thread, between two updates.

        It may change the weights, replace layers, and add parameter groups. Each replica draws the
        same random numbers in it. No snapshot from before the edit is served afterwards.

        Args:
            function: A plain function of a `Context`, as a hook on a replica's event gets.

        Raises:
            StateError: If training is over, or the run has `distributed=True`.
            Exception: Whatever the function raised. The edit is undone, and the run goes on.
        """
        if not is_plain(function, 1):
            raise TypeError(f"edit takes a plain function `def edit(ctx)`; got {function!r}")
        await self._control("edit", lambda: self._session.edit(function))

    async def restore(self, checkpoint: PathName) -> None:
        """Take the weights and the optimizer's state back. `step`, the schedule and the data go on.

        With a `Checkpointer`, the result is on disk when this returns.

        Args:
            checkpoint: A checkpoint, or a folder of them. One that holds the weights alone clears
                the optimizer's state.

        Raises:
            CheckpointError: If it is absent, damaged or another model's. Nothing has changed then.
            StateError: If training is over, or the run has `distributed=True` or a `RemoteServer`.
        """
        path = locate(checkpoint)
        await self._control("restore", lambda: self._session.restore(path))

    def stop(self, message: str = "stop was called") -> None:
        """Ask the run to end at the highest update begun. Any thread may call this.

        Args:
            message: Becomes the result's `message`.
        """
        self._supervisor.stop(message)

    async def wait(self) -> Result:
        """Wait for the end, and return the result or raise the failure."""
        supervisor = self._supervisor
        self._bus.hooks.refuse_inside("run.wait()")
        await supervisor.changed.until(lambda: supervisor.ended)
        supervisor.reported |= supervisor.failure is not None
        supervisor.raise_the_failure()
        return self._session.result()

    def _server(self) -> Serving:
        return self._session.serving

    def _refuse_in_a_hook(self, call: str) -> None:
        self._bus.hooks.refuse_inside(f"run.{call}()")

    def _check(self, call: str) -> None:
        self._refuse_in_a_hook(call)
        self._supervisor.raise_the_failure()

    async def _control(self, call: str, live: Callable[[], Awaitable[T]]) -> T:
        self._check(call)
        with suppress(Over):
            if self._session.phase < Phase.OVER:
                return await live()
        self._check(call)
        raise StateError(
            f"run.{call}() came too late: training is over. A Checkpointer saves at the end, "
            "and resume_from= goes on from there"
        )
