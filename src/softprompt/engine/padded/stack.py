"""One stack of layers, an encoder or a decoder, run by its own code on a padded batch."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as with_checkpoint
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedConfig, PreTrainedModel

from softprompt.engine import quirks
from softprompt.engine.embedding import SoftTokens, device_of
from softprompt.engine.forest import Array
from softprompt.engine.padded import cache as padded_cache
from softprompt.engine.padded.prefix import Projections, record_linears
from softprompt.engine.patching import clone, current_forward, override, override_once
from softprompt.engine.transfer import to_device
from softprompt.errors import SoftpromptError
from softprompt.tasks import TokenIds

_WINDOW_NAMES = ("sliding_window", "window_size", "attention_chunk_size")

Mask = np.ndarray
"""`[rows, columns]` booleans on the host: whether each column is a token, and not padding."""


class Encoded(NamedTuple):
    """An encoder's output: `[rows, tokens, hidden]` states and their `[rows, tokens]` mask."""

    states: Tensor
    mask: Tensor

    def select(self, rows: Tensor) -> "Encoded":
        return Encoded(self.states.index_select(0, rows), self.mask.index_select(0, rows))


class Decoded(NamedTuple):
    """A decoder's output: `[rows, tokens, hidden]` states, and its cache and mask after them."""

    states: Tensor
    cache: Cache | None
    mask: Mask


class PaddedStack:
    """Calls a stack with token ids, as transformers does, and swaps in the learned embeddings.

    Some models scale an embedding or look up a second one only when they are given ids, so
    `inputs_embeds` would not do. Whatever one call changes, it changes on a copy of the modules.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.embedding: nn.Embedding = model.get_input_embeddings()
        self.config = model.config.get_text_config(decoder=True)
        self._arguments = inspect.signature(model.forward).parameters
        self.filler_id = _filler_id(model, self.config)
        """The id that stands for padding and for learned tokens."""

    @property
    def device(self) -> torch.device:
        return device_of(self.embedding)

    def _pad(self, rows: Sequence[TokenIds], left: bool = False) -> tuple[Array, Mask]:
        """`[rows, longest]` ids, and which of them are real."""
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        if left:
            mask = mask[:, ::-1].copy()
        token_ids = np.full(mask.shape, self.filler_id, np.int64)
        token_ids[mask] = np.concatenate(rows)
        return token_ids, mask

    def _patched(
        self, token_ids: Array, soft_tokens: SoftTokens, checkpoint: bool
    ) -> tuple[nn.Module, Tensor]:
        """The stack as this call needs it, and the `[rows, tokens]` ids to call it with."""
        embeddings = soft_tokens.embed(self.embedding, token_ids, self.device, frozen=False)
        is_learned = token_ids < 0
        model = self.model
        if is_learned.any():
            model = clone(model)
            embedding = model.get_input_embeddings()
            override_once(embedding, _given_embeddings, current_forward(embedding), embeddings)
        if checkpoint and torch.is_grad_enabled():
            model = clone(model)
            for block in _blocks(model):
                override(block, _checkpointed)
        return model, to_device(np.where(is_learned, self.filler_id, token_ids), self.device)

    def _position_ids(self, mask: Mask) -> Tensor:
        """`[rows, columns]`: each real token's position, counting only the real ones."""
        positions = (mask.cumsum(1) - 1).clip(min=0) + quirks.first_position(self.model)
        return to_device(positions, self.device)


