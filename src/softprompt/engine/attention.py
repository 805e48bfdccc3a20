"""The attention function that transformers calls in place of its own.

A prefix enters attention here, in `AttentionMetadata.keys_and_values`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from softprompt.engine import attention_kernels
from softprompt.engine.cpu.int8 import is_int8
from softprompt.engine.cpu.linear import emulated, has_slow_bf16_attention

NAME = "softprompt"
"""The name of our attention function, and of the keyword that carries a pass's state to it."""
PositionBias = Callable[[Tensor, Tensor], Tensor]
"""From queries' and keys' positions to a `[batch, heads, queries, keys]` bias, as in T5."""
SlidingWindow = Callable[[int, int, Tensor, Tensor], Tensor]
"""A mask function of transformers: from a batch, a head and those positions to what is visible."""
QueryScale = Callable[[Tensor], Tensor]
"""From queries' positions to a factor for each, as in Llama 4."""
MAX_UPCAST_KEYS = 256
"""With more keys than this, attention in bf16 is as fast as in fp32."""


class UnsupportedModel(Exception):
    """Why a backbone can't be run exactly."""


class AttentionGroup(Protocol):
    """A dense batch of attention: tiles of a forest, or rows that are being decoded."""

    @property
    def visible(self) -> Tensor:
        """`[batch, queries, keys]` whether each query attends to each key."""

    @property
    def query_positions(self) -> Tensor:
        """`[batch, queries]` position ids."""

    @property
    def key_positions(self) -> Tensor:
        """`[batch, keys]` position ids."""


class AttentionLayout(Protocol):
    """How a pass's tokens are dealt into dense batches for attention, and collected again."""

    @property
    def groups(self) -> Sequence[AttentionGroup]:
        """The dense batches, each of which is one call of attention."""

    def gather(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor
    ) -> Iterable[tuple[Tensor, ...]]:
        """From `[tokens, heads, size]` each to every group's `[batch, heads, tokens, size]`."""

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        """From every group's `[batch, heads, queries, size]` to `[tokens, heads, size]`."""


@dataclass
class AttentionMetadata:
    """How every layer of one attention site attends in one pass.

    Attributes:
        layout: The dense batches that attention runs in.
        prefixes: Keys and values that aren't computed: learned prefixes and cached ones. For each
            prefix and layer, `[2, length, heads, size]`. See `stack_layers`.
        recorded: If a list, it receives each layer's keys and values, the prefixes' first.
        num_invariant_groups: How many of the layout's groups, at the start, are batch-invariant.
    """

    layout: AttentionLayout
    prefixes: Sequence[Sequence[Tensor]] = ()
    recorded: list[tuple[Tensor, Tensor]] | None = None
    num_invariant_groups: int = 0
    _masks: dict[object, tuple[PositionBias | None, Tensor]] = field(default_factory=dict)

    def keys_and_values(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Put the prefixes before a layer's `[tokens, heads, size]` keys and values."""
        if self.prefixes:
            pairs = [prefix[layer].to(key) for prefix in self.prefixes]
            prefix_keys, prefix_values = zip(*pairs, strict=True)
            if not pairs[0].shape[2:] == key.shape[1:] == value.shape[1:]:
                prefix_keys = tuple(crop_like(states, key) for states in prefix_keys)
                prefix_values = tuple(crop_like(states, value) for states in prefix_values)
            value = torch.cat([*prefix_values, value.to(key)])
            key = torch.cat([*prefix_keys, key])
        # Layers that share keys have one number, and only the first of them is recorded.
        if self.recorded is not None and layer == len(self.recorded):
            self.recorded.append((key, value))
        return key, value

    def mask(
        self, index: int, like: Tensor, window: SlidingWindow | None, bias: PositionBias | None
    ) -> Tensor:
        """Group `index`'s additive `[batch, heads or 1, queries, keys]` mask, in `like`'s dtype.

        Layers with the same window and bias share it. Only the latest bias's mask is kept, since
        UMT5 has another in every layer.
        """
        cache_key = (index, like.dtype, like.device, window)
        if cache_key not in self._masks or self._masks[cache_key][0] != bias:
            group = self.layout.groups[index]
            query_positions = group.query_positions[:, :, None]  # [batch, queries, 1]
            key_positions = group.key_positions[:, None, :]  # [batch, 1, keys]
            visible = group.visible
            if window is not None:
                visible = visible & window(0, 0, query_positions, key_positions)
            if bias is None:
                scores = like.new_zeros(())
            else:
                scores = bias(query_positions, key_positions).to(like)
            visible = visible[:, None].to(like.device)
            self._masks[cache_key] = (bias, torch.where(visible, scores, -torch.inf))
        return self._masks[cache_key][1]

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
        *,
        query_scale: QueryScale | None = None,
        **unused: object,
    ) -> Tensor:
        """One layer's attention, from and to `[tokens, heads, size]`.

        The options have transformers' names: `s_aux` holds each head's attention sink.
        """
        _, layer = site_and_layer(module)
        key, value = self.keys_and_values(layer, key, value)
        outputs = []
        for index, (q, k, v) in enumerate(self.layout.gather(layer, query, key, value)):
            dtype = _wider_dtype(module, q, k, batch_invariant=index < self.num_invariant_groups)
            if dtype is not None:
                q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
            if query_scale is not None:
                factors = query_scale(self.layout.groups[index].query_positions)  # [batch, queries]
                q = (q * factors[:, None, :, None].to(q.device)).to(q.dtype)
            mask = self.mask(index, q, window, position_bias)
            if softcap is not None or s_aux is not None:
                output = attention_kernels.eager(q, k, v, mask, scaling, softcap, s_aux)
            elif attention_kernels.suits_batched_products(q, k):
                output = attention_kernels.batched_products(q, k, v, mask, scaling)
            else:
                output = attention_kernels.sdpa(q, k, v, mask, scaling)
            outputs.append(output.to(value.dtype))
        return self.layout.join(outputs)


