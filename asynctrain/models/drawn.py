"""Finding the tensors that a model's factory has filled from a generator that has no seed.

The next process would build other values for them, so a checkpoint cannot leave them out.
"""

import random
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..batch import tensors_in
from ..runtime.randomness import intercepting_draws
from .memory import is_dense

_OVERWRITES = {"copy_", "fill_", "zero_", "constant_", "uniform_", "normal_", "kaiming_uniform_"}
_LEAVES_TORCH = {"numpy", "__array__", "tolist"}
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
        parameters = model.named_parameters(remove_duplicate=False)
        members = [*parameters, *model.named_buffers(remove_duplicate=False)]
        return [name for name, each in members if self._may_be_anywhere or self._is_drawn(each)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, name = self._draws, getattr(func, "__name__", "")
        result = func(*args, **kwargs or {})
        if self._draws == before and not self._storages:
            return result
        given = list(tensors_in((args, kwargs)))
        overwrites = name in _OVERWRITES and _is_all_of_its_storage(given[0])
        if self._draws > before or any(map(self._is_drawn, given[overwrites:])):
            self._may_be_anywhere |= name in _LEAVES_TORCH
            written = given[:1] if name == "__setitem__" else tensors_in(result)
            self._storages |= {tensor.untyped_storage() for tensor in written if is_dense(tensor)}
        elif overwrites:
            self._storages.discard(given[0].untyped_storage())
        return result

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
        self._may_be_anywhere |= _other_states() != before


def _is_all_of_its_storage(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()


def _other_states() -> object:
    state: Any = np.random.get_state(legacy=False)["state"]
    return random.getstate(), [np.asarray(each).tobytes() for each in state.values()]
