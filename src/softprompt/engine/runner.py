"""One small adapter per kind of backbone: where a row's tokens go, and where its answer is read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from softprompt.encoders import Prompt
from softprompt.engine import attention, quirks
from softprompt.engine.cpu import kernels
from softprompt.engine.forest import Array, Forest
from softprompt.engine.head import Head
from softprompt.engine.packing import Encoded, Packing
from softprompt.engine.patching import with_attention
from softprompt.engine.prefix_cache import PrefixCache
from softprompt.engine.stack import Stack
from softprompt.files.identity import Identity
from softprompt.tasks import Example, ModelSpec, TokenIds
from softprompt.tasks.example import Kind

CACHE_BYTES = 4 * 2**30


class ModelInput(NamedTuple):
    prompt: Prompt
    example: Example


@dataclass
class HiddenStates:
    """The states that predict the answers' tokens."""

    encoded: Encoded
    nodes: Array
    """The node of each state."""
    answer_index: Array
    """The state that predicts each token, over all rows' answers laid end to end."""

    @property
    def states(self) -> Tensor:
        return self.encoded.states


class ModelRunner(ABC):
    kind: ClassVar[Kind]
    shifts: ClassVar[bool] = False
    """Whether a prefix moves the real tokens along. Encoders learn better if it doesn't."""
    stacks: list[Stack]
    """The first reads the input, and the last gives the answer."""

    def __init__(self, model: Any) -> None:
        self.model = model
        quirks.keep_gradients_true(model)
        patched_model = with_attention(model, attention.NAME)
        kernels.speed_up(patched_model)
        quirks.adapt(patched_model)
        self.stacks = self._stacks(patched_model)
        self.head = Head(patched_model, [stack.patched_model for stack in self.stacks])
        self.sites = {site: shape for stack in self.stacks for site, shape in stack.sites.items()}
        self.checkpointing = False
        # The user may also turn checkpointing on in transformers' way.
        self._switches = [m for m in model.modules() if hasattr(m, "gradient_checkpointing")]
        self.prefix_cache = PrefixCache()

        special = getattr(model, "generation_config", None) or model.config
        eos_ids = getattr(special, "eos_token_id", None)
        eos_ids = (
            () if eos_ids is None else (eos_ids,) if isinstance(eos_ids, int) else tuple(eos_ids)
        )
        limit = quirks.position_limit(model.config)
        limit = limit and limit - self.stacks[0].first_position
        self.spec = ModelSpec(self.kind, limit, self._opening(), eos_ids)

    @property
    def device(self) -> torch.device:
        return self.stacks[0].device

    @cached_property
    def identity(self) -> Identity:
        weights = (
            (name, weight)
            for name, weight in self.model.named_parameters(remove_duplicate=False)
            # Quantised and offloaded weights have no values to compare.
            if type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta
        )
        return Identity.of(self.model.config, weights)

    @property
    def max_batch_tokens(self) -> int:
        """How many tokens fill the processor without wasting memory."""
        return 2048 if self.device.type == "cpu" else 16384

    def max_cache_tokens(self) -> int:
        """How many tokens' keys and values decoding may hold at once."""
        room, last = CACHE_BYTES, self.stacks[-1]
        if self.device.type == "cuda":  # A third of what is left, as caches are copied to grow.
            whole = torch.cuda.get_device_properties(self.device).total_memory
            room = (whole - torch.cuda.memory_allocated(self.device)) // 3
        size = 2 * math.prod(last.sites[last.site]) * last.embedding.weight.element_size()
        return max(room // size, 1)

    @abstractmethod
    def forward(self, rows: Sequence[ModelInput], record: bool = False) -> HiddenStates:
        """Run the rows and their answers. `record` keeps the last stack's keys and values."""

    def offset(self, prompt: Prompt) -> int:
        """The position of the first token after the prompt's prefix."""
        prefix = prompt.prefixes.get("decoder")
        return prefix.shape[2] if (self.shifts or prompt.shifts) and prefix is not None else 0

    def num_tokens(self, example: Example) -> int:
        """About how many tokens a row adds to a pass."""
        return len(example.tokens) + sum(map(len, example.answers)) - len(example.answers)

    @torch.no_grad()
    def activations(self, embeddings: Tensor, head: TokenIds, tail: TokenIds) -> dict[str, Tensor]:
        """The keys and values at each site for embeddings between `head` and `tail` tokens."""
        length, prompt = len(embeddings), Prompt(embeddings)
        soft = range(-1, -1 - length, -1)
        found: dict[str, Tensor] = {}
        memory: Tensor | None = None
        for stack in self.stacks:
            packing = self._packing(stack)
            causal = packing.forest.causal
            # A causal stack keeps its first token, on which its attention has learned to rest.
            tokens = (
                (*(self.spec.decoder_start_ids or head), *soft)[:length]
                if causal
                else (*head, *soft, *tail)
            )
            nodes = packing.grow(packing.root(prompt), prompt, tokens)
            owned = None if memory is None else (memory, np.full(len(memory), nodes[0]))
            encoded = packing.run(memory=owned, record=True)
            memory = encoded.states
            for site, keys in encoded.keys.items():
                skip = 0 if causal and site != "cross" else len(head)
                found[site] = keys.select(np.arange(length) + skip).float().cpu()
        return found

    @abstractmethod
    def _stacks(self, patched_model: Any) -> list[Stack]: ...

    def _opening(self) -> TokenIds:
        return ()

    def _packing(self, stack: Stack) -> Packing:
        return Packing(stack, Forest(causal=stack.site == "decoder"), self.shifts)

    def _run(self, packing: Packing, readers: list[int], **options: Any) -> HiddenStates:
        nodes, positions_in_output = np.unique(readers, return_inverse=True)
        return HiddenStates(
            packing.run(nodes, checkpoint=self._checkpoints(), **options),
            nodes,
            positions_in_output,
        )

    def _checkpoints(self) -> bool:
        return self.checkpointing or any(part.gradient_checkpointing for part in self._switches)


def _continue(forest: Forest, last: int, answers: Sequence[TokenIds]) -> list[int]:
    """The node before each token of each answer. An answer's last token is never an input."""
    return [node for answer in answers for node in (last, *forest.grow(last, answer[:-1]))]


class DecoderRunner(ModelRunner):
    kind = "decoder"
    shifts = True

    def _stacks(self, patched_model: Any) -> list[Stack]:
        return [Stack(patched_model.base_model, "decoder")]

    def num_tokens(self, example: Example) -> int:
        return super().num_tokens(example) - example.shared_prefix_length

    def forward(self, rows: Sequence[ModelInput], record: bool = False) -> HiddenStates:
        packing, readers = self._packing(self.stacks[0]), []
        caching = not torch.is_grad_enabled()
        roots: dict[tuple[Prompt, TokenIds], int] = {}
        new: dict[Prompt, tuple[Hashable, int]] = {}
        for prompt, example in rows:
            lead = example.tokens[: example.shared_prefix_length]
            if (prompt, lead) not in roots:
                stamp = (lead, self._arithmetic())
                block = self.prefix_cache.get(prompt, stamp) if caching else None
                if block is not None:
                    roots[prompt, lead] = packing.give((prompt, lead), {"decoder": block}, True)
                else:
                    root = packing.root(prompt)
                    roots[prompt, lead] = [root, *packing.grow(root, prompt, lead)][-1]
                    if caching and lead:
                        new[prompt] = stamp, roots[prompt, lead]
            last = packing.grow(roots[prompt, lead], prompt, example.tokens[len(lead) :])[-1]
            readers += _continue(packing.forest, last, example.answers)
        reading = self._run(packing, readers, record=record or bool(new))
        keys, starts = reading.encoded.keys["decoder"], reading.encoded.order.start
        for prompt, (key, node) in new.items():
            self.prefix_cache.put(prompt, key, keys.select(keys.spans.seen_by(starts[node])))
        return reading

    def _arithmetic(self) -> Hashable:
        kind = self.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        return self.device, self.stacks[0].embedding.weight.dtype, autocast


class EncoderDecoderRunner(ModelRunner):
    kind = "encoder-decoder"

    def _stacks(self, patched_model: Any) -> list[Stack]:
        encoder = Stack(patched_model.get_encoder(), "encoder", own_positions=True)
        return [encoder, Stack(patched_model.get_decoder(), "decoder", True, encoder.hidden)]

    def activations(self, embeddings: Tensor, head: TokenIds, tail: TokenIds) -> dict[str, Tensor]:
        found = super().activations(embeddings, head, tail)
        # Words would put the decoder in mid-sentence. Copies of its start token change nothing,
        # and a trace of the words keeps the copies from all learning the same.
        found["decoder"] = found["decoder"].lerp(found["decoder"][:, :, :1], 0.9)
        return found

    def _opening(self) -> TokenIds:
        sources = (self.model.generation_config, self.model.config)
        names = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
        ids = (getattr(source, name, None) for name in names for source in sources)
        start = next(token for token in ids if token is not None)
        forced = self.model.generation_config.forced_bos_token_id
        return (start,) if forced is None else (start, forced)

    def forward(self, rows: Sequence[ModelInput], record: bool = False) -> HiddenStates:
        encoding, decoding = map(self._packing, self.stacks)
        inputs, owners, readers = [], [], []
        for prompt, example in rows:
            root = decoding.root(prompt)
            # Each row of the encoder has one owner, so rows under different roots stay apart.
            apart = encoding.forest.branch(encoding.root(prompt), root)
            nodes = encoding.grow(apart, prompt, example.tokens)
            owner = decoding.forest.branch(root, nodes[0])
            inputs += nodes
            owners += [owner] * len(nodes)
            last = decoding.forest.grow(owner, example.decoder_start_ids)[-1]
            readers += _continue(decoding.forest, last, example.answers)
        encoded = encoding.run(checkpoint=self._checkpoints())
        owned = np.empty(len(encoded.states), np.int64)
        owned[encoded.order.start[inputs]] = owners
        return self._run(decoding, readers, memory=(encoded.states, owned), record=record)


class MaskedLMRunner(ModelRunner):
    kind = "masked"

    def _stacks(self, patched_model: Any) -> list[Stack]:
        return [Stack(patched_model.base_model, "encoder")]

    def num_tokens(self, example: Example) -> int:
        return sum(len(example.tokens) + length for length in set(map(len, example.answers)))

    def forward(self, rows: Sequence[ModelInput], record: bool = False) -> HiddenStates:
        packing, readers = self._packing(self.stacks[0]), []
        for prompt, example in rows:
            tokens, at = example.tokens, example.mask_index
            masks: dict[int, list[int]] = {}
            for length in map(len, example.answers):
                if length not in masks:
                    filled = tokens[:at] + (tokens[at],) * length + tokens[at + 1 :]
                    nodes = packing.grow(packing.root(prompt), prompt, filled)
                    masks[length] = nodes[at : at + length]
                readers += masks[length]
        return self._run(packing, readers)
