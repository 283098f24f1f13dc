"""The processes that share a run. Usually there is one, and then it agrees with itself."""

import os
import sys
from contextlib import suppress
from typing import TypeVar

from .channel import Channel
from .executor import Executor
from .rendezvous import Seat, Turn, meet
from .supervisor import Supervisor

T = TypeVar("T")


class Team:
    """`control` is for the run's own decisions, and `replicas` for what hooks exchange."""

    control: Channel
    replicas: Channel
    _thread: Executor

    def __init__(self, supervisor: Supervisor, seat: Seat | None = None) -> None:
        self._seat = seat or Seat()
        self.rank, self.size, self.local_rank = self._seat
        self._supervisor = supervisor
        self._channels: list[Channel] = []
        if self.size > 1:
            supervisor.rank = self.rank

    async def join(self, call: str) -> None:
        if self.size > 1:
            turn = Turn()
            self._supervisor.defer(turn.end)
            self._thread = self._supervisor.executor("team")
            self._supervisor.defer(lambda: self._thread.submit(self._close))
            await self._thread.run(self._open, turn, call)

    async def any_of(self, *flags: object) -> list[bool]:
        if self.size == 1:
            return [bool(flag) for flag in flags]
        return await self._thread.run(self.control.any_of, *flags)

    async def gather(self, value: T) -> list[T]:
        return [value] if self.size == 1 else await self._thread.run(self.control.gather, value)

    def _open(self, turn: Turn, call: str) -> None:
        # gloo's threads inherit this. Its poller spins on a lock, and would do so for a whole time
        # slice if it could preempt the holder: 2 ms a collective on busy cores, in place of 0.6.
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        store = meet(self._seat, turn, call, self._supervisor.out_of_patience)
        for name in ("control", "replicas"):
            self._channels.append(Channel(self._supervisor, self._seat, store, name))
        self.control, self.replicas = self._channels
        turn.end()

    def _close(self) -> None:
        for channel in self._channels:
            channel.close()
