"""Keeping objects of the user's own in a run's checkpoints."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from asynctrain import Context, Plugin, RunStarted, hook


class KeepState(Plugin):
    """Has checkpoints keep these objects, and gives them their state back on a resume.

    `restore` leaves them as they are, so that a privacy budget stays spent.

    Args:
        **objects: By name, anything that has `state_dict()` and `load_state_dict()`, or a random
            generator of Python, NumPy or torch. `random`, `numpy.random` and `torch` mean the
            global ones.

    Raises:
        TypeError: If an object is none of those.
    """

    def __init__(self, **objects: Any) -> None:
        self._methods = {name: _methods_of(name, each) for name, each in objects.items()}

    def state_dict(self) -> dict[str, Any]:
        return {name: get() for name, (get, _) in self._methods.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._methods.keys() & state.keys():
            self._methods[name][1](state[name])

    @hook(RunStarted)
    def try_them(self, event: RunStarted, ctx: Context) -> None:
        self.state_dict()

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "KeepState cannot tell which process uses its objects. Leave out isolation=, or give "
            "the state to a plugin of your own"
        )


def _methods_of(name: str, thing: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if thing is torch or thing is torch.random:
        thing = torch.default_generator
    if thing is random or isinstance(thing, random.Random):
        return thing.getstate, thing.setstate
    if thing is np.random or isinstance(thing, np.random.RandomState):
        return partial(thing.get_state, legacy=False), thing.set_state
    if isinstance(thing, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(thing, "bit_generator", thing)
        return lambda: bits.state, partial(setattr, bits, "state")
    if isinstance(thing, torch.Generator):
        return thing.get_state, thing.set_state
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        return thing.state_dict, thing.load_state_dict
    raise TypeError(
        f"KeepState's {name} must have state_dict() and load_state_dict(), or be a random "
        f"generator; got {type(thing)}"
    )
