"""The phases of a run, and what its owner can ask of it once it is ready."""

from collections import deque
from collections.abc import Callable
from enum import IntEnum, auto
from typing import Protocol

from ..events.context import Context
from ..models.base import Weights
from ..runtime.supervisor import Supervisor
from ..serving.server import Serving
from ..storage import Location
from .result import Result


class Phase(IntEnum):
    """A run goes through these in order. One that fails stays in the phase where it failed."""

    BUILDING = auto()
    """The plugins and replicas are being built, and a checkpoint is being read."""
    READY = auto()
    """The owner is being given its handle."""
    STARTING = auto()
    TRAINING = auto()
    ENDING = auto()
    """No update will follow. The last hooks, scores and saves are under way."""
    OVER = auto()
    """The result can be had, though observers and lifespans may still be winding up."""


class Controls(Protocol):
    """What a `Run` steers. The async methods raise `Over` once they can no longer be served."""

    @property
    def step(self) -> int: ...

    @property
    def revision(self) -> int: ...

    @property
    def serving(self) -> Serving: ...

    @property
    def is_paused(self) -> bool: ...

    def result(self) -> Result: ...

    async def pause(self) -> None: ...

    def resume(self) -> None: ...

    async def set_learning_rate(self, lr: float, optimizer: str | None) -> None: ...

    async def save(self, folder: Location, weights: Weights) -> Location: ...

    async def edit(self, function: Callable[[Context], object]) -> None: ...

    async def restore(self, path: Location) -> None: ...


class Lifecycle:
    """Where a run is. Whether it has been asked to end early is its supervisor's to know."""

    def __init__(self, grace: float, paused: bool) -> None:
        self.supervisor = Supervisor(grace)
        self.supervisor.pausing = paused
        self.phase = Phase.BUILDING
        self.is_finished = False
        """Whether it has done all that it was asked to."""
        self._controls: deque[Controls] = deque()

    def enter(self, phase: Phase) -> None:
        if phase > self.phase:
            self.phase = phase
            self.supervisor.changed.ring()

    async def hand_over(self, controls: Controls) -> None:
        """Let the owner's block begin first, so that what it subscribes to misses nothing."""
        self._controls.append(controls)
        self.enter(Phase.READY)
        supervisor = self.supervisor
        await supervisor.changed.until(lambda: self.phase > Phase.READY or supervisor.stopping)

    async def take_over(self) -> Controls | None:
        """For the owner: the controls, or None if the run has ended before it was ready.

        The owner then lets the run go on, by entering the phase STARTING.
        """
        try:
            await self.supervisor.changed.until(lambda: self._controls or self.supervisor.ended)
            return self._controls[0] if self._controls else None
        finally:
            # The controls refer back to this, so they are not kept, even if they come later.
            self._controls = deque(maxlen=0)
