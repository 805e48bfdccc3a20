"""Attention for many tasks on each text, in two parts, as in cascade inference and Hydragen.

A tile holds one text's tasks, so it would hold all of their prefixes too, though each query sees
only one. Here the queries attend to their texts, grouped by text, and then to their prefixes,
grouped by prefix. Each part's normaliser gives its share of the whole softmax.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from softprompt.engine.attention import (
    AttentionMetadata,
    SlidingWindow,
    has_unusual_options,
    site_and_layer,
)
from softprompt.engine.cpu.int8 import is_int8
from softprompt.engine.forest import KeyRanges, PackedRow, concat_ranges
from softprompt.engine.tiles import tile

MIN_PREFIXES_PER_TEXT = 6
"""With fewer, the second call and the merge cost more than they save."""


def pays(prefixes: Mapping[int, Tensor], num_texts: int, row: PackedRow) -> bool:
    """Whether to split a pass whose nodes have these prefixes. Every token must see one."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    if len(prefixes) < MIN_PREFIXES_PER_TEXT * num_texts:
        return False
    nodes = list(prefixes)
    return bool((row.node_stop[nodes] - row.node_start[nodes]).sum() == len(row.token_ids))


@dataclass(kw_only=True)
class CascadeAttentionMetadata(AttentionMetadata):
    """Splits attention in the layers that allow it. The others attend in the ordinary way.

    Attributes:
        to_texts: Attention to the texts' keys, and to those that the pass computes.
        to_prefixes: Attention to the prefixes, of the tokens in `prefix_order`.
        prefix_order: `[tokens]`, with those that see the same prefix side by side.
    """

    to_texts: AttentionMetadata
    to_prefixes: AttentionMetadata
    prefix_order: Tensor

    def attend(  # type: ignore[override]
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: SlidingWindow | None,
        **options: Any,
    ) -> Tensor:
        reads_positions = window is not None or options.get("position_bias") is not None
        is_plain = not reads_positions and not has_unusual_options(options)
        if not is_plain or key.shape != value.shape or not query.is_cpu:
            return super().attend(module, query, key, value, window, **options)
        scale = options.get("scaling")
        order = self.prefix_order
        output, normaliser = _attend_to_part(self.to_texts, module, query, key, value, scale)
        prefix_output, prefix_normaliser = _attend_to_part(
            self.to_prefixes, module, query.index_select(0, order), key[:0], value[:0], scale
        )
        token_order = order.argsort()
        prefix_share = (prefix_normaliser[token_order] - normaliser).sigmoid_()
        output.lerp_(prefix_output.index_select(0, token_order), prefix_share)
        return output.to(value.dtype)


def split(
    whole: AttentionMetadata,
    to_texts: AttentionMetadata,
    prefixes: Mapping[int, Tensor],
    row: PackedRow,
) -> CascadeAttentionMetadata:
    """Plan the attention to each node's `[layers, 2, length, heads, size]` prefix."""
    nodes_of: dict[Tensor, list[int]] = {}  # Tensors hash by identity.
    for node, prefix in prefixes.items():
        nodes_of.setdefault(prefix, []).append(node)
    nodes = [node for prefix_nodes in nodes_of.values() for node in prefix_nodes]
    node_sizes = row.node_stop - row.node_start  # [nodes]
    order = concat_ranges(row.node_start[nodes], node_sizes[nodes])  # [tokens]

    # Each prefix makes one tile, in which every query sees every key.
    boundaries = np.cumsum([0] + [node_sizes[group].sum() for group in nodes_of.values()])
    lengths = [prefix.shape[2] for prefix in nodes_of]
    first = np.repeat(boundaries[:-1], lengths)  # [keys]
    ranges = KeyRanges(first, np.repeat(boundaries[1:], lengths), np.zeros_like(first))
    tiling = tile(ranges, np.zeros_like(order), torch.device("cpu"), boundaries)
    return CascadeAttentionMetadata(
        layout=whole.layout,
        prefixes=whole.prefixes,
        to_texts=to_texts,
        to_prefixes=AttentionMetadata(tiling, [prefix.unbind() for prefix in nodes_of]),
        prefix_order=torch.from_numpy(order),
    )


def _attend_to_part(
    part: AttentionMetadata,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """The `[tokens, heads, size]` output, and the `[tokens, heads, 1]` log of its normaliser."""
    _, layer = site_and_layer(module)
    # In fp32 the last bit would depend on the batch, and rounding to 8 bits would blow that up.
    dtype = torch.float64 if is_int8(module) else torch.promote_types(query.dtype, torch.float32)
    key, value = part.keys_and_values(layer, key, value)
    outputs, normalisers = [], []
    for index, states in enumerate(part.layout.gather(layer, query, key, value)):
        q, k, v = (group_states.to(dtype) for group_states in states)
        # This is the kernel of `scaled_dot_product_attention`, which drops the normaliser.
        output, normaliser = torch._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, attn_mask=part.mask(index, q, None, None), scale=scale
        )
        outputs.append(output)
        normalisers.append(normaliser[..., None])
    return part.layout.join(outputs), part.layout.join(normalisers)
