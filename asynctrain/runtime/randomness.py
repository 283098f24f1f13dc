"""Random streams of a run's own, although torch has only one default generator for each device.

There are two ways for code to draw from a stream, and both give the same numbers.

- A training pass *holds* the generators. It takes their lock, and a seeded stream swaps its state
  into them. That costs a few microseconds for the whole pass.
- All other work is *routed*, with no lock. Each of its random operators is handed a generator
  that has the stream's state. So it may wait for as long as it likes, and nobody waits for it.

A training pass that is kept from the lock by another run is routed too, if it can be. So are the
long passes of a run's seeded replicas, which would otherwise take turns.
"""

import hashlib
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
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
_LONG = 0.001  # Seconds. Shorter passes would only hand the GIL back and forth.
_READS_THE_STATE = torch.get_rng_state.__code__


@dataclass(eq=False)
class Contender:
    """Someone who takes the lock, such as "replica 0" of the run "3fa81c07"."""

    run: str
    part: str
    gives_up: Callable[[], bool]
    is_slow: bool = False
    """Whether it has kept another run waiting, so that those who need not wait no longer do."""
    complaints: set[bool] = field(default_factory=set)
    """It says once that it goes on without the lock, and once that it cannot."""


class GeneratorLock:
    """A first-come lock that is held either shared or alone."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._holders: dict[Contender, bool] = {}
        self._queue: deque[tuple[Contender, bool, ThreadBell]] = deque()

    def acquire(self, contender: Contender, alone: bool, must: bool = True) -> bool:
        """Wait for the lock, and return True. Raise Aborted if the contender gives up.

        Unless it `must` have the lock, return False in place of waiting long for another run.
        """
        with self._mutex:
            if not self._queue and self._admits(alone):
                self._holders[contender] = alone
                return True
            bell = ThreadBell()
            self._queue.append((contender, alone, bell))
        deadline = time.monotonic() + _PATIENCE
        while contender not in self._holders:
            if contender.gives_up():
                self.release(contender)
                raise Aborted
            others = [holder for holder in list(self._holders) if holder.run != contender.run]
            if others and time.monotonic() > deadline:
                _complain(contender, others, must)
            if not must and any(holder.is_slow for holder in others):
                self.release(contender)
                return False
            bell.wait(0.05)
        return True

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


def _complain(contender: Contender, holders: list[Contender], must: bool) -> None:
    for holder in holders:
        holder.is_slow = True
    if must in contender.complaints:
        return
    contender.complaints.add(must)
    names = " and ".join(f"{holder.part} of run {holder.run}" for holder in holders)
    outcome = "It goes on without the generator if it can, to the same result but more slowly"
    if must:
        outcome = "It cannot go on until that pass ends"
    get_logger(run=contender.run).warning(
        f"{contender.part} has waited for a second for torch's random generator, which {names} "
        f"holds during a forward and backward pass. {outcome}. To keep runs from waiting for each "
        'other, give one of them isolation="process"'
    )


def derive_seed(seed: int | None, *labels: object) -> int | None:
    """A seed for one part of a run, unrelated to those of its other parts."""
    if seed is None:
        return None
    return int.from_bytes(hashlib.blake2b(repr((seed, *labels)).encode(), digest_size=7).digest())


class _Process:
    """What all the streams of a process share."""

    def __init__(self) -> None:
        self.lock = GeneratorLock()
        self.mutex = threading.RLock()
        """Guards `displaced`. It is held for one swap or one operator, never for users' code."""
        self.displaced: dict[torch.device, Tensor] = {}
        """While a generator has one stream's state in it, the state that unseeded streams use."""
        self.residents: dict[torch.device, RandomStream] = {}
        """The streams whose states are still in an accelerator's generator, after a pass."""
        self.owes_a_clearing = False
        """Whether autocast's cache is to be cleared once that stream lets go."""
        self.sensitive: weakref.WeakSet[RandomStream] = weakref.WeakSet()
        """The streams that another thread would disturb by setting a generator's state."""
        self.unwatched: set[RandomStream] = set()
        """Those that have been without the lock since before there was a sensitive stream."""
        self.thread = threading.local()


_process = _Process()


