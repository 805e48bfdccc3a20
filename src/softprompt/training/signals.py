"""Put off Ctrl-C and SIGTERM until the step is finished and saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred_signals(enabled: bool) -> Iterator[list[int]]:
    """Collect the signals in a list, and act on them when the block ends.

    A second Ctrl-C acts at once. Only the main thread gets signals, so in any other thread the
    list stays empty.
    """
    caught: list[int] = []

    def collect(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    previous_handlers = {}
    if enabled and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, collect)
    try:
        yield caught
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if caught:
        raise interruption(caught)


def interruption(caught: list[int]) -> BaseException:
    """The exception that ends a run after these signals, or after a signal to another process."""
    if signal.SIGINT in caught:
        return KeyboardInterrupt()
    return SystemExit(128 + signal.SIGTERM)
