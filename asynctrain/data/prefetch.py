"""The data-prep worker: one pass over a source, never further ahead than it is allowed."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterator
from contextlib import nullcontext
from time import perf_counter
from typing import Any, cast

import anyio
import torch

from ..errors import Aborted, blame
from ..runtime.devices import Device, Staged
from ..runtime.executor import Executor
from ..runtime.floor import Speaker
from ..runtime.randomness import RandomStream
from ..runtime.supervisor import Supervisor
from ..signals import Bell, Latch, ThreadBell
from .bookmark import Bookmark, state_of
from .feed import Pass
from .loaders import in_bulk
from .sources import Source, close_pass, end_workers

_END: Any = object()
_GROUP = 0.0001  # Seconds. Batches that take longer to cut would push each other out of the cache.


class Prefetch:
    """Reads an async source in a task, an in-memory one when asked, and any other on a thread.

    Batch n is staged on `devices[n % len(devices)]`. `wake` is called when there is news.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        source: Source,
        devices: list[Device],
        seed: int | None,
        start: Bookmark | None,
        wake: Callable[[], None],
        where: Callable[[], str],
    ) -> None:
        self.ready: deque[Staged] = deque()
        self.states: deque[Any] = deque()
        """The source's state after each batch in `ready`, if it has one and there is a `start`."""
        self.opening = None if start is None else start.random
        self.count = 0
        self.exhausted = False
        self._supervisor = supervisor
        self._source = source
        self._devices = devices
        self._seed = seed
        place = None if start is None or source.feed is None else start.state
        self._pass = None if source.feed is None else Pass(source.feed, place)
        self._skip = start.batches if start is not None and source.replays and not place else 0
        self._keeps_states = start is not None and (source.has_state or self._pass is not None)
        self._wake = wake
        self._where = where
        self._track = supervisor.clock[f"{source.role} source"]
        self._speaker = Speaker(lambda: self._closed, self._track)
        self._allowed = 0
        self._closed = False
        self._iterator: Iterator[Any] | None = None
        self._random: RandomStream | None = None
        self._thread = Executor(f"asynctrain-{supervisor.name}-data")
        self._thread_bell, self._task_bell = ThreadBell(), Bell()
        self._waiting_task: asyncio.Task[Any] | None = None
        self._task_ended = Latch(0)
        # A GPU's batches are copied ahead, so even those in memory need a thread.
        self.on_demand = source.in_memory and not any(device.is_async for device in devices)
        if source.is_async:
            self._task_ended = supervisor.start_service(self._read_in_task)
        elif not self.on_demand:
            self._thread.submit(self._read_on_thread)

    def allow(self, needed: int, ahead: int) -> None:
        """Have `needed` batches read in all, and at most `ahead` more."""
        # Refill in groups: waking the reader for every batch would cost a third of a small step.
        if self.on_demand:
            goal, until = needed + ahead if self.count < needed else 0, perf_counter() + _GROUP
            while self.count < goal and not self.exhausted:
                self._read_one()
                if self.count >= needed and perf_counter() > until:
                    break
        elif needed + ahead > self._allowed and self._allowed - needed <= ahead // 2:
            self._allowed = needed + ahead
            (self._task_bell if self._source.is_async else self._thread_bell).ring()

    async def close(self) -> None:
        """Stop reading. What was read stays in `ready`."""
        if self._closed:
            return
        self._closed = True
        self._speaker.wake()
        self._thread_bell.ring()
        self._task_bell.ring()
        if self._pass is not None:
            self._pass.cancel()
            if self.on_demand:
                self._iterator = iter(())  # The run's last pass must not keep its rows alive.
        if self._waiting_task is not None and not self.exhausted:
            # Once, and not by a scope, which would cut the source's own clean-up short too.
            self._waiting_task.cancel()
        grace = self._supervisor.grace
        with anyio.move_on_after(grace, shield=True):
            await self._task_ended.wait()
        if not await self._thread.close(grace) or not self._task_ended.is_open:
            if self._waiting_task is not None:
                self._waiting_task.cancel()
            if self._random is not None:
                self._random.abandon()
            self._supervisor.log().warning(
                f"{self._source.name} did not return within {grace} s, and was abandoned; give "
                "its reads a timeout, or make it an async iterable that can be cancelled"
            )

    def _read_on_thread(self) -> None:
        speaker = self._speaker
        try:
            try:
                while not (self._closed or self.exhausted):
                    if self.count < self._allowed:
                        speaker.take()
                        self._track.switch("reading")
                        self._read_one()
                    else:
                        self._track.switch(None)
                        speaker.leave()
                        self._thread_bell.wait()
            finally:
                self._track.switch(None)
                speaker.leave()
                # An iterator that the user gave stays open.
                iterator, self._iterator = self._iterator, None
                if isinstance(iterator, Generator) and iterator is not self._source.batches:
                    iterator.close()
                end_workers(iterator)
        except Aborted:
            pass
        except BaseException as error:
            self._supervisor.fail(self._blame(error))

    def _read_one(self) -> None:
        source = self._source
        try:
            if self._random is None or self._iterator is None:
                self._random = RandomStream(self._seed, self._gives_up)
                if self.opening is not None:
                    self._random.states = [self.opening]
                with self._random if source.draws_to_open else nullcontext():
                    self.opening = torch.get_rng_state() if source.draws_to_open else None
                    self._iterator = iter(self._pass or in_bulk(source.batches))
            while True:
                if source.draws_to_read:
                    with self._random:
                        batch = next(self._iterator, _END)
                else:
                    batch = next(self._iterator, _END)
                if batch is _END or not self._skip:
                    break
                self._skip -= 1  # Read, not jumped over: it may have drawn random numbers.
                if self._closed:
                    return
            self._accept(batch if batch is _END else self._stage(batch))
        except Exception as error:
            raise self._blame(error)  # noqa: B904

    async def _read_in_task(self) -> None:
        try:
            iterator = aiter(cast(AsyncIterable[Any], self._source.batches))
            while not self.exhausted:
                await anyio.lowlevel.checkpoint()
                await self._task_bell.until(lambda: self.count < self._allowed or self._closed)
                if self._closed:
                    break
                with self._track.doing("reading"):
                    batch = await self._from_the_source(anext(iterator, _END))
                self._accept(batch if batch is _END else await self._stage_off_loop(batch))
            await self._from_the_source(close_pass(iterator, self._source))
        except asyncio.CancelledError:
            if not self._closed:
                raise
        except Exception as error:
            raise self._blame(error)  # noqa: B904

    async def _from_the_source(self, call: Awaitable[Any]) -> Any:
        """Only here is the task cancelled, so that a batch that was taken is never lost."""
        self._waiting_task = asyncio.current_task()
        try:
            return await call
        finally:
            self._waiting_task = None

    async def _stage_off_loop(self, batch: Any) -> Staged:
        if any(device.is_async for device in self._devices):
            return await self._thread.run(self._stage, batch)
        return self._stage(batch)

    def _stage(self, batch: Any) -> Staged:
        return self._devices[self.count % len(self._devices)].stage(batch)

    def _accept(self, staged: Staged) -> None:
        if staged is _END:
            self.exhausted = True
        else:
            if self._keeps_states:
                self.states.append(self._pass.place if self._pass else state_of(self._source))
            self.ready.append(staged)
            self.count += 1
        if not self.on_demand:
            self._wake()

    def _gives_up(self) -> bool:
        supervisor = self._supervisor
        return self._closed or supervisor.out_of_patience()

    def _blame(self, error: BaseException) -> BaseException:
        return blame(error, f"{self._source.name}, at its batch {self.count + 1} ({self._where()})")
