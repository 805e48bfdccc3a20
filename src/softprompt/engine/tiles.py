"""Cut a forest's attention into small dense tiles, so that its cost is linear in the rows.

A tile is a range of neighbouring queries with every key that any of them sees. Short rows share a
tile, and so share one copy of their common prefix. Tiles of like shape run as one batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from softprompt.engine.attention import concat_groups
from softprompt.engine.forest import Array, KeyRanges, concat_ranges
from softprompt.engine.transfer import to_device

MIN_QUERIES = 24
MAX_QUERIES = 1024
CALL_COST = {"cpu": 4096, "cuda": 2**18}
"""What one more call of attention costs, in pairs of a query and a key."""
MAX_PADDING = 1.3
"""How many pairs a group of tiles may compute for each pair that its tiles need."""
ROW_SIZE_STEP = 8
"""A batch-invariant tile is padded to a multiple of this size, so that like rows share a call."""
MAX_ROW_QUERIES = 256
MAX_GROUP_KEYS = 1024
"""More keys than this in a group of rows' tiles would not stay in the processor's cache."""


@dataclass(frozen=True)
class TileGroup:
    """Tiles that are padded to one shape, and make one call of attention."""

    visible: Tensor  # [tiles, queries, keys]
    query_positions: Tensor  # [tiles, queries]
    key_positions: Tensor  # [tiles, keys]


@dataclass(frozen=True)
class Tiling:
    """The `AttentionLayout` of a packed row.

    Each index covers all the groups, so that a layer takes one gather for each of its tensors.
    An index is None if it would move nothing.

    Attributes:
        query_index: `[padded queries]` the token behind each query of each tile.
        key_index: `[padded keys]` the key behind each key of each tile.
        output_index: `[tokens]` where each token is among the padded queries.
        num_invariant_groups: How many groups, at the start, are of batch-invariant tiles.
    """

    groups: list[TileGroup]
    query_index: Tensor | None
    key_index: Tensor | None
    output_index: Tensor | None
    num_invariant_groups: int = 0

    def of_queries(self, states: Tensor) -> list[Tensor]:
        """From `[tokens, heads, size]` to each group's `[tiles, heads, queries, size]`."""
        shapes = [group.query_positions.shape for group in self.groups]
        return _split_into_groups(_select(states, self.query_index), shapes)

    def of_keys(self, states: Tensor) -> list[Tensor]:
        """From `[keys, heads, size]` to each group's `[tiles, heads, keys, size]`."""
        shapes = [group.key_positions.shape for group in self.groups]
        return _split_into_groups(_select(states, self.key_index), shapes)

    def gather(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor
    ) -> Iterator[tuple[Tensor, ...]]:
        return zip(self.of_queries(query), self.of_keys(key), self.of_keys(value), strict=True)

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        return _select(concat_groups(outputs), self.output_index)


