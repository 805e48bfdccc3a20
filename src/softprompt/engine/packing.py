"""Gather rows and their prompts into one pass through a stack."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from softprompt.encoders import Prompt
from softprompt.engine.attention import AttentionMetadata, ForwardContext
from softprompt.engine.cpu import folding
from softprompt.engine.forest import GROUND, Array, Forest, Order, Spans
from softprompt.engine.stack import Stack
from softprompt.engine.tiles import tile
from softprompt.engine.transfer import to_device
from softprompt.errors import SoftpromptError


@dataclass
class Keys:
    """All the keys of one site in a finished pass."""

    spans: Spans
    layers: list[tuple[Tensor, Tensor]] | None

    def select(self, index: Array) -> Tensor:
        """Recorded keys and values as `[layers, 2, keys, heads, size]`."""
        assert self.layers is not None
        device = self.layers[0][0].device
        at = to_device(index, device)
        picked = [part[at.to(part.device)].to(device) for pair in self.layers for part in pair]
        return torch.stack(picked).unflatten(0, (-1, 2))


@dataclass
class Encoded:
    """A finished pass."""

    states: Tensor
    order: Order
    keys: dict[str, Keys]


@dataclass
class Packing:
    stack: Stack
    forest: Forest
    shifts: bool
    """Whether every prefix takes the first positions, or may stand before position 0."""
    _given: dict[str, dict[int, Tensor]] = field(default_factory=dict)
    _soft: dict[Prompt, int] = field(default_factory=dict)
    _embeddings: list[Tensor] = field(default_factory=list)
    _soft_count: int = 0

    def root(self, prompt: Prompt) -> int:
        """The node below which rows see the prompt's prefixes, as if they were earlier tokens."""
        sites = {
            site: prompt.prefixes[site] for site in self.stack.sites if site in prompt.prefixes
        }
        return self.give(prompt, sites, self.shifts or prompt.shifts) if sites else GROUND

    def give(self, key: Hashable, sites: dict[str, Tensor], shifts: bool) -> int:
        """A root whose keys and values are given instead of computed."""
        own = sites.get(self.stack.site)
        node = self.forest.branch(GROUND, key, own.shape[2] if shifts and own is not None else 0)
        for site, block in sites.items():
            self._given.setdefault(site, {})[node] = block
        return node

    def grow(self, parent: int, prompt: Prompt, tokens: Sequence[int]) -> list[int]:
        if prompt.embeddings is not None:
            if prompt not in self._soft:
                self._soft[prompt] = self._soft_count
                self._soft_count += len(prompt.embeddings)
                self._embeddings.append(prompt.embeddings)
            offset = self._soft[prompt]
            tokens = [token - offset if token < 0 else token for token in tokens]
        return self.forest.grow(parent, tokens)

    def run(
        self,
        read: Array | None = None,
        memory: tuple[Tensor, Array] | None = None,
        record: bool = False,
        checkpoint: bool = False,
    ) -> Encoded:
        """Compute the states of the nodes in `read`, or of every token in packed order.

        `memory` is an encoder's states, and for each of them the node whose subtree sees it.
        """
        order, device = self.forest.order(), self.stack.device
        computed = {self.stack.site: order.spans}
        if memory is not None:
            owners = memory[1]
            computed["cross"] = Spans(
                order.start[owners], order.stop[owners], np.zeros_like(owners)
            )
        plans: dict[str, AttentionMetadata] = {}
        keys, positions = {}, order.spans.positions
        attended = None if memory is None else memory[0]
        for site, own in computed.items():
            given = self._given.get(site, {})
            spans = self._given_spans(given, order) + own
            blocks = [block.unbind() for block in given.values()]
            if site == "cross" and attended is not None and self._folds(attended, own, record):
                rows = np.union1d(own.first, [len(positions)])
                tiling = tile(spans, positions, device, rows)
                plans[site] = folding.FoldedAttentionMetadata(
                    arrangement=tiling, given=blocks, memory=attended
                )
                attended = attended.new_zeros(1, attended.shape[1])
            else:
                plans[site] = AttentionMetadata(
                    tile(spans, positions, device), blocks, [] if record else None
                )
            keys[site] = Keys(spans, plans[site].record)
        wanted = None if read is None else to_device(order.start[read], device)
        few = wanted is not None and len(wanted) < 0.8 * len(order.tokens)
        states = self.stack(
            self._embed(order.tokens),
            to_device(positions, device),
            ForwardContext(plans, wanted if few else None, checkpoint and not record),
            attended,
        ).to(device)
        return Encoded(states if wanted is None else states.index_select(0, wanted), order, keys)

    def _folds(self, memory: Tensor, spans: Spans, record: bool) -> bool:
        size, queries = self.stack.sites["cross"][2], spans.last.max()
        return self.stack.folds and not record and folding.pays(memory, spans, queries, size)

    def _given_spans(self, given: dict[int, Tensor], order: Order) -> Spans:
        lengths = np.array([block.shape[2] for block in given.values()], np.int64)
        nodes = np.repeat(np.array(list(given), np.int64), lengths)
        # Given keys stand just before their root's first token.
        eos_ids = np.cumsum(lengths) - np.array([*map(self.forest.position, given)], np.int64)
        positions = np.arange(len(nodes)) - np.repeat(eos_ids, lengths)
        return Spans(order.start[nodes], order.stop[nodes], positions)

    def _embed(self, tokens: Array) -> Tensor:
        if tokens.max() >= (size := len(self.stack.embedding.weight)):
            raise SoftpromptError(
                f"The tokenizer gave the id {tokens.max()}, but the model has {size} embeddings. "
                "Use the model's own tokenizer."
            )
        embeddings = self.stack.embed(tokens.clip(min=0))
        if not self._embeddings:
            return embeddings
        soft = np.flatnonzero(tokens < 0)
        at, rows = to_device(np.stack([soft, -1 - tokens[soft]]), embeddings.device)
        table = torch.cat([learned.to(embeddings) for learned in self._embeddings])
        return embeddings.index_copy(0, at, table.index_select(0, rows))
