"""The state of a random generator that a user's object holds: torch's, NumPy's or Python's."""

import random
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
