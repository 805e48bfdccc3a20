"""Cut a forest's attention into small dense tiles, so that its cost is linear in the rows.

A tile is a run of neighbouring queries with every key that any of them sees. Short rows share a
tile, and so share one copy of their common root. Tiles of like shape run as one batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from softprompt.engine.forest import Array, Spans

FEWEST_QUERIES = 24
MOST_QUERIES = 1024
CALL_COST = 4096
"""What one more call of attention costs, in pairs of a query and a key."""


@dataclass(frozen=True)
class Tiles:
    queries: Tensor  # [tiles, queries]
    keys: Tensor  # [tiles, keys]
    visible: Tensor  # [tiles, queries, keys]
    query_positions: Tensor
    key_positions: Tensor

    def gather(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        return take(query, self.queries), take(key, self.keys), take(value, self.keys)


def take(states: Tensor, index: Tensor) -> Tensor:
    """From `[tokens, heads, size]` and a `[tiles, n]` index to `[tiles, heads, n, size]`."""
    picked = states.index_select(0, index.flatten().to(states.device))
    return picked.unflatten(0, index.shape).transpose(1, 2)


def tile(spans: Spans, positions: Array, device: torch.device) -> tuple[list[Tiles], Tensor]:
    """Batches of tiles, and the place of each query among their flattened outputs."""
    cuts = _cuts(spans, len(positions))
    keys, key_starts = _keys_of_tiles(spans, cuts)
    heights, widths = np.diff(cuts), np.diff(key_starts)
    batches, places, filled = [], np.empty(len(positions), np.int64), 0
    for members in _alike(heights, widths):
        queries, real_queries = ragged(cuts[members], heights[members])
        slots, real_keys = ragged(key_starts[members], widths[members])
        seen = keys[slots]
        places[queries[real_queries]] = filled + np.flatnonzero(real_queries)
        filled += queries.size
        arrays = (queries, seen, spans.first[seen], spans.last[seen] * real_keys)
        asking, index, first, last = (torch.as_tensor(a, device=device) for a in arrays)
        visible = (first[:, None] <= asking[..., None]) & (asking[..., None] < last[:, None])
        at = (
            torch.as_tensor(a, device=device) for a in (positions[queries], spans.positions[seen])
        )
        batches.append(Tiles(asking, index, visible, *at))
    return batches, torch.as_tensor(places, device=device)


def ragged(starts: Array, lengths: Array) -> tuple[Array, np.ndarray]:
    """Runs of indices, padded by repeating their last, and which of them are real."""
    steps = np.arange(lengths.max())
    return starts[:, None] + np.minimum(steps, lengths[:, None] - 1), steps < lengths[:, None]


def _cuts(spans: Spans, count: int) -> Array:
    """Cut where the fewest keys are needed on both sides, which is between rows if it can be."""
    opened = np.bincount(spans.first, minlength=count + 1)
    seen = np.cumsum(opened - np.bincount(spans.last, minlength=count + 1))
    straddling = seen - opened
    cuts = [0]
    while (start := cuts[-1]) < count:
        # Every tile copies its keys, so many keys call for many queries.
        most = min(max(2 * FEWEST_QUERIES, seen[start]), MOST_QUERIES)
        low = min(start + max(FEWEST_QUERIES, most // 4), count)
        high = min(start + most, count)
        cuts.append(count if high == count else low + int(straddling[low : high + 1].argmin()))
    return np.array(cuts)


def _keys_of_tiles(spans: Spans, cuts: Array) -> tuple[Array, Array]:
    """Every tile's keys end to end, and where each tile's begin."""
    first = np.searchsorted(cuts, spans.first, "right") - 1
    counts = np.searchsorted(cuts, spans.last, "left") - first
    keys = np.repeat(np.arange(len(counts)), counts)
    tiles = np.arange(len(keys)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
    sizes = np.bincount(tiles, minlength=len(cuts) - 1)
    return keys[np.argsort(tiles, kind="stable")], np.concatenate([[0], np.cumsum(sizes)])


def _alike(heights: Array, widths: Array) -> Iterator[list[int]]:
    """Group tiles, widest first, until padding would waste more than another call costs."""
    members: list[int] = []
    height = needed = 0
    for index in np.argsort(-widths, kind="stable").tolist():
        height = max(height, heights[index])
        needed += heights[index] * widths[index]
        if members and (len(members) + 1) * height * widths[members[0]] > 1.3 * needed + CALL_COST:
            yield members
            members, height, needed = [], heights[index], heights[index] * widths[index]
        members.append(index)
    yield members
