"""The handle on a live run."""

from typing import Any, Literal, TypeVar, overload

from ..errors import StateError, check_count
from ..events.mailbox import EventStream
from ..events.plugin import check_kinds
from ..events.types import PostUpdate
from .loop import RunLoop
from .result import Result

E = TypeVar("E")

State = Literal["running", "paused", "stopping", "finished", "stopped", "failed"]


class Run:
    """Made by `Orchestrator.open_run`. Cancelling one of its calls affects that caller alone."""

    def __init__(self, loop: RunLoop) -> None:
        self._loop = loop
        self._supervisor = loop.supervisor

    @property
    def step(self) -> int:
        """How many updates replica 0 has made."""
        return self._loop.step

    @property
    def state(self) -> State:
        loop, supervisor = self._loop, self._supervisor
        if supervisor.failure is not None:
            return "failed"
        if supervisor.ended:
            return "finished" if loop.finished else "stopped"
        if supervisor.stopping:
            return "stopping"
        at_rest = (loop.parked or not loop.begun) and not loop.ending
        return "paused" if loop.paused and at_rest else "running"

    @overload
    def events(self, kind: type[E], /) -> EventStream[E]: ...
    @overload
    def events(self, *kinds: type) -> EventStream[Any]: ...
    def events(self, *kinds: type) -> EventStream[Any]:
        """Subscribe now to events of these types, or to all. Iterate with `async for`."""
        kinds = kinds or (object,)
        check_kinds(kinds, "run.events(PostUpdate, ValidationEnded)")
        return self._loop.bus.subscribe(kinds)

    async def wait_for_step(self, step: int) -> None:
        """Wait until `self.step` is at least `step`. StateError if the run ends short of it."""
        check_count("step", step, least=0)
        self._loop.bus.hooks.refuse_inside("run.wait_for_step()")
        updates = self.events(PostUpdate)
        while self.step < step:
            if await anext(updates, None) is None and self.step < step:
                raise StateError(f"the run ended at step {self.step}, before step {step}")

    async def pause(self) -> None:
        """Return once every replica rests at the highest step begun, or the run has ended."""
        loop = self._loop
        loop.bus.hooks.refuse_inside("run.pause()")
        loop.paused = True
        loop.interrupt()
        await self._supervisor.until(lambda: (loop.parked and not loop.ending) or not loop.paused)

    async def resume(self) -> None:
        self._loop.bus.hooks.refuse_inside("run.resume()")
        self._loop.paused = False
        self._supervisor.changed.ring()
        if self._supervisor.failure is not None:
            raise self._supervisor.failure

    def stop(self, message: str = "stop was called") -> None:
        """Ask the run to end at the highest update begun. Any thread may call this."""
        self._supervisor.stop(message)

    async def wait(self) -> Result:
        """Wait for the end, and return the result or raise the failure."""
        supervisor = self._supervisor
        self._loop.bus.hooks.refuse_inside("run.wait()")
        await supervisor.changed.until(lambda: supervisor.ended)
        if supervisor.failure is not None:
            supervisor.reported = True
            raise supervisor.failure
        return self._loop.result()
