"""Gather rows and their prompts into one packed pass through a stack."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from softprompt.encoders import Prompt
from softprompt.engine.attention import AttentionMetadata, ForwardContext, stack_layers
from softprompt.engine.cpu import folding
from softprompt.engine.embedding import SoftTokens
from softprompt.engine.forest import ROOT, Array, Forest, KeyRanges, PackedRow
from softprompt.engine.stack import Stack
from softprompt.engine.tiles import tile
from softprompt.engine.transfer import to_device
from softprompt.tasks import TokenIds

MAX_OUTPUT_SHARE = 0.8
"""If more of the tokens' outputs than this are wanted, skipping the rest saves nothing."""


@dataclass
class KeyValues:
    """The keys and values that one attention site saw in a pass, the prefixes' first.

    Attributes:
        ranges: Which tokens of the packed row saw each key.
        layers: For each layer, its `[keys, heads, size]` keys and values.
    """

    ranges: KeyRanges
    layers: list[tuple[Tensor, Tensor]]

    @property
    def positions(self) -> Array:
        """`[keys]` position ids."""
        return self.ranges.positions

    def select(self, key_index: Array) -> Tensor:
        """Some keys and their values, in a prefix's shape: `[layers, 2, keys, heads, size]`."""
        device = self.layers[0][0].device
        index = to_device(key_index, device)
        selected = []
        for layer in self.layers:
            # Under a `device_map`, layers are on different devices.
            selected += [states[index.to(states.device)].to(device) for states in layer]
        return stack_layers(selected)


class EncoderOutput(NamedTuple):
    """What a decoder's cross-attention reads."""

    states: Tensor  # [encoder tokens, hidden]
    decoder_nodes: Array  # [encoder tokens]: the decoder's node whose subtree sees each state


@dataclass
class PackedOutput:
    """A finished pass through one stack.

    Attributes:
        states: `[outputs, hidden]` last hidden states.
        node_start: `[nodes]` each node's index in the packed row.
        key_values: Each attention site's keys and values, if they were kept.
    """

    states: Tensor
    node_start: Array
    key_values: dict[str, KeyValues]


