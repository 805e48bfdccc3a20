"""The keys and values of rows that are being decoded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from softprompt.engine.attention import concat_groups
from softprompt.engine.forest import Array
from softprompt.engine.packing import KeyValues
from softprompt.engine.transfer import to_device

MIN_SPARE_STEPS = 16
"""A cache that grows makes room for at least this many tokens at a time."""
EXPECTED_STEPS = 64
"""It makes room for this many, if its rows may write them, since growing copies every key."""


def _with_spare(size: int) -> int:
    """Enough room to copy a cache seldom. The scheduler allows for twice the size that is used."""
    return size * 5 // 4


class KVCache:
    """One attention site's keys and values, as a left-padded batch that attention reads in place.

    Every row ends at the same column, so a step writes one slice. A row that joins later is
    written so as to end there too, and `visible` masks the padding before it.

    A row's beams all append to the one row, and `visible` also says which keys are whose. So
    beams share their input, and reordering them moves a mask instead of the keys.

    A step has one query for each beam or, without beams, for each of several tokens in a row.

    Args:
        num_beams: The same for every row.
        grows: Whether each step adds keys, as in self-attention but not in cross-attention.
    """

    def __init__(self, num_beams: int, grows: bool) -> None:
        self.num_beams = num_beams
        self.grows = grows
        self.token_slice = slice(0)
        """Where these rows' queries are among the tokens of the current step."""
        self._num_queries = num_beams  # For each row, in the current step.
        self._lengths = np.zeros(0, np.int64)  # [rows]: the columns that each row has.
        self._max_lengths = np.zeros(0, np.int64)  # [rows]: those that each may come to have.
        self._width = 0  # The longest of those.
        self._end = 0  # The column after every row's last.
        # These have spare rows and columns. `_states` holds each layer's keys, then its values.
        self._states: list[Tensor] = []  # Each [rows, heads, columns, head_size].
        self._visible = torch.empty(0, num_beams, 0, dtype=torch.bool)  # [rows, beams, columns]
        self._positions = torch.empty(0, 0, dtype=torch.long)  # [rows, columns]
        # Of the keys that a step adds, each beam sees only the one that it wrote.
        self._same_beam = torch.eye(num_beams, dtype=torch.bool)  # [beams, beams]

    def __len__(self) -> int:
        return len(self._lengths)

    @property
    def visible(self) -> Tensor:
        """`[rows, queries, keys]`: which keys each query attends to."""
        visible = self._visible[: len(self), :, self._columns]  # [rows, beams, keys]
        if self._num_queries == self.num_beams:
            return visible
        visible = visible.expand(-1, self._num_queries, -1)
        return visible.tril(self._width - self._num_queries) if self.grows else visible

    @property
    def key_positions(self) -> Tensor:
        """`[rows, keys]`"""
        return self._positions[: len(self), self._columns]

    @property
    def query_positions(self) -> Tensor:
        """`[rows, queries]`: the positions of the step's tokens."""
        if not self.grows:  # Cross-attention has no use for them.
            return self._positions.new_zeros(len(self), self._num_queries)
        return self._positions[: len(self), self._end - self._num_queries : self._end]

    @property
    def _columns(self) -> slice:
        """Those that any row uses."""
        return slice(self._end - self._width, self._end)

    def reserve(self, like: KeyValues, lengths: Array, max_new_tokens: Array) -> None:
        """Make room for rows that are about to be added. Both arrays are `[new rows]`."""
        max_lengths = lengths + self.num_beams * max_new_tokens
        self._max_lengths = np.concatenate([self._max_lengths, max_lengths])
        num_rows, width = len(self._max_lengths), int(lengths.max())
        if not self._states:
            sources = [states for layer in like.layers for states in layer]  # [keys, heads, size]
            self._states = [s.new_empty(0, s.shape[1], 0, s.shape[2]) for s in sources]
            self._visible = self._visible.to(sources[0].device)
            self._positions = self._positions.to(sources[0].device)
            self._same_beam = self._same_beam.to(sources[0].device)
            self._reallocate(num_rows, width)
        elif num_rows > len(self._positions) or width > self._end:
            # Where rows have joined late more will, so leave room to copy the cache seldom.
            self._reallocate(_with_spare(num_rows), _with_spare(width))

    def add_rows(self, source: KeyValues, key_index: Sequence[Array]) -> None:
        """Fill a reserved row for each entry of `key_index`, which lists its keys in a pass."""
        sources = [states for layer in source.layers for states in layer]  # [keys, heads, size]
        lengths = np.array([len(keys) for keys in key_index])
        width = int(lengths.max())
        rows = slice(len(self), len(self) + len(key_index))

        # Padding repeats the row's first key: a mask hides a finite value, but not a NaN.
        is_real = np.arange(width) >= width - lengths[:, None]  # [new rows, width]
        index = np.stack([np.full(width, keys[0]) for keys in key_index])  # [new rows, width]
        index[is_real] = np.concatenate(key_index)
        columns = slice(self._end - width, self._end)
        device = self._positions.device
        self._visible[rows] = False
        self._visible[rows, :, columns] = to_device(is_real, device)[:, None]
        self._positions[rows] = 0
        self._positions[rows, columns] = to_device(source.positions[index], device)
        device_index = to_device(source.stored_index(index.ravel()), device)
        for states, new_states in zip(self._states, sources, strict=True):
            states[rows, :, : columns.start] = 0  # The row that was here may have left a NaN.
            picked = new_states.index_select(0, device_index.to(new_states.device))
            states[rows, :, columns] = picked.unflatten(0, index.shape).transpose(1, 2)
        self._lengths = np.concatenate([self._lengths, lengths])
        self._width = max(self._width, width)

    def remove_rows(self, num_kept: int, holes: list[int], fillers: list[int]) -> None:
        """Keep the first `num_kept` rows, after moving the `fillers` into the `holes`."""
        if holes:
            for tensor in (self._visible, self._positions, *self._states):
                tensor[holes] = tensor[fillers]
            self._lengths[holes] = self._lengths[fillers]
            self._max_lengths[holes] = self._max_lengths[fillers]
        self._lengths = self._lengths[:num_kept]
        self._max_lengths = self._max_lengths[:num_kept]
        self._width = int(self._lengths.max(initial=0))
        # The budget counts only the rows that are left, so most of the rest is given back.
        if len(self._positions) > num_kept * 8 // 5:
            self._reallocate(_with_spare(num_kept))

    def reorder_beams(self, parents: Sequence[Sequence[int]]) -> None:
        """Give each beam its parent's keys. `parents` is `[rows, beams]`."""
        if self.grows and self.num_beams > 1:
            visible = self.visible  # [rows, beams, keys]
            index = to_device(parents, visible.device)[..., None].expand_as(visible)
            visible.copy_(visible.gather(1, index))

    def begin_step(self, token_slice: slice) -> None:
        """Make room for the step's tokens, of which every row has the same number."""
        self.token_slice = token_slice
        self._num_queries = (token_slice.stop - token_slice.start) // len(self)
        if not self.grows:
            return
        if self._end + self._num_queries > self._positions.shape[1]:
            self._reallocate(min(len(self._positions), _with_spare(len(self))))
        columns = slice(self._end, self._end + self._num_queries)
        positions = self._positions[: len(self), self._end - 1, None] + 1  # [rows, 1]
        if self._num_queries > self.num_beams:
            positions = positions + torch.arange(self._num_queries, device=positions.device)
        self._positions[: len(self), columns] = positions
        self._visible[: len(self), :, columns] = self._same_beam
        self._add_columns(self._num_queries)

    def roll_back(self, num_tokens: int) -> None:
        """Forget every row's latest tokens."""
        if self.grows:
            self._add_columns(-num_tokens)

    def gather(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """Store the step's `[tokens, heads, size]` keys and values, and return what attends."""
        columns = self._columns
        keys = self._states[2 * layer][: len(self), :, columns]
        values = self._states[2 * layer + 1][: len(self), :, columns]
        if self.grows:
            keys[:, :, -self._num_queries :] = self._as_batch(key)
            values[:, :, -self._num_queries :] = self._as_batch(value)
        return self._as_batch(query), keys, values

    def _add_columns(self, count: int) -> None:
        self._end += count
        self._lengths += count
        self._width += count

    def _as_batch(self, states: Tensor) -> Tensor:
        """From `[tokens, heads, size]` to this cache's `[rows, heads, queries, size]`."""
        if self._num_queries == 1:
            return states[self.token_slice, :, None]
        return states[self.token_slice].unflatten(0, (-1, self._num_queries)).transpose(1, 2)

    def _reallocate(self, num_rows: int, min_width: int = 0) -> None:
        """Copy the columns in use into tensors with room for `num_rows` rows to grow."""
        old_columns = self._columns
        used = old_columns.stop - old_columns.start
        end = max(used, min_width)
        num_columns = end
        if self.grows:
            expected = min(end + EXPECTED_STEPS * self.num_beams, int(self._max_lengths.max()))
            num_columns = max(end + MIN_SPARE_STEPS * self.num_beams, _with_spare(end), expected)
        rows, new_columns = slice(len(self)), slice(end - used, end)

        def moved(old: Tensor, column_dim: int) -> Tensor:
            shape = [num_rows, *old.shape[1:]]
            shape[column_dim] = num_columns
            # Columns on the right, and spare rows, are written before they are read.
            new = old.new_empty(shape)
            new[rows].narrow(column_dim, 0, new_columns.start).zero_()
            kept = old[rows].narrow(column_dim, old_columns.start, used)
            new[rows].narrow(column_dim, new_columns.start, used).copy_(kept)
            return new

        self._visible = moved(self._visible, 2)
        self._positions = moved(self._positions, 1)
        for index, states in enumerate(self._states):  # One at a time, to hold only one twice.
            self._states[index] = moved(states, 2)
        self._end = end


@dataclass(frozen=True)
class CacheLayout:
    """The `AttentionLayout` of a decode step: one site's caches, in the order of their tokens."""

    groups: Sequence[KVCache]

    def gather(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor
    ) -> Iterator[tuple[Tensor, ...]]:
        return (cache.gather(layer, query, key, value) for cache in self.groups)

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        return concat_groups(outputs)
