"""What a `Run` is a handle on: a run in this process, or one in a child."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from ..errors import StateError
from ..events.bus import Bus
from ..runtime.supervisor import Supervisor
from .plan import Plan, Setup
from .result import Result
from .serving import Prediction, Snapshot


class Over(StateError):
    """Training is over, so the request came too late."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args or ["the run has ended, or is ending"])


class Engine(ABC):
    """The async controls raise `Over` once they can no longer be served."""

    def __init__(self, setup: Setup, plan: Plan, paused: bool) -> None:
        self.setup = setup
        self.plan = plan
        self.supervisor = Supervisor(setup.grace)
        self.bus = Bus(self.supervisor, len(setup.devices), setup.seat)
        self.team = self.bus.team
        self.supervisor.pausing = paused
        self.ready = False
        self.released = False
        self.finished = False
        self.is_final = False
        """Whether `result` can be had, though observers and lifespans may still be winding up."""

    async def hand_over(self) -> None:
        """Let the owner's block begin first, so that what it subscribes to misses nothing."""
        self.ready = True
        self.supervisor.changed.ring()
        await self.supervisor.changed.until(lambda: self.released or self.supervisor.stopping)

    def release(self) -> None:
        self.released = True
        self.supervisor.changed.ring()

    @property
    @abstractmethod
    def step(self) -> int: ...

    @property
    @abstractmethod
    def is_paused(self) -> bool: ...

    @abstractmethod
    async def run(self) -> None: ...

    @abstractmethod
    def result(self) -> Result: ...

    @abstractmethod
    async def pause(self) -> None: ...

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    async def set_learning_rate(self, lr: float) -> None: ...

    @abstractmethod
    async def save(self, folder: Path) -> Path: ...

    @abstractmethod
    async def snapshot(self, max_lag: int) -> Snapshot: ...

    @abstractmethod
    async def predict(self, inputs: Any, max_lag: int) -> Prediction: ...
