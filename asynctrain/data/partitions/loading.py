"""The workers that load parts, and one round of their work."""

import asyncio
import inspect
import reprlib
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import anyio
import numpy as np
from torch import Tensor

from ...batch import leaves_of
from ...errors import Aborted, StateError, blame, blaming, is_async
from ...events.types import DataReady, PartLoaded
from ...models.memory import is_dense
from ...runtime.children.caller import Caller
from ...runtime.executor import Executor
from ...runtime.supervisor import Supervisor, is_being_cancelled
from ...signals import Election, ThreadBell, call_soon
from ..source import Role
from .part import Part
from .rows import Rows
from .shared import Forms, StateInRun

if TYPE_CHECKING:
    from .partitions import Partitions


class Site:
    """What a run lends to its data-prep workers. Make it on the loop."""

    def __init__(self, supervisor: Supervisor, announce: Callable[[object], object] = id) -> None:
        self.supervisor, self.announce = supervisor, announce
        self.loop, self.buffers = asyncio.get_running_loop(), Buffers()


class Buffers:
    """Notices a `load` that fills one array for several workers, which overwrite each other."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[weakref.ref[Any], int, str]] = {}
        """By address: the memory's owner, and the worker and the part that it was returned for."""

    def check(self, loaded: Any, worker: int, given: Any) -> None:
        owner = first = next(leaves_of(loaded))
        if any(leaf is first for leaf in leaves_of(given)):  # The part is the data itself.
            return
        if isinstance(first, Tensor) and is_dense(first):
            owner, address = first.untyped_storage(), first.data_ptr()
        elif isinstance(first, np.ndarray) and first.size and first.flags.writeable:
            address = first.ctypes.data
            while isinstance(owner.base, np.ndarray):
                owner = owner.base
        else:
            return
        part = reprlib.repr(given)
        own = (weakref.ref(owner, partial(_forget, self._last, address)), worker, part)
        theirs, their_worker, their_part = self._last.setdefault(address, own)
        if theirs() is owner and their_worker != worker and their_part != part:
            raise ValueError(
                f"load returned the same memory for {their_part} and {part}, so workers that run "
                "at once may overwrite each other's rows. Have it make new arrays for each part"
            )


def _forget(entries: dict[int, Any], address: int, owner: object) -> None:
    entries.pop(address, None)


class LoaderPool:
    """The workers of one `Partitions` in one run. Threads and processes start when first used."""

    def __init__(self, partitions: "Partitions", role: Role, forms: Forms, site: Site) -> None:
        self.partitions, self.role, self.forms, self.site = partitions, role, forms, site
        self.tasks: dict[asyncio.Task[None], tuple[Preparation, int]] = {}
        name, size = f"asynctrain-{site.supervisor.name}-load", range(partitions.workers)
        self._threads = [Executor(name) for _ in size]
        self._busy: dict[int, int] = {}
        self._processes: list[Caller] = []
        if partitions.processes:
            load = partitions.load
            self._processes = [Caller(lambda part: Part(load(part)), t) for t in self._threads]
        self.closed = False

    def name(self, number: int) -> str:
        part = self.partitions.parts[number]
        shown = str(part) if isinstance(part, str | PathLike) else reprlib.repr(part)
        return f"part {number} ({shown}) of the {self.role} source"

    async def load(self, worker: int, number: int, index: int, into: "Preparation") -> None:
        """Add the part `number` of the Partitions to the shared state, as its part `index`."""
        thread, shared, limit = self._threads[worker], into.shared, self.partitions.timeout
        load, part = self.partitions.load, self.partitions.parts[number]

        def add(loaded: Any) -> None:
            self.site.buffers.check(loaded, id(thread), part)
            shared.add(index, loaded, name=self.name(number))

        def load_and_add() -> Awaitable[Any] | None:
            with blaming(self.name(number)):
                loaded = load(part)
            if inspect.isawaitable(loaded):  # As from `lambda part: fetch(client, part)`.
                return loaded
            add(loaded)
            return None

        def expire() -> None:
            name = self.name(number)
            into.fail(blame(TimeoutError(f"{name} was not loaded within timeout={limit} s"), name))

        self._busy[worker], timer = number, None
        track = self.site.supervisor.clock[f"{self.role} loader {worker}"]
        track.switch("loading")
        try:
            if self._processes:
                load = self._processes[worker]
                await load.start()
            timer = None if limit is None else self.site.loop.call_later(limit, expire)
            pending = load(part) if is_async(load) else await thread.run(load_and_add)
            if pending is not None:
                await thread.run(add, await pending)
        except asyncio.CancelledError:
            if is_being_cancelled():
                raise
            raise blame(StateError("the loader was cancelled"), self.name(number)) from None
        except Exception as error:
            raise blame(error, self.name(number))  # noqa: B904
        finally:
            track.switch(None)
            if timer is not None:
                timer.cancel()

    async def close(self) -> None:
        """End the work, and every thread and process, but for a loader that does not return."""
        if self.closed:
            return
        self.closed, supervisor = True, self.site.supervisor
        deadline = anyio.current_time() + supervisor.grace
        for preparation, _ in self.tasks.values():
            preparation.cancel()
        if self.tasks:
            with anyio.CancelScope(shield=True):
                await asyncio.wait(self.tasks, timeout=supervisor.grace)
        stuck = {worker for task, (_, worker) in self.tasks.items() if task.cancel()}
        for process in self._processes:
            await process.close()
        for worker, thread in enumerate(self._threads):
            if not await thread.close(max(0.05, deadline - anyio.current_time())):
                stuck.add(worker)
        if names := [self.name(self._busy[worker]) for worker in stuck & set(self._busy)]:
            supervisor.log().warning(
                f"the loader of {', '.join(sorted(names))} did not return within "
                f"{supervisor.grace} s, and was abandoned; give its reads a timeout, make it async "
                "so that it can be cancelled, or use processes=True"
            )


