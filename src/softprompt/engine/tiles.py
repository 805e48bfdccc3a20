"""Cut a forest's attention into small dense tiles, so that its cost is linear in the rows.

A tile is a run of neighbouring queries with every key that any of them sees. Short rows share a
tile, and so share one copy of their common root. Tiles of like shape run as one batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from softprompt.engine.attention import end_to_end
from softprompt.engine.forest import Array, Spans
from softprompt.engine.transfer import to_device

FEWEST_QUERIES = 24
MOST_QUERIES = 1024
CALL_COST = {"cpu": 4096, "cuda": 2**18}
"""What one more call of attention costs, in pairs of a query and a key."""


@dataclass(frozen=True)
class Tiles:
    visible: Tensor  # [tiles, queries, keys]
    query_positions: Tensor
    key_positions: Tensor


@dataclass(frozen=True)
class Tiling:
    """Each index covers all the groups, so that a layer takes one gather and one scatter."""

    groups: list[Tiles]
    queries: Tensor | None
    keys: Tensor | None
    positions_in_output: Tensor | None
    """Where each token is among the groups' outputs. An index is None if it would move nothing."""

    def of_queries(self, states: Tensor) -> list[Tensor]:
        return _spread(states, self.queries, [g.query_positions.shape for g in self.groups])

    def of_keys(self, states: Tensor) -> list[Tensor]:
        return _spread(states, self.keys, [g.key_positions.shape for g in self.groups])

    def gather(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor
    ) -> Iterator[tuple[Tensor, ...]]:
        return zip(self.of_queries(query), self.of_keys(key), self.of_keys(value), strict=True)

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        return _select(end_to_end(outputs), self.positions_in_output)


def _select(states: Tensor, index: Tensor | None) -> Tensor:
    return states if index is None else states.index_select(0, index.to(states.device))


def _spread(states: Tensor, index: Tensor | None, shapes: list[torch.Size]) -> list[Tensor]:
    states = _select(states, index)
    parts = states.split([shape.numel() for shape in shapes]) if shapes[1:] else [states]
    return [p.unflatten(0, shape).transpose(1, 2) for p, shape in zip(parts, shapes, strict=True)]


def tile(spans: Spans, positions: Array, device: torch.device, cuts: Array | None = None) -> Tiling:
    """`cuts` are the queries at which tiles begin, and then the number of queries."""
    cuts = _cuts(spans, len(positions)) if cuts is None else cuts
    keys, key_starts = _keys_of_tiles(spans, cuts)
    heights, widths = np.diff(cuts), np.diff(key_starts)
    groups, all_queries, all_keys = [], [], []
    positions_in_output, filled = np.empty(len(positions), np.int64), 0
    for members in _alike(heights, widths, CALL_COST.get(device.type, CALL_COST["cuda"])):
        queries, real_queries = ragged(cuts[members], heights[members])
        slots, real_keys = ragged(key_starts[members], widths[members])
        seen = keys[slots]
        positions_in_output[queries[real_queries]] = filled + np.flatnonzero(real_queries)
        filled += queries.size
        all_queries.append(queries.ravel())
        all_keys.append(seen.ravel())
        asking, asking_at = to_device(np.stack([queries, positions[queries]]), device)
        first, last, seen_at = to_device(
            np.stack([spans.first[seen], spans.last[seen] * real_keys, spans.positions[seen]]),
            device,
        )
        visible = (first[:, None] <= asking[..., None]) & (asking[..., None] < last[:, None])
        groups.append(Tiles(visible, asking_at, seen_at))

    def index(array: Array, among: int) -> Tensor | None:
        return None if np.array_equal(array, np.arange(among)) else to_device(array, device)

    return Tiling(
        groups,
        index(np.concatenate(all_queries), len(positions)),
        index(np.concatenate(all_keys), len(spans.first)),
        index(positions_in_output, filled),
    )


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


def _alike(heights: Array, widths: Array, call_cost: int) -> Iterator[list[int]]:
    """Group tiles, widest first, until padding would waste more than another call costs."""
    members: list[int] = []
    height = needed = 0
    for index in np.argsort(-widths, kind="stable").tolist():
        height = max(height, heights[index])
        needed += heights[index] * widths[index]
        if members and (len(members) + 1) * height * widths[members[0]] > 1.3 * needed + call_cost:
            yield members
            members, height, needed = [], heights[index], heights[index] * widths[index]
        members.append(index)
    yield members
