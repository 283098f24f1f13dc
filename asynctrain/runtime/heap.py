"""When glibc keeps freed memory, and when it hands it back to the system."""

import ctypes
import sys

import torch

_WORTHWHILE = 32 * 2**20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def keep_between_steps() -> None:
    """glibc keeps twice the largest block yet freed, so free one that was never touched.

    Otherwise each step faults its activations in again, and threads queue in the kernel for that.
    """
    torch.empty(_WORTHWHILE - 2**20, dtype=torch.uint8, device="cpu")


class Freed:
    """glibc keeps freed blocks of up to 32 MB, so parts that were moved would stay resident."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, nbytes: int) -> None:
        self._bytes += nbytes
        if _trim is not None and self._bytes >= _WORTHWHILE:
            self._bytes = 0
            _trim(ctypes.c_size_t(0))
