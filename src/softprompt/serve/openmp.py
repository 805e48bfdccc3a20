"""Keep the worker's pool of OpenMP threads the only one in the process.

Each thread that runs a torch operation gets a pool, which lasts as long as that thread does. Once
the pools together have more threads than there are cores, GNU's OpenMP puts threads to sleep after
every operation. Waking them again doubles the time of a small request.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import torch

_SOFT_PAUSE = 1
"""OpenMP's `omp_pause_soft`, which keeps the thread's settings."""


def release_thread_pool() -> None:
    """End the calling thread's pool, if it has one. Its next torch operation starts another."""
    pause = _gnu_pause_function()
    if pause is not None:
        pause(_SOFT_PAUSE)


@cache
def _gnu_pause_function() -> Callable[[int], int] | None:
    library = ctypes.CDLL(torch._C.__file__)
    # In LLVM's and Intel's OpenMP, the same function would pause the worker's pool too.
    if hasattr(library, "__kmpc_fork_call"):
        return None
    return getattr(library, "omp_pause_resource_all", None)