class Preparation:
    """Fills one SharedState with each pool's share of parts. Any thread may use it."""

    def __init__(self, shares: dict[LoaderPool, Sequence[int]], window: int | None = None) -> None:
        first = next(iter(shares))
        sizes = {pool.role: len(numbers) for pool, numbers in shares.items()}
        parts, held_out = sizes.get("training", 0), sizes.get("validation", 0)
        self.shared = StateInRun(parts, held_out, first.forms, is_window=window is not None)
        self.is_ready = False
        self.error: BaseException | None = None
        self._shares, self._window, self._site = shares, window, first.site
        self._loaded = dict.fromkeys(shares, 0)
        self._tasks: set[asyncio.Task[None]] = set()
        self._working = 0
        self._cancelled: Election[None] = Election()
        self._bell = ThreadBell()
        self._began = time.monotonic()
        call_soon(self._site.loop, self._start)

    def rows(self, pool: LoaderPool) -> Rows | None:
        """Block until a pool's rows are in. None if it has none."""
        while not self.is_ready:
            if self._cancelled.is_decided:
                raise self.error or Aborted
            self._bell.wait()
        return self.shared.dataset if pool.role == "training" else self.shared.validation_dataset

    def fail(self, error: BaseException) -> None:
        if not self._cancelled.is_decided:  # What a cancelled loader raises is of no interest.
            self.shared.fail(error)
            self.error = error
            if self._window is None:  # A window's error waits for whoever comes to read it.
                self._site.supervisor.fail(error)
            self.cancel()
            self._site.supervisor.changed.ring()

    def cancel(self) -> None:
        if self._cancelled.nominate(None):
            self.shared.fail(Aborted())
            self._bell.ring()
            # Once, and not by a scope, which would cut a loader's own clean-up short too.
            call_soon(self._site.loop, lambda: [task.cancel() for task in self._tasks])

    def _start(self) -> None:
        first = 0
        for pool, numbers in self._shares.items():
            if pool.closed:
                self.cancel()
                return
            queue, first = enumerate(numbers, first), first + len(numbers)
            for worker in range(max(1, min(pool.partitions.workers, len(numbers)))):
                task = pool.site.supervisor.spawn(
                    self._work(pool, worker, queue), "asynctrain-load"
                )
                pool.tasks[task] = self, worker
                self._tasks.add(task)
                self._working += 1
                task.add_done_callback(pool.tasks.pop)
                task.add_done_callback(self._tasks.discard)

    async def _work(self, pool: LoaderPool, worker: int, queue: "enumerate[int]") -> None:
        own: list[int] = []
        try:
            for index, number in queue:
                if self._cancelled.is_decided:
                    return
                await pool.load(worker, number, index, self)
                own.append(index)
                self._loaded[pool] += 1
                loaded, parts = self._loaded[pool], len(self._shares[pool])
                self._tell(PartLoaded, pool, loaded=loaded, parts=parts)
            await self.shared.build(*own)
            self._working -= 1
            if not self._working:
                self._finish()
        except BaseException as error:
            self.fail(blame(error, f"the preparation of the {pool.role} source"))
            self.shared.drop_the_rows()

    def _finish(self) -> None:
        self.is_ready, seconds = True, time.monotonic() - self._began
        for pool, numbers in self._shares.items():
            rows = len(self.rows(pool) or ())
            self._tell(DataReady, pool, parts=len(numbers), rows=rows, seconds=seconds)
        self._bell.ring()
        self._site.supervisor.changed.ring()

    def _tell(self, kind: type, pool: LoaderPool, **fields: Any) -> None:
        if not self._cancelled.is_decided:
            self._site.announce(kind(source=pool.role, window=self._window, **fields))