@dataclass
class ForwardContext:
    """The state of one forward pass.

    It travels as a keyword argument, so threads never share it and checkpointing replays it.

    Attributes:
        metadata: How each attention site attends.
        output_index: `[outputs]` the tokens whose last hidden state is wanted, if not all.
        checkpoint: Whether the backward pass recomputes each layer's activations.
    """

    metadata: dict[str, AttentionMetadata]
    output_index: Tensor | None = None
    checkpoint: bool = False

    def attend(self, module: nn.Module, *args: Any, **options: Any) -> Tensor:
        site, _ = site_and_layer(module)
        return self.metadata[site].attend(module, *args, **options)


def has_unusual_options(options: Mapping[str, object]) -> bool:
    """Whether a layer has capped scores, sinks or scaled queries, which the shortcuts lack."""
    return any(options.get(name) is not None for name in ("softcap", "s_aux", "query_scale"))


def site_and_layer(module: nn.Module) -> tuple[str, int]:
    """An attention module's site and its layer's number there, as `Stack` found them.

    A layer that reuses an earlier one's keys and values, as in Gemma 4, has that one's number. So
    they share a prefix and an entry in the KV cache.
    """
    return vars(module)["softprompt_site"]


def stack_layers(states: Sequence[Tensor]) -> Tensor:
    """From each layer's `[length, heads, size]` keys and then its values, to a prefix.

    A prefix is one `[layers, 2, length, heads, size]` tensor, with the largest number of heads and
    the largest size of any layer. Smaller keys or values fill its corner, and zeros the rest.
    """
    heads = max(part.shape[1] for part in states)
    size = max(part.shape[2] for part in states)
    padded = []
    for part in states:
        padding = (0, size - part.shape[2], 0, heads - part.shape[1])
        padded.append(F.pad(part, padding) if any(padding) else part)
    return torch.stack(padded).unflatten(0, (-1, 2))


def crop_like(prefix_states: Tensor, states: Tensor) -> Tensor:
    """The corner of a prefix's `[length, heads, size]` that a layer with these states reads."""
    _, heads, size = states.shape
    return prefix_states[:, :heads, :size]


def concat_groups(outputs: Sequence[Tensor]) -> Tensor:
    """From groups' `[batch, heads, tokens, size]` to one `[tokens, heads, size]`."""
    flat = [output.transpose(1, 2).flatten(0, 1) for output in outputs]
    return torch.cat(flat) if len(flat) > 1 else flat[0]


def _wider_dtype(
    module: nn.Module, query: Tensor, key: Tensor, batch_invariant: bool
) -> torch.dtype | None:
    """The dtype for attention on `[batch, heads, tokens, size]`, if the model's own won't do."""
    if not query.is_cpu or torch.is_autocast_enabled("cpu"):
        return None
    if not batch_invariant and is_int8(module) and not torch.is_grad_enabled():
        # In fp32 the last bit depends on the tile's shape, which here depends on the batch.
        # Rounding to 8 bits in the next layers would blow that up to points of probability.
        return torch.float64
    if emulated(query.dtype):
        return torch.float32
    is_short = key.shape[2] <= MAX_UPCAST_KEYS
    if query.dtype == torch.bfloat16 and is_short and has_slow_bf16_attention():
        return torch.float32
    return None


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: SlidingWindow | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """What transformers calls, with one packed row: `[1, heads, tokens, size]`."""
    context = context_of(options)
    del options[NAME]
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    output = context.attend(module, query, key, value, attention_mask, **options)
    return output.unsqueeze(0), None


def context_of(keywords: dict[str, Any]) -> ForwardContext:
    """The pass's state, among the keyword arguments that reached a module."""
    if NAME not in keywords:
        raise UnsupportedModel("its layers don't pass keyword arguments on to attention")
    return keywords[NAME]


def _sliding_window(
    mask_function: SlidingWindow, local_size: int | None = None, **unused: object
) -> SlidingWindow | None:
    """In place of a mask, hand on a model's rule for local attention, to apply to position ids."""
    return None if local_size is None else mask_function


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _sliding_window)