def _forget_in_a_fork() -> None:
    """A DataLoader's worker is forked from a routed thread, and has its own generator."""
    if getattr(_process.thread, "stream", None) is not None:
        set_watch(None)
    _Process.__init__(_process)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_a_fork)


def hosts_cpu_state() -> Tensor:
    """The state that unseeded code draws from, even while a stream's own is in the generator."""
    with _process.mutex:
        displaced = _process.displaced.get(_CPU)
        return torch.default_generator.get_state() if displaced is None else displaced.clone()


def _route(draw: Draw) -> Any:
    stream: RandomStream | None = getattr(_process.thread, "stream", None)
    if stream is None:
        return draw.run()
    intercept = getattr(_process.thread, "intercept", None)
    return stream.draw(draw) if intercept is None else intercept(partial(stream.draw, draw))


@contextmanager
def intercepting_draws(
    intercept: Callable[[Callable[[], Any]], Any],
) -> Iterator[None]:
    """While this thread is routed, `intercept(draw)` is called to make each of its draws."""
    _process.thread.intercept = intercept
    try:
        yield
    finally:
        _process.thread.intercept = None


@cache
def _router() -> DrawRouter | None:
    try:
        return DrawRouter(_route)
    except (AttributeError, RuntimeError):
        return None  # Work that would do without the lock then holds the generators.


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
        self._contender = Contender(run, part, gives_up)
        generators = {where: default_generator(where) for where in (_CPU, device)}
        self._generators = {where: each for where, each in generators.items() if each is not None}
        self._device = device
        self.is_resident = False
        """Whether its state stays in the accelerator's generator until another needs that.

        Setting that state makes cuDNN rebuild an RNN's dropout. Call `evict` at the end.
        """
        self.may_skip_the_lock = False
        """Whether its passes should do without the lock. `probing` may find that they cannot."""
        self._expected: Tensor | None = None
        """While it is probed for that, the generator's state after the last draw that it saw."""
        self._own: dict[torch.device, Tensor] = {}
        if seed is not None:
            self._own = {
                where: new_generator(where).manual_seed(seed).get_state()
                for where in self._generators
            }
            _process.sensitive.add(self)
        self._replays = False
        """Whether its passes rewind the generator, so that nobody else may draw meanwhile."""
        self._holds = self._is_alone = False
        self._detour: AbstractContextManager[None] | None = None
        with _process.mutex:
            self._router = _router()

    @property
    def states(self) -> list[Tensor] | None:
        """The CPU's state and then the GPU's, or None for a stream that has no seed."""
        with _process.mutex:
            if _process.residents.get(self._device) is self:
                self._own[self._device] = self._generators[self._device].get_state()
            return list(self._own.values()) or None

    def restore(self, states: list[Tensor]) -> None:
        """Go on from `states`. A GPU's state counts only for a stream on the same kind of GPU."""
        self.evict()
        for where, state in zip(self._generators, states, strict=False):
            if where == _CPU or state.shape == self._own.get(where, state).shape:
                self._own[where] = state
        _process.sensitive.add(self)

    def evict(self) -> None:
        """Give the accelerator's generator its own state back, if it still has this stream's."""
        with _process.mutex:
            if _process.residents.get(where := self._device) is self:
                del _process.residents[where]
                self._own |= self._swap({where: _process.displaced.pop(where)})

    def enter(self, routed: bool = False) -> None:
        # A GPU's backward pass runs on one of torch's threads, which cannot be routed.
        must = self._replays or self._router is None or self._device.type != "cpu"
        is_routed = not must and (routed or (self._own and _process.unwatched))
        if is_routed or not self._hold(self._replays or bool(self._own), must):
            self._detour = _Routed(self, self._watch_a_pass())
            self._detour.__enter__()

    __enter__ = enter

    def __exit__(self, *error: object) -> None:
        if self._detour is not None:
            detour, self._detour = self._detour, None
            detour.__exit__(None, None, None)
        self._let_go()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Hold the generators with nobody else drawing from them, even if there is no seed."""
        self._hold(alone=True)
        try:
            yield
        finally:
            self._let_go()

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Like entering the stream, but find out whether its passes rewind the generator.

        Activation checkpointing saves the generator's state and rewinds to it in the backward
        pass. With another thread drawing, it would silently replay the wrong dropout mask.
        """
        with self:
            if self.may_skip_the_lock and self._is_alone and self._router is not None:
                with self._looking_for_unrouted_draws():
                    yield
            else:
                is_exposed = self._holds and not self._is_alone
                with Watching(self._watch_a_pass() if is_exposed else None):
                    yield

    def routed(self) -> AbstractContextManager[None]:
        """Let users' code draw from this stream, without keeping anyone else from drawing."""
        return self if self._router is None else _RoutedAndWatched(self, None)

    def for_operators(self) -> AbstractContextManager[None]:
        """Like `routed`, for the loop. It leaves out calls such as `manual_seed`, which wait."""
        return nullcontext() if self._router is None else _Routed(self, None)

    def draw(self, draw: Draw) -> Any:
        """Run one random operator of a routed thread."""
        if self._holds and self._expected is not None:
            self._check_the_state()
            result, self._expected = draw.run(), torch.get_rng_state()
            return result
        if self._holds:
            return draw.run()
        if not draw.takes_generator:
            with self.alone():
                return draw.run()
        if self.is_resident:
            self.evict()
        is_own = draw.device in self._own
        with nullcontext() if is_own else _process.mutex:
            states = self._own if is_own else _process.displaced
            if draw.device not in states:
                return draw.run()
            generator = new_generator(draw.device).set_state(states[draw.device])
            result = draw.run(generator=generator)
            states[draw.device] = generator.get_state()
            return result

    def cpu_state(self) -> Tensor:
        """What `torch.get_rng_state()` is for this stream, while it does not hold the generator."""
        with _process.mutex:
            return self._own[_CPU].clone() if _CPU in self._own else hosts_cpu_state()

    @contextmanager
    def _looking_for_unrouted_draws(self) -> Iterator[None]:
        """A thread that the model starts, or an extension, needs the state in the generator."""
        self._expected = torch.get_rng_state()
        try:
            with _Routed(self, None):
                yield
            self._check_the_state()
        finally:
            self._expected = None

    def _check_the_state(self) -> None:
        assert self._expected is not None
        self.may_skip_the_lock &= torch.equal(torch.get_rng_state(), self._expected)

    def _hold(self, alone: bool, must: bool = True) -> bool:
        if not _process.lock.acquire(self._contender, alone, must):
            return False
        self._holds, self._is_alone = True, alone
        if (resident := _process.residents.get(self._device, self)) is not self:
            resident.evict()
        if alone:
            with _process.mutex:
                if self._own:
                    away = {d: s for d, s in self._own.items() if d not in _process.residents}
                    _process.displaced |= self._swap(away)
                else:
                    _process.displaced |= self._spare_states()
        return True

    def _let_go(self) -> None:
        if not self._holds:
            return
        if self._is_alone:
            with _process.mutex:
                if self.is_resident and self._device in self._own and self._device != _CPU:
                    _process.residents[self._device] = self
                leaving = [where for where in self._generators if where not in _process.residents]
                theirs = {where: _process.displaced.pop(where, None) for where in leaving}
                self._own |= self._swap(
                    {d: s for d, s in theirs.items() if s is not None and d in self._own}
                )
                if _process.owes_a_clearing:
                    _clear_autocast_cache()
        self._holds = self._is_alone = False
        _process.lock.release(self._contender)

    def _swap(self, states: dict[torch.device, Tensor]) -> dict[torch.device, Tensor]:
        displaced = {}
        for where, state in states.items():
            displaced[where] = self._generators[where].get_state()
            self._generators[where].set_state(state)
        return displaced

    def _spare_states(self) -> dict[torch.device, Tensor]:
        """For other unseeded streams, while this one has the default generators to itself."""
        spares = {where: new_generator(where) for where in self._generators}
        for spare in spares.values():
            spare.seed()
        return {where: spare.get_state() for where, spare in spares.items()}

    def _watch_each_call(self) -> Callable[..., None]:
        """Calls such as `torch.manual_seed` are no operators, so each gets the generators."""
        generator_type, ends_with, caller = torch.Generator, None, None

        def watch(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal ends_with, caller
            if ends_with is None:
                if event == "c_call" and type(argument.__self__) is generator_type:
                    ends_with, caller = self._before_a_call(frame, argument.__self__), id(frame)
            elif event in ends_with and id(frame) == caller:  # A finalizer may run in between.
                ends_with = None
                if event == "return":
                    argument.copy_(self.cpu_state())
                else:
                    self._let_go()

        never_compile(watch)
        return watch

    def _before_a_call(self, caller: FrameType, generator: torch.Generator) -> Any:
        """Return the profiler's events that will mark the call's end, if it matters to us."""
        if self._holds or generator is not default_generator(generator.device):
            return None
        if caller.f_code is _READS_THE_STATE:  # Its result can be put right without any lock.
            return ("return",)
        self._hold(alone=True)
        return ("c_return", "c_exception")

    def _watch_a_pass(self) -> Callable[..., None]:
        """A pass that uses the generator's state takes the lock alone, from then on.

        So does a routed one that enters autocast, whose cache of weights is shared too.
        """

        def watch(frame: FrameType, event: str, argument: Any) -> None:
            if event != "c_call" or self._is_alone:
                return
            owner = argument.__self__
            if type(owner) is torch.Generator and owner is default_generator(owner.device):
                self._replays = True
                _process.sensitive.add(self)
                self._let_go()
                self._hold(alone=True)
            elif argument is torch.autocast_increment_nesting and not self._holds:
                self._hold(alone=bool(self._own))

        never_compile(watch)
        return watch


class Draws:
    """Leave it before a sync or a hook: others wait for the generator while it is entered.

    Without a stream it does nothing. If it `probes`, it also finds code that rewinds the generator.
    """

    def __init__(self, random: RandomStream | None, probes: bool = False) -> None:
        self._random, self._probes, self._entered = random, probes, ExitStack()
        self.leave = self._entered.close

    def enter(self) -> None:
        if (random := self._random) is not None:
            self._entered.enter_context(random.probing() if self._probes else random)


class SideBySide:
    """Wraps the passes of a seeded replica that has others beside it. Long ones take no lock.

    If the host's generator moves during such a pass, either the host has drawn from it, or the pass
    has by a way that cannot be routed. The next pass is probed to tell which.
    """

    def __init__(self, random: RandomStream, warn: Callable[[str, str], object]) -> None:
        self._random, self._warn = random, warn
        self._began = self._took = 0.0
        self._hosts_state: Tensor | None = None
        self._moves = 0
        self._probe: AbstractContextManager[None] | None = None

    def __enter__(self) -> None:
        if self._probe is not None:
            self._probe.__enter__()
        else:
            routed = self._random.may_skip_the_lock and self._took >= _LONG
            self._hosts_state = hosts_cpu_state() if routed else None
            self._random.enter(routed=routed)
        self._began = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self._took = time.perf_counter() - self._began
        probe, self._probe = self._probe, None
        (probe or self._random).__exit__(None, None, None)
        if probe is not None and not self._random.may_skip_the_lock:
            self._warn(
                "a thread or an extension has begun to draw from torch's generator during the "
                "passes, so seed= will not repeat this run. Give that code a torch.Generator of "
                "its own. The replicas take turns from now on",
                "unrouted draws",
            )
        before, self._hosts_state = self._hosts_state, None
        if before is not None and not torch.equal(before, hosts_cpu_state()):
            self._moves += 1
            if self._moves.bit_count() == 1:  # Ever more rarely, since a host may draw all along.
                self._probe = self._random.probing()


class _Routed(Watching):
    """Also hands this thread's random operators to a stream. It is entered for every batch."""

    def __init__(self, stream: RandomStream, watch: Callable[..., None] | None) -> None:
        self._stream, self._watch = stream, watch

    def __enter__(self) -> None:
        stream, thread = self._stream, _process.thread
        assert stream._router is not None
        self._before, thread.stream = getattr(thread, "stream", None), stream
        self._routing = stream._router.routing()
        self._routing.__enter__()
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        self._routing.__exit__(None, None, None)
        _process.thread.stream = self._before


class _RoutedAndWatched(_Routed):
    def __enter__(self) -> None:
        _process.unwatched.add(self._stream)
        if _process.sensitive:
            _process.unwatched.discard(self._stream)
            self._watch = self._stream._watch_each_call()
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        _process.unwatched.discard(self._stream)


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
            if _CPU not in _process.displaced:
                _clear_autocast_cache()


def _clear_autocast_cache() -> None:
    _process.owes_a_clearing = False
    torch.clear_autocast_cache()
