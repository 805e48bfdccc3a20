"""Gather rows and their prompts into one packed pass through a stack."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from softprompt.encoders import Prompt
from softprompt.engine.attention import AttentionMetadata, ForwardContext, stack_layers
from softprompt.engine.cpu import cascade, folding
from softprompt.engine.cpu.attention_choice import choose_metadata
from softprompt.engine.cpu.int8 import is_int8
from softprompt.engine.embedding import SoftTokens
from softprompt.engine.forest import ROOT, Array, Forest, KeyRanges, PackedRow, concat_ranges
from softprompt.engine.read_once import TextStates
from softprompt.engine.stack import Stack, no_encoder_states
from softprompt.engine.tiles import Tiling, choose_boundaries, row_boundaries, tile
from softprompt.engine.transfer import to_device
from softprompt.tasks import TokenIds

MAX_OUTPUT_SHARE = 0.8
"""If more of the tokens' outputs than this are wanted, skipping the rest saves nothing."""


@dataclass
class KeyValues:
    """The keys and values that one attention site saw in a pass, the prefixes' first.

    Attributes:
        ranges: Which tokens of the packed row saw each key.
        layers: For each layer, its `[stored keys, heads, size]` keys and values.
        sources: `[keys]` where each key is stored, if a prefix that follows several texts is
            stored only once.
    """

    ranges: KeyRanges
    layers: list[tuple[Tensor, Tensor]]
    sources: Array | None = None

    @property
    def positions(self) -> Array:
        """`[keys]` position ids."""
        return self.ranges.positions

    def stored_index(self, key_index: Array) -> Array:
        """Where some keys are in `layers`."""
        return key_index if self.sources is None else self.sources[key_index]

    def subset(self, key_index: Array) -> "KeyValues":
        """A copy of only these keys and their values."""
        index = to_device(self.stored_index(key_index), self.layers[0][0].device)
        layers = []
        for keys, values in self.layers:
            layer_index = index.to(keys.device)  # Under a `device_map`, layers' devices differ.
            layers.append((keys.index_select(0, layer_index), values.index_select(0, layer_index)))
        return KeyValues(self.ranges[key_index], layers)

    def select(self, key_index: Array) -> Tensor:
        """Some keys and their values, in a prefix's shape: `[layers, 2, keys, heads, size]`."""
        device = self.layers[0][0].device
        layers = self.subset(key_index).layers
        return stack_layers([states.to(device) for layer in layers for states in layer])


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


