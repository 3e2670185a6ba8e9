"""One memory map over many files, which holds no file open.

Python's own maps each keep a descriptor, and each would need a gather of its own. Here one range of addresses is
reserved, and the files are mapped over its parts, so that one numpy call reaches rows in all of them.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

# The same on Linux, macOS and the BSDs. Python does not export it.
MAP_FIXED = 0x10
# Files start at multiples of a huge page, so that the kernel can map their cached pages in large pieces.
ALIGNMENT = 1 << 21
# Linux allows a process 65,530 maps, and each file takes two.
MOST_FILES = 24_000


class JointMap:
    """`memory[addresses[k]:]` is file k once it has been placed. Dropping `memory` unmaps them all."""

    def __init__(self, sizes: Sequence[int]) -> None:
        if sys.platform == "win32" or len(sizes) > MOST_FILES:
            raise OSError("these files can't be mapped together")
        self._sizes = sizes
        *addresses, end = accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0)
        # Nothing can be written to it, so it takes no memory, however large it is.
        self.memory = mmap.mmap(-1, end + ALIGNMENT, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        self._base = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.addresses = [address + -self._base % ALIGNMENT for address in addresses]

    def place(self, number: int, descriptor: int) -> None:
        """Map a file into its part. The descriptor may then be closed."""
        wanted = self._base + self.addresses[number]
        placed = _system_mmap()(wanted, self._sizes[number], mmap.PROT_READ, mmap.MAP_SHARED | MAP_FIXED, descriptor, 0)
        if placed != wanted:
            raise OSError(ctypes.get_errno(), "a file can't be mapped")


@cache
def _system_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    function.restype = ctypes.c_void_p
    return function
