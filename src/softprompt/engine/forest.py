"""A batch as a forest: tokens that rows have in common are one node, and are computed once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.int64]
GROUND = 0


@dataclass(frozen=True)
class Spans:
    """Who sees each key: the tokens from `first` up to, but not including, `last`.

    In depth-first order a node's descendants are one run, so this one form describes causal,
    bidirectional and cross-attention, and given keys as well as computed ones.
    """

    first: Array
    last: Array
    positions: Array

    def __add__(self, other: "Spans") -> "Spans":
        return Spans(
            np.concatenate([self.first, other.first]),
            np.concatenate([self.last, other.last]),
            np.concatenate([self.positions, other.positions]),
        )

    def seen_by(self, token: int) -> Array:
        return np.flatnonzero((self.first <= token) & (token < self.last))


@dataclass(frozen=True)
class Order:
    """A forest laid end to end, depth first."""

    tokens: Array
    spans: Spans
    start: Array
    """Per node: its place in the packed row or, for a branch, that of its first token."""
    stop: Array
    """Per node: the place after its last descendant."""


class Forest:
    """A trie of tokens, with branches: nodes that hold no token but keep their subtrees apart."""

    def __init__(self, causal: bool) -> None:
        self.causal = causal
        self._children: dict[tuple[int, Hashable], int] = {}
        self._parents = [GROUND]
        self._tokens: list[int | None] = [None]
        self._depths = [0]

    def branch(self, parent: int, key: Hashable, skip: int = 0) -> int:
        """The branch called `key`, whose tokens stand `skip` positions further on."""
        return self._child(parent, (key,), None, skip)

    def grow(self, parent: int, tokens: Sequence[int]) -> list[int]:
        """The nodes of `tokens` below `parent`, reusing those that already exist."""
        if not self.causal:
            # Each token depends on all the others, so only whole rows can be shared.
            parent = self.branch(parent, tuple(tokens))
        nodes = []
        for token in tokens:
            parent = self._child(parent, token, token, 1)
            nodes.append(parent)
        return nodes

    def position(self, node: int) -> int:
        """The position of the tokens just below a node."""
        return self._depths[node]

    def _child(self, parent: int, key: Hashable, token: int | None, width: int) -> int:
        node = self._children.setdefault((parent, key), len(self._parents))
        if node == len(self._parents):
            self._parents.append(parent)
            self._tokens.append(token)
            self._depths.append(self._depths[parent] + width)
        return node

    def order(self) -> Order:
        parents, count = self._parents, len(self._parents)
        own = [int(token is not None) for token in self._tokens]
        sizes = own.copy()
        for node in range(count - 1, 0, -1):
            sizes[parents[node]] += sizes[node]
        starts, free, firsts = [0] * count, [0] * count, [0] * count
        for node in range(1, count):
            parent = parents[node]
            starts[node] = free[parent]
            free[parent] += sizes[node]
            free[node] = starts[node] + own[node]
            firsts[node] = starts[node] if self.causal or not own[node] else firsts[parent]
        start = np.array(starts)
        stop = start + np.array(sizes)
        nodes = np.flatnonzero(own)
        nodes = nodes[np.argsort(start[nodes])]
        spans = Spans(np.array(firsts)[nodes], stop[nodes], np.array(self._depths)[nodes] - 1)
        return Order(np.array([token or 0 for token in self._tokens])[nodes], spans, start, stop)
