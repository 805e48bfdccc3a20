"""Cross-attention for short answers, without projecting the encoder's states at every layer.

`q · (W m)` is `(Wᵀ q) · m`, and the values' projection can likewise follow their weighted sum.
With one query per row, that moves two products from every input token to a single token. The
same idea is known as weight absorption in multi-head latent attention.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from softprompt.engine.attention import (
    AttentionMetadata,
    PositionBias,
    SlidingWindow,
    site_and_layer,
)
from softprompt.engine.cpu.linear import emulated
from softprompt.engine.forest import KeyRanges
from softprompt.engine.tiles import Tiling

CALLS_IN_TOKENS = 48
"""What the extra calls cost, as a number of tokens to project."""


def pays(encoder_states: Tensor, ranges: KeyRanges, num_queries: int, head_size: int) -> bool:
    """Folding takes less arithmetic but more calls, so it is for a CPU."""
    if not encoder_states.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    dtype = encoder_states.dtype
    if dtype not in (torch.float32, torch.bfloat16) or emulated(dtype):
        return False
    query_key_pairs = int((ranges.last - ranges.first).sum())
    folded_cost = CALLS_IN_TOKENS + num_queries + 2 * query_key_pairs / head_size
    return folded_cost < 0.7 * len(encoder_states)


class _FoldedGroup(NamedTuple):
    """A group of tiles, whose keys are the prefixes' and then the encoder's states."""

    prefix_index: Tensor  # [tiles, prefix keys], or [1, prefix keys] if all tiles have the same
    states: Tensor  # [tiles, states, hidden]
    # One view serves all layers, so that their gradients add up before they change layout.
    transposed_states: Tensor  # [tiles, hidden, states]
    mask: Tensor  # [tiles, queries, 1, prefix keys + states], additive


@dataclass(kw_only=True)
class FoldedAttentionMetadata(AttentionMetadata):
    """Cross-attention that reads the encoder's states themselves.

    The layers are given one state of zeros to project, so the keys and values that they pass in
    are only the projections' biases. Between the projections, it computes in fp32.

    Attributes:
        memory: `[input tokens, hidden]` the encoder's last hidden states.
    """

    layout: Tiling
    memory: Tensor

    def __post_init__(self) -> None:
        prefix_length = sum(prefix[0].shape[1] for prefix in self.prefixes)
        all_keys = torch.arange(prefix_length + len(self.memory), device="cpu")
        key_indices = self.layout.of_keys(all_keys[:, None])  # each [tiles, 1, keys]
        memory = self.memory.float()
        self._groups = [
            _fold_group(group.visible, key_index[:, 0], prefix_length, memory)
            for group, key_index in zip(self.layout.groups, key_indices, strict=True)
        ]

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: SlidingWindow | None,
        scaling: float | None = None,
        position_bias: PositionBias | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **unused: object,
    ) -> Tensor:
        _, layer = site_and_layer(module)
        _, heads, size = query.shape
        key_projection, value_projection = vars(module)["softprompt_projections"]
        key_weight = key_projection.weight.view(heads, size, -1)  # [heads, size, hidden]
        value_weight = value_projection.weight.view(heads, size, -1)

        scale = scaling or size**-0.5
        folded_query = _per_head(query, key_weight).float() * scale  # [queries, heads, hidden]
        folded_queries = self.layout.of_queries(folded_query)
        if not self.prefixes:
            # The keys' bias adds the same to all of a query's scores, which changes nothing.
            mean_states = []
            for group, folded in zip(self._groups, folded_queries, strict=True):
                weights = (_state_scores(folded, group) + group.mask).softmax(3)
                mean_states.append(_mean_state(weights, group.states))
            return value + _per_head(self.layout.join(mean_states), value_weight.mT)

        # The states' keys and values lack their biases, so the prefixes' give theirs up too.
        prefix_keys, prefix_values = self.keys_and_values(layer, key[:0].float(), value[:0])
        prefix_keys = prefix_keys - key  # [prefix keys, heads, size]
        prefix_values = prefix_values - value
        mean_states = []
        mean_values = []
        queries = self.layout.of_queries(query.float() * scale)
        for group, q, folded in zip(self._groups, queries, folded_queries, strict=True):
            k = _take(prefix_keys, group.prefix_index)  # [tiles or 1, prefix keys, heads, size]
            v = _take(prefix_values, group.prefix_index)
            prefix_scores = torch.einsum("thqs,tkhs->tqhk", q, k)
            scores = torch.cat([prefix_scores, _state_scores(folded, group)], 3)
            weights = (scores + group.mask).softmax(3)
            prefix_weights, state_weights = weights.split([k.shape[1], group.states.shape[1]], 3)
            mean_values.append(torch.einsum("tqhk,tkhs->thqs", prefix_weights, v))
            mean_states.append(_mean_state(state_weights, group.states))
        mean_value = value + self.layout.join(mean_values)  # [queries, heads, size]
        return mean_value.to(value.dtype) + _per_head(
            self.layout.join(mean_states), value_weight.mT
        )


def _fold_group(
    visible: Tensor, key_index: Tensor, prefix_length: int, memory: Tensor
) -> _FoldedGroup:
    """Part a group's `[tiles, keys]` into the prefixes' keys, which come first, and the states.

    Where the tiles' prefixes differ in length, some columns are in both parts, and masked in one.
    """
    is_prefix = key_index < prefix_length  # [tiles, keys]
    prefix_lengths = is_prefix.sum(1)  # [tiles]
    prefix_columns = slice(None, int(prefix_lengths.max()))
    state_columns = slice(int(prefix_lengths.min()), None)

    sees_prefix = (visible & is_prefix[:, None])[:, :, prefix_columns]
    sees_state = (visible & ~is_prefix[:, None])[:, :, state_columns]
    sees = torch.cat([sees_prefix, sees_state], 2)[:, :, None]
    mask = torch.where(sees, memory.new_zeros(()), -torch.inf)

    prefix_index = key_index.where(is_prefix, 0)[:, prefix_columns]
    if (prefix_index == prefix_index[0]).all():
        prefix_index = prefix_index[:1]
    state_index = (key_index[:, state_columns] - prefix_length).clamp(min=0)
    states = _take(memory, state_index)
    return _FoldedGroup(prefix_index, states, states.mT, mask)


def _take(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, with a backward pass that is quicker and that repeats exactly."""
    return rows.index_select(0, index.flatten()).unflatten(0, index.shape)


def _per_head(states: Tensor, weight: Tensor) -> Tensor:
    """From `[queries, heads, inputs]`, by `[heads, inputs, outputs]`, to each head's outputs."""
    return torch.bmm(states.to(weight.dtype).transpose(0, 1), weight).transpose(0, 1)


def _state_scores(folded: Tensor, group: _FoldedGroup) -> Tensor:
    """From `[tiles, heads, queries, hidden]` to `[tiles, queries, heads, states]`."""
    queries = folded.transpose(1, 2)
    scores = torch.bmm(queries.flatten(1, 2), group.transposed_states)
    return scores.unflatten(1, queries.shape[1:3])


def _mean_state(weights: Tensor, states: Tensor) -> Tensor:
    """From `[tiles, queries, heads, states]` to `[tiles, heads, queries, hidden]`."""
    mean = torch.bmm(weights.flatten(1, 2), states)  # [tiles, queries * heads, hidden]
    return mean.unflatten(1, weights.shape[1:3]).transpose(1, 2)
