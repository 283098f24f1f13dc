"""Watching users' code while it makes layers: one thread at a time, and noting what it draws.

While `from_pretrained` runs, it changes torch's default dtype and init functions for every thread.
And the next process would draw other values without a seed, so no checkpoint may leave those out.
"""

import math
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..batch import tensors_in
from ..errors import Aborted
from ..runtime.randomness import intercepting_draws
from .members import named_tensors
from .memory import is_dense

_IDLE = 1.0  # Seconds without a call of torch's.


class Building(TorchFunctionMode):
    """Wrap users' code that makes layers. One thread of the process has the turn at a time.

    Code that waits for something else, such as a download, loses its turn if it has left torch's
    settings as it found them. It then waits for another at its next call of torch's.
    """

    _mutex = threading.Lock()
    _holder: ClassVar["Building | None"] = None

    def __init__(self, gives_up: Callable[[], bool]) -> None:
        super().__init__()
        self._gives_up, self._last_call = gives_up, math.inf

    def __enter__(self) -> None:
        self._take_the_turn()
        self._last_call = time.monotonic()
        super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        with self._mutex:
            if Building._holder is self:
                Building._holder = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        self._last_call = math.inf
        try:
            self._take_the_turn()
            return func(*args, **kwargs or {})
        finally:
            self._last_call = time.monotonic()

    def _take_the_turn(self) -> None:
        while True:
            with self._mutex:
                if (holder := Building._holder) is self:
                    return
                if holder is None or holder._is_idle():
                    Building._holder, self._as_found = self, _settings()
                    return
            if self._gives_up():
                raise Aborted
            time.sleep(0.005)

    def _is_idle(self) -> bool:
        return time.monotonic() > self._last_call + _IDLE and self._as_found == _settings()


def _settings() -> object:
    return torch.get_default_dtype(), vars(torch.nn.init).copy()


_OVERWRITES = {"copy_", "fill_", "zero_", "constant_", "uniform_", "normal_", "kaiming_uniform_"}
_LEAVES_TORCH = {"numpy", "__array__", "tolist", "item", "__int__", "__float__", "untyped_storage"}
_FIRST_WORD = 2**31  # Of Python's generator, whatever its seed, until the first draw.
_LARGEST_SEED = 2**32  # Above it are those that `torch.seed()` makes up.


class DrawnTensors(TorchFunctionMode):
    """Follows random numbers from each draw, through whatever is computed from them.

    A layer that is initialised at random and then loaded from a file ends up with none.
    """

    def __init__(self, has_a_seed: bool) -> None:
        super().__init__()
        self._is_on = not has_a_seed
        self._last_state, self._is_seeded = torch.get_rng_state(), False
        self._draws = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._may_be_anywhere = False

    @contextmanager
    def following(self) -> Iterator[None]:
        with self._watching(), self if self._is_on else nullcontext():
            yield

    @contextmanager
    def counting(self) -> Iterator[None]:
        """For code whose tensors cannot be followed. If it draws, any of them may be random."""
        before = self._draws
        with self._watching():
            yield
        self._may_be_anywhere |= self._draws > before

    def names(self, model: nn.Module) -> list[str]:
        """Those of the model's parameters and buffers."""
        members = named_tensors(model).items()
        return [name for name, each in members if self._may_be_anywhere or self._is_drawn(each)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        before, name = self._draws, getattr(func, "__name__", "")
        result = func(*args, **kwargs or {})
        if self._draws == before and not self._storages:
            return result
        given = list(tensors_in((args, kwargs)))
        written = given[:1] if name == "__setitem__" else list(tensors_in(result))
        try:
            self._follow(name, given, written, has_drawn=self._draws > before)
        except RuntimeError:  # Inside `torch.func`, a tensor has no storage.
            self._may_be_anywhere = True
        return result

    def _follow(
        self, name: str, given: list[Tensor], written: list[Tensor], has_drawn: bool
    ) -> None:
        overwrites = name in _OVERWRITES and _is_all_of_its_storage(given[0])
        if has_drawn or any(map(self._is_drawn, given[overwrites:])):
            self._may_be_anywhere |= name in _LEAVES_TORCH
            self._storages |= {tensor.untyped_storage() for tensor in written if is_dense(tensor)}
        elif overwrites:
            self._storages.discard(given[0].untyped_storage())

    def _is_drawn(self, tensor: Tensor) -> bool:
        return is_dense(tensor) and tensor.untyped_storage() in self._storages

    def _count(self, draw: Callable[[], Any]) -> Any:
        """The generator counts as seeded from when the factory has set it to a seed's start."""
        if not torch.equal(state := torch.get_rng_state(), self._last_state):
            seed = (generator := torch.Generator().set_state(state)).initial_seed()
            is_at_the_start = torch.equal(generator.manual_seed(seed).get_state(), state)
            self._is_seeded = is_at_the_start and seed < _LARGEST_SEED
        self._draws += not self._is_seeded
        result, self._last_state = draw(), torch.get_rng_state()
        return result

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Numbers from Python's and NumPy's global generators cannot be followed."""
        before = _other_states()
        with intercepting_draws(self._count) if self._is_on else nullcontext():
            yield
        self._may_be_anywhere |= any(
            now not in (old, None) for now, old in zip(_other_states(), before, strict=True)
        )


def _is_all_of_its_storage(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()


def _other_states() -> tuple[object, object]:
    """Python's and NumPy's, or None for one that has been seeded and not drawn from since."""
    python = random.getstate()[1]
    numpy: Any = np.random.get_state(legacy=False)["state"]
    words = [np.asarray(each).tobytes() for each in numpy.values()]
    as_seeded: Any = np.random.RandomState(numpy.get("key", [0])[0]).get_state(legacy=False)[
        "state"
    ]
    is_seeded = words == [np.asarray(each).tobytes() for each in as_seeded.values()]
    return None if python[0] == _FIRST_WORD else python, None if is_seeded else words
