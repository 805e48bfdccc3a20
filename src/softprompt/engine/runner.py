"""The interface between a backbone and the code that scores answers on it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from transformers import PreTrainedModel

from softprompt.encoders import Prompt
from softprompt.engine import quirks
from softprompt.engine.cpu.allocator import keep_freed_memory
from softprompt.engine.embedding import device_of
from softprompt.engine.forest import Array
from softprompt.engine.head import BaseHead
from softprompt.engine.placement import input_indices, read_answers
from softprompt.engine.pooling import pooling_of
from softprompt.engine.prefix_cache import PrefixCache
from softprompt.engine.read_once import TextCache, split_text
from softprompt.engine.transfer import select, to_device
from softprompt.engine.weight_changes import version_of
from softprompt.errors import SoftpromptError
from softprompt.tasks import Example, ModelSpec, TokenIds
from softprompt.tasks.example import Kind, Objective

MIN_BATCH_TOKENS = 512
WIDE_HIDDEN_SIZE = 896
CACHE_BYTES = 4 * 2**30
"""The room for decoding's keys and values, where the free memory can't be asked for."""


class _PassLimit(NamedTuple):
    tokens: int
    """Enough tokens to keep the processor busy."""
    activations: int
    """The limit on tokens x layers x hidden size. Training holds some tens of bytes for each."""


_CPU_PASS = _PassLimit(tokens=2048, activations=2**26)
_GPU_PASS = _PassLimit(tokens=16384, activations=2**28)


class ModelInput(NamedTuple):
    """One row of a batch: its task's learned tensors, and its token ids."""

    prompt: Prompt
    example: Example


class TokenCost(NamedTuple):
    """A row's tokens, by what else in a pass they are shared with.

    Attributes:
        group: Rows with the same group should run together, and compute `opening` once.
        opening: The first tokens, which come from the task alone.
        text: If not None, rows with the same one compute their `text_tokens` once, whatever
            their tasks.
        text_tokens: How many tokens the text has, apart from the opening.
        other_tokens: How many more the row adds at most.
        causal_text: On a decoder, the opening's tokens and the text's. There, texts that differ
            only at their ends still share the tokens before that.
    """

    group: Hashable
    opening: TokenIds
    text: Hashable
    text_tokens: int
    other_tokens: int
    causal_text: tuple[TokenIds, TokenIds] = ((), ())


@dataclass
class HiddenStates:
    """The last hidden states that the rows' scores need. A state that several need is here once.

    Attributes:
        states: `[outputs, hidden]` from the stack that answers.
        answer_index: `[answer tokens]` the state that predicts each token of each row's
            `read_answers`, laid end to end.
        input_states: `[outputs, hidden]` from the stack that reads the input. Where that is the
            stack that answers, it is the same tensor as `states`.
        input_index: `[input tokens]` which of those is at each row's `input_indices`, end to end.
        text_embeddings: On a sentence encoder, `[rows, features]`: the unit embedding of each
            text that was read without its prompt, and zeros for other rows. None if there is none.
    """

    states: Tensor
    answer_index: Array
    input_states: Tensor = field(default_factory=lambda: torch.empty(0, 0))
    input_index: Array = field(default_factory=lambda: np.empty(0, np.int64))
    text_embeddings: Tensor | None = None

    def of_rows(
        self, kind: Kind, rows: Sequence[ModelInput], row_index: Sequence[int]
    ) -> "HiddenStates":
        """The same for only some of the pass's rows, which `row_index` gives in rising order."""
        is_chosen = np.isin(np.arange(len(rows)), row_index)
        num_answer_tokens = [sum(map(len, read_answers(kind, row.example))) for row in rows]
        num_input_tokens = [num_input_states(kind, row) for row in rows]
        answer_index = self.answer_index[np.repeat(is_chosen, num_answer_tokens)]
        input_index = self.input_index[np.repeat(is_chosen, num_input_tokens)]
        embeddings = self.text_embeddings
        if embeddings is not None:
            embeddings = select(embeddings, row_index)
        return HiddenStates(self.states, answer_index, self.input_states, input_index, embeddings)


