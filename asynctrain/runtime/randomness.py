"""Random streams of a run's own, although torch has only one default generator for each device.

A thread that is *routed* to a stream has each of its random operators handed a generator with that
stream's state. torch's functions such as `manual_seed` and `get_rng_state` then work on the
stream's CPU generator too. So on a CPU, the host's generator is never touched.

An accelerator's fused kernels take no generator. A pass there *holds* the default one: it takes a
lock, and a seeded stream swaps its state in. The same lock guards autocast's cache of weights,
which the whole process shares.
"""

import hashlib
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..errors import Aborted
from ..signals import ThreadBell
from ..torch_compat import Draw, DrawRouter, never_compile
from .generators import default_generator, new_generator
from .logs import get_logger
from .watching import Watching, set_watch

_CPU = torch.device("cpu")
_PATIENCE = 1.0  # Seconds, after which a pass says whom it is waiting for.


@dataclass(eq=False)
class Contender:
    """Someone who takes the lock, such as "replica 0" of the run "3fa81c07"."""

    run: str
    part: str
    gives_up: Callable[[], bool]
    has_complained: bool = False


class GeneratorLock:
    """A first-come lock that is held either shared or alone."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._holders: dict[Contender, bool] = {}
        self._queue: deque[tuple[Contender, bool, ThreadBell]] = deque()

    def acquire(self, contender: Contender, alone: bool) -> None:
        """Raises Aborted if the contender gives up."""
        with self._mutex:
            if not self._queue and self._admits(alone):
                self._holders[contender] = alone
                return
            bell = ThreadBell()
            self._queue.append((contender, alone, bell))
        deadline = time.monotonic() + _PATIENCE
        while contender not in self._holders:
            if contender.gives_up():
                self.release(contender)
                raise Aborted
            others = [holder for holder in list(self._holders) if holder.run != contender.run]
            if others and time.monotonic() > deadline and not contender.has_complained:
                _complain(contender, others)
            bell.wait(0.05)

    def release(self, contender: Contender) -> None:
        """Let go of the lock, or leave the queue for it."""
        with self._mutex:
            if self._holders.pop(contender, None) is None:
                self._queue = deque(entry for entry in self._queue if entry[0] is not contender)
            while self._queue and self._admits(self._queue[0][1]):
                waiter, self._holders[waiter], bell = self._queue.popleft()
                bell.ring()

    def _admits(self, alone: bool) -> bool:
        return not self._holders or not (alone or any(self._holders.values()))


def _complain(contender: Contender, holders: list[Contender]) -> None:
    contender.has_complained = True
    names = " and ".join(f"{holder.part} of run {holder.run}" for holder in holders)
    get_logger(run=contender.run).warning(
        f"{contender.part} has waited for a second for a forward and backward pass of {names}. "
        "With autocast or on an accelerator, a seeded run's passes take turns with those of others."
        ' To keep runs from waiting for each other, give one of them isolation="process"'
    )


def derive_seed(seed: int | None, *labels: object) -> int | None:
    """A seed for one part of a run, unrelated to those of its other parts."""
    if seed is None:
        return None
    return int.from_bytes(hashlib.blake2b(repr((seed, *labels)).encode(), digest_size=7).digest())


class _Thread(threading.local):
    stream: "RandomStream | None" = None
    intercept: Callable[[Callable[[], Any]], Any] | None = None


class _Process:
    """What all the streams of a process share."""

    def __init__(self) -> None:
        self.lock = GeneratorLock()
        self.is_held_alone = False
        self.mutex = threading.RLock()
        """It is held for one swap or one operator, never for users' code."""
        self.swapping = threading.RLock()
        """Held while the CPU's default generator has a stream's state."""
        self.displaced: dict[torch.device, Tensor] = {}
        """While an accelerator's generator has a stream's state, the one that others use."""
        self.residents: dict[torch.device, RandomStream] = {}
        """The streams whose states are still in an accelerator's generator, after a pass."""
        self.borrower: RandomStream | None = None
        """The unseeded stream whose pass draws from a copy of the CPU's default generator."""
        self.owes_a_clearing = False
        """Whether autocast's cache is to be cleared once the lock is no longer held alone."""
        self.sensitive: weakref.WeakSet[RandomStream] = weakref.WeakSet()
        """The streams that another thread would disturb by setting an accelerator's state."""
        self.thread = _Thread()


_process = _Process()


def _forget_in_a_fork() -> None:
    """A DataLoader's worker is forked from a routed thread, and has its own generator."""
    if _process.thread.stream is not None:
        set_watch(None)
    _Process.__init__(_process)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_a_fork)