def tile(
    key_ranges: KeyRanges,
    positions: Array,
    device: torch.device,
    boundaries: Array | None = None,
    key_sources: Array | None = None,
    batch_invariant: NDArray[np.bool_] | None = None,
) -> Tiling:
    """Plan the attention of a packed row.

    Args:
        key_ranges: Which tokens see each key.
        positions: `[tokens]` the position id of each query.
        device: Where the masks and indices go.
        boundaries: `[tiles + 1]` the first query of each tile, and then the number of queries.
            By default they are chosen so that few keys are needed in two tiles.
        key_sources: `[keys]` where each key is stored, if one that is stored once has several
            entries in `key_ranges`.
        batch_invariant: `[tiles]` which were cut by `row_boundaries`. Their padding ignores the
            other tiles, so that a row's result is the same in any batch, to the last bit.
    """
    num_tokens = len(positions)
    if boundaries is None:
        boundaries = choose_boundaries(key_ranges, num_tokens)
    tile_keys, key_starts = _keys_of_tiles(key_ranges, boundaries)
    num_queries = np.diff(boundaries)  # [tiles]
    num_keys = np.diff(key_starts)  # [tiles]
    if batch_invariant is None:
        batch_invariant = np.zeros(len(num_queries), bool)
    call_cost = CALL_COST.get(device.type, CALL_COST["cuda"])
    invariant_shapes = list(_group_rows(np.flatnonzero(batch_invariant), num_queries, num_keys))
    other_shapes = list(
        _group_by_shape(np.flatnonzero(~batch_invariant), num_queries, num_keys, call_cost)
    )

    groups = []
    query_indices = []
    key_indices = []
    output_index = np.empty(num_tokens, np.int64)
    num_outputs = 0
    for tiles, query_width, key_width in invariant_shapes + other_shapes:
        # [tiles, queries]
        queries, is_query = padded_ranges(boundaries[tiles], num_queries[tiles], query_width)
        slots, is_key = padded_ranges(key_starts[tiles], num_keys[tiles], key_width)
        keys = tile_keys[slots]  # [tiles, keys]
        groups.append(_tile_group(key_ranges, positions, queries, keys, is_key, device))
        query_indices.append(queries.ravel())
        key_indices.append(keys.ravel())
        output_index[queries[is_query]] = num_outputs + np.flatnonzero(is_query)
        num_outputs += queries.size

    key_index = np.concatenate(key_indices)
    num_stored_keys = len(key_ranges.first)
    if key_sources is not None:
        key_index = key_sources[key_index]
        num_stored_keys = int(key_sources.max()) + 1

    def unless_identity(index: Array, size: int) -> Tensor | None:
        return None if np.array_equal(index, np.arange(size)) else to_device(index, device)

    return Tiling(
        groups,
        unless_identity(np.concatenate(query_indices), num_tokens),
        unless_identity(key_index, num_stored_keys),
        unless_identity(output_index, num_outputs),
        len(invariant_shapes),
    )


def padded_ranges(
    starts: Array, lengths: Array, width: int | None = None
) -> tuple[Array, NDArray[np.bool_]]:
    """`[ranges, width]` indices, padded by repeating each range's last, and which are real.

    By default the width is that of the longest range.
    """
    steps = np.arange(width or lengths.max())
    indices = starts[:, None] + np.minimum(steps, lengths[:, None] - 1)
    return indices, steps < lengths[:, None]


def _tile_group(
    key_ranges: KeyRanges,
    positions: Array,
    queries: Array,
    keys: Array,
    is_key: NDArray[np.bool_],
    device: torch.device,
) -> TileGroup:
    """Build a group's mask on the device, from two small copies."""
    query_index, query_positions = to_device(np.stack([queries, positions[queries]]), device)
    stops = np.where(is_key, key_ranges.last[keys], 0)  # No query sees a padded key.
    key_table = np.stack([key_ranges.first[keys], stops, key_ranges.positions[keys]])
    first, stop, key_positions = to_device(key_table, device)  # Each [tiles, keys].
    query_index = query_index[:, :, None]  # [tiles, queries, 1]
    visible = (first[:, None] <= query_index) & (query_index < stop[:, None])
    return TileGroup(visible, query_positions, key_positions)


