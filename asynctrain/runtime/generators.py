"""Random generators: each device's default one, and those that a user's object holds."""

import random
from functools import partial
from typing import Any

import numpy as np
import torch


def is_generator(value: object) -> bool:
    """Whether it is one whose state can be saved, and is not the whole process's."""
    kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    is_excluded = value is torch.default_generator or isinstance(value, random.SystemRandom)
    return isinstance(value, kinds) and not is_excluded


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


class _ByFunctions:
    """The default generator of a back end that shows only its state, as Apple's does."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self.get_state = partial(backend.get_rng_state, device)
        self.set_state = partial(backend.set_rng_state, device=device)


def default_generator(device: torch.device) -> Any:
    """Something with `get_state` and `set_state`, or None if the device has no generator."""
    if device.type == "cpu":
        return torch.default_generator
    backend = torch.get_device_module(device)
    if generators := getattr(backend, "default_generators", ()):
        return generators[device.index or 0]
    return _ByFunctions(backend, device) if hasattr(backend, "get_rng_state") else None


def new_generator(device: torch.device) -> torch.Generator:
    return torch.Generator(device)
