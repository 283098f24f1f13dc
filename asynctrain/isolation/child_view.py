"""The run in the child, as the host sees it."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ..engine.lifecycle import Lifecycle, Phase
from ..engine.result import Result
from ..errors import Over, StateError, check_rate
from ..runtime.children.connection import Connection, ConnectionEnded
from ..runtime.claims import refuse_if_claimed
from ..runtime.executor import run_once
from ..serving.looks import Live, Look
from ..training.rate import NO_OPTIMIZER
from ..training.recipe import Name, check_name
from .messages import Outcome, Status

T = TypeVar("T")


class ChildView:
    """What the host knows of the run in the child, and what its plugins can ask of that."""

    def __init__(self, life: Lifecycle) -> None:
        self._life, self._supervisor = life, life.supervisor
        self.step, self.revision, self.is_paused = 0, 0, life.supervisor.pausing
        self.result: Result | None = None
        self.rates: Mapping[Name, float] = {}
        self.resumed_plugins: dict[str, Any] | None = None
        """Set when it is ready."""
        self.connection: Connection | None = None
        """Set once the host has taken that up, so that it may be told things."""
        self.outcome: Outcome | None = None
        self.is_gone = self.has_said_run_ended = False

    @property
    def is_over(self) -> bool:
        return self.outcome is not None or self.is_gone

    def current(self) -> Mapping[Name, float]:
        if self.connection is None:
            raise StateError(NO_OPTIMIZER)
        return self.rates

    def set(self, lr: float, optimizer: Name) -> None:
        check_name(optimizer, self.current())
        self.tell("rate", check_rate(lr), optimizer)

    def note(self, status: Status) -> None:
        step, revision, self.rates, stop = status
        self.step, self.revision = max(self.step, step), max(self.revision, revision)
        if stop is not None and not self._supervisor.stopping:
            self._supervisor.stop(stop)

    async def serve(self, name: str, *args: object) -> Any:
        """Have its server do that, or raise Over once the host has what it has left."""
        supervisor = self._supervisor
        if self.connection is not None and not (self.is_over or supervisor.aborted):
            try:
                answer, status = await self.connection.ask("serve", name, *args)
            except (ConnectionEnded, Over):
                pass
            else:
                self.note(status)
                return answer
        await supervisor.changed.until(lambda: self._life.phase is Phase.OVER or supervisor.ended)
        raise Over

    async def look(self, look: Look[T]) -> T:
        """At the model that it has left."""
        if self._supervisor.failure is not None:
            raise self._supervisor.failure
        if self.result is None or self.outcome is None:
            raise StateError("the run was cancelled before its model was built")
        if self.outcome.torn is not None:
            raise StateError(self.outcome.torn)
        if self._supervisor.ended:
            refuse_if_claimed(self.result.model)
        return await run_once(look, Live(self.result.model, self.step, self.revision))

    def tell(self, name: str, *args: object) -> None:
        if self.connection is not None:
            self.connection.tell(name, *args)