def choose_boundaries(key_ranges: KeyRanges, num_tokens: int) -> Array:
    """Cut where the fewest keys are needed on both sides, which is between rows if it can be."""
    # Each is [tokens + 1], and counts keys.
    starting = np.bincount(key_ranges.first, minlength=num_tokens + 1)
    ending = np.bincount(key_ranges.last, minlength=num_tokens + 1)
    visible = np.cumsum(starting - ending)
    straddling = visible - starting

    boundaries = [0]
    while boundaries[-1] < num_tokens:
        start = boundaries[-1]
        # Every tile copies its keys, so many keys call for many queries.
        max_size = min(max(2 * MIN_QUERIES, int(visible[start])), MAX_QUERIES)
        earliest = start + max(MIN_QUERIES, max_size // 4)
        latest = start + max_size
        if latest >= num_tokens:
            boundaries.append(num_tokens)
        else:
            boundaries.append(earliest + int(straddling[earliest : latest + 1].argmin()))
    return np.array(boundaries)


def row_boundaries(key_ranges: KeyRanges) -> Array:
    """Where an encoder's rows start, given their own keys' ranges, and where long rows are cut."""
    index_in_row = np.arange(len(key_ranges.first)) - key_ranges.first  # [tokens]
    return np.flatnonzero(index_in_row % MAX_ROW_QUERIES == 0)


def _keys_of_tiles(key_ranges: KeyRanges, boundaries: Array) -> tuple[Array, Array]:
    """Every tile's keys end to end, and `[tiles + 1]` where each tile's begin."""
    first_tile = np.searchsorted(boundaries, key_ranges.first, "right") - 1  # [keys]
    num_tiles = np.searchsorted(boundaries, key_ranges.last, "left") - first_tile  # [keys]

    # One entry for each pair of a key and a tile that needs it, ordered by key.
    pair_keys = np.repeat(np.arange(len(num_tiles)), num_tiles)  # [pairs]
    pair_tiles = concat_ranges(first_tile, num_tiles)  # [pairs]

    keys_per_tile = np.bincount(pair_tiles, minlength=len(boundaries) - 1)  # [tiles]
    key_starts = np.concatenate([[0], np.cumsum(keys_per_tile)])
    return pair_keys[np.argsort(pair_tiles, kind="stable")], key_starts


class _GroupShape(NamedTuple):
    tiles: list[int]
    num_queries: int
    num_keys: int


def _group_by_shape(
    tiles: Array, num_queries: Array, num_keys: Array, call_cost: int
) -> Iterator[_GroupShape]:
    """Group tiles, widest first, until padding would waste more than another call costs."""
    group: list[int] = []
    max_queries = 0
    needed_pairs = 0
    for index in tiles[np.argsort(-num_keys[tiles], kind="stable")].tolist():
        pairs = num_queries[index] * num_keys[index]
        max_queries = max(max_queries, num_queries[index])
        needed_pairs += pairs
        if group:
            padded_pairs = (len(group) + 1) * max_queries * num_keys[group[0]]
            if padded_pairs > MAX_PADDING * needed_pairs + call_cost:
                yield _GroupShape(group, int(num_queries[group].max()), num_keys[group[0]])
                group = []
                max_queries = num_queries[index]
                needed_pairs = pairs
        group.append(index)
    if group:
        yield _GroupShape(group, max_queries, num_keys[group[0]])


def _group_rows(tiles: Array, num_queries: Array, num_keys: Array) -> Iterator[_GroupShape]:
    """Round each tile's shape up, and group the tiles that then have the same."""
    padded_queries = (num_queries + -num_queries % ROW_SIZE_STEP).tolist()
    padded_keys = (num_keys + -num_keys % ROW_SIZE_STEP).tolist()
    tiles_of: dict[tuple[int, int], list[int]] = {}
    for index in tiles.tolist():
        tiles_of.setdefault((padded_queries[index], padded_keys[index]), []).append(index)
    for (query_width, key_width), alike in tiles_of.items():
        size = max(MAX_GROUP_KEYS // key_width, 1)
        for start in range(0, len(alike), size):
            yield _GroupShape(alike[start : start + size], query_width, key_width)


def _select(states: Tensor, index: Tensor | None) -> Tensor:
    return states if index is None else states.index_select(0, index.to(states.device))


def _split_into_groups(states: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
    """From `[padded tokens, heads, size]` to each group's `[tiles, heads, tokens, size]`."""
    # The backward pass of a split copies, even if there is only one part.
    parts = states.split([shape.numel() for shape in shapes]) if len(shapes) > 1 else [states]
    return [
        part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)
    ]
