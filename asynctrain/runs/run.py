"""The handle on a live run."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

from torch import nn

from ..errors import StateError, check_count, check_rate
from ..events.mailbox import EventStream
from ..events.plugin import check_kinds
from ..events.types import PostUpdate
from ..runtime.claims import refuse_if_claimed
from ..runtime.executor import run_once
from .checkpoints.manifest import PathName
from .engine import Engine, Over
from .result import Result
from .serving import Prediction, Serving, Snapshot

T = TypeVar("T")

State = Literal["running", "paused", "stopping", "finished", "stopped", "failed"]


class Run:
    """Made by `Orchestrator.open_run`. Cancelling one of its calls affects that caller alone."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._supervisor = engine.supervisor
        self._afterwards = Serving(
            engine.setup, engine.supervisor, partial(_with_final_model, engine), run_once
        )

    @property
    def step(self) -> int:
        """How many updates replica 0 has made."""
        return self._engine.step

    @property
    def state(self) -> State:
        engine, supervisor = self._engine, self._supervisor
        if supervisor.failure is not None:
            return "failed"
        if supervisor.ended:
            return "finished" if engine.finished else "stopped"
        if supervisor.stopping:
            return "stopping"
        return "paused" if engine.is_paused else "running"

    @overload
    def events(self, kind: type[T], /) -> EventStream[T]: ...
    @overload
    def events(self, *kinds: type) -> EventStream[Any]: ...
    def events(self, *kinds: type) -> EventStream[Any]:
        """Subscribe now to events of these types, or to all. Iterate with `async for`."""
        kinds = kinds or (object,)
        check_kinds(kinds, "run.events(PostUpdate, ValidationEnded)")
        return self._engine.bus.mail.subscribe(kinds)

    async def wait_for_step(self, step: int) -> None:
        """Wait until `self.step` is at least `step`. StateError if the run ends short of it."""
        check_count("step", step, least=0)
        self._engine.bus.hooks.refuse_inside("run.wait_for_step()")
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
            await self._engine.pause()

    async def resume(self) -> None:
        self._check("resume")
        self._engine.resume()

    async def set_learning_rate(self, lr: float) -> None:
        """Scale the schedule so that the first group gets `lr` now. Groups keep their ratio."""
        rate = check_rate(lr)
        await self._control("set_learning_rate", lambda: self._engine.set_learning_rate(rate))

    async def save(self, folder: PathName) -> Path:
        """Put a checkpoint in `folder`, and return its path once it is on disk.

        Training waits only for the copy. If the write fails, this raises and the run goes on.
        """
        return await self._control("save", lambda: self._engine.save(Path(folder).absolute()))

    async def snapshot(self, *, max_lag: int = 0) -> Snapshot:
        """A copy of the model that is at most `max_lag` updates older than this call."""
        lag = check_count("max_lag", max_lag, least=0)
        return await self._control(
            "snapshot", lambda: self._engine.snapshot(lag), lambda: self._afterwards.snapshot(0)
        )

    async def predict(self, inputs: Any, *, max_lag: int = 0) -> Prediction:
        """Call such a snapshot, off the loop. A tuple goes by position, a mapping by keyword."""
        lag = check_count("max_lag", max_lag, least=0)
        return await self._control(
            "predict",
            lambda: self._engine.predict(inputs, lag),
            lambda: self._afterwards.predict(inputs, 0),
        )

    def stop(self, message: str = "stop was called") -> None:
        """Ask the run to end at the highest update begun. Any thread may call this."""
        self._supervisor.stop(message)

    async def wait(self) -> Result:
        """Wait for the end, and return the result or raise the failure."""
        supervisor = self._supervisor
        self._engine.bus.hooks.refuse_inside("run.wait()")
        await supervisor.changed.until(lambda: supervisor.ended)
        if supervisor.failure is not None:
            supervisor.reported = True
            raise supervisor.failure
        return self._engine.result()

    def _check(self, call: str) -> None:
        self._engine.bus.hooks.refuse_inside(f"run.{call}()")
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
            if not self._engine.is_final:
                return await live()
        if afterwards is not None:
            await self._supervisor.until(lambda: self._engine.is_final)
        self._check(call)
        if afterwards is None:
            raise StateError(
                f"run.{call}() came too late: training is over. A Checkpointer saves at the end, "
                "and resume_from= goes on from there"
            )
        return await afterwards()


async def _with_final_model(engine: Engine, function: Callable[[nn.Module, int], Any]) -> Any:
    result = engine.result()
    if engine.supervisor.ended:
        refuse_if_claimed(result.model)
    return await run_once(function, result.model, result.steps)
