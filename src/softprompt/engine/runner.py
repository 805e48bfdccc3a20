"""The interface between a backbone and the code that scores answers on it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from transformers import PreTrainedModel

from softprompt.encoders import Prompt
from softprompt.engine import quirks
from softprompt.engine.embedding import device_of
from softprompt.engine.forest import Array
from softprompt.engine.head import Head
from softprompt.engine.prefix_cache import PrefixCache
from softprompt.engine.transfer import to_device
from softprompt.errors import SoftpromptError
from softprompt.tasks import Example, ModelSpec, TokenIds
from softprompt.tasks.example import Kind

MIN_BATCH_TOKENS = 512
WEIGHT_SAMPLES = 4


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


@dataclass
class HiddenStates:
    """The last hidden states that predict the answers' tokens.

    Attributes:
        states: `[outputs, hidden]`. A state that predicts several tokens is here once.
        answer_index: `[answer tokens]` the state that predicts each token of each answer of each
            row, laid end to end.
    """

    states: Tensor
    answer_index: Array


class ModelRunner(ABC):
    """Runs rows of any tasks on one backbone: `forward` gives hidden states, and `head` logits.

    `PackedRunner` is the fast implementation, and `PaddedRunner` the general one.

    Attributes:
        model: The user's transformers model.
        kind: Whether it is a decoder, an encoder-decoder or a masked LM.
        spec: What tasks must know of it to turn rows into token ids.
        embedding: Its input embedding layer.
        prefix_cache: The keys and values of `shared_tokens`, kept between passes.
        head: From last hidden states to logits.
        sites: `(layers, key heads, head size)` of each attention site that can take a prefix.
    """

    head: Head
    sites: dict[str, tuple[int, int, int]]

    def __init__(self, model: PreTrainedModel, kind: Kind) -> None:
        self.model = model
        self.kind = kind
        self.spec = _model_spec(model, kind)
        self.embedding: nn.Embedding = input_stack(model, kind).get_input_embeddings()
        self.prefix_cache = PrefixCache()
        config = model.config.get_text_config()
        num_layers = getattr(config, "num_hidden_layers", 1)
        if kind == "encoder-decoder":
            num_layers *= 2
        self._activations_per_token = num_layers * getattr(config, "hidden_size", 1)
        # Walking the modules at every call would cost more than reading their weights does.
        self._weight_dicts = [m._parameters for m in model.modules() if m._parameters]

    @abstractmethod
    def forward(self, rows: Sequence[ModelInput], checkpoint: bool = False) -> HiddenStates:
        """Run the rows and their answers in one pass.

        With `checkpoint`, the backward pass recomputes activations instead of keeping them.
        """

    @property
    def device(self) -> torch.device:
        return device_of(self.embedding)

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

    def embed(self, token_ids: ArrayLike) -> Tensor:
        """From `[tokens]` ids to `[tokens, width]` input embeddings."""
        return self.embedding(to_device(token_ids, self.device)).detach()

    @abstractmethod
    def num_tokens(self, example: Example) -> int:
        """How many tokens a row adds to a pass at most, apart from `shared_tokens`."""

    def shared_tokens(self, example: Example) -> TokenIds:
        """A row's first tokens, if a pass computes them once for all of its prompt's rows."""
        return ()

    def cache_version(self) -> Hashable:
        """What cached keys depend on, apart from their prompt and tokens."""
        device_type = self.device.type
        autocast_dtype = None
        if torch.is_autocast_enabled(device_type):
            autocast_dtype = torch.get_autocast_dtype(device_type)
        return self.weights_version(), self.device, self.embedding.weight.dtype, autocast_dtype

    def offset(self, prompt: Prompt) -> int:
        """The position of the first token after the prompt's prefix."""
        return 0

    def activations(
        self, embeddings: Tensor, before: TokenIds, after: TokenIds
    ) -> dict[str, Tensor]:
        """The prefix at each of `sites` that acts like `embeddings` between these tokens."""
        raise SoftpromptError("This backbone can't take a prefix. Use PromptTuning or PTuning.")

    def weights_version(self) -> int:
        """A number that changes when the weights are changed in place, replaced, cast or moved.

        torch counts in-place operations, except those on `.data`, by which a LoRA is merged.
        So a few values of every matrix are read as well.
        """
        marks: list[object] = []
        samples: dict[torch.device, list[Tensor]] = {}
        with torch.no_grad():
            for weights in self._weight_dicts:
                for weight in weights.values():
                    if weight is None or not _has_values(weight):
                        continue
                    marks.append(weight.data_ptr())
                    if not weight.is_inference():  # Such a tensor has no counter.
                        marks.append(weight._version)
                    if weight.ndim > 1 and weight.numel() >= WEIGHT_SAMPLES:
                        sample = weight.as_strided((WEIGHT_SAMPLES,), (1,))
                        samples.setdefault(weight.device, []).append(sample)
            for device, parts in samples.items():
                marks.append((device, torch.cat(parts).float().cpu().numpy().tobytes()))
        return hash(tuple(marks))


def input_stack(model: PreTrainedModel, kind: Kind) -> PreTrainedModel:
    """The part of a model that reads a row's input."""
    return model.get_encoder() if kind == "encoder-decoder" else model.base_model


def _has_values(weight: Tensor) -> bool:
    """Quantised and offloaded weights have no values to compare."""
    return type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta


def _model_spec(model: PreTrainedModel, kind: Kind) -> ModelSpec:
    positions = quirks.position_limit(model.config)
    if positions:
        positions -= quirks.first_position(input_stack(model, kind))
    decoder_start_ids = _decoder_start_ids(model) if kind == "encoder-decoder" else ()
    has_token_types = kind == "masked" and getattr(model.config, "type_vocab_size", 0) > 1
    return ModelSpec(kind, positions, decoder_start_ids, _eos_ids(model), has_token_types)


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
