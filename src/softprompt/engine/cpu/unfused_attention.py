"""Attention on small tiles as batched matrix products, with a backward pass of its own.

torch's fused kernel saves memory on long rows, but multiplies one small matrix at a time, and
computes the weights again in its backward pass. On short rows, batched products take half as long
if each head's tokens are contiguous. The gather that deals tokens into tiles arranges them so.
A pass with no gradient needs only that arrangement, which is `HeadMajorLayout`.

Here a vector is one head's query, key or value for one token.
"""

from collections.abc import Iterator, Sequence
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
from softprompt.engine.attention_kernels import attention_weights
from softprompt.engine.cpu import AutogradContext
from softprompt.engine.cpu.int8 import is_int8
from softprompt.engine.cpu.linear import emulated
from softprompt.engine.forest import Array
from softprompt.engine.tiles import TileGroup, Tiling

MAX_KEYS = 256
"""The backward pass keeps a weight for each query and key, so longer tiles are left to torch."""
MIN_QUERIES = 64
"""With fewer queries in a pass, the extra calls cost more than they save."""
_EXTRAS = ("softcap", "s_aux", "query_scale")


def choose_metadata(
    tiling: Tiling,
    prefixes: Sequence[Sequence[Tensor]],
    recorded: list[tuple[Tensor, Tensor]] | None = None,
) -> AttentionMetadata:
    """The quickest way to attend in these tiles. The other arguments are the metadata's."""
    if not pays(tiling):
        return AttentionMetadata(tiling, prefixes, recorded)
    if not torch.is_grad_enabled():
        return AttentionMetadata(HeadMajorLayout(tiling), prefixes, recorded, tiling.num_row_groups)
    is_small = all(group.visible.shape[2] <= MAX_KEYS for group in tiling.groups)
    if is_small and recorded is None:
        return UnfusedAttentionMetadata(layout=tiling, prefixes=prefixes)
    return AttentionMetadata(tiling, prefixes, recorded)


def pays(tiling: Tiling) -> bool:
    """Whether a pass is on a CPU, and gains from making each head's tokens contiguous."""
    if not tiling.groups[0].visible.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    num_queries = sum(group.query_positions.numel() for group in tiling.groups)
    # A row's own tiles must be computed in the same way however few the pass has.
    return num_queries >= MIN_QUERIES or tiling.num_row_groups > 0


class HeadMajorLayout:
    """A tiling's `AttentionLayout` in which each head's tokens are contiguous, for predicting.

    A group is gathered only when its turn comes, so its copies are still in the processor's cache.
    """

    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling
        self._plans: dict[int, _Plan] = {}  # By the number of heads, which layers may vary.
        self._group_indices: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = {}

    @property
    def groups(self) -> list[TileGroup]:
        return self._tiling.groups

    def gather(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor
    ) -> Iterator[tuple[Tensor, ...]]:
        heads = (query.shape[1], key.shape[1])
        if heads not in self._group_indices:
            plan = _Plan(self._tiling, len(key), *heads)
            self._plans[query.shape[1]] = plan
            self._group_indices[heads] = plan.group_indices(*heads)
        queries, keys, values = query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1)
        for query_index, key_index in self._group_indices[heads]:
            yield (
                torch.embedding(queries, query_index),
                torch.embedding(keys, key_index),
                torch.embedding(values, key_index),
            )

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        _, heads, _, size = outputs[0].shape
        parts = [output.reshape(-1, size) for output in outputs]
        vectors = torch.cat(parts) if len(parts) > 1 else parts[0]
        return vectors.index_select(0, self._plans[heads].output_index).view(-1, heads, size)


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
        # Next to 8-bit layers, rounding to bf16 adds no error that matters.
        is_coarse = dtype == torch.bfloat16 or is_int8(module)
        uses_bf16 = is_coarse and not emulated(torch.bfloat16)
        value = value.to(torch.bfloat16 if uses_bf16 else torch.float32)
        key, value = self.keys_and_values(layer, key.to(value.dtype), value)
        query = query.to(value.dtype)
        like_scores = query.new_zeros((), dtype=torch.float32)
        heads = (query.shape[1], key.shape[1])
        if heads not in self._plans:
            self._plans[heads] = _Plan(self.layout, len(key), *heads)
        masks = [
            self.mask(index, like_scores, window, position_bias).detach()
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

    def group_indices(self, heads: int, key_heads: int) -> list[tuple[Tensor, Tensor]]:
        """Each group's `[tiles, heads, tokens]` parts of `query_index` and of `key_index`."""
        query_parts = _matrices(self.query_index, self.query_shapes)
        key_parts = _matrices(self.key_index, self.key_shapes)
        indices = []
        for query_part, key_part in zip(query_parts, key_parts, strict=True):
            tiles = len(key_part) // key_heads
            indices.append((query_part.view(tiles, heads, -1), key_part.view(tiles, key_heads, -1)))
        return indices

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
            # Scores can be large, so bf16 would round them too coarsely. Weights are at most 1.
            weights.append(attention_weights(q.float(), k.float(), mask, scale).to(v.dtype))
            torch.bmm(weights[-1], v, out=output)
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