class PackedBatch:
    """A forest of tokens for one stack, with the prefixes and learned embeddings that it needs.

    Add each row with `add_prompt` and `add_tokens`, and then call `run`.

    Args:
        stack: The layers that will run.
        shifts: Whether every learned prefix takes the first positions. If not, one stands before
            position 0, unless its prompt asks otherwise.
    """

    def __init__(self, stack: Stack, shifts: bool) -> None:
        self.stack = stack
        self.forest = Forest(causal=stack.site == "decoder")
        self._shifts = shifts
        self._soft_tokens = SoftTokens()
        # For each site and node, `[layers, 2, length, heads, size]`.
        self._prefixes: dict[str, dict[int, Tensor]] = {}
        self._token_types: dict[int, int] = {}

    def add_prompt(self, prompt: Prompt) -> int:
        """The node below which rows see the prompt's prefixes, as if they were earlier tokens."""
        prefixes = {
            site: prefix for site, prefix in prompt.prefixes.items() if site in self.stack.sites
        }
        if not prefixes:
            return ROOT
        return self.add_prefix(prompt, prefixes, self._shifts or prompt.shifts)

    def add_prefix(self, key: Hashable, prefixes: Mapping[str, Tensor], shifts: bool) -> int:
        """A root called `key`, whose keys and values at each site are given and not computed."""
        skip = 0
        if shifts and self.stack.site in prefixes:
            skip = prefixes[self.stack.site].shape[2]
        node = self.forest.add_branch(ROOT, key, skip)
        for site, prefix in prefixes.items():
            self._prefixes.setdefault(site, {})[node] = prefix
        return node

    def add_tokens(
        self, parent: int, prompt: Prompt, token_ids: TokenIds, token_type_ids: TokenIds = ()
    ) -> list[int]:
        """The nodes of a row's tokens below `parent`. Negative ids are `prompt`'s learned ones."""
        if token_type_ids:
            # The same tokens in other segments have other states.
            parent = self.forest.add_branch(parent, token_type_ids)
        nodes = self.forest.add_tokens(parent, self._soft_tokens.renumber(prompt, token_ids))
        if token_type_ids:
            self._token_types.update(zip(nodes, token_type_ids, strict=True))
        return nodes

    def run(
        self,
        output_nodes: Array | None = None,
        encoder: EncoderOutput | None = None,
        keep_keys: bool = False,
        checkpoint: bool = False,
    ) -> PackedOutput:
        """Run the stack on the forest.

        Args:
            output_nodes: `[outputs]` the nodes whose states are wanted. By default, every token's
                in packed order.
            encoder: What cross-attention reads, on an encoder-decoder's decoder.
            keep_keys: Whether to return every layer's keys and values.
            checkpoint: Whether the backward pass recomputes each layer's activations.
        """
        stack = self.stack
        device = stack.device
        row = self.forest.pack()
        positions = row.key_ranges.positions  # [tokens]

        key_ranges = {stack.site: row.key_ranges}
        if encoder is not None:
            nodes = encoder.decoder_nodes
            key_ranges["cross"] = KeyRanges(
                row.node_start[nodes], row.node_stop[nodes], np.zeros_like(nodes)
            )

        encoder_states = None if encoder is None else encoder.states
        metadata: dict[str, AttentionMetadata] = {}
        key_values: dict[str, KeyValues] = {}
        for site, computed in key_ranges.items():
            prefixes = self._prefixes.get(site, {})
            ranges = self._prefix_ranges(prefixes, row) + computed
            prefix_layers = [prefix.unbind() for prefix in prefixes.values()]
            if keep_keys:
                key_values[site] = KeyValues(ranges, [])
                tiling = tile(ranges, positions, device)
                metadata[site] = AttentionMetadata(tiling, prefix_layers, key_values[site].layers)
            elif site == "cross" and encoder is not None and self._folds(encoder, computed):
                one_tile_per_row = np.union1d(computed.first, [len(positions)])
                tiling = tile(ranges, positions, device, one_tile_per_row)
                metadata[site] = folding.FoldedAttentionMetadata(
                    layout=tiling, prefixes=prefix_layers, memory=encoder.states
                )
                # The layers project one state of zeros, which yields their biases.
                encoder_states = encoder.states.new_zeros(1, encoder.states.shape[1])
            else:
                metadata[site] = AttentionMetadata(tile(ranges, positions, device), prefix_layers)

        # Recomputing a layer would record its keys a second time.
        context = ForwardContext(metadata, checkpoint=checkpoint and not keep_keys)
        output_index = None
        if output_nodes is not None:
            output_index = to_device(row.node_start[output_nodes], device)  # [outputs]
            if 0 < len(output_nodes) < MAX_OUTPUT_SHARE * len(positions):
                context.output_index = output_index

        states = stack(
            self._soft_tokens.embed(stack.embedding, row.token_ids, device, frozen=True),
            to_device(positions, device),
            context,
            encoder_states,
            self._token_type_ids(row),
            row.token_ids,
        ).to(device)  # [tokens, hidden]
        if output_index is not None:
            states = states.index_select(0, output_index)
        return PackedOutput(states, row.node_start, key_values)

    def _folds(self, encoder: EncoderOutput, ranges: KeyRanges) -> bool:
        """Whether cross-attention is cheaper with its projections applied to the queries."""
        _, _, head_size = self.stack.sites["cross"]
        num_queries = ranges.last.max()
        return self.stack.folds and folding.pays(encoder.states, ranges, num_queries, head_size)

    def _prefix_ranges(self, prefixes: dict[int, Tensor], row: PackedRow) -> KeyRanges:
        """A prefix's keys are seen by its root's subtree, and stand just before its first token."""
        roots = np.array(list(prefixes), np.int64)  # [prefixes]
        lengths = np.array([prefix.shape[2] for prefix in prefixes.values()], np.int64)
        next_positions = np.array([self.forest.next_position(root) for root in prefixes], np.int64)
        key_roots = np.repeat(roots, lengths)  # [keys]
        index_to_position = np.repeat(next_positions - np.cumsum(lengths), lengths)  # [keys]
        positions = np.arange(len(key_roots)) + index_to_position
        return KeyRanges(row.node_start[key_roots], row.node_stop[key_roots], positions)

    def _token_type_ids(self, row: PackedRow) -> Tensor | None:
        """`[tokens]` segments, or None if all are 0."""
        if not self._token_types:
            return None
        token_type_ids = np.zeros_like(row.token_ids)
        token_type_ids[row.node_start[list(self._token_types)]] = list(self._token_types.values())
        return to_device(token_type_ids, self.stack.device)
