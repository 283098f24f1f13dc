"""Looks at replica 0's model, which its thread takes in between two updates without parking."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from torch import nn

from ..errors import Over
from ..signals import Election
from ..training.replica_set import ReplicaSet

T = TypeVar("T")


class Live(NamedTuple):
    """A model that nothing else is using for the moment, and which weights it has."""

    model: nn.Module
    step: int
    revision: int


Look: TypeAlias = Callable[[Live], T]


class _Request(NamedTuple):
    look: Look[Any]
    answer: Election[Any]
    step: int
    """It is not taken before this step."""


class Looks:
    """`wake` has replica 0 look at `waiting` soon, whether it is idle or parked."""

    def __init__(self, replicas: ReplicaSet, wake: Callable[[], None]) -> None:
        self.waiting: dict[_Request, None] = {}
        """In order. Both threads change it, each time by one atomic operation."""
        self._replicas, self._wake = replicas, wake
        self._is_closed = False

    def __bool__(self) -> bool:
        """Whether one can be taken now."""
        return bool(self._due(self._replicas.step)) and self._replicas.is_model_at_hand()

    async def ask(self, look: Look[T], step: int = 0) -> T:
        """A cancelled look is withdrawn if it has not begun. Raises Over once training is over."""
        if self._is_closed:
            raise Over
        answer: Election[T] = Election()
        self.waiting[entry := _Request(look, answer, step)] = None
        self._wake()
        try:
            return await answer.wait()
        finally:
            self.waiting.pop(entry, None)

    def take(self) -> None:
        """Take those that are waiting now, on replica 0's thread. Each error goes to its caller."""
        replicas = self._replicas
        with replicas.track.doing(None):
            for look, answer, _ in self._pop(replicas.step):
                try:
                    result = look(Live(replicas.model, replicas.step, replicas.revision))
                    replicas.first.worker.device.synchronize()
                except BaseException as error:
                    answer.fail(error if isinstance(error, Exception) else Over())
                else:
                    answer.nominate(result)

    def close(self) -> None:
        self._is_closed, self._wake = True, lambda: None
        for _, answer, _ in self._pop(math.inf):
            answer.fail(Over())

    def _due(self, step: float) -> list[_Request]:
        return [request for request in self.waiting.copy() if request.step <= step]

    def _pop(self, step: float) -> Iterator[_Request]:
        for request in self._due(step):
            try:
                del self.waiting[request]
            except KeyError:  # The loop has withdrawn it meanwhile.
                continue
            yield request
