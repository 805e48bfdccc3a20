"""Score several answers of one row from a decoder's cache, so that the row is read only once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from softprompt.engine.embedding import SoftTokens
from softprompt.engine.forest import Array
from softprompt.engine.padded.rows import PaddedRow, Read, stack_prefixes
from softprompt.engine.padded.stack import PaddedDecoder
from softprompt.engine.transfer import to_device
from softprompt.tasks import TokenIds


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


def as_branches(reads: Sequence[Read]) -> list[Branch]:
    """The reads of one row's answers, as continuations of its input."""
    first_row, last_index = reads[0]  # An answer's first token is predicted where the input ends.
    input_row = first_row._replace(decoder_ids=first_row.decoder_ids[: last_index + 1])
    return [Branch(input_row, row.decoder_ids[last_index + 1 : index + 1]) for row, index in reads]


def run_branches(
    decoder: PaddedDecoder,
    rows: Sequence[PaddedRow],
    branches: Sequence[Branch],
    soft_tokens: SoftTokens,
    table: StateTable,
) -> None:
    """Read rows into a cache, and then their branches a token at a time. Add each to `table`."""
    token_ids = [row.decoder_ids for row in rows]
    prefixes = stack_prefixes(rows, "decoder")
    states, cache, mask = decoder.prefill(token_ids, soft_tokens, None, prefixes)
    level = [Branch(row, ()) for row in rows]
    while True:
        table.add(level, states[:, -1:])
        cache_row = {branch: index for index, branch in enumerate(level)}
        level = [branch for branch in branches if branch.token_ids and branch.parent in cache_row]
        if not level:
            return
        parents = [cache_row[branch.parent] for branch in level]
        assert cache is not None
        cache.reorder_cache(to_device(parents, decoder.device))
        newest_ids = [branch.token_ids[-1] for branch in level]
        states, cache, mask = decoder.decode(newest_ids, cache, mask[parents], None)
