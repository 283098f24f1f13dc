"""Recent weights of a run for live traffic, which does not wait for the update in progress."""

import asyncio
import contextvars
import math
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from asynctrain import Follower, Policy, Run

_PATIENCE = 0.25  # Seconds, in which a run that is idle gives its newest weights.
_TRUSTED = 1.0  # Seconds, after which a hook or another run may have given a step other weights.


class _Held:
    def __init__(self, policy: Policy, revision: int, stack: AsyncExitStack) -> None:
        self.policy, self.revision, self.stack, self.users = policy, revision, stack, 1


class Recent:
    """A request that finds the run further on asks for a new version, and takes the one at hand."""

    def __init__(self, run: Run | Follower, max_lag: int) -> None:
        self._run, self._max_lag = run, max_lag
        self._held: _Held | None = None
        self._in_use: set[_Held] = set()
        self._renewal: asyncio.Task[None] | None = None
        self._renewed_at = 0.0

    def renew(self) -> asyncio.Task[None]:
        if self._renewal is None or self._renewal.done():
            self._renewal = asyncio.create_task(self._take(), context=contextvars.Context())
            self._renewal.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._renewed_at = time.monotonic()
        return self._renewal

    @asynccontextmanager
    async def policy(self) -> AsyncIterator[Policy]:
        run, held = self._run, self._held
        lag = math.inf if held is None else run.step - held.policy.step
        if held is None or held.revision != run.revision or not 0 <= lag <= self._max_lag:
            await asyncio.shield(self.renew())
            if self._held is not None and self._held.revision != run.revision:
                await asyncio.shield(self.renew())  # That one had begun before the edit.
        # Requests share passes only within a version, so there are few while answers are long.
        elif len({h.policy.version for h in self._in_use}) < 2 and (
            lag or time.monotonic() > self._renewed_at + _TRUSTED
        ):
            renewal = self.renew()
            await asyncio.wait([renewal], timeout=self._renewed_at + _PATIENCE - time.monotonic())
        held = self._held
        assert held is not None
        held.users += 1
        try:
            yield held.policy
        finally:
            await self._release(held)

    async def close(self) -> None:
        if self._renewal is not None:
            self._renewal.cancel()
            await asyncio.wait([self._renewal])
        before, self._held = self._held, None
        await self._release(before)

    async def _take(self) -> None:
        stack, revision = AsyncExitStack(), self._run.revision
        new = _Held(await stack.enter_async_context(self._run.policy()), revision, stack)
        before, self._held = self._held, new
        self._in_use.add(new)
        await self._release(before)

    async def _release(self, held: _Held | None) -> None:
        if held is not None:
            held.users -= 1
            if not held.users:
                self._in_use.discard(held)
                await held.stack.aclose()
