"""Keep the memory of one pass's tensors for the next.

glibc hands freed memory back to the system, so each layer or step would fault in fresh pages for
its activations. That can take longer than the arithmetic on them.
"""

import ctypes
import os
import platform
from functools import cache

MAX_KEPT_BYTES = 2**29
"""How much free memory may stay at the top of the heap."""
MAX_HEAP_ALLOCATION = 2**25
"""Larger blocks are mapped one by one, and returned when freed. glibc's own threshold rises to
this and no higher. Beyond it, the user's large arrays would stay in the heap once freed."""
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


@cache
def keep_freed_memory() -> None:
    """Raise glibc's two thresholds for the whole process, unless the user has tuned its malloc."""
    if platform.libc_ver()[0] != "glibc" or _is_tuned():
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, MAX_HEAP_ALLOCATION)
    libc.mallopt(_M_TRIM_THRESHOLD, MAX_KEPT_BYTES)


def _is_tuned() -> bool:
    if "MALLOC_TRIM_THRESHOLD_" in os.environ or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        return True
    return "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
