"""Cross-attention for short answers, without projecting the encoder's states at every layer.

`q · (W m)` is `(Wᵀ q) · m`, and the values' projection can likewise follow their weighted sum.
With one query per row, that moves two products from every input token to a single token. The
same idea is known as weight absorption in multi-head latent attention.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softprompt.engine.attention import (
    AttentionMetadata,
    PositionBias,
    SlidingWindow,
    site_and_layer,
)
from softprompt.engine.forest import KeyRanges
from softprompt.engine.tiles import Tiling

CALLS_IN_TOKENS = 48
"""What the extra calls cost, as a number of tokens to project."""


def pays(encoder_states: Tensor, ranges: KeyRanges, num_queries: int, head_size: int) -> bool:
    """Folding takes less arithmetic but more calls, so it is for a CPU, in full precision."""
    if not encoder_states.is_cpu or encoder_states.dtype != torch.float32:
        return False
    if torch.is_autocast_enabled("cpu"):
        return False
    query_key_pairs = (ranges.last - ranges.first).sum()
    folded_cost = CALLS_IN_TOKENS + num_queries + 2 * query_key_pairs / head_size
    return folded_cost < 0.7 * len(encoder_states)


@dataclass(kw_only=True)
class FoldedAttentionMetadata(AttentionMetadata):
    """Cross-attention that reads the encoder's states themselves.

    The layers are given one state of zeros to project, so the keys and values that they pass in
    are only the projections' biases.

    Attributes:
        memory: `[input tokens, hidden]` the encoder's last hidden states.
    """

    layout: Tiling
    memory: Tensor

    def __post_init__(self) -> None:
        # A prefix's keys have no encoder state behind them, so zeros stand in.
        prefix_length = sum(prefix[0].shape[1] for prefix in self.prefixes)
        states = F.pad(self.memory, (0, 0, prefix_length, 0))  # [keys, hidden]
        groups = self.layout.of_keys(states[:, None])
        self._group_states = [group[:, 0] for group in groups]  # each [tiles, keys, hidden]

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

        key_bias = key.expand(len(self.memory), -1, -1)  # [input tokens, heads, size]
        value_bias = value.expand(len(self.memory), -1, -1)
        key, value = self.keys_and_values(layer, key_bias, value_bias)
        query = query * (scaling or size**-0.5)
        folded_query = torch.einsum("qhs,hsw->qhw", query, key_weight)  # [queries, heads, hidden]

        outputs = []
        folded_queries = self.layout.of_queries(folded_query)
        for index, (q, k, v) in enumerate(self.layout.gather(layer, query, key, value)):
            states = self._group_states[index]  # [tiles, keys, hidden]
            folded = folded_queries[index]  # [tiles, heads, queries, hidden]
            state_scores = folded.flatten(1, 2) @ states.mT  # [tiles, heads * queries, keys]
            scores = state_scores.unflatten(1, folded.shape[1:3]) + q @ k.mT
            weights = (scores + self.mask(index, q, None, None)).softmax(-1)
            mean_state = (weights.flatten(1, 2) @ states).view(folded.shape)
            outputs.append(torch.cat([weights @ v, mean_state], 3))

        joined = self.layout.join(outputs)  # [queries, heads, size + hidden]
        mean_value, mean_state = joined.tensor_split([size], -1)
        return mean_value + torch.einsum("qhw,hsw->qhs", mean_state, value_weight)
