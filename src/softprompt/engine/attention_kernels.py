"""Three ways to compute one dense batch of attention, given its additive mask."""

import torch
import torch.nn.functional as F
from torch import Tensor

from softprompt.engine.backends import without_cudnn_attention

MAX_UNFUSED_KEYS = 576
"""With more keys than this, the fused kernel gains from never holding all of the scores."""


def attention_weights(query: Tensor, key: Tensor, mask: Tensor, scale: float) -> Tensor:
    """From `[matrices, rows, size]` and `[matrices, keys, size]` to `[matrices, rows, keys]`.

    A matrix holds one tile's heads that share keys. The mask is `AttentionMetadata.mask`'s.
    """
    # A lone query is quicker on the right.
    scores = torch.bmm(key, query.mT).mT if query.shape[1] == 1 else torch.bmm(query, key.mT)
    tiles, _, num_queries, num_keys = mask.shape
    by_head = scores.view(tiles, -1, num_queries, num_keys)
    torch.add(mask, by_head, alpha=scale, out=by_head)
    return torch.softmax(scores, 2, out=scores)


def suits_batched_products(query: Tensor, key: Tensor) -> bool:
    """A CPU's fused kernel multiplies one small matrix at a time, which takes longer."""
    if not query.is_cpu or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    _, key_heads, num_keys, _ = key.shape
    # With one head, a lone tile is no batch of matrices, and torch would round it another way.
    is_batch = key_heads > 1
    is_small = num_keys <= MAX_UNFUSED_KEYS
    heads_are_apart = key.stride(0) == key_heads * key.stride(1)  # Or they would be copied.
    return is_batch and is_small and heads_are_apart and query.element_size() >= 4


def batched_products(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    """Attention on `[batch, heads, tokens, size]`, with no gradient."""
    batch, heads, num_queries, size = query.shape
    query = query.reshape(batch * key.shape[1], -1, size)
    weights = attention_weights(query, key.flatten(0, 1), mask, scale or size**-0.5)
    return torch.bmm(weights, value.flatten(0, 1)).view(batch, heads, num_queries, -1)


def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """torch's fused attention, on `[batch, heads, tokens, size]`."""
    batch, heads, num_queries, size = query.shape
    key_heads = key.shape[1]
    if num_queries == 1 and mask.shape[1] == 1:
        # In decoding, heads that share keys pass as one head's queries, and read those keys once.
        query = query.reshape(batch, key_heads, -1, size)
    elif not query.is_cpu:
        # Given both a mask and `enable_gqa`, a GPU falls back to its slow, unfused kernel.
        key = _repeat_heads(key, heads)
        value = _repeat_heads(value, heads)
    with without_cudnn_attention(query.device):
        output = F.scaled_dot_product_attention(
            query, key, value, mask, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
        )
    return output.reshape(batch, heads, num_queries, -1)


def eager(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention with capped scores or sinks, which the fused kernel has no room for."""
    _, heads, _, size = query.shape
    key = _repeat_heads(key, heads)
    value = _repeat_heads(value, heads)
    scores = query @ key.mT * (scale or size**-0.5)  # [batch, heads, queries, keys]
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + mask
    normaliser = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        normaliser = torch.logaddexp(normaliser, sinks.to(scores).view(-1, 1, 1))
    weights = (scores - normaliser).exp()
    return weights.to(value.dtype) @ value


def _repeat_heads(states: Tensor, heads: int) -> Tensor:
    """From `[batch, key heads, keys, size]` to `[batch, heads, keys, size]`."""
    repeats = heads // states.shape[1]
    return states[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2)
