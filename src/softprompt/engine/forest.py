"""A batch as a forest: tokens that rows have in common are one node, and are computed once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.int64]
ROOT = 0
"""The node above every tree. It holds no token."""


def concat_ranges(starts: Array, lengths: Array) -> Array:
    """`range(start, start + length)` for each pair, end to end."""
    offsets = np.cumsum(lengths) - lengths
    return np.arange(lengths.sum()) + np.repeat(starts - offsets, lengths)


@dataclass(frozen=True)
class KeyRanges:
    """An attention mask, as the range of the packed row's tokens that see each key.

    In depth-first order a node's descendants are one range, so this one form describes causal,
    bidirectional and cross-attention, and a prefix's keys as well as computed ones.

    Attributes:
        first: `[keys]` the first token that sees each key.
        last: `[keys]` the token after the last one that sees it.
        positions: `[keys]` each key's position id.
    """

    first: Array
    last: Array
    positions: Array

    def __getitem__(self, key_index: Array) -> "KeyRanges":
        return KeyRanges(self.first[key_index], self.last[key_index], self.positions[key_index])

    def __add__(self, other: "KeyRanges") -> "KeyRanges":
        return KeyRanges(
            np.concatenate([self.first, other.first]),
            np.concatenate([self.last, other.last]),
            np.concatenate([self.positions, other.positions]),
        )

    def seen_by(self, token_index: int) -> Array:
        """The indices of the keys that one token of the packed row attends to."""
        return np.flatnonzero((self.first <= token_index) & (token_index < self.last))


@dataclass(frozen=True)
class PackedRow:
    """A forest's tokens laid end to end, depth first, with no padding.

    Attributes:
        token_ids: `[tokens]`.
        key_ranges: The self-attention mask, and each token's position id.
        node_start: `[nodes]` each node's index in the row or, for a branch, its first token's.
        node_stop: `[nodes]` the index after each node's last descendant.
    """

    token_ids: Array
    key_ranges: KeyRanges
    node_start: Array
    node_stop: Array


class Forest:
    """A trie of tokens, with branches: nodes that hold no token but keep their subtrees apart.

    Nodes are numbered as they are added, so a parent's number is lower than its children's.
    """

    def __init__(self, causal: bool) -> None:
        self.causal = causal
        self._children: dict[tuple[int, Hashable], int] = {}
        self._parents = [ROOT]
        self._token_ids: list[int | None] = [None]
        self._next_positions = [0]

    def add_branch(self, parent: int, key: Hashable, skip: int = 0) -> int:
        """The branch called `key` below `parent`, whose tokens stand `skip` positions later."""
        return self._child(parent, (key,), None, skip)

    def add_tokens(self, parent: int, token_ids: Sequence[int]) -> list[int]:
        """The nodes of a chain of tokens below `parent`, reusing those that already exist."""
        if not self.causal:
            # Each token depends on all the others, so only whole rows can be shared.
            parent = self.add_branch(parent, tuple(token_ids))
        nodes = []
        for token_id in token_ids:
            parent = self._child(parent, token_id, token_id, 1)
            nodes.append(parent)
        return nodes

    def next_position(self, node: int) -> int:
        """The position id of the tokens just below a node."""
        return self._next_positions[node]

    def pack(self) -> PackedRow:
        """Lay the tokens out depth first."""
        parents = self._parents
        num_nodes = len(parents)
        is_token = [token_id is not None for token_id in self._token_ids]

        subtree_sizes = [int(flag) for flag in is_token]
        for node in range(num_nodes - 1, 0, -1):
            subtree_sizes[parents[node]] += subtree_sizes[node]

        starts = [0] * num_nodes
        next_child_start = [0] * num_nodes
        first_query = [0] * num_nodes
        for node in range(1, num_nodes):
            parent = parents[node]
            starts[node] = next_child_start[parent]
            next_child_start[parent] += subtree_sizes[node]
            next_child_start[node] = starts[node] + is_token[node]
            # A causal key is seen from its own token on, and a bidirectional one by its whole row.
            if self.causal or not is_token[node]:
                first_query[node] = starts[node]
            else:
                first_query[node] = first_query[parent]

        node_start = np.array(starts)  # [nodes]
        node_stop = node_start + np.array(subtree_sizes)  # [nodes]
        token_nodes = np.flatnonzero(is_token)
        token_nodes = token_nodes[np.argsort(node_start[token_nodes])]  # [tokens], in packed order
        token_ids = np.array([token_id or 0 for token_id in self._token_ids])[token_nodes]
        key_ranges = KeyRanges(
            first=np.array(first_query)[token_nodes],
            last=node_stop[token_nodes],
            positions=np.array(self._next_positions)[token_nodes] - 1,
        )
        return PackedRow(token_ids, key_ranges, node_start, node_stop)

    def _child(self, parent: int, key: Hashable, token_id: int | None, positions: int) -> int:
        new_node = len(self._parents)
        node = self._children.setdefault((parent, key), new_node)
        if node == new_node:
            self._parents.append(parent)
            self._token_ids.append(token_id)
            self._next_positions.append(self._next_positions[parent] + positions)
        return node