def _route(draw: Draw) -> Any:
    stream, intercept = _process.thread.stream, _process.thread.intercept
    if stream is None:
        return draw.run()
    return stream.draw(draw) if intercept is None else intercept(partial(stream.draw, draw))


def _generator_of_this_thread() -> torch.Generator:
    stream = _process.thread.stream
    return torch.default_generator if stream is None else stream.generator()


@contextmanager
def intercepting_draws(intercept: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """While this thread is routed, `intercept(draw)` is called to make each of its draws."""
    _process.thread.intercept = intercept
    try:
        yield
    finally:
        _process.thread.intercept = None


@cache
def _router() -> DrawRouter | None:
    try:
        return DrawRouter(_route, _generator_of_this_thread)
    except (AttributeError, RuntimeError):
        return None  # A stream's state is then swapped into the CPU's default generator.


class RandomStream:
    """The random numbers of one `part` of a `run`. Make it and use it on worker threads.

    Without a seed, it draws from the default generators as the host has left them. Entering it is
    for a training pass, and `routed` is for all else. A wait for the lock ends when it `gives_up`.
    """

    def __init__(
        self,
        seed: int | None,
        run: str,
        part: str,
        gives_up: Callable[[], bool] = lambda: False,
        device: torch.device = _CPU,
    ) -> None:
        self._contender, self._device = Contender(run, part, gives_up), device
        self._accelerators: Any = None if device == _CPU else default_generator(device)
        """The default generator of its device, if that is an accelerator."""
        self._cpu: torch.Generator | None = None
        self._on_the_device: Tensor | None = None
        self.is_resident = False
        """Whether its state stays in the accelerator's generator until another needs that.

        Setting that state makes cuDNN rebuild an RNN's dropout. Call `evict` at the end.
        """
        self._needs_the_lock = device != _CPU
        self._rewinds = False
        """Whether its passes set a generator's state, as activation checkpointing does."""
        self._borrowed: Tensor | None = None
        self._is_seeded = self._holds = self._is_alone = self._is_in_a_pass = False
        self._pass = _Routed(None, None)
        with _process.mutex:
            self._router = _router()
        if seed is not None:
            self.seed(seed)

    def seed(self, seed: int) -> None:
        generators = [torch.Generator()]
        if self._accelerators is not None:
            generators.append(new_generator(self._device))
        self.restore([each.manual_seed(seed).get_state() for each in generators])

    @property
    def states(self) -> list[Tensor] | None:
        """The CPU's state and then the accelerator's, or None for a stream that has no seed."""
        if self._cpu is None or not self._is_seeded:
            return None
        with _process.mutex:
            if _process.residents.get(self._device) is self:
                self._on_the_device = self._accelerators.get_state()
        others = [] if self._on_the_device is None else [self._on_the_device]
        return [self._cpu.get_state(), *others]

    def restore(self, states: list[Tensor]) -> None:
        """Go on from `states`. A GPU's state counts only for a stream on the same kind of GPU."""
        self.evict()
        self._cpu, self._is_seeded = torch.Generator().set_state(states[0]), True
        for state in states[1:] if self._accelerators is not None else ():
            if self._on_the_device is None or state.shape == self._on_the_device.shape:
                self._on_the_device = state
                _process.sensitive.add(self)

    def evict(self) -> None:
        """Give the accelerator's generator its own state back, if it still has this stream's."""
        with _process.mutex:
            if _process.residents.get(self._device) is self:
                del _process.residents[self._device]
                self._on_the_device = self._swap(_process.displaced.pop(self._device))

    def __enter__(self) -> None:
        if self._needs_the_lock and not self._holds:
            self._hold(alone=self._is_seeded or self._rewinds)
        if self._rewinds and self._cpu is None:
            self._borrow()
        self._is_in_a_pass = True
        self._pass.enter(self, with_operators=self._cpu is not None)

    def __exit__(self, *error: object) -> None:
        self._pass.__exit__()
        self._is_in_a_pass = False
        if self._borrowed is not None:
            self._give_back()
        if self._holds:
            self._let_go()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Like entering the stream, with the lock held alone even if there is no seed."""
        self._hold(alone=True)
        with self:
            yield

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Like entering the stream, but find out whether its passes need the lock, and how."""

        def watch(frame: FrameType, event: str, argument: Any) -> None:
            if event != "c_call" or self._is_alone:
                return
            if self._accelerators is not None and argument.__self__ is self._accelerators:
                self._note_a_rewind()
            elif argument is torch.autocast_increment_nesting and not self._holds:
                self._needs_the_lock = True
                self._hold(alone=self._is_seeded)

        never_compile(watch)
        with self, Watching(None if self._is_alone else watch):
            yield

    def routed(self) -> AbstractContextManager[None]:
        """Let users' code draw from this stream, without keeping anyone else from drawing."""
        return _Routed(self, self._watch_each_call() if _process.sensitive else None)

    def on_the_loop(self, start: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
        """Route what `start` returns, whenever it is the one that the loop is running."""
        return start() if self._router is None else _RoutedCoroutine(self, start)

    def draw(self, draw: Draw) -> Any:
        """Run one random operator of a routed thread."""
        if draw.device == _CPU and draw.takes_generator:
            return draw.run() if self._cpu is None else draw.run(generator=self._cpu)
        if draw.device.type in ("cpu", "meta") or default_generator(draw.device) is None:
            with self.swapped_in():
                return draw.run()
        if self._holds:
            return draw.run()
        if not draw.takes_generator:
            self._hold(alone=True)
            try:
                return draw.run()
            finally:
                self._let_go()
        self.evict()
        own = self._on_the_device if draw.device == self._device else None
        with _process.mutex if own is None else nullcontext():
            if (state := _process.displaced.get(draw.device) if own is None else own) is None:
                return draw.run()
            generator = new_generator(draw.device).set_state(state)
            result = draw.run(generator=generator)
            if own is None:
                _process.displaced[draw.device] = generator.get_state()
            else:
                self._on_the_device = generator.get_state()
            return result

    def generator(self) -> torch.Generator:
        """The one that torch's functions such as `manual_seed` are to work on."""
        if self._is_in_a_pass and not self._is_seeded and self._router is not None:
            self._note_a_rewind()
            if self._cpu is None:
                self._borrow()
            self._router.switch(True)
        return self._cpu or torch.default_generator

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Have the CPU's default generator hold this stream's state, for what takes no other."""
        if (own := self._cpu) is None:
            yield
            return
        with _process.swapping:
            hosts, self._cpu = torch.default_generator.get_state(), None
            torch.default_generator.set_state(own.get_state())
            try:
                yield
            finally:
                self._cpu = own.set_state(torch.default_generator.get_state())
                torch.default_generator.set_state(hosts)

    def _note_a_rewind(self) -> None:
        """With another thread drawing, it would silently replay the wrong dropout mask."""
        self._rewinds = True
        if self._accelerators is not None and not self._is_alone:
            _process.sensitive.add(self)
            self._let_go()
            self._hold(alone=True)

    def _borrow(self) -> None:
        """Draw what the default generator would give, from a copy that others cannot move."""
        with _process.mutex:
            self._borrowed = torch.default_generator.get_state()
            self._cpu = torch.Generator().set_state(self._borrowed)
            if _process.borrower is None:
                _process.borrower = self
            else:
                self._cpu.seed()

    def _give_back(self) -> None:
        """If anyone else has drawn meanwhile, the stream goes its own way from now on."""
        assert self._cpu is not None and self._borrowed is not None
        with _process.mutex:
            if _process.borrower is self:
                _process.borrower = None
                if torch.equal(torch.default_generator.get_state(), self._borrowed):
                    torch.default_generator.set_state(self._cpu.get_state())
                    self._cpu = None
                else:
                    self._cpu.seed()
        self._borrowed = None

    def _hold(self, alone: bool) -> None:
        _process.lock.acquire(self._contender, alone)
        self._holds, self._is_alone = True, alone
        if (resident := _process.residents.get(where := self._device, self)) is not self:
            resident.evict()
        with _process.mutex:
            _process.is_held_alone = alone
            if not alone or self._accelerators is None or where in _process.residents:
                return
            if self._on_the_device is not None:
                _process.displaced[where] = self._swap(self._on_the_device)
            else:  # Other unseeded streams draw from this meanwhile.
                (spare := new_generator(where)).seed()
                _process.displaced[where] = spare.get_state()

    def _let_go(self) -> None:
        if self._is_alone:
            with _process.mutex:
                if self._on_the_device is None:
                    _process.displaced.pop(self._device, None)
                else:
                    _process.residents[self._device] = self
                    if not self.is_resident:
                        self.evict()
                _process.is_held_alone = False
                if _process.owes_a_clearing:
                    _clear_autocast_cache()
        self._holds = self._is_alone = False
        _process.lock.release(self._contender)

    def _swap(self, state: Tensor) -> Tensor:
        displaced: Tensor = self._accelerators.get_state()
        self._accelerators.set_state(state)
        return displaced

    def _watch_each_call(self) -> Callable[..., None]:
        """`torch.manual_seed` also seeds each accelerator's generator, so it needs the lock."""
        caller = None

        def watch(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal caller
            if caller is None:
                owner: Any = argument.__self__ if event == "c_call" else None
                is_on_a_device = type(owner) is torch.Generator and owner.device != _CPU
                if is_on_a_device and not self._holds and owner is default_generator(owner.device):
                    caller = id(frame)
                    self._hold(alone=True)
                    if (resident := _process.residents.get(owner.device, self)) is not self:
                        resident.evict()
            elif event in ("c_return", "c_exception") and id(frame) == caller:
                caller = None  # The frame is compared, since a finalizer may run in between.
                self._let_go()

        never_compile(watch)
        return watch


class EventStream(RandomStream):
    """For a plugin's hooks. It starts anew at each `event`, so that no checkpoint need hold it."""

    def __init__(self, seed: int, *args: Any) -> None:
        super().__init__(seed, *args)
        self.event: object = None
        self._seed, self._labels = seed, list[object]()

    def draw(self, draw: Draw) -> Any:
        self._catch_up()
        return super().draw(draw)

    def generator(self) -> torch.Generator:
        self._catch_up()
        return super().generator()

    def _catch_up(self) -> None:
        """Only here, since most hooks never draw."""
        counts = (getattr(self.event, name, None) for name in ("step", "epoch", "revision"))
        labels = [type(self.event).__name__, *(each for each in counts if type(each) is int)]
        if labels != self._labels:
            self._labels = labels
            self.seed(derive_seed(self._seed, *labels) or 0)


class Draws:
    """Leave it before a sync or a hook: others may wait for the lock while it is entered.

    Without a stream it does nothing. If it `probes`, it also finds code that needs the lock.
    """

    def __init__(self, random: RandomStream | None, probes: bool = False) -> None:
        self._random, self._probes, self._entered = random, probes, ExitStack()
        self.leave = self._entered.close

    def enter(self) -> None:
        if (random := self._random) is not None:
            self._entered.enter_context(random.probing() if self._probes else random)


class _Routed(Watching):
    """Hands this thread's random operators to a stream. It is entered for every batch."""

    def __init__(self, stream: RandomStream | None, watch: Callable[..., None] | None) -> None:
        self._stream, self._watch = stream, watch

    def enter(self, stream: RandomStream, with_operators: bool) -> None:
        thread, self._router = _process.thread, stream._router
        self._before, thread.stream = thread.stream, stream
        if self._router is None:
            self._swap = stream.swapped_in()
            self._swap.__enter__()
        else:
            self._was_on = self._router.switch(with_operators)

    def __enter__(self) -> None:
        assert self._stream is not None
        self.enter(self._stream, with_operators=True)
        if self._watch is not None:
            super().__enter__()

    def __exit__(self, *error: object) -> None:
        if self._watch is not None:
            super().__exit__()
        if self._router is None:
            self._swap.__exit__(None, None, None)
        else:
            self._router.switch(self._was_on)
        _process.thread.stream = self._before


class _RoutedCoroutine:
    def __init__(self, stream: RandomStream, start: Callable[[], Awaitable[Any]]) -> None:
        self._routed, self._start = _Routed(stream, None), start

    def __await__(self) -> Generator[Any, Any, Any]:
        with self._routed:
            coroutine = self._start().__await__()
        resume: Callable[[Any], Any] = coroutine.send
        value: Any = None
        while True:
            with self._routed:
                try:
                    awaited = resume(value)
                except StopIteration as end:
                    return end.value
            try:
                resume, value = coroutine.send, (yield awaited)
            except BaseException as error:
                resume, value = coroutine.throw, error


@contextmanager
def sparing_the_autocast_cache() -> Iterator[None]:
    """Wrap a model's call that is made beside training passes.

    Leaving autocast empties a cache that the whole process shares. A pass that then casts a
    weight a second time sums its gradient in another precision, and gives other bits.
    """
    was_enabled = torch.is_autocast_cache_enabled()
    torch.autocast_increment_nesting()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
        torch.autocast_decrement_nesting()
        with _process.mutex:  # Users' own autocast blocks may have filled it all the same.
            _process.owes_a_clearing = True
            if not _process.is_held_alone:
                _clear_autocast_cache()


def _clear_autocast_cache() -> None:
    _process.owes_a_clearing = False
    torch.clear_autocast_cache()
