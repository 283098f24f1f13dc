"""The data-prep worker: one pass over a source, never further ahead than it is allowed."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterator
from contextlib import nullcontext
from time import perf_counter
from typing import Any, NamedTuple, cast

import anyio
from torch import Tensor

from ..batch import copy_batch
from ..errors import Aborted, blame
from ..runtime.devices import Device, Staged
from ..runtime.executor import Executor
from ..runtime.floor import Speaker
from ..runtime.randomness import RandomStream
from ..runtime.supervisor import Supervisor
from ..signals import Bell, Latch, ThreadBell
from .bookmark import Bookmark, state_of
from .digests import digest_batch
from .feed import Pass
from .loaders import in_bulk
from .samplers import restore_parts
from .sources import Source, close_pass, end_workers

_END: Any = object()
_GROUP = 0.0001  # Seconds. Batches that take longer to cut would push each other out of the cache.


class Position(NamedTuple):
    """Where a source that has a state was, after one of its batches."""

    state: Any
    random: Tensor | None


class Prefetch:
    """Reads an async source in a task, an in-memory one when asked, and any other on a thread.

    Batch n is staged on `devices[n % len(devices)]`. `wake` is called when there is news. An
    error of the source ends the pass, and is kept until the batches before it have been used.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        source: Source,
        devices: list[Device],
        seed: int | None,
        start: Bookmark | None,
        most_held: int,
        wake: Callable[[], None],
        where: Callable[[], str],
    ) -> None:
        self.ready: deque[Staged] = deque()
        self.positions: deque[Position] = deque()
        """One for each batch in `ready`, if the source has a state and there is a `start`."""
        self.opening = None if start is None else start.random
        self.count = 0
        self.exhausted = False
        self.error: Exception | None = None
        self._start = start or Bookmark()
        self._supervisor = supervisor
        self._source = source
        self._devices = devices
        self._seed = seed
        self._most_held = most_held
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
            self._supervisor.log().warning(
                f"{self._source.name} did not return within {grace} s, and was abandoned; give "
                "its reads a timeout, or make it an async iterable that can be cancelled"
            )
        else:
            self._source.reuse.forget()
            # These refer back to the run, which would then live until a collection.
            self._random, self._wake, self._where = None, lambda: None, str
            self._speaker = Speaker(bool, self._track)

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
                self._end_the_pass()
        except Aborted:
            pass
        except BaseException as error:
            self._supervisor.fail(self._blame(error))

    def _end_the_pass(self) -> None:
        iterator, self._iterator = self._iterator, None
        # An iterator that the user gave stays open.
        if isinstance(iterator, Generator) and iterator is not self._source.batches:
            iterator.close()
        end_workers(iterator)

    def _read_one(self) -> None:
        try:
            batch = self._first_batch() if self._iterator is None else self._next_batch()
            while self._skip and batch is not _END:
                self._skip -= 1  # Read, not jumped over: it may have drawn random numbers.
                if not self._skip:
                    self._check_the_replay(batch)
                if self._closed:
                    return
                batch = self._next_batch()
            self._accept(batch if batch is _END else self._stage(batch))
        except Exception as error:
            self._fail(error)

    def _first_batch(self) -> Any:
        self._open()
        if (batch := self._next_batch()) is _END and self._may_be_spent():
            self._end_the_pass()
            restore_parts(self._source.batches, self._start.samplers, state_dicts=False)
            self._open()
            batch = self._next_batch()
        return batch

    def _may_be_spent(self) -> bool:
        """A state that was saved between epochs may give the old one's empty rest first."""
        source, start = self._source, self._start
        is_from_the_top = not start.batches or source.replays
        return source.was_rewound and is_from_the_top and not (source.is_one_shot or source.feed)

    def _open(self) -> None:
        source = self._source
        if not source.draws_to_open:
            self._iterator = iter(self._pass or source.batches)  # type: ignore[arg-type]
            return
        random = RandomStream(self._seed, self._supervisor.name, source.name, self._gives_up)
        if self._start.random is not None:
            random.restore([self._start.random])
        self._random, self.opening = random, random.cpu_state()
        with random.aside():
            self._iterator = iter(self._pass or in_bulk(source.batches))
        if self._start.random_after is not None:
            random.restore([self._start.random_after])

    def _next_batch(self) -> Any:
        assert self._iterator is not None
        random = self._random if self._source.draws_to_read else None
        with nullcontext() if random is None else random.aside():
            return next(self._iterator, _END)

    def _check_the_replay(self, batch: Any) -> None:
        if self._start.last_batch not in (None, digest_batch(batch)):
            self._supervisor.log().warning(
                f"{self._source.name} does not resume exactly: its batch {self._start.batches} is "
                "not the one that was trained on before the checkpoint. Either its data has "
                "changed, or it keeps a state that is not in a state_dict(), or it draws from "
                "Python's or NumPy's global generator"
            )

    async def _read_in_task(self) -> None:
        try:
            await self._read_an_async_pass(may_be_spent=self._may_be_spent())
        except asyncio.CancelledError:
            if not self._closed:
                raise
        except Exception as error:
            if self._closed or self.exhausted:  # It failed to clean up.
                raise self._blame(error)  # noqa: B904
            self._fail(error)

    async def _read_an_async_pass(self, may_be_spent: bool) -> None:
        iterator = aiter(cast(AsyncIterable[Any], self._source.batches))
        while not self.exhausted:
            await anyio.lowlevel.checkpoint()
            await self._task_bell.until(lambda: self.count < self._allowed or self._closed)
            if self._closed:
                break
            with self._track.doing("reading"):
                batch = await self._from_the_source(anext(iterator, _END))
            if batch is _END and may_be_spent and not self.count:
                await self._read_an_async_pass(may_be_spent=False)
            else:
                self._accept(batch if batch is _END else await self._stage_off_loop(batch))
        await self._from_the_source(close_pass(iterator, self._source))

    async def _from_the_source(self, call: Awaitable[Any]) -> Any:
        """Only here is the task cancelled, so that a batch that was taken is never lost."""
        self._waiting_task = asyncio.current_task()
        try:
            return await call
        finally:
            self._waiting_task = None

    async def _stage_off_loop(self, batch: Any) -> Staged:
        if self._source.reuse.has_own_memory and not any(each.is_async for each in self._devices):
            return self._stage(batch)
        return await self._thread.run(self._stage, batch)

    def _stage(self, batch: Any) -> Staged:
        source = self._source
        if source.reuse.has_own_memory:
            batch = copy_batch(batch, lambda array: array)  # It may still reuse a dict or a list.
        elif source.may_reuse_memory:  # Its next batch would overwrite this one.
            if source.is_async:
                source.reuse.look_at(batch, self._most_held)
            batch = copy_batch(batch)
        return self._devices[self.count % len(self._devices)].stage(batch)

    def _accept(self, staged: Staged) -> None:
        if staged is _END:
            self.exhausted = True
        else:
            if self._keeps_states:
                self.positions.append(self._position())
            self.ready.append(staged)
            self.count += 1
        if not self.on_demand:
            self._wake()

    def _position(self) -> Position:
        if self._pass is not None:
            return Position(self._pass.place, None)
        states = self._random and self._random.states
        return Position(state_of(self._source), states[0] if states else None)

    def _fail(self, error: Exception) -> None:
        self.error = cast(Exception, self._blame(error))
        self._accept(_END)

    def _gives_up(self) -> bool:
        supervisor = self._supervisor
        return self._closed or supervisor.out_of_patience()

    def _blame(self, error: BaseException) -> BaseException:
        return blame(error, f"{self._source.name}, at its batch {self.count + 1} ({self._where()})")
