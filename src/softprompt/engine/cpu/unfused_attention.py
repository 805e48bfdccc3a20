"""Attention on small tiles as batched matrix products, with a backward pass of its own.

torch's fused kernel saves memory on long rows, but multiplies one small matrix at a time, and
computes the weights again in its backward pass. On short rows, batched products take half as long
if each head's tokens are contiguous. The gather that deals tokens into tiles arranges them so.

Here a vector is one head's query, key or value for one token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softprompt.engine.attention import (
    AttentionMetadata,
    PositionBias,
    SlidingWindow,
    site_and_layer,
)
from softprompt.engine.cpu import AutogradContext
from softprompt.engine.forest import Array
from softprompt.engine.tiles import Tiling

MAX_KEYS = 256
"""The backward pass keeps a weight for each query and key, so longer tiles are left to torch."""
MIN_QUERIES = 64
"""With fewer queries in a pass, the extra calls cost more than they save."""
_EXTRAS = ("softcap", "s_aux", "query_scale")


def pays(tiling: Tiling) -> bool:
    """Whether this is a training pass on a CPU, with enough tiles that are all small."""
    if not torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    num_queries = sum(group.query_positions.numel() for group in tiling.groups)
    is_small = all(group.visible.shape[2] <= MAX_KEYS for group in tiling.groups)
    return is_small and num_queries >= MIN_QUERIES and tiling.groups[0].visible.is_cpu


@dataclass(kw_only=True)
class UnfusedAttentionMetadata(AttentionMetadata):
    """Leaves to torch's kernel only the layers that have capped scores, sinks or the like."""

    layout: Tiling
    _plans: dict[tuple[int, int], "_Plan"] = field(default_factory=dict)

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: SlidingWindow | None,
        scaling: float | None = None,
        position_bias: PositionBias | None = None,
        *args: Any,
        **options: Any,
    ) -> Tensor:
        has_extras = any(options.get(name) is not None for name in _EXTRAS)
        if args or has_extras or not query.is_cpu or query.dtype == torch.float64:
            return super().attend(
                module, query, key, value, window, scaling, position_bias, *args, **options
            )
        _, layer = site_and_layer(module)
        dtype = value.dtype
        key, value = self.keys_and_values(layer, key.float(), value.float())
        query = query.float()
        heads = (query.shape[1], key.shape[1])
        if heads not in self._plans:
            self._plans[heads] = _Plan(self.layout, len(key), *heads)
        masks = [
            self.mask(index, query, window, position_bias).detach()
            for index in range(len(self.layout.groups))
        ]
        scale = scaling or query.shape[2] ** -0.5
        return _Attention.apply(query, key, value, self._plans[heads], masks, scale).to(dtype)


class _Plan:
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


class _Attention(torch.autograd.Function):
    """From and to `[tokens, heads, size]`, given each group's additive mask."""

    @staticmethod
    def forward(
        ctx: AutogradContext,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        plan: _Plan,
        masks: list[Tensor],
        scale: float,
    ) -> Tensor:
        queries = _gather(query, plan.query_index)  # [padded query vectors, size]
        keys = _gather(key, plan.key_index)  # [padded key vectors, size]
        values = _gather(value, plan.key_index)
        outputs = values.new_empty(len(queries), values.shape[1])
        weights = []
        for q, k, v, output, mask in zip(
            _matrices(queries, plan.query_shapes),
            _matrices(keys, plan.key_shapes),
            _matrices(values, plan.key_shapes),
            _matrices(outputs, plan.query_shapes),
            masks,
            strict=True,
        ):
            scores = torch.bmm(q, k.mT)  # [matrices, rows, keys]
            by_head = scores.view(len(mask), -1, *mask.shape[2:])  # [tiles, heads, queries, keys]
            torch.add(mask, by_head, alpha=scale, out=by_head)
            torch.softmax(scores, 2, out=scores)
            torch.bmm(scores, v, out=output)
            weights.append(scores)
        ctx.save_for_backward(queries, keys, values, *weights)
        ctx.plan = plan
        ctx.scale = scale
        ctx.key_shape = key.shape[:2]
        return outputs.index_select(0, plan.output_index).unflatten(0, query.shape[:2])

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, *weights = ctx.saved_tensors
        plan: _Plan = ctx.plan
        grad_outputs = _gather(grad_output, plan.query_index).index_fill_(0, plan.padding_index, 0)
        grad_queries = torch.empty_like(queries)
        grad_keys = torch.empty_like(keys)
        grad_values = torch.empty_like(values)
        for weight, q, k, v, grad, grad_q, grad_k, grad_v in zip(
            weights,
            _matrices(queries, plan.query_shapes),
            _matrices(keys, plan.key_shapes),
            _matrices(values, plan.key_shapes),
            _matrices(grad_outputs, plan.query_shapes),
            _matrices(grad_queries, plan.query_shapes),
            _matrices(grad_keys, plan.key_shapes),
            _matrices(grad_values, plan.key_shapes),
            strict=True,
        ):
            torch.bmm(weight.mT, grad, out=grad_v)
            grad_scores = torch._softmax_backward_data(grad @ v.mT, weight, 2, weight.dtype)
            grad_q.baddbmm_(grad_scores, k, beta=0, alpha=ctx.scale)
            grad_k.baddbmm_(grad_scores.mT, q, beta=0, alpha=ctx.scale)
        return (
            grad_queries.index_select(0, plan.output_index).unflatten(0, grad_output.shape[:2]),
            plan.sum_copies(grad_keys).unflatten(0, ctx.key_shape),
            plan.sum_copies(grad_values).unflatten(0, ctx.key_shape),
            None,
            None,
            None,
        )


def _gather(states: Tensor, index: Tensor) -> Tensor:
    """From `[tokens, heads, size]` to the `[vectors, size]` at `index`."""
    return states.flatten(0, 1).index_select(0, index)


def _matrices(vectors: Tensor, shapes: Sequence[tuple[int, int]]) -> list[Tensor]:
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