class _GivenKeys(NamedTuple):
    """Keys and values that a node's subtree sees, and that the pass doesn't compute."""

    key_values: Tensor  # [layers, 2, length, heads, size]
    first_position: int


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
        self._given: dict[str, dict[int, _GivenKeys]] = {}  # By site, and then by node.
        self._text_nodes: set[int] = set()
        self._token_types: dict[int, int] = {}

    def add_text(self, read: TextStates | None) -> int:
        """The node below which tokens continue a text that was read earlier, if there is one."""
        if read is None:
            return ROOT
        node = self.forest.add_branch(ROOT, read, skip=read.text.end)
        self._given.setdefault(self.stack.site, {})[node] = _GivenKeys(read.key_values, 0)
        self._text_nodes.add(node)
        return node

    def add_prompt(self, prompt: Prompt, parent: int = ROOT) -> int:
        """The node below which rows see the prompt's prefixes, as if they were earlier tokens."""
        prefixes = {
            site: prefix for site, prefix in prompt.prefixes.items() if site in self.stack.sites
        }
        if not prefixes:
            return parent
        return self.add_prefix(prompt, prefixes, takes_positions(prompt, self._shifts), parent)

    def add_prefix(
        self, key: Hashable, prefixes: Mapping[str, Tensor], shifts: bool, parent: int = ROOT
    ) -> int:
        """A branch called `key`, whose keys and values at each site are given and not computed.

        They stand just before its first token.
        """
        skip = 0
        if shifts and self.stack.site in prefixes:
            skip = prefixes[self.stack.site].shape[2]
        node = self.forest.add_branch(parent, key, skip)
        for site, prefix in prefixes.items():
            first_position = self.forest.next_position(node) - prefix.shape[2]
            self._given.setdefault(site, {})[node] = _GivenKeys(prefix, first_position)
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
        make_context: Callable[..., ForwardContext] = ForwardContext,
    ) -> PackedOutput:
        """Run the stack on the forest.

        Args:
            output_nodes: `[outputs]` the nodes whose states are wanted. By default, every token's
                in packed order.
            encoder: What cross-attention reads, on an encoder-decoder's decoder.
            keep_keys: Whether to return every layer's keys and values.
            checkpoint: Whether the backward pass recomputes each layer's activations.
            make_context: Makes the pass's state. A subclass of it can watch every layer attend.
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
            given = self._given.get(site, {})
            ranges = _given_ranges(given, row) + computed
            prefixes, sources = _stored_keys(given, len(computed.first))
            prefix_layers = [prefix.unbind() for prefix in prefixes]
            if keep_keys:
                key_values[site] = KeyValues(ranges, [], sources)
                tiling = self._tile(ranges, row, sources)
                metadata[site] = choose_metadata(tiling, prefix_layers, key_values[site].layers)
            elif site == "cross" and encoder is not None and self._folds(encoder, computed):
                one_tile_per_row = np.union1d(computed.first, [len(positions)])
                tiling = tile(ranges, positions, device, one_tile_per_row, sources)
                metadata[site] = folding.FoldedAttentionMetadata(
                    layout=tiling, prefixes=prefix_layers, memory=encoder.states
                )
                # The layers project one state of zeros, which yields their biases.
                encoder_states = no_encoder_states(encoder.states, encoder.states.shape[1])
            else:
                metadata[site] = choose_metadata(self._tile(ranges, row, sources), prefix_layers)
        if not keep_keys and self._text_nodes:
            metadata[stack.site] = self._with_cascade(metadata[stack.site], row)

        # Recomputing a layer would record its keys a second time.
        context = make_context(metadata, checkpoint=checkpoint and not keep_keys)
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
        num_queries = int(ranges.last.max())
        return self.stack.folds and folding.pays(encoder.states, ranges, num_queries, head_size)

    def _with_cascade(self, whole: AttentionMetadata, row: PackedRow) -> AttentionMetadata:
        """Attend to texts and to prefixes apart, if each text has many tasks."""
        if whole.num_invariant_groups and is_int8(self.stack.patched_model):
            return whole  # Those rows must attend in the same way in every pass.
        given = self._given[self.stack.site]
        texts = {node: keys for node, keys in given.items() if node in self._text_nodes}
        prefixes = {node: keys.key_values for node, keys in given.items() if node not in texts}
        device = self.stack.device
        if device.type != "cpu" or not cascade.pays(prefixes, len(texts), row):
            return whole
        ranges = _given_ranges(texts, row) + row.key_ranges
        tiling = tile(ranges, row.key_ranges.positions, device, self._boundaries(ranges, row))
        to_texts = AttentionMetadata(tiling, [keys.key_values.unbind() for keys in texts.values()])
        return cascade.split(whole, to_texts, prefixes, row)

    def _tile(self, ranges: KeyRanges, row: PackedRow, key_sources: Array | None) -> Tiling:
        """When a CPU predicts, an encoder's tiles are batch-invariant: none holds two rows."""
        device = self.stack.device
        positions = row.key_ranges.positions
        boundaries = self._boundaries(ranges, row)
        if self.forest.causal or device.type != "cpu" or torch.is_grad_enabled():
            return tile(ranges, positions, device, boundaries, key_sources)
        # Rows that continue a text still share tiles, or each would copy the text's keys.
        after_text = np.zeros(len(positions), bool)  # [tokens]
        for node in self._text_nodes:
            after_text[row.node_start[node] : row.node_stop[node]] = True
        row_starts = row_boundaries(row.key_ranges)
        shared_starts = boundaries[:-1]
        starts = np.union1d(
            row_starts[~after_text[row_starts]], shared_starts[after_text[shared_starts]]
        )
        boundaries = np.append(starts, len(positions))
        return tile(ranges, positions, device, boundaries, key_sources, ~after_text[starts])

    def _boundaries(self, ranges: KeyRanges, row: PackedRow) -> Array:
        """A text has many keys and few queries, so a tile that held two would waste most pairs."""
        boundaries = choose_boundaries(ranges, len(row.token_ids))
        if not self._text_nodes:
            return boundaries
        return np.union1d(boundaries, row.node_start[list(self._text_nodes)])

    def _token_type_ids(self, row: PackedRow) -> Tensor | None:
        """`[tokens]` segments, or None if all are 0."""
        if not self._token_types:
            return None
        token_type_ids = np.zeros_like(row.token_ids)
        token_type_ids[row.node_start[list(self._token_types)]] = list(self._token_types.values())
        return to_device(token_type_ids, self.stack.device)


def takes_positions(prompt: Prompt, by_default: bool) -> bool:
    """Whether a prefix moves the tokens after it. It mustn't part closing words from their text."""
    return prompt.shifts or (by_default and not prompt.read_once)


def _given_ranges(given: Mapping[int, _GivenKeys], row: PackedRow) -> KeyRanges:
    """Given keys are seen by their node's whole subtree."""
    nodes = np.array(list(given), np.int64)  # [prefixes]
    lengths = np.array([keys.key_values.shape[2] for keys in given.values()], np.int64)
    first_positions = np.array([keys.first_position for keys in given.values()], np.int64)
    key_nodes = np.repeat(nodes, lengths)  # [keys]
    positions = concat_ranges(first_positions, lengths)  # [keys]
    return KeyRanges(row.node_start[key_nodes], row.node_stop[key_nodes], positions)


def _stored_keys(
    given: Mapping[int, _GivenKeys], num_computed: int
) -> tuple[list[Tensor], Array | None]:
    """The tensors that go before the computed keys, and `tile`'s `key_sources`.

    A prefix that follows many texts has a node below each, but need be stored only once.
    """
    prefixes = [keys.key_values for keys in given.values()]
    distinct = list(dict.fromkeys(prefixes))  # Tensors hash by identity.
    if len(distinct) == len(prefixes):
        return prefixes, None
    starts = np.cumsum([0] + [prefix.shape[2] for prefix in distinct])
    start_of = dict(zip(distinct, starts, strict=False))
    first_keys = [start_of[prefix] for prefix in prefixes] + [starts[-1]]
    lengths = [prefix.shape[2] for prefix in prefixes] + [num_computed]
    return distinct, concat_ranges(np.array(first_keys), np.array(lengths))
