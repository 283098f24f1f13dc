"""Tools for testing plugins and programs that use asynctrain. They need no test framework."""

from .contract import check_plugin
from .leaks import no_leaks
from .plugins import Fail, Gate, Recorder, failing
from .tiny import tiny_data, tiny_recipe

__all__ = [
    "Fail",
    "Gate",
    "Recorder",
    "check_plugin",
    "failing",
    "no_leaks",
    "tiny_data",
    "tiny_recipe",
]
