"""What the padded runner does to transformers' own caches: fill, copy, trim and join them."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache, PreTrainedConfig
from transformers.cache_utils import DynamicSlidingWindowLayer

_JOINABLE_LAYERS = (
    "DynamicLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "DummyLayer",
)
"""The layers whose whole state is known here. They go by name, as some are new in transformers."""
_RECURRENT_STATES = ("conv_states", "recurrent_states")

LayerShapes = dict[int, list[tuple[int, int]]]
"""By an attention layer's index in the cache, `(heads, size)` of its keys and of its values."""


@dataclass(frozen=True)
class CacheAbilities:
    """What a model's cache gets exactly right, as `padded/probe.py` finds.

    Attributes:
        pads: Rows of different lengths may be read in one call, padded on the left.
        pads_after_prefix: So may rows with a prefix, whose padding lies between it and them.
        joins: Caches that were filled apart may become one.
    """

    pads: bool = True
    pads_after_prefix: bool = True
    joins: bool = True


def empty_cache(config: PreTrainedConfig) -> DynamicCache:
    """A cache that keeps every key, so that its columns are those of the attention mask."""
    cache = DynamicCache(config=config)
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicSlidingWindowLayer:
            cache.layers[index] = DynamicLayer()
    return cache


def self_attention(cache: Cache) -> Cache:
    """The part of a cache that holds the decoder's own tokens."""
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def attention_layers(cache: Cache) -> dict[int, DynamicLayer]:
    """The layers that hold `[rows, heads, tokens, size]` keys and values, by their index."""
    layers = enumerate(self_attention(cache).layers)
    return {index: layer for index, layer in layers if getattr(layer, "keys", None) is not None}


def layer_shapes(cache: Cache) -> LayerShapes:
    """The shapes in a cache that has read some tokens."""
    return {
        index: [(states.shape[1], states.shape[3]) for states in (layer.keys, layer.values)]
        for index, layer in attention_layers(cache).items()
    }


def add_prefixes(cache: Cache, shapes: LayerShapes, prefixes: Tensor) -> None:
    """Put `[rows, layers, 2, length, heads, size]` prefixes into an empty cache.

    A hybrid's other layers start from nothing, as they do without a prefix.
    """
    for index, prefix in zip(shapes, prefixes.unbind(1), strict=True):
        keys, values = prefix.transpose(2, 3).unbind(1)  # Each [rows, heads, length, size].
        # A prefix is as large as the largest layer needs, and smaller ones read its corner.
        (key_heads, key_size), (value_heads, value_size) = shapes[index]
        keys = keys[:, :key_heads, :, :key_size]
        values = values[:, :value_heads, :, :value_size]
        cache.update(keys, values, index)
    _set_recurrent_length(cache, prefixes.shape[3])


def shallow_copy(cache: Cache) -> Cache:
    """A copy of a cache that has read no tokens yet, which can be updated without changing it."""
    copied = copy.copy(cache)
    if isinstance(copied, EncoderDecoderCache):
        copied.self_attention_cache = shallow_copy(copied.self_attention_cache)
        copied.cross_attention_cache = shallow_copy(copied.cross_attention_cache)
        copied.is_updated = dict(copied.is_updated)
        return copied
    copied.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in copied.layers:
        for name, value in vars(layer).items():
            if isinstance(value, dict):
                vars(layer)[name] = dict(value)
    return copied


def is_joinable(cache: Cache) -> bool:
    """Whether `trim` and `join` know all that a cache holds."""
    if type(cache) is not DynamicCache:
        return False
    return all(type(layer).__name__ in _JOINABLE_LAYERS for layer in cache.layers)


def trim(cache: Cache, width: int) -> None:
    """Keep only the last `width` columns of keys and values."""
    for layer in attention_layers(cache).values():
        layer.keys = layer.keys[:, :, -width:]
        layer.values = layer.values[:, :, -width:]
    _set_recurrent_length(cache, width)


def join(cache: Cache, other: Cache, width: int) -> None:
    """Add the rows of `other` to `cache`, with all keys padded on the left to `width` columns."""

    def padded(states: Tensor) -> Tensor:
        return F.pad(states, (0, 0, width - states.shape[2], 0))

    for index, layer in attention_layers(cache).items():
        other_layer = other.layers[index]
        layer.keys = torch.cat([padded(layer.keys), padded(other_layer.keys)])
        layer.values = torch.cat([padded(layer.values), padded(other_layer.values)])
    for layer, other_layer in zip(cache.layers, other.layers, strict=True):
        for name in _RECURRENT_STATES:
            states = getattr(layer, name, {})
            for index, state in states.items():
                if state is not None:
                    states[index] = torch.cat([state, getattr(other_layer, name)[index]])
    _set_recurrent_length(cache, width)


def bytes_per_row(cache: Cache) -> tuple[int, int]:
    """For a cache of one row: the bytes of each token's keys, and those of its recurrent state."""
    per_token = 0
    for layer in attention_layers(cache).values():
        per_token += layer.keys[:, :, :1].nbytes + layer.values[:, :, :1].nbytes
    recurrent = 0
    for layer in self_attention(cache).layers:
        for name in _RECURRENT_STATES:
            states = getattr(layer, name, {}).values()
            recurrent += sum(state.nbytes for state in states if state is not None)
    return per_token, recurrent


def _set_recurrent_length(cache: Cache, length: int) -> None:
    """A hybrid may ask a recurrent layer how many columns the attention layers hold."""
    for layer in self_attention(cache).layers:
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear = torch.full_like(layer.cumulative_length_linear, length)
