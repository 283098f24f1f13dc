"""Giving back what native libraries keep: glibc's freed memory, and idle OpenMP workers.

Each thread that makes a parallel torch call gets a team of its own, and keeps it. Once a process
has more such workers than cores, libgomp has them all sleep between calls where they would spin,
and a step of a few milliseconds takes twice as long.
"""

import ctypes
import os
import sys
import threading
from pathlib import Path

_WORTHWHILE = 32 * 2**20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_SOFT = 1
_FORKED_WITHOUT_EXEC = 0x40

_symbols = ctypes.PyDLL(None) if sys.platform == "linux" else None
# Only libgomp's ends just the caller's team. LLVM's and Intel's, which also have this, end all.
_is_gnu = hasattr(_symbols, "GOMP_parallel") and not hasattr(_symbols, "kmp_get_blocktime")
_pause = getattr(_symbols, "omp_pause_resource_all", None) if _is_gnu else None


class Freed:
    """glibc keeps freed blocks of up to 32 MB, so parts that were moved would stay resident."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, nbytes: int) -> None:
        self._bytes += nbytes
        if _trim is not None and self._bytes >= _WORTHWHILE:
            self._bytes = 0
            _trim(ctypes.c_size_t(0))


def _find_own_pid() -> int | None:
    """None in a process that may have come from a fork. A kernel that shows no flags cannot say."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return None
    return os.getpid() if flags and not flags & _FORKED_WITHOUT_EXEC else None


_unforked = _find_own_pid()


def release_openmp_threads() -> None:
    """The calling thread's next parallel call starts a new team. Its thread count is kept."""
    # The thread that forked would wait for ever for workers that stayed with the parent.
    pid = os.getpid()
    if _pause is not None and (pid == _unforked or pid != threading.get_native_id()):
        _pause(_SOFT)
