"""Random streams of a run's own, although torch has only one default generator for each device.

There are two ways for code to draw from a stream, and both give the same numbers.

- A training pass *holds* the generators. It takes their lock, and a seeded stream swaps its state
  into them. That costs a few microseconds for the whole pass.
- All other work runs *aside*, with no lock. Each of its random operators is handed a generator
  that has the stream's state. So it may wait for as long as it likes, and nobody waits for it.

A training pass that is kept from the lock by another run goes aside too, if it can. So do the long
passes of a run's seeded replicas, which would otherwise take turns.
"""

import hashlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .generator_lock import Contender, GeneratorLock
from .generators import default_generator, new_generator
from .torch_compat import Draw, DrawRouter, never_compile

_CPU = torch.device("cpu")
_READS_THE_STATE = torch.get_rng_state.__code__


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
        self.lodgers: dict[torch.device, RandomStream] = {}
        """The streams whose states are still in an accelerator's generator, after a pass."""
        self.owes_a_clearing = False
        """Whether autocast's cache is to be cleared once that stream lets go."""
        self.sensitive: weakref.WeakSet[RandomStream] = weakref.WeakSet()
        """The streams that another thread would disturb by setting a generator's state."""
        self.unwatched: set[RandomStream] = set()
        """Those that went aside while there was no sensitive stream, and have not come back."""
        self.thread = threading.local()


_process = _Process()


def _forget_in_a_fork() -> None:
    """A DataLoader's worker is forked from a thread that is aside, and has its own generator."""
    if getattr(_process.thread, "stream", None) is not None:
        sys.setprofile(None)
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
    """While this thread is aside, `intercept(draw)` is called to make each of its draws."""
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
        return None  # Work that would run aside then holds the generators.


class RandomStream:
    """The random numbers of one `part` of a `run`. Make it and use it on worker threads.

    Without a seed, it draws from the default generators as the host has left them. Entering it is
    for a training pass, and `aside` is for all else. A wait for the lock ends when it `gives_up`.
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
        self.lodges = False
        """Whether its state stays in the accelerator's generator until another needs that.

        Setting that state makes cuDNN rebuild an RNN's dropout. Call `move_out` at the end.
        """
        self.may_go_aside = False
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
            if _process.lodgers.get(self._device) is self:
                self._own[self._device] = self._generators[self._device].get_state()
            return list(self._own.values()) or None

    def restore(self, states: list[Tensor]) -> None:
        """Go on from `states`. A GPU's state counts only for a stream on the same kind of GPU."""
        self.move_out()
        for where, state in zip(self._generators, states, strict=False):
            if where == _CPU or state.shape == self._own.get(where, state).shape:
                self._own[where] = state
        _process.sensitive.add(self)

    def move_out(self) -> None:
        """Give the accelerator's generator its own state back, if it still has this stream's."""
        with _process.mutex:
            if _process.lodgers.get(where := self._device) is self:
                del _process.lodgers[where]
                self._own |= self._swap({where: _process.displaced.pop(where)})

    def enter(self, aside: bool = False) -> None:
        # A GPU's backward pass runs on one of torch's threads, which cannot be taken aside.
        must = self._replays or self._router is None or self._device.type != "cpu"
        goes_aside = not must and (aside or (self._own and _process.unwatched))
        if goes_aside or not self._hold(self._replays or bool(self._own), must):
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
            if self.may_go_aside and self._is_alone and self._router is not None:
                with self._looking_for_unrouted_draws():
                    yield
            else:
                is_exposed = self._holds and not self._is_alone
                with _Watching(self._watch_a_pass() if is_exposed else None):
                    yield

    def aside(self) -> AbstractContextManager[None]:
        """Let users' code draw from this stream, without keeping anyone else from drawing."""
        return self if self._router is None else _Aside(self, None)

    def for_operators(self) -> AbstractContextManager[None]:
        """Like `aside`, for the loop. It leaves out calls such as `manual_seed`, which may wait."""
        return nullcontext() if self._router is None else _Routed(self, None)

    def draw(self, draw: Draw) -> Any:
        """Run one random operator of a thread that is aside."""
        if self._holds and self._expected is not None:
            self._check_the_state()
            result, self._expected = draw.run(), torch.get_rng_state()
            return result
        if self._holds:
            return draw.run()
        if not draw.takes_generator:
            with self.alone():
                return draw.run()
        if self.lodges:
            self.move_out()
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
        self.may_go_aside &= torch.equal(torch.get_rng_state(), self._expected)

    def _hold(self, alone: bool, must: bool = True) -> bool:
        if not _process.lock.acquire(self._contender, alone, must):
            return False
        self._holds, self._is_alone = True, alone
        if (lodger := _process.lodgers.get(self._device, self)) is not self:
            lodger.move_out()
        if alone:
            with _process.mutex:
                if self._own:
                    away = {d: s for d, s in self._own.items() if d not in _process.lodgers}
                    _process.displaced |= self._swap(away)
                else:
                    _process.displaced |= self._spare_states()
        return True

    def _let_go(self) -> None:
        if not self._holds:
            return
        if self._is_alone:
            with _process.mutex:
                if self.lodges and self._device in self._own and self._device != _CPU:
                    _process.lodgers[self._device] = self
                leaving = [where for where in self._generators if where not in _process.lodgers]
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
        generator_type, ends_with = torch.Generator, None

        def watch(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal ends_with
            if ends_with is None:
                if event == "c_call" and type(argument.__self__) is generator_type:
                    ends_with = self._before_a_call(frame, argument.__self__)
            elif event in ends_with:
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

        So does one that is aside and enters autocast, whose cache of weights is shared too.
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


class _Watching:
    """Has `watch`, if there is one, told of each call that this thread makes."""

    def __init__(self, watch: Callable[..., None] | None) -> None:
        self._watch = watch

    def __enter__(self) -> None:
        if self._watch is not None:
            self._profiler: Any = sys.getprofile()
            sys.setprofile(self._watch)

    def __exit__(self, *error: object) -> None:
        if self._watch is not None:
            sys.setprofile(self._profiler if callable(self._profiler) else None)
            if hasattr(self._profiler, "enable"):  # cProfile's cannot be set as a function is.
                self._profiler.enable()


class _Routed(_Watching):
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


class _Aside(_Routed):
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
