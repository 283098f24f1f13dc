"""Tools for testing plugins and programs that use asynctrain. They need no test framework."""

from .faults import Fail, failing
from .gate import Gate
from .leaks import no_leaks
from .recorder import Recorder
from .tiny import tiny_data, tiny_recipe

__all__ = ["Fail", "Gate", "Recorder", "failing", "no_leaks", "tiny_data", "tiny_recipe"]
