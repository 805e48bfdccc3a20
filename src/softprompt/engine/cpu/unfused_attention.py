"""Attention on small tiles as batched matrix products, with a backward pass of its own.

torch's fused kernel saves memory on long rows, but multiplies one small matrix at a time, and
computes the weights again in its backward pass. On short rows, batched products take half as long
if each head's tokens are contiguous. `head_major.py` arranges them so.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from softprompt.engine.attention import (
    AttentionMetadata,
    PositionBias,
    SlidingWindow,
    has_unusual_options,
    site_and_layer,
)
from softprompt.engine.attention_kernels import attention_weights
from softprompt.engine.cpu import AutogradContext
from softprompt.engine.cpu.head_major import HeadMajorPlan, as_matrices
from softprompt.engine.cpu.int8 import is_int8
from softprompt.engine.cpu.linear import emulated
from softprompt.engine.tiles import Tiling


@dataclass(kw_only=True)
class UnfusedAttentionMetadata(AttentionMetadata):
    """Leaves to torch's kernel only the layers that have capped scores, sinks or the like."""

    layout: Tiling
    _plans: dict[tuple[int, int], HeadMajorPlan] = field(default_factory=dict)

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
        if args or has_unusual_options(options) or not query.is_cpu or query.dtype == torch.float64:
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
            self._plans[heads] = HeadMajorPlan(self.layout, len(key), *heads)
        masks = [
            self.mask(index, like_scores, window, position_bias).detach()
            for index in range(len(self.layout.groups))
        ]
        scale = scaling or query.shape[2] ** -0.5
        return _Attention.apply(query, key, value, self._plans[heads], masks, scale).to(dtype)


class _Attention(torch.autograd.Function):
    """From and to `[tokens, heads, size]`, given each group's additive mask."""

    @staticmethod
    def forward(
        ctx: AutogradContext,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        plan: HeadMajorPlan,
        masks: list[Tensor],
        scale: float,
    ) -> Tensor:
        queries = _gather(query, plan.query_index)  # [padded query vectors, size]
        keys = _gather(key, plan.key_index)  # [padded key vectors, size]
        values = _gather(value, plan.key_index)
        outputs = values.new_empty(len(queries), values.shape[1])
        weights = []
        for q, k, v, output, mask in zip(
            as_matrices(queries, plan.query_shapes),
            as_matrices(keys, plan.key_shapes),
            as_matrices(values, plan.key_shapes),
            as_matrices(outputs, plan.query_shapes),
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
        plan: HeadMajorPlan = ctx.plan
        grad_outputs = _gather(grad_output, plan.query_index).index_fill_(0, plan.padding_index, 0)
        grad_queries = torch.empty_like(queries)
        grad_keys = torch.empty_like(keys)
        grad_values = torch.empty_like(values)
        for weight, q, k, v, grad, grad_q, grad_k, grad_v in zip(
            weights,
            as_matrices(queries, plan.query_shapes),
            as_matrices(keys, plan.key_shapes),
            as_matrices(values, plan.key_shapes),
            as_matrices(grad_outputs, plan.query_shapes),
            as_matrices(grad_queries, plan.query_shapes),
            as_matrices(grad_keys, plan.key_shapes),
            as_matrices(grad_values, plan.key_shapes),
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
