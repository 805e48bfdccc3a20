"""Deal tokens into tiles so that each head's tokens are contiguous, as batched products want.

Here a vector is one head's query, key or value for one token.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from softprompt.engine.forest import Array
from softprompt.engine.tiles import TileGroup, Tiling


class HeadMajorLayout:
    """A tiling's `AttentionLayout` in which each head's tokens are contiguous, for predicting.

    A group is gathered only when its turn comes, so its copies are still in the processor's cache.
    """

    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling
        self._plans: dict[int, HeadMajorPlan] = {}  # By the number of heads, which layers may vary.
        self._group_indices: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = {}

    @property
    def groups(self) -> list[TileGroup]:
        return self._tiling.groups

    def gather(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor
    ) -> Iterator[tuple[Tensor, ...]]:
        heads = (query.shape[1], key.shape[1])
        if heads not in self._group_indices:
            plan = HeadMajorPlan(self._tiling, len(key), *heads)
            self._plans[query.shape[1]] = plan
            self._group_indices[heads] = plan.group_indices(*heads)
        queries, keys, values = query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1)
        for query_index, key_index in self._group_indices[heads]:
            yield (
                torch.embedding(queries, query_index),
                torch.embedding(keys, key_index),
                torch.embedding(values, key_index),
            )

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        _, heads, _, size = outputs[0].shape
        parts = [output.reshape(-1, size) for output in outputs]
        vectors = torch.cat(parts) if len(parts) > 1 else parts[0]
        return vectors.index_select(0, self._plans[heads].output_index).view(-1, heads, size)


class HeadMajorPlan:
    """Where each vector goes, when every group is laid out as `[tiles, heads, tokens]`.

    Attributes:
        query_index: `[padded query vectors]` the vector behind each, among `[tokens, heads]`.
        key_index: `[padded key vectors]` the same for keys and values.
        output_index: `[tokens * heads]` where each query's vector is among the padded ones.
        query_shapes: Each group's matrices and their rows. Heads that share keys are one matrix.
        key_shapes: The same for keys and values.
    """

    def __init__(self, tiling: Tiling, num_keys: int, heads: int, key_heads: int) -> None:
        query_tiles = [group.query_positions.shape for group in tiling.groups]
        key_tiles = [group.key_positions.shape for group in tiling.groups]
        repeats = heads // key_heads
        self.query_shapes = [(tiles * key_heads, repeats * rows) for tiles, rows in query_tiles]
        self.key_shapes = [(tiles * key_heads, rows) for tiles, rows in key_tiles]
        self._num_key_vectors = num_keys * key_heads

        query_order = _head_major_order(query_tiles, heads)
        key_order = _head_major_order(key_tiles, key_heads)
        self.query_index = _select(_vectors_of(tiling.query_index, heads), query_order)
        self.key_index = _select(_vectors_of(tiling.key_index, key_heads), key_order)
        inverse_order = np.empty_like(query_order)
        inverse_order[query_order] = np.arange(len(query_order))
        output_vectors = _vectors_of(tiling.output_index, heads)
        if output_vectors is not None:
            inverse_order = inverse_order[output_vectors]
        self.output_index = torch.from_numpy(inverse_order)

    def group_indices(self, heads: int, key_heads: int) -> list[tuple[Tensor, Tensor]]:
        """Each group's `[tiles, heads, tokens]` parts of `query_index` and of `key_index`."""
        query_parts = as_matrices(self.query_index, self.query_shapes)
        key_parts = as_matrices(self.key_index, self.key_shapes)
        indices = []
        for query_part, key_part in zip(query_parts, key_parts, strict=True):
            tiles = len(key_part) // key_heads
            indices.append((query_part.view(tiles, heads, -1), key_part.view(tiles, key_heads, -1)))
        return indices

    @cached_property
    def padding_index(self) -> Tensor:
        """The padded query vectors that only repeat another."""
        is_padding = np.ones(len(self.query_index), bool)
        is_padding[self.output_index.numpy()] = False
        return torch.from_numpy(np.flatnonzero(is_padding))

    def sum_copies(self, copies: Tensor) -> Tensor:
        """From `[padded key vectors, size]` to `[key vectors, size]`, the sum of each's copies."""
        copy_index, offsets = self._copies_by_key
        # Unlike `index_add`, this neither sorts in every layer nor begins with zeros.
        return F.embedding_bag(copy_index, copies, offsets, mode="sum")

    @cached_property
    def _copies_by_key(self) -> tuple[Tensor, Tensor]:
        key_index = self.key_index.numpy()
        counts = np.bincount(key_index, minlength=self._num_key_vectors)
        copy_index = np.argsort(key_index, kind="stable")
        return torch.from_numpy(copy_index), torch.from_numpy(counts.cumsum() - counts)


def as_matrices(vectors: Tensor, shapes: Sequence[tuple[int, int]]) -> list[Tensor]:
    """From `[padded vectors, size]` to a view of each group's `[matrices, rows, size]`."""
    parts = vectors.split_with_sizes([matrices * rows for matrices, rows in shapes])
    return [part.view(*shape, -1) for part, shape in zip(parts, shapes, strict=True)]


def _head_major_order(tile_shapes: Sequence[torch.Size], heads: int) -> Array:
    """The indices that turn each group's `[tiles, tokens, heads]` into `[tiles, heads, tokens]`."""
    parts = []
    start = 0
    for tiles, tokens in tile_shapes:
        stop = start + tiles * tokens * heads
        parts.append(np.arange(start, stop).reshape(tiles, tokens, heads).swapaxes(1, 2).ravel())
        start = stop
    return np.concatenate(parts)


def _vectors_of(token_index: Tensor | None, heads: int) -> Array | None:
    """The indices of some tokens' vectors, among `[tokens, heads]`. None stands for all."""
    if token_index is None:
        return None
    return (token_index.numpy()[:, None] * heads + np.arange(heads)).ravel()


def _select(vectors: Array | None, order: Array) -> Tensor:
    return torch.from_numpy(order if vectors is None else vectors[order])