class ModelRunner(ABC):
    """Runs rows of any tasks on one backbone: `forward` gives hidden states, and `head` logits.

    `PackedRunner` is the fast implementation, and `PaddedRunner` the general one.

    Attributes:
        model: The user's transformers model.
        kind: Whether it is a decoder, an encoder-decoder, a masked LM or a sentence encoder.
        spec: What tasks must know of it to turn rows into token ids.
        embedding: Its input embedding layer.
        prefix_cache: The keys and values of `shared_tokens`, kept between passes.
        text_cache: The texts of prompts that read once, kept between passes while they train.
        description: Which runner this is, and why it was chosen.
        allows_inference_mode: Whether a pass leaves no tensor behind that training might use.
        head: From last hidden states to logits.
        input_size: The size of a last hidden state of the stack that reads the input.
        sites: `(layers, key heads, head size)` of each attention site that can take a prefix.
    """

    head: BaseHead
    input_size: int
    description = ""
    allows_inference_mode = False
    sites: dict[str, tuple[int, int, int]]

    def __init__(self, model: PreTrainedModel, kind: Kind) -> None:
        self.model = model
        self.kind = kind
        self.spec = _model_spec(model, kind)
        self.embedding: nn.Embedding = input_stack(model, kind).get_input_embeddings()
        self.prefix_cache = PrefixCache()
        self.text_cache = TextCache()
        config = model.config.get_text_config()
        num_layers = getattr(config, "num_hidden_layers", 1)
        if kind == "encoder-decoder":
            num_layers *= 2
        self._activations_per_token = num_layers * getattr(config, "hidden_size", 1)
        # Walking the modules at every call would cost more than reading their weights does.
        self._weight_dicts = [m._parameters for m in model.modules() if m._parameters]
        self._checkpointable = [m for m in model.modules() if hasattr(m, "gradient_checkpointing")]
        if self.device.type == "cpu":
            keep_freed_memory()

    @abstractmethod
    def forward(self, rows: Sequence[ModelInput], checkpoint: bool = False) -> HiddenStates:
        """Run the rows and their answers in one pass.

        With `checkpoint`, the backward pass recomputes activations instead of keeping them.
        """

    def without_gradients(self) -> AbstractContextManager[object]:
        """The grad mode for inference. On few tokens, torch's inference mode saves a tenth."""
        if self.allows_inference_mode and self.device.type == "cpu":
            return torch.inference_mode()
        return torch.no_grad()

    def first_token_logits(self, rows: Sequence[ModelInput]) -> Tensor:
        """`[rows, vocabulary]` logits of the first token that each row would generate."""
        self.head.require_vocabulary()
        hidden = self.forward(rows)
        return self.head(hidden.states)[hidden.answer_index]

    @property
    def device(self) -> torch.device:
        return device_of(self.embedding)

    @property
    def checkpointing_enabled(self) -> bool:
        """Whether the user has turned gradient checkpointing on in transformers' way."""
        return any(module.gradient_checkpointing for module in self._checkpointable)

    @property
    def width(self) -> int:
        """The size of an input embedding."""
        return self.embedding.embedding_dim

    @property
    def max_batch_tokens(self) -> int:
        """How many tokens one pass may hold.

        It follows the model's size and not the free memory, so that a run repeats exactly.
        """
        limit = _CPU_PASS if self.device.type == "cpu" else _GPU_PASS
        fitting = limit.activations // self._activations_per_token
        return min(max(fitting, MIN_BATCH_TOKENS), limit.tokens)

    @property
    def scoring_batch_tokens(self) -> int:
        """How many tokens make the fastest pass when there is no gradient to keep.

        On a CPU, half a pass keeps a wide model's tensors in the cache. An encoder-decoder gains
        more from the whole, as each pass reads the decoder's weights for only a few tokens.
        """
        is_wide = self.input_size >= WIDE_HIDDEN_SIZE
        if self.device.type != "cpu" or self.kind == "encoder-decoder" or not is_wide:
            return self.max_batch_tokens
        return min(self.max_batch_tokens, _CPU_PASS.tokens // 2)

    def num_features(self, objective: Objective) -> int:
        """The size of a label vector for rows of this objective."""
        return self.input_size if objective in ("tags", "span") else self.head.features

    def embed(self, token_ids: ArrayLike) -> Tensor:
        """From `[tokens]` ids to `[tokens, width]` input embeddings."""
        return self.embedding(to_device(token_ids, self.device)).detach()

    @abstractmethod
    def num_tokens(self, example: Example) -> int:
        """How many tokens a row adds to a pass at most, apart from `shared_tokens`."""

    def num_keys(self, row: ModelInput) -> int:
        """How many keys each layer of the decoder holds for a row that is about to generate."""
        prompt, example = row
        count = len(example.tokens) + len(example.decoder_start_ids)
        for site, prefix in prompt.prefixes.items():
            if site != "encoder":
                count += prefix.shape[2]
        return count

    def cache_bytes_per_token(self) -> int:
        """The size of one token's keys and values in all of the decoder's layers.

        This estimate has a key and a value of the hidden size in each layer.
        """
        return 2 * self._activations_per_token * self.embedding.weight.element_size()

    def max_cache_tokens(self) -> int:
        """How many tokens' keys and values decoding may hold at once."""
        # A cache is copied to grow, and a pass needs room too.
        room = _free_cuda_bytes(self.device) // 3 if self.device.type == "cuda" else CACHE_BYTES
        return max(room // self.cache_bytes_per_token(), 1)

    def shared_tokens(self, example: Example) -> TokenIds:
        """A row's first tokens, if a pass computes them once for all of its prompt's rows."""
        return ()

    def token_cost(self, row: ModelInput) -> TokenCost:
        """What a row adds to a pass, and what it may share with other rows."""
        prompt, example = row
        return TokenCost(prompt, self.shared_tokens(example), None, 0, self.num_tokens(example))

    def cache_version(self) -> Hashable:
        """What cached keys depend on, apart from their prompt and tokens."""
        device_type = self.device.type
        autocast_dtype = None
        if torch.is_autocast_enabled(device_type):
            autocast_dtype = torch.get_autocast_dtype(device_type)
        return self.weights_version(), self.device, self.embedding.weight.dtype, autocast_dtype

    @abstractmethod
    def offset(self, prompt: Prompt) -> int:
        """The position of the first token after the prompt's prefix."""

    @abstractmethod
    def activations(
        self, embeddings: Tensor, before: TokenIds, after: TokenIds
    ) -> dict[str, Tensor]:
        """The prefix at each of `sites` that acts like `embeddings` between these tokens."""

    def weights_version(self) -> int:
        """A number that changes when the weights are changed in place, replaced, cast or moved."""
        return version_of(weight for weights in self._weight_dicts for weight in weights.values())


def num_input_states(kind: Kind, row: ModelInput) -> int:
    """How many entries a row has in `HiddenStates.input_index`."""
    _, example = split_text(kind, *row)
    return len(input_indices(kind, example))


def input_stack(model: PreTrainedModel, kind: Kind) -> PreTrainedModel:
    """The part of a model that reads a row's input."""
    # T5's encoder alone, as in sentence-T5, is a model around a stack.
    holds_stack = isinstance(getattr(model, "encoder", None), PreTrainedModel)
    if kind == "encoder-decoder" or holds_stack:
        return model.get_encoder()
    return quirks.base_model(model)


def _free_cuda_bytes(device: torch.device) -> int:
    """What no process holds, and what torch has reserved but isn't using."""
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _model_spec(model: PreTrainedModel, kind: Kind) -> ModelSpec:
    positions = quirks.position_limit(model.config)
    if positions:
        positions -= quirks.first_position(input_stack(model, kind))
    decoder_start_ids = _decoder_start_ids(model) if kind == "encoder-decoder" else ()
    is_encoder = kind in ("masked", "sentence-encoder")
    has_token_types = is_encoder and getattr(model.config, "type_vocab_size", 0) > 1
    max_length = pooling_of(model).max_length if kind == "sentence-encoder" else None
    eos_ids = _eos_ids(model)
    return ModelSpec(kind, positions, decoder_start_ids, eos_ids, has_token_types, max_length)


def _eos_ids(model: PreTrainedModel) -> TokenIds:
    config = getattr(model, "generation_config", None) or model.config
    eos_ids = getattr(config, "eos_token_id", None)
    if eos_ids is None:
        return ()
    return (eos_ids,) if isinstance(eos_ids, int) else tuple(eos_ids)


def _decoder_start_ids(model: PreTrainedModel) -> TokenIds:
    """An encoder-decoder's start token, and the token that it is made to write first, if any."""
    forced = model.generation_config.forced_bos_token_id
    for name in ("decoder_start_token_id", "bos_token_id", "pad_token_id"):
        for config in (model.generation_config, model.config):
            start = getattr(config, name, None)
            if start is not None:
                return (start,) if forced is None else (start, forced)
    raise SoftpromptError("The model's config has no decoder_start_token_id. Set one there.")