class PaddedEncoder(PaddedStack):
    """A stack that reads its tokens in both directions."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self._projections = Projections([], [])

    def __call__(
        self,
        rows: Sequence[TokenIds],
        soft_tokens: SoftTokens,
        token_type_ids: Sequence[TokenIds] = (),
        prefixes: Tensor | None = None,
        checkpoint: bool = False,
    ) -> Encoded:
        """Read rows, behind their `[rows, layers, 2, length, heads, size]` prefixes if any."""
        length = 0 if prefixes is None else prefixes.shape[3]
        token_ids, mask = self._pad([(self.filler_id,) * length + row for row in rows])
        model, input_ids = self._patched(token_ids, soft_tokens, checkpoint)
        attention_mask = to_device(mask, self.device, torch.long)
        keywords = {}
        if any(token_type_ids):
            types = np.zeros_like(token_ids)
            for row_types, given in zip(types, token_type_ids, strict=True):
                row_types[length : length + len(given)] = given
            keywords["token_type_ids"] = to_device(types, self.device)
        if prefixes is not None:
            model = clone(model)
            self._projections.insert(model, prefixes)
            # As in the packed runner, an encoder's prefix takes up no positions.
            is_token = mask & (np.arange(mask.shape[1]) >= length)
            keywords["position_ids"] = self._position_ids(is_token)
        states = model(input_ids=input_ids, attention_mask=attention_mask, **keywords)[0]
        return Encoded(states[:, length : mask.shape[1]], attention_mask[:, length:])

    def keys_and_values(
        self, token_ids: TokenIds, soft_tokens: SoftTokens
    ) -> list[tuple[Tensor, Tensor]]:
        """Each attention layer's `[tokens, heads, size]` keys and values for one row.

        There are none if they can't be reached. The first call finds the layers.
        """
        model, input_ids = self._patched(np.array([token_ids]), soft_tokens, checkpoint=False)
        model = clone(model)
        outputs = record_linears(model)
        model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))
        if not self._projections.layers and "position_ids" in self._arguments:
            self._projections = Projections.find(model, outputs)
        shape = (self.config.num_attention_heads, -1)
        pairs = self._projections.select(outputs)
        return [(keys.unflatten(1, shape), values.unflatten(1, shape)) for keys, values in pairs]


class PaddedDecoder(PaddedStack):
    """A stack that reads its tokens from left to right, and may attend to an encoder."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        names = ("cache", "past_key_values", "cache_params")  # Its name depends on the version.
        self._cache_argument = next((name for name in names if name in self._arguments), names[1])
        self._takes_dynamic_cache = False
        self._attention_layers: padded_cache.LayerShapes = {}
        self.token_bytes = 0
        """The size of one token's keys and values in the cache."""
        self.state_bytes = 0
        """The size of one row's recurrent state in the cache."""

    def __call__(
        self,
        rows: Sequence[TokenIds],
        soft_tokens: SoftTokens,
        encoded: Encoded | None = None,
        prefixes: Tensor | None = None,
        checkpoint: bool = False,
    ) -> Tensor:
        """`[rows, longest, hidden]` states. The padding is on the right, where no token sees it."""
        token_ids, mask = self._pad(rows)
        model, input_ids = self._patched(token_ids, soft_tokens, checkpoint)
        cache = None if prefixes is None else self._new_cache(encoded, prefixes)
        mask = _behind(prefixes, np.ones_like(mask))
        return self._run(model, input_ids, mask, encoded, cache, cache is not None).states

    def prefill(
        self,
        rows: Sequence[TokenIds],
        soft_tokens: SoftTokens,
        encoded: Encoded | None = None,
        prefixes: Tensor | None = None,
    ) -> Decoded:
        """Read rows into a cache. The padding is on the left, so that all of them can go on."""
        token_ids, mask = self._pad(rows, left=True)
        model, input_ids = self._patched(token_ids, soft_tokens, checkpoint=False)
        cache = self._new_cache(encoded, prefixes) if self._takes_dynamic_cache else None
        return self._run(model, input_ids, _behind(prefixes, mask), encoded, cache, use_cache=True)

    def decode(
        self, token_ids: Sequence[int], cache: Cache, mask: Mask, encoded: Encoded | None
    ) -> Decoded:
        """Read one more token for each row of the cache, whose columns `mask` describes."""
        input_ids = to_device(token_ids, self.device)[:, None]
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=True)
        return self._run(self.model, input_ids, mask, encoded, cache, use_cache=True)

    def sees_all_of(self, num_columns: int) -> bool:
        """Whether a row of this width fits in every window of local attention."""
        windows = [getattr(self.config, name, None) for name in _WINDOW_NAMES]
        return all(num_columns <= window for window in windows if isinstance(window, int))

    def require_positions(self, num_positions: int) -> None:
        """Refuse to read past LED's decoder, which has far fewer positions than its encoder."""
        limit = getattr(self.config, "max_decoder_position_embeddings", None)
        if limit is not None and num_positions > limit:
            raise SoftpromptError(
                f"This model's decoder has {limit:,} positions, but an answer with its prefix "
                f"would take {num_positions:,}. Shorten the answer (max_new_tokens, when "
                "generating) or the prefix."
            )

    def inspect_cache(self, encoded: Encoded | None) -> None:
        """Learn what the model's cache holds, from the one that it makes for a short row."""
        cache = self.prefill([(self.filler_id,) * 3], SoftTokens(), encoded).cache
        if cache is None:
            return
        self.token_bytes, self.state_bytes = padded_cache.bytes_per_row(cache)
        self._takes_dynamic_cache = type(padded_cache.self_attention(cache)) is DynamicCache
        self._attention_layers = padded_cache.layer_shapes(cache)

    def keys_and_values(
        self, token_ids: TokenIds, soft_tokens: SoftTokens, encoded: Encoded | None
    ) -> list[tuple[Tensor, Tensor]]:
        """Each attention layer's `[tokens, heads, size]` keys and values for one row.

        There are none if they can't be reached.
        """
        if not self._takes_dynamic_cache:
            return []
        cache = self.prefill([token_ids], soft_tokens, encoded).cache
        assert cache is not None
        return [
            (layer.keys[0].transpose(0, 1), layer.values[0].transpose(0, 1))
            for layer in padded_cache.attention_layers(cache).values()
        ]

    def _new_cache(self, encoded: Encoded | None, prefixes: Tensor | None) -> Cache:
        cache = padded_cache.empty_cache(self.config)
        if prefixes is not None:
            prefixes = prefixes.to(self.device, self.embedding.weight.dtype)
            padded_cache.add_prefixes(cache, self._attention_layers, prefixes)
        return cache if encoded is None else EncoderDecoderCache(cache, DynamicCache())

    def _run(
        self,
        model: nn.Module,
        input_ids: Tensor,
        mask: Mask,
        encoded: Encoded | None,
        cache: Cache | None,
        use_cache: bool,
    ) -> Decoded:
        """`mask` covers the cache's columns and then those of `[rows, tokens]` ids."""
        self.require_positions(mask.shape[1])
        num_tokens = input_ids.shape[1]
        keywords: dict[str, object] = {"use_cache": use_cache}
        # A model without attention has no use for a mask of earlier tokens, and trips on one.
        if self._attention_layers or num_tokens == mask.shape[1]:
            keywords["attention_mask"] = to_device(mask, self.device, torch.long)
        if not mask.all() and "position_ids" in self._arguments:
            keywords["position_ids"] = self._position_ids(mask)[:, -num_tokens:]
        if encoded is not None:
            keywords["encoder_hidden_states"] = encoded.states
            keywords["encoder_attention_mask"] = encoded.mask
        if cache is not None:
            keywords[self._cache_argument] = cache
        output = model(input_ids=input_ids, **keywords)
        cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        return Decoded(output[0], cache, mask)


