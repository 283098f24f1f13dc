"""The handle on a live run."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

from torch import nn

from .checkpoints.manifest import PathName
from .engine.lifecycle import Controls, Lifecycle, Over, Phase
from .engine.result import Result
from .errors import StateError, check_count, check_rate
from .events.bus import Bus
from .events.plugin import check_kinds
from .events.queues import EventStream
from .events.types import PostUpdate
from .runtime.claims import refuse_if_claimed
from .runtime.executor import run_once
from .serving.server import Prediction, Server, Snapshot
from .training.setup import Setup

T = TypeVar("T")

State = Literal["running", "paused", "stopping", "finished", "stopped", "failed"]


class Run:
    """Made by `Orchestrator.open_run`. Cancelling one of its calls affects that caller alone.

    Its async methods raise the run's failure if it has failed. They raise `StateError` inside a
    hook, where they would wait for the training that is waiting for the hook.
    """

    def __init__(self, setup: Setup, life: Lifecycle, controls: Controls, bus: Bus) -> None:
        self._life, self._supervisor, self._controls, self._bus = (
            life,
            life.supervisor,
            controls,
            bus,
        )
        with_the_model = partial(_with_the_final_model, life, controls)
        self._afterwards = Server(setup, life.supervisor, with_the_model, run_once)

    @property
    def step(self) -> int:
        """How many updates replica 0 has made."""
        return self._controls.step

    @property
    def state(self) -> State:
        """One of "running", "paused", "stopping", "finished", "stopped" and "failed"."""
        supervisor = self._supervisor
        if supervisor.failure is not None:
            return "failed"
        if supervisor.ended:
            return "finished" if self._life.is_finished else "stopped"
        if supervisor.stopping:
            return "stopping"
        return "paused" if self._controls.is_paused else "running"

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
            await self._controls.pause()

    async def resume(self) -> None:
        """Let a paused run go on. It does nothing to a run that is not paused."""
        self._check("resume")
        self._controls.resume()

    async def set_learning_rate(self, lr: float, *, optimizer: str | None = None) -> None:
        """Scale the schedule so that the first group gets `lr` now. Groups keep their ratio.

        Args:
            lr: The new rate, which may be 0.
            optimizer: The name of the one to change. By default all are, and keep their ratios.

        Raises:
            StateError: If training is over, or the scheduled rate is 0 at this step.
            ValueError: If the recipe has no optimizer of that name.
        """
        rate = check_rate(lr)
        await self._control(
            "set_learning_rate", lambda: self._controls.set_learning_rate(rate, optimizer)
        )

    async def save(self, folder: PathName) -> Path:
        """Put a checkpoint in `folder`, and return its path once it is on disk.

        Training waits only for the copy. If the write fails, this raises and the run goes on.

        Raises:
            CheckpointError: If another run writes to `folder`, or some state cannot be saved.
            StateError: If training is over.
        """
        return await self._control("save", lambda: self._controls.save(Path(folder).absolute()))

    async def snapshot(self, *, max_lag: int = 0) -> Snapshot:
        """A copy of the model that is at most `max_lag` updates older than this call.

        Args:
            max_lag: A snapshot that is no older than this is reused, which costs nothing.

        Raises:
            TypeError: If the model cannot be copied. The message says why.
        """
        lag = check_count("max_lag", max_lag, least=0)
        return await self._control(
            "snapshot", lambda: self._controls.snapshot(lag), lambda: self._afterwards.snapshot(0)
        )

    async def predict(self, inputs: Any, *, max_lag: int = 0) -> Prediction:
        """Call such a snapshot, off the loop. A tuple goes by position, a mapping by keyword.

        Args:
            inputs: What the model is called with. Its tensors are moved to the model's device.
            max_lag: How many updates older than this call the weights may be.

        Returns:
            The model's output, and the step whose weights it had.

        Raises:
            Exception: Whatever the model raised. The run goes on.
        """
        lag = check_count("max_lag", max_lag, least=0)
        return await self._control(
            "predict",
            lambda: self._controls.predict(inputs, lag),
            lambda: self._afterwards.predict(inputs, 0),
        )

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
        if supervisor.failure is not None:
            supervisor.reported = True
            raise supervisor.failure
        return self._controls.result()

    def _check(self, call: str) -> None:
        self._bus.hooks.refuse_inside(f"run.{call}()")
        if self._supervisor.failure is not None:
            raise self._supervisor.failure

    async def _control(
        self,
        call: str,
        live: Callable[[], Awaitable[T]],
        afterwards: Callable[[], Awaitable[T]] | None = None,
    ) -> T:
        self._check(call)
        with suppress(Over):
            if self._life.phase < Phase.OVER:
                return await live()
        if afterwards is not None:
            await self._supervisor.until(lambda: self._life.phase is Phase.OVER)
        self._check(call)
        if afterwards is None:
            raise StateError(
                f"run.{call}() came too late: training is over. A Checkpointer saves at the end, "
                "and resume_from= goes on from there"
            )
        return await afterwards()


async def _with_the_final_model(
    life: Lifecycle, controls: Controls, function: Callable[[nn.Module, int], Any]
) -> Any:
    result = controls.result()
    controls.check_whole()
    if life.supervisor.ended:
        refuse_if_claimed(result.model)
    return await run_once(function, result.model, result.steps)
