"""Remember the keys and values of the tokens that a task puts before every row."""

import threading
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from softprompt.encoders import Prompt

MOST_BYTES = 2 * 2**30


class PrefixCache:
    """An entry lives as long as its `Prompt`, and a prompt that changes is a new object.

    Once the cache is full, further tasks compute their lead once per batch.
    """

    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[Prompt, tuple[Hashable, Tensor]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return PrefixCache, ()

    def get(self, prompt: Prompt, stamp: Hashable) -> Tensor | None:
        found, block = self._entries.get(prompt, (None, None))
        return block if found == stamp else None

    def put(self, prompt: Prompt, stamp: Hashable, block: Tensor) -> None:
        if not block.isfinite().all():
            return  # Another task's NaN spreads through a shared tile, and must not outlast it.
        with self._lock:
            if block.nbytes + sum(held.nbytes for _, held in self._entries.values()) <= MOST_BYTES:
                self._entries[prompt] = stamp, block
