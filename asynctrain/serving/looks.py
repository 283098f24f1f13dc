"""Looks at replica 0's model, which its thread takes in between two updates without parking."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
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


class Looks:
    """`wake` has replica 0 look at `waiting` soon, whether it is idle or parked."""

    def __init__(self, replicas: ReplicaSet, wake: Callable[[], None]) -> None:
        self.waiting: deque[tuple[Look[Any], Election[Any]]] = deque()
        self._replicas, self._wake = replicas, wake
        self._is_closed = False

    def __bool__(self) -> bool:
        """Whether one can be taken now."""
        return bool(self.waiting) and self._replicas.is_model_at_hand()

    async def ask(self, look: Look[T]) -> T:
        """A cancelled look is withdrawn if it has not begun. Raises Over once training is over."""
        if self._is_closed:
            raise Over
        answer: Election[T] = Election()
        self.waiting.append(entry := (look, answer))
        self._wake()
        try:
            return await answer.wait()
        finally:
            if not answer.is_decided:
                with suppress(ValueError):
                    self.waiting.remove(entry)

    def take(self) -> None:
        """Take those that are waiting now, on replica 0's thread. Each error goes to its caller."""
        replicas = self._replicas
        with replicas.track.doing(None):
            for look, answer in self._pop():
                try:
                    result = look(Live(replicas.model, replicas.step, replicas.revision))
                    replicas.first.worker.device.synchronize()
                except BaseException as error:
                    answer.fail(error if isinstance(error, Exception) else Over())
                else:
                    answer.nominate(result)

    def close(self) -> None:
        self._is_closed, self._wake = True, lambda: None
        for _, answer in self._pop():
            answer.fail(Over())

    def _pop(self) -> list[tuple[Look[Any], Election[Any]]]:
        entries = []
        with suppress(IndexError):  # The loop may withdraw one meanwhile.
            for _ in range(len(self.waiting)):
                entries.append(self.waiting.popleft())
        return entries
