"""The rows of a padded batch: which there are, which share a call, and where states are read."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from softprompt.encoders import Prompt
from softprompt.engine.forest import Array
from softprompt.engine.transfer import to_device
from softprompt.tasks import TokenIds


class PaddedRow(NamedTuple):
    """One row of a padded batch. `prefixed` is its prompt, if that has prefixes."""

    prefixed: Prompt | None
    encoder_ids: TokenIds
    decoder_ids: TokenIds
    token_type_ids: TokenIds

    @property
    def length(self) -> int:
        return len(self.encoder_ids) + len(self.decoder_ids)


Read = tuple[PaddedRow, int]
"""A state that is needed: its row, and its token's index."""


class Branch(NamedTuple):
    """A decoder's row that is in the cache, and the tokens of an answer that are read after it."""

    row: PaddedRow
    token_ids: TokenIds

    @property
    def parent(self) -> "Branch":
        return Branch(self.row, self.token_ids[:-1])


class StateTable:
    """The states of a pass's calls, as one table."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []  # Each [rows x tokens, hidden].
        self._row_start: dict[PaddedRow | Branch, int] = {}

    def add(self, batch: Sequence[PaddedRow | Branch], states: Tensor) -> None:
        """Take a call's `[rows, tokens, hidden]` states. A branch has one token, its last."""
        start = sum(map(len, self._parts))
        for index, row in enumerate(batch):
            self._row_start[row] = start + index * states.shape[1]
        self._parts.append(states.flatten(0, 1))

    def read(self, reads: Sequence[tuple[PaddedRow | Branch, int]]) -> tuple[Tensor, Array]:
        """The distinct `[outputs, hidden]` states, and which of them each read is."""
        if not reads:
            return torch.empty(0, 0), np.empty(0, np.int64)
        table_index = [self._row_start[row] + index for row, index in reads]
        distinct, read_index = np.unique(table_index, return_inverse=True)
        table = torch.cat(self._parts) if len(self._parts) > 1 else self._parts[0]
        return table.index_select(0, to_device(distinct, table.device)), read_index


def stack_prefixes(batch: Sequence[PaddedRow], site: str) -> Tensor | None:
    """`[rows, layers, 2, length, heads, size]`, or None if the rows have no prefix at this site."""
    prompts = [row.prefixed for row in batch if row.prefixed and site in row.prefixed.prefixes]
    if not prompts:
        return None
    if len(set(prompts)) == 1:
        return prompts[0].prefixes[site].expand(len(batch), *prompts[0].prefixes[site].shape)
    return torch.stack([prompt.prefixes[site] for prompt in prompts])


def continue_with_answers(row: PaddedRow, answers: dict[int, TokenIds]) -> dict[int, list[Read]]:
    """Where each answer's tokens are predicted. Answers that begin alike share those states."""
    last_index = len(row.decoder_ids) - 1
    after: dict[TokenIds, Read] = {}  # By the answer's tokens that have been read.
    reads = {}
    for index, answer in sorted(answers.items(), key=lambda item: -len(item[1])):
        continued = row._replace(decoder_ids=row.decoder_ids + answer[:-1])
        reads[index] = [
            after.setdefault(answer[:count], (continued, last_index + count))
            for count in range(len(answer))
        ]
    return reads


def as_branches(reads: Sequence[Read]) -> list[Branch]:
    """The reads of one row's answers, as continuations of its input."""
    first_row, last_index = reads[0]  # An answer's first token is predicted where the input ends.
    input_row = first_row._replace(decoder_ids=first_row.decoder_ids[: last_index + 1])
    return [Branch(input_row, row.decoder_ids[last_index + 1 : index + 1]) for row, index in reads]


def split_by_length(
    rows: Sequence[PaddedRow], indices: list[int], call_tokens: int
) -> Iterator[list[int]]:
    """Take rows longest first, and start a new call wherever that saves enough padding."""
    indices = sorted(indices, key=lambda index: -rows[index].length)
    start = 0
    for stop, index in enumerate(indices):
        padding_per_row = rows[indices[start]].length - rows[index].length
        if padding_per_row * (len(indices) - stop) > call_tokens:
            yield indices[start:stop]
            start = stop
    yield indices[start:]
