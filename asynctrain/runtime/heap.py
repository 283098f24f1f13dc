"""Having glibc hand freed memory back to the system."""

import ctypes
import sys

_WORTHWHILE = 32 * 2**20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Freed:
    """glibc keeps freed blocks of up to 32 MB, so parts that were moved would stay resident."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, nbytes: int) -> None:
        self._bytes += nbytes
        if _trim is not None and self._bytes >= _WORTHWHILE:
            self._bytes = 0
            _trim(ctypes.c_size_t(0))
