"""Serving the model of a run in a child process."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from ..errors import Over
from ..models.snapshot import Snapshot
from ..runtime.executor import await_on_loop
from ..serving.server import Job, Prediction, Server
from ..serving.store import Entry

T = TypeVar("T")


class RemoteServing:
    """Asks the child while it lives. The host's own server has what is pinned, and what is left.

    `ask(name, *args)` raises Over once the child is gone and its outcome has been taken.
    """

    def __init__(self, ask: Callable[..., Awaitable[Any]], own: Server) -> None:
        self._ask, self._own = ask, own

    def keep(self, snapshot: Snapshot | None) -> None:
        """Have this served if the run fails."""
        self._own.calls.store.latest = (
            None if snapshot is None else Entry(snapshot, is_current=False)
        )

    async def snapshot(self, lag: int) -> Snapshot:
        try:
            snapshot: Snapshot = await self._ask("snapshot", lag)
        except Over:
            return await self._own.snapshot(0)
        self.keep(snapshot)
        return snapshot

    def reserve(self, snapshot: Snapshot) -> None:
        self._own.reserve(snapshot)

    async def call(self, function: Callable[..., Any], args: Any, lag: int) -> Prediction:
        return await self._call("call", function, args, lag)

    async def batch(self, job: Job[T], lag: int, pinned: Snapshot | None) -> T:
        """Inputs are joined here, since many small tensors take far longer to send than one."""
        if pinned is not None:
            return await self._own.batch(job, lag, pinned)

        def call(function: Callable[..., Any], *args: Any) -> Prediction:
            return await_on_loop(partial(self._call, "call_for_a_predictor", function, args, lag))

        return await self._own.batches.run(partial(job, call))

    async def _call(
        self, name: str, function: Callable[..., Any], args: Any, lag: int
    ) -> Prediction:
        try:
            answer: Prediction = await self._ask(name, function, args, lag)
        except Over:
            return await self._own.call(function, args, 0)
        return answer
