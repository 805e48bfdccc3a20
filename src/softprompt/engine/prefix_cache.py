"""Remember the keys and values of the tokens that a task puts before every row."""

import threading
from collections.abc import Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from softprompt.encoders import Prompt
from softprompt.tasks import TokenIds

MAX_BYTES = 2 * 2**30


class _Entry(NamedTuple):
    token_ids: TokenIds
    version: Hashable
    key_values: Tensor  # [layers, 2, length, heads, size]


class PrefixCache:
    """One shared prefix for each prompt, within `MAX_BYTES` in all.

    An entry lives as long as its `Prompt`, and a prompt that changes is a new object. `version`
    stands for everything else that the keys depend on, such as the weights and their precision.
    Once the cache is full, further tasks compute their shared prefix once in each pass.
    """

    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[Prompt, _Entry] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["PrefixCache"], tuple[()]]:
        """A copy of a model starts with an empty cache, since a lock can't be copied."""
        return PrefixCache, ()

    def __contains__(self, prompt: Prompt) -> bool:
        return prompt in self._entries

    def get(self, prompt: Prompt, token_ids: TokenIds, version: Hashable) -> Tensor | None:
        """The keys and values of the prompt's learned prefix and these tokens, if they are held."""
        entry = self._entries.get(prompt)
        if entry is None or entry.version != version or entry.token_ids != token_ids:
            return None
        return entry.key_values

    def put(
        self, prompt: Prompt, token_ids: TokenIds, version: Hashable, key_values: Tensor
    ) -> None:
        """Keep `[layers, 2, length, heads, size]` keys and values, if there is room."""
        if not key_values.isfinite().all():
            return  # Another task's NaN spreads through a shared tile, and must not outlast it.
        with self._lock:
            held_bytes = 0
            for other, entry in list(self._entries.items()):
                if other is prompt or entry.version != version:
                    del self._entries[other]
                else:
                    held_bytes += entry.key_values.nbytes
            if held_bytes + key_values.nbytes <= MAX_BYTES:
                self._entries[prompt] = _Entry(token_ids, version, key_values)
