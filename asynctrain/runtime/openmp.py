"""Giving back a thread's idle OpenMP workers.

Each thread that makes a parallel torch call gets a team of its own, and keeps it. Once a process
has more such workers than cores, libgomp has them all sleep between calls where they would spin,
and a step of a few milliseconds takes twice as long.
"""

import ctypes
import sys

import torch  # noqa: F401  (It loads the library.)

_SOFT = 1
_symbols = ctypes.PyDLL(None) if sys.platform == "linux" else None
# Only libgomp's ends just the caller's team. LLVM's and Intel's, which also have this, end all.
_is_gnu = hasattr(_symbols, "GOMP_parallel") and not hasattr(_symbols, "kmp_get_blocktime")
_pause = getattr(_symbols, "omp_pause_resource_all", None) if _is_gnu else None


def dismiss_team() -> None:
    """The calling thread's next parallel call starts a new team. Its thread count is kept."""
    if _pause is not None:
        _pause(_SOFT)
