"""Prompts that act only after a row's text, so that the plain backbone reads the text once.

Such a row runs in two stages. Its text is read with no prompt and no gradient, together with the
other rows' texts. The template's closing words then see the text's keys and values as given, just
as they see the prefix's.
"""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from softprompt.encoders import Prompt
from softprompt.engine.placement import token_type_ids
from softprompt.errors import SoftpromptError
from softprompt.tasks import Example, TokenIds
from softprompt.tasks.example import Kind

MAX_BYTES = 2 * 2**30


class Text(NamedTuple):
    """What the plain backbone reads of a row.

    Attributes:
        token_ids: The row up to the end of its last field. On an encoder the row's final token
            follows, since an encoder has never seen a text without its `[SEP]` or `</s>`.
        token_type_ids: Their segments, or nothing if all are 0.
        end: The position of the first closing word.
    """

    token_ids: TokenIds
    token_type_ids: TokenIds
    end: int


@dataclass(frozen=True, eq=False)
class TextStates:
    """A text that has been read."""

    text: Text
    key_values: Tensor  # [layers, 2, tokens, heads, size]
    states: Tensor  # [tokens, hidden] last hidden states, or none if nothing will read them

    @property
    def nbytes(self) -> int:
        return self.key_values.nbytes + self.states.nbytes


def split_text(kind: Kind, prompt: Prompt, example: Example) -> tuple[Text | None, Example]:
    """The text that is read without the prompt, if any, and the rest of the row as an example."""
    if not prompt.read_once:
        return None, example
    # The answer follows from the last token, so at least that one must see the prompt.
    end = min(example.text_end, len(example.tokens) - 1)
    _require_answer_after_text(kind, example, end)
    if end == 0:
        return None, replace(example, shared_prefix_length=0)

    token_ids = example.tokens[:end]
    segments = token_type_ids(example)
    text_segments = segments[:end]
    if kind != "decoder":
        token_ids += example.tokens[-1:]
        text_segments += segments[-1:]
    second_segment_start = None
    if example.second_segment_start is not None:
        second_segment_start = max(example.second_segment_start - end, 0)
    closing = replace(
        example,
        tokens=example.tokens[end:],
        shared_prefix_length=0,
        mask_index=max(example.mask_index - end, 0),
        second_segment_start=second_segment_start,
        text_end=0,
    )
    return Text(token_ids, text_segments, end), closing


def _require_answer_after_text(kind: Kind, example: Example, end: int) -> None:
    if example.objective in ("tags", "span", "next_tokens"):
        raise SoftpromptError(
            "With read_once=True the prompt doesn't change how the text is read, so it can't learn "
            "spans, an answer in the text or a conversation. Leave read_once out."
        )
    if kind == "masked" and example.mask_index < end:
        raise SoftpromptError(
            "With read_once=True only what follows the template's last field sees the prompt, but "
            "its {mask} comes earlier. Move {mask} after that field, or leave read_once out."
        )
    if min(example.tokens[:end], default=0) < 0:
        raise SoftpromptError(
            "With read_once=True the text is read without the prompt, but learned tokens stand "
            "before its end. Move {soft} after the template's last field, or leave read_once out."
        )


class TextCache:
    """The texts that training has read, for its later epochs and its other tasks.

    It holds nothing outside `keeping`. Once it is full it takes no more: every epoch reads every
    text, so replacing one with another would gain nothing.

    Attributes:
        max_bytes: How much it may hold.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.max_bytes = max_bytes
        self._entries: dict[Text, TextStates] = {}
        self._held_bytes = 0
        self._version: Hashable = None
        self._num_users = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["TextCache"], tuple[int]]:
        """A copy of a model starts with an empty cache, since a lock can't be copied."""
        return TextCache, (self.max_bytes,)

    def __contains__(self, text: Hashable) -> bool:
        return text in self._entries

    @property
    def active(self) -> bool:
        """Whether texts are being kept."""
        return self._num_users > 0

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Keep the texts that are read in this block, and free them at its end."""
        with self._lock:
            self._num_users += 1
        try:
            yield
        finally:
            with self._lock:
                self._num_users -= 1
                if not self.active:
                    self._clear()

    def get(self, text: Text, version: Hashable) -> TextStates | None:
        """`version` stands for all else that the keys depend on, such as the weights."""
        with self._lock:
            return self._entries.get(text) if version == self._version else None

    def put(self, entry: TextStates, version: Hashable) -> None:
        """Keep a text, if there is room."""
        with self._lock:
            if not self.active:
                return
            if version != self._version:
                self._clear()
                self._version = version
            has_room = self._held_bytes + entry.nbytes <= self.max_bytes
            if has_room and entry.text not in self._entries:
                self._entries[entry.text] = entry
                self._held_bytes += entry.nbytes

    def _clear(self) -> None:
        self._entries.clear()
        self._held_bytes = 0