def _filler_id(model: PreTrainedModel, config: PreTrainedConfig) -> int:
    """An ordinary token. Some models work out positions or masks from their special ones."""
    if quirks.per_layer_inputs(model) is not None:
        return config.pad_token_id or 0  # Gemma gives a learned token its per-layer embeddings.
    vocabulary_size = len(model.get_input_embeddings().weight)
    special = [value for name, value in vars(config).items() if name.endswith("token_id")]
    return next(token for token in range(vocabulary_size // 3, 0, -1) if token not in special)


def _behind(prefixes: Tensor | None, mask: Mask) -> Mask:
    """A mask of tokens, with columns for the rows' prefixes before it."""
    length = 0 if prefixes is None else prefixes.shape[3]
    return np.pad(mask, [(0, 0), (length, 0)], constant_values=True)


def _given_embeddings(
    embedding: nn.Module, forward: Callable[[Tensor], Tensor], given: Tensor, token_ids: Tensor
) -> Tensor:
    """`given` is `[rows, tokens, width]`. Longformer and its kind add padding of their own."""
    return torch.cat([given, forward(token_ids[:, given.shape[1] :])], 1)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from child
        else:
            yield from _blocks(child)


def _checkpointed(block: nn.Module, *args: object, **kwargs: object) -> object:
    """Run a block so that the backward pass runs it again, instead of keeping its activations."""

    def fresh(value: object) -> object:
        # A cache holds a prefix here. The second run must not find the first one's keys in it.
        return padded_cache.shallow_copy(value) if isinstance(value, Cache) else value

    def run(*args: object) -> object:
        keywords = {name: fresh(value) for name, value in kwargs.items()}
        return type(block).forward(block, *map(fresh, args), **keywords)

    return with_checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
