"""Recent weights of a run for live traffic, which does not wait for the update in progress."""

import asyncio
import contextvars
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from asynctrain import Follower, Policy, Run

_PATIENCE = 0.25  # Seconds, in which a run that is idle gives its newest weights.


class _Held:
    def __init__(self, policy: Policy, revision: int, stack: AsyncExitStack) -> None:
        self.policy, self.revision, self._stack, self.users = policy, revision, stack, 1

    async def release(self) -> None:
        self.users -= 1
        if not self.users:
            await self._stack.aclose()


class Recent:
    """A request that finds the run further on asks for a new version, and takes the one at hand."""

    def __init__(self, run: Run | Follower, max_lag: int) -> None:
        self._run, self._max_lag = run, max_lag
        self._held: _Held | None = None
        self._renewal: asyncio.Task[None] | None = None
        self._patient_until = 0.0

    def renew(self) -> asyncio.Task[None]:
        loop = asyncio.get_running_loop()
        if self._renewal is None or self._renewal.done():
            self._renewal = loop.create_task(self._take(), context=contextvars.Context())
            self._renewal.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._patient_until = loop.time() + _PATIENCE
        return self._renewal

    @asynccontextmanager
    async def policy(self) -> AsyncIterator[Policy]:
        run, held = self._run, self._held
        if held is None or (held.policy.step, held.revision) != (run.step, run.revision):
            renewal = self.renew()
            may_serve = held is not None and held.revision == run.revision
            if held and may_serve and 0 <= run.step - held.policy.step <= self._max_lag:
                patience = self._patient_until - asyncio.get_running_loop().time()
                await asyncio.wait([renewal], timeout=max(patience, 0))
            else:
                await asyncio.shield(renewal)
        held = self._held
        assert held is not None
        held.users += 1
        try:
            yield held.policy
        finally:
            await held.release()

    async def close(self) -> None:
        if self._renewal is not None:
            self._renewal.cancel()
            await asyncio.wait([self._renewal])
        await self._hold(None)

    async def _take(self) -> None:
        stack, revision = AsyncExitStack(), self._run.revision
        await self._hold(
            _Held(await stack.enter_async_context(self._run.policy()), revision, stack)
        )

    async def _hold(self, new: _Held | None) -> None:
        before, self._held = self._held, new
        if before is not None:
            await before.release()
