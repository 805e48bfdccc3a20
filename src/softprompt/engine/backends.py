"""Choose torch's GPU kernels for the length of a `with` block.

torch holds these settings for the whole process, so the threads that need one are counted, and
the user's value comes back when the last of them leaves.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch


class _GlobalSetting[T]:
    """One of torch's settings, which has `value` while any thread is inside a `with` block."""

    def __init__(self, read: Callable[[], T], write: Callable[[T], None], value: T) -> None:
        self._read = read
        self._write = write
        self._value = value
        self._previous = value
        self._holders = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._holders == 0:
                self._previous = self._read()
                self._write(self._value)
            self._holders += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders == 0:
                self._write(self._previous)


def _read_determinism() -> tuple[bool, bool]:
    enabled = torch.are_deterministic_algorithms_enabled()
    return enabled, torch.is_deterministic_algorithms_warn_only_enabled()


def _write_determinism(setting: tuple[bool, bool]) -> None:
    enabled, warn_only = setting
    torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


_NO_CUDNN_ATTENTION = _GlobalSetting(
    torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp, False
)
# With `warn_only`, SDPA's backward pass would warn and keep its atomic adds.
_DETERMINISM = _GlobalSetting(_read_determinism, _write_determinism, (True, False))


def without_cudnn_attention(device: torch.device) -> AbstractContextManager[None]:
    """Keep SDPA off cuDNN, which builds a plan for each new shape. Ours change at every step."""
    return _NO_CUDNN_ATTENTION if device.type == "cuda" else nullcontext()


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """Make the forward and backward passes inside the block repeat bit for bit.

    On CUDA, `index_add` and the backward passes of `index_select` and of attention add in
    whichever order their threads arrive, so a resumed run would drift from an unbroken one.
    On other devices this does nothing.
    """
    if device.type != "cuda":
        yield
        return
    with _DETERMINISM, _NO_CUDNN_ATTENTION:
        yield
